"""Reads a YAML or JSON file into a model, and names the line of what is wrong.

Every scalar stays text until the model says what it is. YAML's own guesses are traps: `010` is 8,
`1:2:3:4:5:6:7:8` is a number in base 60, the label `no` is false and the version `1.10` is 1.1.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import yaml
from pydantic import ValidationError

from dispatcher.model.base import fold
from dispatcher.model.errors import InvalidError
from dispatcher.model.faults import Fault, KeyPath, M, first_fault
from dispatcher.model.text import printable

MAX_BYTES = 16 << 20
MAX_DEPTH = 32
MAX_VALUES = 1_000_000
"""With every alias written out. A long text counts as several."""

_NULLS = frozenset(("", "~", "null", "Null", "NULL"))
_HINTS = {
    b"\t": "indent with spaces, not tabs",
    "\N{NO-BREAK SPACE}".encode(): "replace the no-break space on this line with a plain one",
    b"```": "remove the Markdown fence",
    b"// ": "a comment starts with #",
}


class Document:
    """Errors in a `secret` document give the line, and quote nothing that might be the secret."""

    def __init__(self, name: str, content: bytes, *, secret: bool = False) -> None:
        self._secret = secret
        self._name = printable(name)
        self._content = content
        if len(content) > MAX_BYTES:
            raise InvalidError(f"{self._name}: larger than the limit of {MAX_BYTES >> 20} MiB")

    @classmethod
    def read(cls, path: Path, *, secret: bool = False) -> "Document":
        with open_document(path) as file:
            return cls(str(path), file.read(MAX_BYTES + 1), secret=secret)

    def parse(self) -> Any:
        """The content as dicts, lists, text and None."""
        try:
            return _Builder(self._content).document()
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            began = error.context_mark.line + 1 if error.context_mark else line
            context = f", {error.context} from line {began}" if began != line else ""
            text = b"".join(self._content.splitlines()[line - 1 : line])
            hint = next((f"; {advice}" for sign, advice in _HINTS.items() if sign in text), "")
            problem = "not valid YAML" if self._secret else error.problem
            message = printable(f"{problem}{context}{hint}")
            raise InvalidError(f"{self._name}:{line}: {message}") from None
        except yaml.reader.ReaderError as error:
            line = self._content.count(b"\n", 0, error.position) + 1
            message = f"{error.reason}; expected text encoded as UTF-8"
            raise InvalidError(f"{self._name}:{line}: {message}") from None

    def validate(self, model: type[M], data: object) -> M:
        try:
            return model.model_validate(data)
        except ValidationError as error:
            fault = first_fault(error.errors(include_url=False), show_values=not self._secret)
        line, path = self._locate(fault.path)
        if self._secret and fault.message.startswith("unknown key"):
            path = path[:-1]
        raise InvalidError(f"{self._name}:{line}: {Fault(path, fault.message)}")

    def _locate(self, path: KeyPath) -> tuple[int, KeyPath]:
        """The line of `path` or of its nearest parent, and `path` as the file spells it."""
        events = _events(self._content)
        event: Any = next(each for each in events if isinstance(each, yaml.NodeEvent))
        line, spelled = event.start_mark.line, list[str | int]()
        for depth, step in enumerate(path):
            if isinstance(step, int) and isinstance(event, yaml.ScalarEvent):
                continue  # One value stood for a list of one.
            children = _children(event, events)
            found = next((child for child in children if _is_step(child[0], step)), None)
            if found is None:
                return line + 1, (*spelled, *path[depth:])
            key, line, event = found
            spelled.append(key)
        return line + 1, tuple(spelled)


@contextmanager
def open_document(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise InvalidError(printable(f"{path}: {error.strerror}")) from None


def stamp(path: Path) -> tuple[int, ...] | None:
    """Differs after each change to what `path` leads to."""
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_ctime_ns


def _events(content: bytes) -> Iterator[Any]:
    return iter(yaml.CSafeLoader(content).get_event, None)


def _children(parent: Any, events: Iterator[Any]) -> Iterator[tuple[str | int, int, Any]]:
    """The key, line and first event of each child. Asking for the next skips the rest of one."""
    if not isinstance(parent, yaml.CollectionStartEvent):
        return
    for index, event in enumerate(events):
        if isinstance(event, yaml.CollectionEndEvent):
            return
        keyed = isinstance(parent, yaml.MappingStartEvent)
        first = next(events) if keyed else event
        yield event.value if keyed else index, event.start_mark.line, first
        for _ in _children(first, events):
            pass


def _is_step(key: str | int, step: str | int) -> bool:
    return key == step or fold(step) in (fold(key), f"{fold(key)}es")  # address, addresses


class _Builder:
    """Builds values from libyaml's events: PyYAML's composer has no limits, and is slower."""

    def __init__(self, content: bytes) -> None:
        self._events = _events(content)
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        self._count = 0

    def document(self) -> Any:
        root = None
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                first = next(self._events)
                value = self._value(first, 0)
                if value is not None and root is not None:
                    raise _refusal(first, "expected one YAML document, and this is a second")
                root = root if value is None else value
        return root

    def _value(self, event: Any, depth: int) -> Any:
        kind = type(event)
        if kind is yaml.AliasEvent:
            if event.anchor not in self._anchors:
                raise _refusal(event, f"no anchor &{event.anchor} is complete before this alias")
            value, size, height = self._anchors[event.anchor]
            self._spend(event, size, depth + height)
            return value
        if event.tag and event.tag != "tag:yaml.org,2002:str":
            raise _refusal(event, f"expected a plain value, not the tag {event.tag}")
        before = self._count
        if kind is yaml.ScalarEvent:
            self._spend(event, 1 + len(event.value) // 64, depth)
            value = None if event.value in _NULLS and event.implicit[0] else event.value
        else:
            self._spend(event, 1, depth)
            value = (self._mapping if kind is yaml.MappingStartEvent else self._sequence)(depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = (value, self._count - before, _height(value))
        return value

    def _spend(self, event: Any, size: int, depth: int) -> None:
        self._count += size
        if self._count > MAX_VALUES:
            raise _refusal(event, f"more than {MAX_VALUES:,} values, with aliases written out")
        if depth > MAX_DEPTH:
            raise _refusal(event, f"nested more than {MAX_DEPTH} deep")

    def _sequence(self, depth: int) -> list[Any]:
        items = []
        for event in self._events:
            if type(event) is yaml.SequenceEndEvent:
                break
            items.append(self._value(event, depth))
        return items

    def _mapping(self, depth: int) -> dict[str, Any]:
        pairs: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for event in self._events:
            if type(event) is yaml.MappingEndEvent:
                break
            if type(event) is not yaml.ScalarEvent or len(event.value) > 1024:
                raise _refusal(event, "expected a key")
            self._count += len(event.value) // 64
            key, value = event.value, self._value(next(self._events), depth)
            if key == "<<":
                for other in value if isinstance(value, list) else [value]:
                    if not isinstance(other, dict):
                        raise _refusal(event, "<< expects keys and values to merge")
                    merged = other | merged
            elif key in pairs:
                raise _refusal(event, f"{key:.64} is given twice")
            else:
                pairs[key] = value
        return merged | pairs if merged else pairs


def _height(value: object) -> int:
    if isinstance(value, dict | list):
        children = value.values() if isinstance(value, dict) else value
        return 1 + max(map(_height, children), default=0)
    return 0


def _refusal(event: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
