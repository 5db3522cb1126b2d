"""Events as lines of JSON, and finding them again. Only the lines that match are parsed."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from pydantic import ValidationError

from dispatcher.model.history import Event, HistoryPage
from dispatcher.model.service import Address

_ENCODER = json.JSONEncoder(separators=(",", ":"))


def encode(time: datetime, **fields: Any) -> bytes:
    """The time comes first and has one width, so that lines compare as their times do."""
    stamp = time.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    known = {key: value for key, value in fields.items() if value is not None}
    return _ENCODER.encode({"time": stamp} | known).encode() + b"\n"


@dataclass(frozen=True, slots=True)
class Search:
    service: str | None = None
    client: Address | None = None
    since: datetime | None = None
    until: datetime | None = None
    cursor: int | None = None
    limit: int = 100

    def page(self, pieces: Iterable[tuple[int, bytes]]) -> HistoryPage:
        """From `Segments.backwards`."""
        events: list[Event] = []
        damaged, following = 0, None
        for end, line in self._matches(pieces):
            if len(events) + damaged == self.limit:
                following = end
                break
            try:
                events.append(Event.model_validate_json(line))
            except ValidationError:
                damaged += 1
        gaps = (f"damaged lines were skipped: {damaged:,}",) if damaged else ()
        return HistoryPage(events=tuple(events), next=following, gaps=gaps)

    def _matches(self, pieces: Iterable[tuple[int, bytes]]) -> Iterator[tuple[int, bytes]]:
        """Lines, newest first, each with the position of its end."""
        fields = {"client": self.client, "service": self.service}
        marks = [_mark(key, str(value)) for key, value in fields.items() if value]
        since, until = (encode(each)[:-2] if each else None for each in (self.since, self.until))
        for start, text in pieces:
            end = len(text)
            while end and (found := text.rfind(marks[0], 0, end) if marks else end - 1) >= 0:
                begin = text.rfind(b"\n", 0, found) + 1
                end = text.find(b"\n", found, end) + 1 or end
                line = text[begin:end]
                # A stepped clock leaves times out of order, so an early one ends nothing.
                is_timely = not (since and line < since) and not (until and line >= until)
                if is_timely and all(mark in line for mark in marks):
                    yield start + end, line
                end = begin


def _mark(key: str, value: str) -> bytes:
    """Within a value, JSON would have escaped these quotes."""
    return _ENCODER.encode({key: value})[1:-1].encode()
