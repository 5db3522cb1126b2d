"""The base class and the scalar types that every schema shares."""

import difflib
import functools
import re
from collections.abc import Hashable, Iterable
from enum import StrEnum
from typing import Annotated, NamedTuple, Self, get_args, get_origin

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)
from pydantic.alias_generators import to_camel

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._:-]*$"
_LONGEST = 65536
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_SPAN = re.compile(r"(\d+(?:\.\d+)?) ?(ms|s|m|h|d)")


class NestedError(ValueError):
    """A validator's complaint about something further down, at `path`."""

    def __init__(self, message: str, *path: str | int) -> None:
        super().__init__(message)
        self.path = path


class Frozen(BaseModel):
    """Frozen, camelCase on the wire, and strict about unknown keys."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        defer_build=True,
    )


class Model(Frozen):
    """What people write, as opposed to what the daemon reports."""

    @model_validator(mode="before")
    @classmethod
    def _read_as_typed(cls, data: object) -> object:
        """Take keys in any letter case, null for a default, and one value for a list of one."""
        if not isinstance(data, dict):
            return data
        keys = _keys_of(cls)
        clean: dict[str, object] = {}
        for typed, value in data.items():
            key = keys.get(typed) or keys.get(fold(typed))
            if key is None:
                if cls.model_config["extra"] == "forbid":
                    raise NestedError(_unknown(typed, (key.name for key in keys.values())), typed)
                clean[typed] = value
            elif key.name in clean:
                raise NestedError(f"{key.name} is given twice", typed)
            elif isinstance(value, list | dict) and len(value) > key.longest:
                # pydantic would first gather an error for each entry.
                raise NestedError(f"expected at most {key.longest:,} entries", typed)
            elif value is not None or key.keeps_null:
                lone = key.is_list and isinstance(value, str | int)
                clean[key.name] = (value,) if lone else value
        return clean


class _Key(NamedTuple):
    name: str
    is_list: bool
    keeps_null: bool
    longest: int


@functools.cache
def _keys_of(model: type[Model]) -> dict[str, _Key]:
    keys: dict[str, _Key] = {}
    for name, field in model.model_fields.items():
        kind, alias = field.annotation, field.validation_alias
        aliases = [str(a) for a in alias.choices] if isinstance(alias, AliasChoices) else [alias]
        spellings = [*(each for each in aliases if isinstance(each, str)), name]
        lengths = [rule.max_length for rule in field.metadata if hasattr(rule, "max_length")]
        is_list, keeps_null = get_origin(kind) is tuple, type(None) in get_args(kind)
        key = _Key(spellings[0], is_list, keeps_null, min(lengths, default=_LONGEST))
        keys |= dict.fromkeys([*spellings, *map(fold, spellings)], key)
    return keys


def refuse_repeats(values: Iterable[Hashable], key: str, *inner: str) -> None:
    """Complain at `key[index].inner` of the first value that has come before."""
    seen = set()
    for index, value in enumerate(values):
        if value in seen:
            raise NestedError(f"{value} is listed twice", key, index, *inner)
        seen.add(value)


def fold(key: object) -> str:
    """What `targetPort`, `TargetPort` and `target_port` have in common."""
    return str(key).lower().replace("_", "").replace("-", "").strip()


def _unknown(typed: object, names: Iterable[str]) -> str:
    known = list(dict.fromkeys(names))
    if close := difflib.get_close_matches(str(typed)[:64], known, n=1):
        return f"unknown key; did you mean {close[0]}?"
    return f"unknown key; expected one of {', '.join(known)}"


class Choice(StrEnum):
    """One of a few words, in any letter case."""

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        return next((word for word in cls if word.lower() == str(value).strip().lower()), None)


def parse_duration(value: object) -> object:
    """Turn `1m30s` into seconds. A bare number is seconds already."""
    if not isinstance(value, str) or re.fullmatch(r"[\d.]+", value):
        return value
    text = value.strip().lower()
    if not 0 < len(text) <= 64 or _SPAN.sub("", text).strip():
        raise ValueError("expected a duration such as 500ms, 30s or 10m")
    return sum(float(amount) * _SECONDS[unit] for amount, unit in _SPAN.findall(text))


def _is_url_path(path: str) -> str:
    if not re.fullmatch(r"/[!-~]*", path):
        raise ValueError("expected a path such as /healthz, with spaces and the like %-encoded")
    return path


def _is_number_or_name(port: int | str) -> int | str:
    if isinstance(port, str) and not any(map(str.isalpha, port)):
        raise ValueError(f"expected a port from 1 to 65535 or a port's name, not {port}")
    return port


Duration = Annotated[
    float,
    BeforeValidator(parse_duration, json_schema_input_type=float | str),
    Field(ge=0, le=7 * 86400),
]
Fraction = Annotated[float, Field(ge=0, le=1)]
Name = Annotated[str, Field(pattern=NAME_PATTERN, max_length=253)]
PortNumber = Annotated[int, Field(ge=1, le=65535)]
PortOrName = Annotated[
    PortNumber | Name, Field(union_mode="left_to_right"), AfterValidator(_is_number_or_name)
]
UrlPath = Annotated[str, Field(max_length=1024), AfterValidator(_is_url_path)]
