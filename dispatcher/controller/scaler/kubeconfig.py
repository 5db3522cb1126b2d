"""A tenant's kubeconfig. It may name a server and hold credentials, and do nothing else.

The client library's own loader would run its commands and read its files, so it never sees one.
"""

import base64
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Annotated, Any, Self

import aiohttp
from pydantic import ConfigDict, Field

from dispatcher.model.base import Model
from dispatcher.model.errors import HostError, InvalidError
from dispatcher.sources.document import Document
from dispatcher.sources.kubernetes.client import Api, ApiError, Json, Resource

_SECRETS = Resource("v1", "secrets")
_KEYS = ("kubeconfig", "value")  # Cluster API uses the second.
_REFUSED = {
    **dict.fromkeys(("exec", "auth-provider"), "runs a command"),
    **dict.fromkeys(
        ("tokenFile", "client-certificate", "client-key", "certificate-authority"), "reads a file"
    ),
    **dict.fromkeys(("proxy-url", "as", "username"), "is not supported"),
}


class _Part(Model):
    model_config = ConfigDict(extra="allow")


class _Cluster(_Part):
    server: Annotated[str, Field(pattern=r"^https://[\w.:\[\]-]+(/[\w./-]*)?$", max_length=512)]
    certificate_authority_data: str = ""
    tls_server_name: str | None = None
    insecure_skip_tls_verify: bool = False


class _User(_Part):
    token: Annotated[str, Field(pattern=r"^[!-~]*$")] = ""
    client_certificate_data: str = ""
    client_key_data: str = ""


class _Context(_Part):
    cluster: str
    user: str


class _Entry(_Part):
    name: str
    cluster: _Cluster | None = None
    user: _User | None = None
    context: _Context | None = None


class _File(_Part):
    current_context: str
    contexts: tuple[_Entry, ...]
    clusters: tuple[_Entry, ...]
    users: tuple[_Entry, ...]


@dataclass(frozen=True, slots=True)
class Kubeconfig:
    name: str
    cluster: _Cluster
    user: _User = field(repr=False)

    @classmethod
    async def fetch(cls, home: Api, namespace: str, secret: str) -> Self:
        name = f"Secret {secret}"
        try:
            data: Json = (await home.request("GET", _SECRETS.path(namespace, secret))).get(
                "data", {}
            )
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                raise InvalidError(f"there is no {name}") from None
            raise
        keys = [key for key in _KEYS if key in data][:1] or list(data)
        if len(keys) != 1:
            raise InvalidError(f"{name}: expected a key named kubeconfig")
        return cls.parse(name, base64.b64decode(data[keys[0]]))

    @classmethod
    def parse(cls, name: str, content: bytes) -> Self:
        document = Document(name, content, secret=True)
        file = document.validate(_File, document.parse())
        for entry in (*file.clusters, *file.users):
            for part in filter(None, (entry.cluster, entry.user)):
                for key, value in (part.model_extra or {}).items():
                    if value and key in _REFUSED:
                        raise InvalidError(f"{name}: {key} {_REFUSED[key]}; expected a token")
        context = {each.name: each.context for each in file.contexts}.get(file.current_context)
        if context:
            cluster = {each.name: each.cluster for each in file.clusters}.get(context.cluster)
            user = {each.name: each.user for each in file.users}.get(context.user)
            if cluster and user:
                return cls(name, cluster, user)
        raise InvalidError(f"{name}: expected current-context to lead to a cluster and a user")

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Api]:
        cluster, user = self.cluster, self.user

        async def load(configuration: Any) -> None:
            configuration.host = cluster.server.rstrip("/")
            configuration.ca_cert_data = _pem(cluster.certificate_authority_data) or None
            configuration.verify_ssl = not cluster.insecure_skip_tls_verify
            configuration.tls_server_name = cluster.tls_server_name
            configuration.trace_configs = [_no_redirects()]
            if user.token:
                configuration.api_key["BearerToken"] = f"Bearer {user.token}"
            if user.client_certificate_data:
                chain = "\n".join(map(_pem, (user.client_certificate_data, user.client_key_data)))
                # OpenSSL takes a key only from a file. This one is on no disk.
                descriptor = os.memfd_create("client")
                stack.callback(os.close, descriptor)
                os.write(descriptor, chain.encode())
                configuration.cert_file = f"/proc/self/fd/{descriptor}"

        async with AsyncExitStack() as stack:
            try:
                api = await stack.enter_async_context(Api(load))
            except HostError:
                message = "expected certificates and an unencrypted key as PEM, in base64"
                raise InvalidError(f"{self.name}: {message}") from None
            yield api


def _pem(data: str) -> str:
    text = base64.b64decode(data).decode("ascii")
    if "ENCRYPTED" in text:
        raise ValueError("OpenSSL would stop to ask for a password")
    return text


def _no_redirects() -> aiohttp.TraceConfig:
    """Or a tenant's server could send us to one that only we can reach."""

    async def refuse(*_: object) -> None:
        raise aiohttp.ClientError("it answered with a redirect")

    trace = aiohttp.TraceConfig()
    trace.on_request_redirect.append(refuse)
    return trace
