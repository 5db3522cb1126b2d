"""What can be known of older verifiers without booting one, as scripts/test-kernel does."""

import asyncio
import contextlib
from pathlib import Path

from dispatcher.datapath import build, compiler


def test_every_loop_is_closed_by_a_jump(lab, monkeypatch):
    lines = []

    async def inspect(staging, sources, constants):
        script = [build.BCC_PYTHON, "-I", Path(__file__).with_name("loops.py")]
        arguments = [compiler.__file__, sources, staging, *constants]
        lines.extend(lab.run(script + arguments, timeout=600).stdout.splitlines())

    monkeypatch.setattr(build, "compile_into", inspect)
    with contextlib.closing(build.PinDirectory(lab.bpffs)) as pins:
        asyncio.run(pins.stage(262144, sockets=True))
    assert len(lines) > 10
    assert [line for line in lines if len(line.split()) > 2] == []
