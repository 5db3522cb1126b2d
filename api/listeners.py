"""The sockets that the API is served on. They open first, so a mistake changes nothing."""

import contextlib
import ipaddress
import os
import socket
import ssl
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from api.client import Client
from api.tokens import Tokens
from dispatcher.model.errors import ConflictError, HostError, InvalidError


@dataclass(frozen=True, slots=True)
class Remote:
    """The admin API over TCP."""

    socket: socket.socket
    tokens: Tokens
    tls: ssl.SSLContext | None


@dataclass(frozen=True, slots=True)
class Listeners:
    admin: socket.socket
    remote: Remote | None
    metrics: socket.socket | None


@contextlib.contextmanager
def admin_socket(path: Path) -> Iterator[socket.socket]:
    """Listen where only our own user can connect."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if path.is_socket():
                if Client(path).is_answering():
                    raise ConflictError(
                        f"another daemon answers on {path}: stop it, or give this one"
                        " its own --socket, --state-dir and --pin-dir"
                    )
                path.unlink()
            # Linux gives the file the socket's own mode, so it is never open to others.
            os.fchmod(listener.fileno(), 0o600)
            listener.bind(str(path))
        except PermissionError:
            raise HostError(f"cannot listen on {path}: run this as root, with sudo") from None
        except OSError as error:
            raise HostError(f"cannot listen on {path}: {error.strerror or error}") from None
        listener.listen()
        try:
            yield listener
        finally:
            path.unlink(missing_ok=True)


def remote(address: str, tokens: Path | None, cert: Path | None, key: Path | None) -> Remote:
    if tokens is None:
        raise InvalidError("--listen needs --tokens FILE: over TCP, every request bears a token")
    known = Tokens(tokens)
    tls = _tls(cert, key) if cert else None
    listener = tcp_socket("--listen", address)
    if not tls and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        listener.close()
        raise InvalidError(f"--listen {address} is not loopback: it needs --tls-cert and --tls-key")
    return Remote(listener, known, tls)


def tcp_socket(option: str, address: str) -> socket.socket:
    """Listen on `HOST:PORT`. With no host, or `[::]`, on every address of both families."""
    host, colon, port = address.rpartition(":")
    if not (colon and port.isdecimal() and 0 < int(port) < 65536):
        raise InvalidError(f"{option}: expected HOST:PORT, such as 127.0.0.1:9180, not {address}")
    host = host.strip("[]")
    try:
        if host in ("", "::") and socket.has_dualstack_ipv6():
            return socket.create_server(
                ("", int(port)), family=socket.AF_INET6, dualstack_ipv6=True
            )
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, int(port)), family=family)
    except (OSError, TypeError) as error:
        reason = getattr(error, "strerror", error)
        raise HostError(f"{option}: cannot listen on {address}: {reason}") from None


def _tls(cert: Path, key: Path | None) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # An empty password, or OpenSSL would stop to ask for one.
        context.load_cert_chain(cert, key, password="")
    except OSError as error:
        raise InvalidError(
            f"--tls-cert {cert} and --tls-key {key or cert}: expected a PEM certificate"
            f" and its unencrypted key: {error.strerror}"
        ) from None
    return context
