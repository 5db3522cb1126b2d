"""The base class and the scalar types that every schema shares."""

import re
from enum import StrEnum
from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.alias_generators import to_camel

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_SPAN = re.compile(r"(\d+(?:\.\d+)?) ?(ms|s|m|h|d)")


class Model(BaseModel):
    """Frozen, camelCase on the wire, and strict about unknown keys."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )


class Choice(StrEnum):
    """One of a few words, in any letter case."""

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        return next((word for word in cls if word.lower() == str(value).lower()), None)


def parse_duration(value: object) -> object:
    """Turn `1m30s` into seconds. A bare number is seconds already."""
    if not isinstance(value, str) or re.fullmatch(r"[\d.]+", value):
        return value
    text = value.strip().lower()
    if not text or _SPAN.sub("", text).strip():
        raise ValueError("expected a duration such as 500ms, 30s or 10m")
    return sum(float(amount) * _SECONDS[unit] for amount, unit in _SPAN.findall(text))


Duration = Annotated[float, BeforeValidator(parse_duration), Field(ge=0, le=7 * 86400)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._:-]*$", max_length=253)]
PortNumber = Annotated[int, Field(ge=1, le=65535)]
