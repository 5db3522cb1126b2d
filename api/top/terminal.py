"""Runs `top` in a terminal: keys in, screens out."""

import contextlib
import os
import re
import select
import sys
import termios
import time
import tty
from collections.abc import Iterator

from rich.console import Console
from rich.live import Live

from api.top.draw import draw
from api.top.view import View

_KEY = re.compile(r"\x1b[\[O]([\d;]*[A-Za-z~])|(.)", re.DOTALL)
_SEQUENCES = {"A": "up", "B": "down", "C": "right", "D": "left", "5~": "previous", "6~": "next"}
_SEQUENCES |= {"H": "home", "1~": "home", "F": "end", "4~": "end", "Z": "tab"}
_CONTROLS = {"\t": "tab", "\n": "enter", "\x1b": "escape", "\x7f": "backspace", "\b": "backspace"}
_RESIZE_POLL = 0.2


def show(view: View, *, interval: float) -> None:
    console = Console(highlight=False)
    view.service.height = console.height // 3
    if not (console.is_terminal and sys.stdin.isatty()):
        view.poll()
        console.print(draw(view, *console.size))
        return
    with _unbuffered(), Live(console=console, screen=True, auto_refresh=False) as live:
        due = 0.0
        while True:
            if time.monotonic() >= due:
                view.poll()
                due = time.monotonic() + interval
            size, keys = console.size, list[str]()
            live.update(draw(view, *size), refresh=True)
            while not keys and console.size == size and (left := due - time.monotonic()) > 0:
                keys = _read_keys(min(left, _RESIZE_POLL))
            for key in keys:
                if key == "closed" or (key == "q" and not view.typing):
                    return
                view.press(key)


def _read_keys(timeout: float) -> list[str]:
    if not select.select([sys.stdin], [], [], timeout)[0]:
        return []
    typed = os.read(sys.stdin.fileno(), 1024).decode(errors="ignore")
    keys = (
        _SEQUENCES.get(sequence, "") if sequence else _CONTROLS.get(plain, plain)
        for sequence, plain in _KEY.findall(typed)
    )
    return list(keys) if typed else ["closed"]


@contextlib.contextmanager
def _unbuffered() -> Iterator[None]:
    before = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, before)
