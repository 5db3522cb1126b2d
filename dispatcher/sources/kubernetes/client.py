"""The official client, speaking plain JSON: its model classes cost more time and memory."""

import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Self

import aiohttp
import yaml
from kubernetes.aio import client, config

from dispatcher.model.errors import HeadroomError, HostError
from dispatcher.model.kubernetes import GROUP, VERSION, CustomKind
from dispatcher.model.text import printable

Json = dict[str, Any]
Query = Mapping[str, str | int]

TIMEOUT = 15.0
MAX_REPLY = 64 << 20
MERGE_PATCH = "application/merge-patch+json"
JSON_PATCH = "application/json-patch+json"


class ApiError(HeadroomError):
    """The API server refused a request, or (with `status` 0) did not answer it."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(printable(message))
        self.status = status


@dataclass(frozen=True, slots=True)
class Resource:
    api_version: str
    plural: str

    @classmethod
    def of(cls, kind: CustomKind) -> Self:
        return cls(f"{GROUP}/{VERSION}", kind.plural)

    def path(self, namespace: str = "", name: str = "", subresource: str = "") -> str:
        root = "/apis" if "/" in self.api_version else "/api"
        scope = namespace and f"namespaces/{namespace}"
        return "/".join(
            filter(None, (root, self.api_version, scope, self.plural, name, subresource))
        )


class Api:
    """One API server. `load` puts its address and credentials into a client's configuration."""

    def __init__(self, load: Callable[[Any], Awaitable[object]]) -> None:
        self._load = load

    @classmethod
    def from_kubeconfig(cls, path: str | None = None) -> Self:
        """By default `$KUBECONFIG`, else the pod's service account, else `~/.kube/config`."""
        path = path or os.environ.get("KUBECONFIG")

        async def load(configuration: Any) -> None:
            if not path and "KUBERNETES_SERVICE_HOST" in os.environ:
                config.load_incluster_config(configuration)
            else:
                await config.load_kube_config(
                    path, client_configuration=configuration, persist_config=False
                )

        return cls(load)

    async def __aenter__(self) -> Self:
        # Every watch holds a connection, so a limit on them would starve the last.
        self._configuration = client.Configuration()
        self._configuration.connection_pool_maxsize = 0
        try:
            await self._load(self._configuration)
            self._client = client.ApiClient(self._configuration)
        except (config.ConfigException, OSError) as error:
            raise HostError(f"cannot find the cluster: {error} Set KUBECONFIG.") from None
        except (yaml.YAMLError, TypeError, ValueError):  # Their text may quote a secret.
            raise HostError("cannot find the cluster: the kubeconfig is malformed") from None
        self._client.user_agent = "headroom"
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        query: Query | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = TIMEOUT,
    ) -> Json:
        async with self._open(method, path, body, query, headers, timeout) as response:
            return await _read(response)

    async def patch(
        self, path: str, body: object, kind: str = MERGE_PATCH, *, timeout: float = TIMEOUT
    ) -> Json:
        headers = {"Content-Type": kind}
        return await self.request("PATCH", path, body, headers=headers, timeout=timeout)

    async def watch(
        self,
        path: str,
        handle: Callable[[Json], None],
        *,
        query: Query,
        headers: Mapping[str, str] | None = None,
        timeout: float,
    ) -> None:
        """Pass on each event until the server ends the watch, which it must do by `timeout`."""
        query = {**query, "watch": "true", "allowWatchBookmarks": "true"}
        async with self._open("GET", path, None, query, headers, timeout) as response:
            async for line in response.content:
                event = json.loads(line)
                if event["type"] == "ERROR":
                    raise ApiError(event["object"]["code"], event["object"]["message"])
                handle(event)

    @asynccontextmanager
    async def _open(
        self,
        method: str,
        path: str,
        body: object,
        query: Query | None,
        headers: Mapping[str, str] | None,
        timeout: float,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        host = self._configuration.host
        try:
            request = await self._client.param_serialize(
                method,
                path,
                query_params=list((query or {}).items()),
                header_params={"Accept": "application/json", **(headers or {})},
                body=body,
                auth_settings=["BearerToken"],
            )
            limit = aiohttp.ClientTimeout(total=timeout)
            reply = await self._client.call_api(*request, _request_timeout=limit)
            async with reply.response as response:
                if response.status == HTTPStatus.UNAUTHORIZED:
                    await self._load(self._configuration)  # The token may have been rotated.
                if not response.ok:
                    raise await _refusal(response)
                yield response
        except TimeoutError:
            raise ApiError(0, f"{host} did not answer in {timeout:g} s") from None
        except (aiohttp.ClientError, OSError, config.ConfigException) as error:
            raise ApiError(0, f"cannot reach {host}: {error}") from None
        except (json.JSONDecodeError, aiohttp.http.HttpProcessingError):
            raise ApiError(0, f"the reply from {host} is not Kubernetes' JSON") from None


async def _read(response: aiohttp.ClientResponse) -> Json:
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > MAX_REPLY:  # A PoolScaler's cluster is whatever its tenant says it is.
            raise aiohttp.ClientPayloadError(f"its reply is over {MAX_REPLY >> 20} MiB")
    reply: Json = json.loads(body)
    return reply


async def _refusal(response: aiohttp.ClientResponse) -> ApiError:
    is_status = response.content_type == "application/json"
    message = (await _read(response)).get("message") if is_status else None
    return ApiError(response.status, message or f"{response.status} {response.reason}")
