"""Pieces of plain-text reports: safe names, tables, bars and a small chart."""

import shutil
import textwrap
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

from liverange.jobs.devices import Budget
from liverange.support.units import format_size

_BLOCKS = " ▁▂▃▄▅▆▇█"
_UNSAFE = ("Cc", "Cf", "Cs", "Zl", "Zp")


def page_width() -> int:
    return min(max(shutil.get_terminal_size((100, 24)).columns, 60), 100)


def printable(text: str) -> str:
    """Text from a model, with whatever a terminal would act on spelled out."""
    if text.isprintable():
        return text
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in _UNSAFE else c for c in text)


def shortened(text: str, width: int) -> str:
    """Names differ at their ends, so the middle goes."""
    text = printable(text)
    head = (width - 1) // 3
    return text if len(text) <= width else f"{text[:head]}…{text[head + 1 - width :]}"


def paragraph(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(
        printable(text),
        page_width(),
        initial_indent=indent,
        subsequent_indent=" " * len(indent) or "  ",
        break_on_hyphens=False,
    )


def cells_of(text: str) -> int:
    """How many columns of a terminal the text takes."""
    if text.isascii():
        return len(text)
    return sum(
        1 + (unicodedata.east_asian_width(c) in "WF") - bool(unicodedata.combining(c)) for c in text
    )


def table(rows: Iterable[Sequence[object]], align: str) -> list[str]:
    """Indented lines with a column for each `<` or `>` in `align`."""
    texts = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(cells_of, column)) for column in zip(*texts)]
    lines = []
    for row in texts:
        pads = [" " * (width - cells_of(text)) for text, width in zip(row, widths)]
        cells = (t + pad if side == "<" else pad + t for t, pad, side in zip(row, pads, align))
        lines.append(f"  {'  '.join(cells)}".rstrip())
    return lines


def bar(size: int, whole: int, width: int = 20) -> str:
    return "█" * (2 * width * size // (whole or 1) + 1 >> 1)


def chart(timeline: Sequence[int], height: int = 4) -> list[str]:
    """Memory over the steps. A column shows the highest of its steps, so no peak is lost."""
    top, count = max(timeline), len(timeline)
    room = page_width() - 28
    width = room if count > room else room // count * count
    edges = [column * count // width for column in range(width + 1)]
    highs = [max(timeline[a : max(b, a + 1)]) for a, b in pairwise(edges)]
    levels = [-(-8 * height * high // (top or 1)) for high in highs]
    lines = []
    for row in reversed(range(height)):
        label = format_size(top) if row == height - 1 else "0" if row == 0 else ""
        blocks = "".join(_BLOCKS[min(max(level - 8 * row, 0), 8)] for level in levels)
        lines.append(f"  {label:>12} │{blocks}".rstrip())
    last = f"step {count - 1:,}"
    return [*lines, f"  {'':>12}  {'step 0':<{width - len(last)}}{last}"]


def dims_text(dims: Mapping[str, object]) -> str:
    return ", ".join(f"{printable(name)}={printable(str(value))}" for name, value in dims.items())


def budget_text(budget: Budget) -> str:
    size = format_size(budget.size)
    return f"{budget.device.name} ({size})" if budget.device else f"the budget of {size}"


def sections(*parts: Sequence[str]) -> str:
    """The parts that have any lines, with an empty line between them."""
    return "\n\n".join("\n".join(part) for part in parts if part)


def warning_lines(warnings: Iterable[str]) -> list[str]:
    return [line for warning in warnings for line in paragraph(warning, "Note: ")]
