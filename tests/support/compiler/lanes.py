"""Finds the loops in Ascend's final IR that go over a block one lane at a time."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class LaneLoop:
    lanes: int
    depth: int  # loops around it; the outermost strides over the work
    touches_memory: bool  # a gather or scatter, which cannot be anything but scalar
    operations: tuple


def lane_loops(hivm):
    lines = hivm.splitlines()
    found, open_loops = [], []
    for number, line in enumerate(lines):
        indent = len(line) - len(line.lstrip())
        open_loops = [outer for outer in open_loops if outer < indent]
        if not re.search(r"scf\.(for|while)|\} do \{", line):
            continue
        # The compiler's own loops count in `index`; a kernel's count in i32.
        if match := re.search(r"scf\.for \S+ = %c0\S* to %c(\d+)\S* step %c1(_\d+)? \{", line):
            end = next(n for n in range(number + 1, len(lines)) if lines[n][indent] == "}")
            body = "\n".join(lines[number + 1 : end])
            operations = tuple(sorted(set(re.findall(r"arith\.(\w+)|hivm\.hir\.(v\w+)", body))))
            operations = tuple(a or b for a, b in operations)
            found.append(LaneLoop(int(match[1]), len(open_loops), "<gm>" in body, operations))
        open_loops.append(indent)
    return found
