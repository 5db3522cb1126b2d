"""Turns pydantic's errors into one message: the key, and what was expected there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from dispatcher.model.base import NAME_PATTERN, NestedError
from dispatcher.model.errors import InvalidError
from dispatcher.model.text import printable

KeyPath = tuple[str | int, ...]
M = TypeVar("M", bound=BaseModel)

_EXPECTED = {
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "dict_type": "keys and values",
    "enum": "{expected}",
    "finite_number": "a finite number",
    "float_parsing": "a number such as 0.5",
    "float_type": "a number",
    "greater_than": "more than {gt}",
    "greater_than_equal": "{ge} or more",
    "int_from_float": "a whole number",
    "int_parsing": "a whole number",
    "int_type": "a whole number",
    "ip_any_address": "an IP address",
    "ip_any_network": "a network with no host bits set, such as 198.51.100.0/24",
    "less_than": "less than {lt}",
    "less_than_equal": "at most {le}",
    "list_type": "a list",
    "literal_error": "{expected}",
    "model_attributes_type": "keys and values",
    "model_type": "keys and values",
    "string_pattern_mismatch": "text that matches {pattern}",
    "string_too_long": "at most {max_length} characters",
    "string_type": "text",
    "tuple_type": "a list",
}


@dataclass(frozen=True, slots=True)
class Fault:
    path: KeyPath
    message: str

    def __str__(self) -> str:
        steps = (f"[{step}]" if isinstance(step, int) else f".{step:.64}" for step in self.path)
        key = "".join(steps).removeprefix(".")
        return printable(f"{key}: {self.message}" if key else self.message)


def validate(model: type[M], data: object) -> M:
    """`model.model_validate`, but it raises InvalidError with one plain message."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise InvalidError(str(first_fault(error.errors()))) from None


def first_fault(errors: Sequence[Mapping[str, Any]], *, show_values: bool = True) -> Fault:
    """The first of pydantic's `errors`; those after it are often its echoes."""
    error = errors[0]
    kind, context = error["type"], error.get("ctx", {})
    # pydantic names the member of a union that it tried, and marks a mapping's keys, in the path.
    path = tuple(step for step in error["loc"] if not _is_schema_step(step))
    if isinstance(cause := context.get("error"), ValueError):
        return Fault(path + (cause.path if isinstance(cause, NestedError) else ()), str(cause))
    if kind == "missing":
        return Fault(path, "this key is required")
    if kind == "too_short":
        return Fault(path, f"expected at least {context['min_length']} in this list")
    if kind == "too_long":
        return Fault(path, f"expected at most {context['max_length']:,} entries")
    if kind not in _EXPECTED:
        return Fault(path, error["msg"])
    expected = _EXPECTED[kind].format_map(
        {k: str(v).removesuffix(".0") for k, v in context.items()}
    )
    if context.get("pattern") == NAME_PATTERN:
        expected = "a name of letters, digits and . _ : - that starts with a letter or digit"
    found = f", not {_describe(error['input'])}" if show_values else ""
    return Fault(path, f"expected {expected}{found}")


def _is_schema_step(step: str | int) -> bool:
    return isinstance(step, str) and (step.startswith("constrained-") or step.endswith("]"))


def _describe(value: object) -> str:
    if isinstance(value, dict):
        return "keys and values"
    if isinstance(value, list | tuple):
        return "a list"
    if value is None:
        return "an empty value"
    text = str(value)
    text = text if len(text) <= 60 else f"{text[:60]}..."
    return f"'{text}'" if isinstance(value, str) else text
