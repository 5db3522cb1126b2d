"""A GET on a new connection. As for the kubelet, a status from 200 to 399 passes."""

import asyncio
from contextlib import suppress

import aiohttp

from dispatcher.health.probes import ProbeError
from dispatcher.health.probes.tls import credentials
from dispatcher.health.target import Target
from dispatcher.model.health import CheckType

_MAX_BODY = 65536


async def probe(target: Target) -> None:
    check = target.check
    secure = target.type is CheckType.HTTPS
    headers = {"User-Agent": "headroom-health", "Connection": "close"}
    if check.server_name:
        headers["Host"] = check.server_name
    try:
        async with (
            aiohttp.ClientSession(auto_decompress=False, trust_env=False) as session,
            session.get(
                f"{target.type.lower()}://{target.authority}{check.path or '/'}",
                headers=headers,
                allow_redirects=False,
                ssl=credentials(check.tls_files).context if secure else False,
                server_hostname=check.server_name if secure else None,
            ) as response,
        ):
            # Closing on unread data sends a reset, which servers log. But a stream never ends.
            with suppress(asyncio.IncompleteReadError, TimeoutError):
                async with asyncio.timeout(check.timeout / 4):
                    await response.content.readexactly(_MAX_BODY)
    except aiohttp.ClientConnectorError as error:
        raise error.os_error from None
    except aiohttp.ClientConnectionError:
        raise ProbeError("the connection closed before a reply") from None
    except aiohttp.ClientError:
        raise ProbeError("the reply is not valid HTTP") from None
    if not 200 <= response.status < 400:
        raise ProbeError(f"status {response.status}")
