"""Who may call the API over TCP, and what each may do."""

import hashlib
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, SecretStr, field_validator, model_validator

from dispatcher.model.base import Choice, Model, Name, NestedError, refuse_repeats
from dispatcher.model.errors import InvalidError
from dispatcher.sources.document import Document, stamp

log = logging.getLogger(__name__)

_HEADROOM = re.compile(r"/v1/services/[^/]+/headroom")


class Role(Choice):
    ADMIN = "admin"
    READ_ONLY = "readOnly"
    PLACEMENTS = "placements"
    HEADROOM = "headroom"


@dataclass(frozen=True, slots=True)
class Caller:
    name: str
    role: Role
    service: str | None = None

    def may(self, method: str, path: str) -> bool:
        if self.role is Role.PLACEMENTS:
            return (method, path) == ("POST", f"/v1/services/{self.service}/placements")
        if self.role is Role.HEADROOM:
            return method == "GET" and _HEADROOM.fullmatch(path) is not None
        return self.role is Role.ADMIN or method in ("GET", "HEAD")


class _Token(Model):
    name: Name
    token: SecretStr
    role: Role
    service: Name | None = None

    @field_validator("token")
    @classmethod
    def _is_hard_to_guess(cls, token: SecretStr) -> SecretStr:
        text = token.get_secret_value()
        if not 16 <= len(text) <= 512 or not all("!" <= each <= "~" for each in text):
            raise ValueError(
                "expected 16 to 512 ASCII characters with no spaces; try `openssl rand -hex 32`"
            )
        return token

    @model_validator(mode="after")
    def _service_goes_with_placements(self) -> Self:
        if (self.role is Role.PLACEMENTS) != (self.service is not None):
            raise NestedError("the placements role needs a Service, and no other does", "service")
        return self


class _TokenFile(Model):
    tokens: Annotated[tuple[_Token, ...], Field(max_length=4096)]

    @model_validator(mode="after")
    def _all_differ(self) -> Self:
        refuse_repeats((each.name for each in self.tokens), "tokens", "name")
        refuse_repeats((each.token for each in self.tokens), "tokens", "token")
        return self


class Tokens:
    """A file of tokens. An edit holds from the next request, so tokens rotate with no restart."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamp = stamp(path)
        self._callers = self._read()

    def identify(self, token: bytes) -> Caller | None:
        if (now := stamp(self._path)) != self._stamp:
            self._stamp = now
            try:
                self._callers = self._read()
            except InvalidError as error:
                log.error("%s; the tokens that were read last still hold", error)
        return self._callers.get(_digest(token))

    def _read(self) -> dict[bytes, Caller]:
        document = Document.read(self._path, secret=True)
        return {
            _digest(each.token.get_secret_value().encode()): Caller(
                f"token {each.name}", each.role, each.service
            )
            for each in document.validate(_TokenFile, document.parse()).tokens
        }


def _digest(token: bytes) -> bytes:
    """Looking up a digest takes a time that says nothing of the token."""
    return hashlib.sha256(token).digest()
