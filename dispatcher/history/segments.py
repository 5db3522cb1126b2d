"""A stream of lines on disk, whose oldest files make way for the newest."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

SEGMENT_BYTES = 1 << 20
TOTAL_BYTES = 128 << 20
_SUFFIX = ".v1.jsonl"  # The format's version. Files of another are left alone.
_NAME = re.compile(rf"(\d{{15}}){re.escape(_SUFFIX)}")
_LONGEST_READ = 16 << 20  # more than we ever write


class Segment(NamedTuple):
    start: int
    """The position of its first byte in the stream, which is also its name."""
    size: int
    path: Path

    @property
    def end(self) -> int:
        return self.start + self.size


class Segments:
    """Its methods block and raise OSError. It remembers nothing, so anyone may remove files."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def append(self, lines: bytes) -> None:
        """All or nothing. There is no fsync: the kernel then gathers many into one flash write."""
        for directory in (self.directory.parent, self.directory):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        segments = self._list()
        last = segments[-1] if segments else self._new(0)
        if last.size >= SEGMENT_BYTES or not _ends_a_line(last):
            last = self._new(last.end)
        excess = sum(each.size for each in segments) + len(lines) - TOTAL_BYTES
        for oldest in segments:
            if excess <= 0 or oldest == last:
                break
            oldest.path.unlink()
            excess -= oldest.size
        try:
            with last.path.open("ab") as file:
                file.write(lines)
        except OSError:
            if last.path.exists():
                os.truncate(last.path, last.size)
            raise

    def backwards(self, unwritten: bytes, before: int | None) -> Iterator[tuple[int, bytes]]:
        """Pieces of the stream with their positions, newest first. `unwritten` is its tail."""
        segments = self._list()
        end = segments[-1].end if segments else 0
        before = end + len(unwritten) if before is None else before
        yield end, unwritten[: max(before - end, 0)]
        for segment in reversed(segments):
            if segment.start < before:
                with segment.path.open("rb") as file:
                    yield segment.start, file.read(min(before - segment.start, _LONGEST_READ))

    def _list(self) -> list[Segment]:
        return sorted(
            Segment(int(match[1]), path.stat().st_size, path)
            for path in self.directory.glob(f"*{_SUFFIX}")
            if (match := _NAME.fullmatch(path.name))
        )

    def _new(self, start: int) -> Segment:
        return Segment(start, 0, self.directory / f"{start:015}{_SUFFIX}")


def _ends_a_line(segment: Segment) -> bool:
    """A power cut may leave half of one."""
    if not segment.size:
        return True
    with segment.path.open("rb") as file:
        file.seek(segment.size - 1)
        return file.read(1) == b"\n"
