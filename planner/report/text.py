"""A `Document` as text for a terminal."""

import re
import shutil
import textwrap
from collections.abc import Iterable, Sequence
from itertools import pairwise, zip_longest

from liverange.frameworks.launch.snippet import Snippet
from liverange.report.document import (
    Answer,
    Bar,
    Block,
    Bytes,
    Cell,
    Code,
    Document,
    Figure,
    Flags,
    Lines,
    Section,
    Table,
    View,
)
from liverange.report.words import printable, sentences, shortened
from liverange.support.units import format_size

_BLOCKS = " ▁▂▃▄▅▆▇█"
_NARROWEST_COLUMN = 16


def render(document: Document) -> str:
    def sections(place: str) -> list[list[str]]:
        return [_section(section) for section in document.sections if section.place == place]

    facts = (f"{fact.label}{fact.separator}{fact.text}" for fact in document.facts)
    parts = [
        _blocks([document.heading, *facts]),
        *sections("opening"),
        *_answer(document.answer),
        *sections("body"),
        _notes(document.notes),
        *sections("closing"),
    ]
    return "\n\n".join("\n".join(part) for part in parts if part)


def _answer(answer: Answer) -> list[list[str]]:
    def table(*figures: Figure) -> list[str]:
        return _table(Table([], "<><", [(f.label, f.value, f.note) for f in figures]))

    verdict = paragraph(sentences(*(mark.text for mark in answer.verdicts), answer.explanation))
    if answer.text is not None:
        return [_blocks(answer.text), table(*answer.bars), verdict]
    parts = (part._replace(label=f"  {part.label}") for part in answer.parts)
    bars = (bar for bar in answer.bars if bar != answer.headline)
    return [table(answer.headline, *parts, *bars, *answer.figures), verdict]


def _section(section: Section) -> list[str]:
    lines = _blocks(section.blocks())
    return [*paragraph(f"{section.title}:"), *lines] if lines and section.has_text_title else lines


def _blocks(blocks: Iterable[Block]) -> list[str]:
    """An empty line follows a table or a snippet, unless it is the last."""
    lines: list[str] = []
    gap: list[str] = []
    for block in blocks:
        if own := _block(block):
            lines += [*gap, *own]
            gap = [""] if isinstance(block, Table | Snippet) else []
    return lines


def _block(block: Block) -> list[str]:
    match block:
        case Table():
            return _table(block)
        case View():
            return _blocks(block.text())
        case Lines():
            return list(map(printable, block.lines))
        case Snippet():  # It is not wrapped, since it is to be copied.
            lines = [f"  {printable(line)}" for line in block.text.splitlines()]
            return [printable(f"{block.title}:"), *lines, *_notes(block.notes)]
    return paragraph(block)


def _notes(notes: Iterable[str]) -> list[str]:
    return [line for note in notes for line in paragraph(note, "Note: ")]


def cell_text(cell: Cell) -> str:
    match cell:
        case str():
            return printable(cell)
        case Bytes(size=None):
            return "-"
        case Bytes(size=int(size)):
            sign = "+" if cell.signed and size > 0 else ""
            return f"{cell.qualifier}{sign}{format_size(size)}"
        case Bar():
            return "█" * ((2 * cell.width * cell.size // (cell.whole or 1) + 1) // 2)
    return printable(getattr(cell, "text", ""))


def _table(whole: Table) -> list[str]:
    """If it is wider than the terminal, its widest column of text gives way."""
    table = whole._replace(rows=whole.rows[: whole.most_rows]).without_empty_columns()
    if not table.rows:
        return []
    rows = [table.head, *table.rows] if table.head else table.rows
    texts = [[[cell_text(cell)] for cell in row] for row in rows]
    widths = _widths(texts)
    excess = sum(widths) + 2 * len(widths) - page_width()
    if excess > 0 and "<" in table.align:
        column = max(
            (i for i, side in enumerate(table.align) if side == "<"), key=widths.__getitem__
        )
        for row, cells in zip(rows, texts):
            cells[column] = _narrowed(row[column], max(widths[column] - excess, _NARROWEST_COLUMN))
        widths = _widths(texts)
    lines = [
        "  ".join(["", *map(_padded, cells, widths, table.align)]).rstrip()
        for row in texts
        for cells in zip_longest(*row, fillvalue="")
    ]
    if rest := len(whole.rows) - len(table.rows):
        lines.append(f"  And {rest:,} more, which --csv and --json have.")
    return lines


def _widths(rows: Sequence[Sequence[list[str]]]) -> list[int]:
    return [max(width_of(line) for cell in column for line in cell) for column in zip(*rows)]


def _narrowed(cell: Cell, width: int) -> list[str]:
    text = cell_text(cell)
    if isinstance(cell, Code):
        return [shortened(text, width)]
    if isinstance(cell, Flags):
        text = re.sub(" (?!--)", "\0", text)  # No line breaks there.
    indent = " " * (len(text) - len(text.lstrip()))
    lines = textwrap.wrap(text, width, subsequent_indent=indent, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in lines] or [""]


def _padded(text: str, width: int, side: str) -> str:
    padding = " " * (width - width_of(text))
    return text + padding if side == "<" else padding + text


def width_of(text: str) -> int:
    """How many columns of a terminal the text takes."""
    if text.isascii():  # Most reports are spared the import.
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def page_width() -> int:
    return min(max(shutil.get_terminal_size((100, 24)).columns, 60), 100)


def paragraph(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(
        printable(text),
        page_width(),
        initial_indent=indent,
        subsequent_indent=" " * len(indent) or "  ",
        break_on_hyphens=False,
    )


def column_highs(timeline: Sequence[int], columns: int) -> list[int]:
    """A column shows the highest of its steps, so no peak is lost."""
    edges = [column * len(timeline) // columns for column in range(columns + 1)]
    return [max(timeline[a : max(b, a + 1)]) for a, b in pairwise(edges)]


def chart(timeline: Sequence[int] | None, height: int = 4) -> list[Block]:
    """Memory over the steps."""
    if not timeline or len(timeline) == 1:
        return []
    top, count = max(timeline), len(timeline)
    room = page_width() - 28
    width = room if count > room else room // count * count
    levels = [-(-8 * height * high // (top or 1)) for high in column_highs(timeline, width)]
    lines = []
    for row in reversed(range(height)):
        label = format_size(top) if row == height - 1 else "0" if row == 0 else ""
        blocks = "".join(_BLOCKS[min(max(level - 8 * row, 0), 8)] for level in levels)
        lines.append(f"  {label:>12} │{blocks}".rstrip())
    last = f"step {count - 1:,}"
    return [Lines([*lines, f"  {'':>12}  {'step 0':<{width - len(last)}}{last}"])]
