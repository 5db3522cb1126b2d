"""HAProxy's agent-check protocol: connect, and read one line such as `up 75%`."""

import asyncio
import re

from dispatcher.load.meter import RESOURCES, ReadError, Reading
from dispatcher.load.reported.network import Network, PolledMeter
from dispatcher.model.load import Agent
from dispatcher.model.service import Address

MAX_REPLY = 1024

# As in HAProxy, each of the two states lasts until the agent takes it back.
_ADMINISTRATIVE = {"ready": True, "drain": False, "maint": False}
_OPERATIONAL = {"up": True, "down": False, "fail": False, "failed": False, "stopped": False}


class AgentMeter(PolledMeter):
    kind = "agent"

    def __init__(self, address: Address, spec: Agent) -> None:
        super().__init__(address, spec)
        self._address, self._spec = address, spec
        self.promises = (RESOURCES[spec.resource],)
        self._weight: float | None = None
        self._ready = self._up = True

    async def poll(self, network: Network) -> Reading:
        reader, writer = await asyncio.open_connection(
            str(self._address), self._spec.port, limit=MAX_REPLY
        )
        try:
            writer.write(self._spec.send.encode())
            reply = b""
            while not re.search(rb"[\r\n]", reply) and (more := await reader.read(MAX_REPLY)):
                reply += more
                if len(reply) > MAX_REPLY:
                    raise ReadError(f"the reply is over {MAX_REPLY} bytes")
        finally:
            writer.transport.abort()
        return self.interpret(reply.decode("ascii", "replace"))

    def interpret(self, reply: str) -> Reading:
        line = re.split(r"[\r\n#]", reply)[0]
        understood = False
        for word in line.lower().replace(",", " ").split():
            if re.fullmatch(r"\d+(\.\d+)?%", word):
                self._weight = float(word[:-1]) / 100
            elif word in _ADMINISTRATIVE:
                self._ready = _ADMINISTRATIVE[word]
            elif word in _OPERATIONAL:
                self._up = _OPERATIONAL[word]
            elif word.endswith("%"):
                understood = False
                break
            elif not word.startswith("maxconn:"):
                continue  # HAProxy passes over words that it does not know
            understood = True
        if not understood:
            raise ReadError(f"expected a weight such as 75%, or a state, but got {line[:40]!a}")

        reading = Reading()
        if not (self._ready and self._up):
            reading.add(self.promises[0], 1, self.identity)
            reading.problems.append("asks for no new sessions")
        elif self._weight is not None:
            reading.add(self.promises[0], max(1 - self._weight, 0), self.identity)
        return reading
