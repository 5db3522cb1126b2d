"""Runs the compiler script, and prints each program with the loops that Linux 5.10 would refuse.

Its verifier allows a cycle only if a jump instruction closes it (`push_insn` in verifier.c),
and clang sometimes lays a loop out so that a plain instruction does.
"""

import os
import runpy
import struct
import sys

import bcc

JUMP_CLASSES, GOTO, CALL, EXIT = (5, 6), 0, 8, 9


def refused_edges(code):
    instructions, on_path = list(struct.iter_unpack("<BxhI", code)), {}

    def walk(at):
        opcode, offset, _ = instructions[at]
        kind = opcode >> 4 if opcode & 7 in JUMP_CLASSES else CALL
        steps = {CALL: [0], GOTO: [offset], EXIT: []}.get(kind, [0, offset])
        on_path[at] = True
        for following in (at + 1 + step for step in steps):
            if following not in on_path:
                yield from walk(following)
            elif on_path[following] and kind == CALL:
                yield at
        on_path[at] = False

    return walk(0)


def load_and_inspect(module, name, *arguments, load=bcc.BPF.load_func, **options):
    line = " ".join([name, *map(str, refused_edges(module.dump_func(name)))])
    os.write(1, f"{line}\n".encode())  # in one piece: the units load side by side
    return load(module, name, *arguments, **options)


if __name__ == "__main__":
    sys.setrecursionlimit(20_000)
    bcc.BPF.load_func = load_and_inspect
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
