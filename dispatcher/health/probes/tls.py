"""Certificates for the checks that use TLS, read again whenever their files change."""

import ssl
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from dispatcher.health.probes import ProbeError
from dispatcher.model.health import TlsFiles

_MAX_FILE = 1 << 20


@dataclass(frozen=True, slots=True, repr=False)
class Credentials:
    context: ssl.SSLContext
    ca: bytes | None
    cert: bytes | None
    key: bytes | None


def credentials(files: TlsFiles | None) -> Credentials:
    return _store(files or TlsFiles()).current()


@dataclass(slots=True)
class _Store:
    files: TlsFiles
    good: Credentials | None = None
    versions: list[tuple[int, int, int]] = field(default_factory=list)

    def current(self) -> Credentials:
        paths = (self.files.ca, self.files.cert, self.files.key)
        try:
            versions = [_version(path) for path in paths if path]
            if self.good is None or versions != self.versions:
                pems = [path.read_bytes() if path else None for path in paths]
                self.good, self.versions = Credentials(_context(self.files), *pems), versions
        except OSError as error:
            # Halfway through a rotation a file is missing, or the key is not the certificate's.
            if self.good is None:
                raise ProbeError(f"cannot use tlsFiles: {error}") from None
        return self.good


_store = lru_cache(maxsize=4096)(_Store)


def _version(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    if not path.is_file() or status.st_size > _MAX_FILE:
        raise OSError(f"{path} is not a plain file of at most 1 MiB")
    return status.st_ino, status.st_ctime_ns, status.st_size


def _context(files: TlsFiles) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if files.ca:
        context.load_verify_locations(files.ca)
    else:
        # As for the kubelet: no public authority signs for a pod's address.
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    if files.cert:
        # With no password at all, OpenSSL would prompt for one.
        context.load_cert_chain(files.cert, files.key, password="")
    return context
