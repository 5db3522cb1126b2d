"""A JSON file in the state directory that survives a power cut, a full disk and a downgrade."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from dispatcher.model.errors import HostError


class StateFile:
    """Holds `{"version": N, "data": {...}}`. Its methods block, and expect one caller at a time."""

    def __init__(self, path: Path, version: int) -> None:
        self.path = path
        self.version = version
        self.problem: str | None = None
        """What went wrong when the file was loaded, for an operator."""
        self.refused = False
        """The file may be sound, but we cannot read it. So it is never overwritten."""

    def load(self) -> dict[str, Any] | None:
        """The saved data; None if there is none, or none that can be used."""
        self.problem, self.refused = None, False
        try:
            stored = json.loads(self.path.read_bytes())
        except FileNotFoundError:
            return None
        except OSError as error:
            self._refuse(f"cannot be read: {error.strerror}")
            return None
        except (ValueError, RecursionError):
            stored = None
        match stored:
            case {"version": int(version)} if version > self.version:
                self._refuse(
                    f"has format {version}, and this release reads {self.version}:"
                    " upgrade Headroom, or move the file away"
                )
            case {"version": int(), "data": dict(data)}:
                return data
            case _:
                self.set_aside("is corrupt")
        return None

    def save(self, data: dict[str, Any]) -> None:
        """Replace the file, durably. If that fails, the old one is intact."""
        self._check_writable()
        content = json.dumps({"version": self.version, "data": data}).encode()
        draft = self.path.with_name(f".{self.path.name}.new")
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.path)
            self._sync_directory()
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            raise HostError(f"cannot write {self.path}: {error.strerror}") from None

    def delete(self) -> None:
        self._check_writable()
        try:
            self.path.unlink(missing_ok=True)
            self._sync_directory()
        except OSError as error:
            raise HostError(f"cannot remove {self.path}: {error.strerror}") from None

    def set_aside(self, why: str) -> None:
        """Keep a file that makes no sense out of the way, for an operator to look at."""
        aside = self.path.with_name(f"{self.path.name}.corrupt")
        self.problem = f"{self.path} {why}"
        with contextlib.suppress(OSError):
            self.path.replace(aside)
            self.problem += f"; it was set aside as {aside.name}"

    def _refuse(self, why: str) -> None:
        self.problem, self.refused = f"{self.path} {why}", True

    def _check_writable(self) -> None:
        if self.refused:
            raise HostError(self.problem)

    def _sync_directory(self) -> None:
        directory = os.open(self.path.parent, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)
