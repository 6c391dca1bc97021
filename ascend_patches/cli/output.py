"""What a subcommand returns, and its tables."""

import os
import shutil
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Report:
    data: dict[str, Any]
    text: str
    ok: bool = True
    is_checked: bool = True  # if not, the work was cut short, and the exit code is 2


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Align columns. On a terminal, the last one wraps under itself."""
    lines = [header, *(["-" if cell is None else str(cell) for cell in row] for row in rows)]
    widths = [max(len(line[column]) for line in lines) + 2 for column in range(len(header) - 1)]
    room = max(shutil.get_terminal_size().columns - sum(widths), 30)
    text = []
    for *cells, last in lines:
        wrapped = textwrap.wrap(last, room) if os.isatty(1) else [last]
        start = "".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True))
        text.append((start + f"\n{' ' * sum(widths)}".join(wrapped)).rstrip())
    return "\n".join(text)
