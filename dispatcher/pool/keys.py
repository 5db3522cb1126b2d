"""The pool's keys. To change one with no outage, see docs/pool.md."""

import hmac
from pathlib import Path

from dispatcher.model.errors import InvalidError

SIGNATURE_SIZE = 32
_SHORTEST = 16
_LARGEST_FILE = 4096


class Keys:
    """The first signs, and any is accepted."""

    def __init__(self) -> None:
        self._keys: list[bytes] = []

    def __bool__(self) -> bool:
        return bool(self._keys)

    def load(self, path: Path | None) -> bool:
        """Whether they have changed. If the file is bad, this raises and the old ones stay."""
        former, self._keys = self._keys, _read(path) if path else []
        return former != self._keys

    def signatures(self, message: bytes) -> list[bytes]:
        return [hmac.digest(key, message, "sha256") for key in self._keys]

    def sign(self, message: bytes) -> bytes:
        return hmac.digest(self._keys[0], message, "sha256")

    def verify(self, message: bytes, signature: bytes) -> bool:
        return any(hmac.compare_digest(each, signature) for each in self.signatures(message))


def _read(path: Path) -> list[bytes]:
    def refusal(fault: str) -> InvalidError:
        return InvalidError(f"pool.keyFile {path} {fault}: make one with `openssl rand -base64 32`")

    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise refusal(f"cannot be read ({error.strerror})") from None
    except UnicodeError:
        raise refusal("is not UTF-8 text") from None
    keys = [line.strip().encode() for line in text.splitlines() if line.strip()]
    if len(text) > _LARGEST_FILE:
        raise refusal(f"is longer than {_LARGEST_FILE:,} characters")
    if not keys or min(map(len, keys)) < _SHORTEST:
        raise refusal(f"must hold keys of {_SHORTEST} characters or more, one a line")
    return keys
