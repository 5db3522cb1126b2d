"""The pool's keys. To change one with no outage, see docs/pool.md."""

import hmac
from pathlib import Path

from dispatcher.model.errors import InvalidError

SIGNATURE_SIZE = 32
_SHORTEST = 16
_LARGEST_FILE = 4096


class Keys:
    """The first signs, and any is accepted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._keys = self._read()

    def reload(self) -> bool:
        """Whether they have changed. If the file is bad, this raises and the old ones stay."""
        former, self._keys = self._keys, self._read()
        return former != self._keys

    def signatures(self, message: bytes) -> list[bytes]:
        return [hmac.digest(key, message, "sha256") for key in self._keys]

    def sign(self, message: bytes) -> bytes:
        return hmac.digest(self._keys[0], message, "sha256")

    def verify(self, message: bytes, signature: bytes) -> bool:
        return any(hmac.compare_digest(each, signature) for each in self.signatures(message))

    def _read(self) -> list[bytes]:
        try:
            with self.path.open(encoding="utf-8-sig") as file:
                text = file.read(_LARGEST_FILE + 1)
        except (OSError, UnicodeError) as error:
            why = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
            raise InvalidError(self._advice(f"cannot be read ({why})")) from None
        keys = [line.strip().encode() for line in text.splitlines() if line.strip()]
        if not keys or len(text) > _LARGEST_FILE or min(map(len, keys)) < _SHORTEST:
            raise InvalidError(
                self._advice(f"must hold keys of {_SHORTEST} characters or more, one a line")
            )
        return keys

    def _advice(self, fault: str) -> str:
        return f"pool.keyFile {self.path} {fault}: make one with `openssl rand -base64 32`"
