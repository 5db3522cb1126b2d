"""How commands reach the daemon. It uses the standard library alone, to start quickly."""

import http.client
import json
import socket
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from dispatcher.model.errors import HeadroomError, HostError

_TIMEOUT = 30


class Client(http.client.HTTPConnection):
    def __init__(self, path: Path) -> None:
        super().__init__("headroom")
        self.path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(_TIMEOUT)
        self.sock.connect(str(self.path))

    def is_answering(self) -> bool:
        try:
            self.connect()
        except (FileNotFoundError, ConnectionRefusedError):
            return False
        finally:
            self.close()
        return True

    def get(self, *path: str, **query: object) -> Any:
        return self.call("GET", *path, **query)

    def call(self, method: str, *path: str, body: object = None, **query: object) -> Any:
        """Call `/v1/` + `path`, and return the JSON reply."""
        url = "/v1/" + "/".join(quote(part, safe="", errors="replace") for part in path)
        if given := {key: value for key, value in query.items() if value is not None}:
            url += f"?{urlencode(given, errors='replace')}"
        try:
            self.request(method, url, None if body is None else json.dumps(body))
            response = self.getresponse()
            content = response.read()
        except PermissionError:
            raise HostError(f"only root can open {self.path}: run this with sudo") from None
        except (FileNotFoundError, ConnectionRefusedError):
            raise HostError(
                f"no daemon answers on {self.path}: start `headroom run`, or give --socket"
            ) from None
        except (OSError, http.client.HTTPException) as error:
            raise HostError(f"no reply from the daemon on {self.path}: {error}") from None
        finally:
            self.close()
        if response.status < 300:
            return json.loads(content) if content else None
        if response.getheader("content-type") == "application/json":
            raise HeadroomError(json.loads(content)["detail"])
        raise HeadroomError(f"the daemon answered {response.status} {response.reason}; see its log")
