"""Buffers that come without a model: from a CSV file in MiniMalloc's layout, or from a list."""

import math
import operator
import os
import re
from collections.abc import Iterable, Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from liverange.solvers.arena.problem import Block
from liverange.support.errors import FileError, LimitError, UsageError
from liverange.support.files import PathLike, read_text
from liverange.support.notes import Note
from liverange.support.tables import Table, find_table, is_total
from liverange.support.units import parse_size

MAX_BUFFERS = 1_000_000
MAX_DIGITS = 60

_TOO_LARGE = 10**MAX_DIGITS
_FIGURES = ("lower", "upper", "size")
_PLAIN_ROW = re.compile(r"[^'\0][^\0]*(?:\0[0-9]{1,18}){3}")
"""An id and three runs of digits, joined by nulls. Such rows take a fast path."""
_GROUPED = re.compile(r"-?[1-9]\d{0,2}([,.'’_ \xa0\u202f])\d{3}(\1\d{3})*", re.ASCII)
_WHOLE = re.compile(r"([-+]?\d+)(?:[.,](?:0{1,2}|0{4,}))?", re.ASCII)


@dataclass
class BufferList:
    blocks: dict[str, Block] = field(default_factory=dict)
    """By their ids."""
    align: int = 1
    warnings: list[str] = field(default_factory=list)

    def add(self, name: str, block: Block) -> None:
        """Raises a ValueError that says what is wrong with it."""
        lower, upper, size = block
        _expect_within_limit(len(self.blocks) + 1)
        if lower <= -_TOO_LARGE or upper >= _TOO_LARGE or size >= _TOO_LARGE:
            raise ValueError(f"a number may have up to {MAX_DIGITS} digits.")
        if name in self.blocks:
            raise ValueError(f"the id {_quoted(name)} is used twice. Give each buffer its own.")
        if size < 0:
            raise ValueError(f"the size is {size}. It must be 0 or more.")
        if upper <= lower:
            raise ValueError(
                f"upper ({upper}) must be above lower ({lower}). A buffer is alive "
                "from lower up to, but not at, upper: if yours is the last step, add 1."
            )
        self.blocks[name] = block


def _expect_within_limit(count: int) -> None:
    if count > MAX_BUFFERS:
        raise LimitError(f"up to {MAX_BUFFERS:,} buffers can be packed. Split the problem.")


def from_items(items: Iterable[Any]) -> BufferList:
    """Each item has `lower`, `upper`, `size` and perhaps `id`, or is a tuple with the id first."""
    buffers = BufferList()
    _expect_within_limit(len(items) if isinstance(items, Sized) else 0)
    for index, item in enumerate(items):
        try:
            *name, lower, upper, size = _fields(item)
            block = Block(*map(operator.index, (lower, upper, size)))
        except (TypeError, KeyError, AttributeError):
            raise UsageError(
                f"buffer {index} is not (id, lower, upper, size) or (lower, upper, size), "
                "with whole numbers."
            ) from None
        try:
            buffers.add(str(index if name in ([], [None]) else name[0]), block)
        except ValueError as error:
            raise UsageError(f"buffer {index}: {error}") from None
    return buffers


def _fields(item: Any) -> list[Any]:
    if isinstance(item, Mapping):
        return [item.get("id"), *(item[name] for name in _FIGURES)]
    if hasattr(item, "lower") and hasattr(item, "size"):
        return [getattr(item, "id", None), *(getattr(item, name) for name in _FIGURES)]
    if len(item) not in (3, 4):
        raise TypeError
    return list(item)


def is_buffer_file(path: PathLike) -> bool:
    """By its name or, under a name that says nothing, by a header near its start."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix in (".csv", ".tsv"):
        return True
    if suffix in (".onnx", ".json") or not os.path.isfile(path):
        return False
    with suppress(OSError), open(path, "rb") as file:
        start = file.read(4096).replace(b"\0", b"").decode("ascii", "ignore")
        return find_table(start.replace("\r", "\n"), "", _is_header) is not None
    return False


def read_buffer_file(path: PathLike) -> BufferList:
    table, buffers = _buffer_table(path), BufferList()
    if table.text.count("\n") > MAX_BUFFERS:
        _expect_within_limit(sum(1 for _ in islice(table.rows(), MAX_BUFFERS + 1)))
    is_usual = table.columns == ["id", *_FIGURES]
    for line, cells in table.rows():
        try:
            if is_usual and _PLAIN_ROW.fullmatch("\0".join(cells)) and not is_total(cells[0]):
                buffers.add(cells[0], Block(int(cells[1]), int(cells[2]), int(cells[3])))
            else:
                _add_row(buffers, dict(zip(table.columns, cells)), table)
        except ValueError as error:
            raise table.error(line, error) from None
    if ignored := sorted(set(table.columns) - {"", "id", "alignment", *_FIGURES}):
        text = f"these columns are ignored: {', '.join(map(_quoted, ignored))}."
        buffers.warnings.append(Note("ignored-columns", text))
    if buffers.align > 1:
        text = f"every buffer is aligned to {buffers.align:,} bytes, to meet the alignment column."
        buffers.warnings.append(Note("alignment-column", text, "align"))
    return buffers


def _is_header(columns: list[str], separator: str) -> bool:
    # Words with spaces between them may be a title that mentions the columns.
    is_title = separator == " " and not set(columns) <= {"", "id", "offset", "alignment", *_FIGURES}
    return set(columns) >= set(_FIGURES) and not is_title


def _buffer_table(path: PathLike) -> Table:
    text = read_text(path)
    table = find_table(text, os.fspath(path), _is_header)
    if table is None:
        first = text.strip().partition("\n")[0]
        raise FileError(
            f"{path} has no header that names the columns id, lower, upper and size. "
            + (f"Its first line is {_quoted(first)}." if first else "It is empty.")
        )
    for name in ("id", *_FIGURES):
        if table.columns.count(name) > 1:
            raise table.error(table.header_line, f"two columns are named {name}. Keep one.")
    return table


def _add_row(buffers: BufferList, row: Mapping[str, str], table: Table) -> None:
    block = Block(*[_number(name, row.get(name, ""), table.separator) for name in _FIGURES])
    if row.get("alignment"):
        buffers.align = math.lcm(buffers.align, _number("alignment", row["alignment"], ""))
        if not 0 < buffers.align < _TOO_LARGE:
            raise ValueError("the alignment must be at least 1, and should be a power of two.")
    name = row.get("id") if "id" in table.columns else str(len(buffers.blocks))
    if not name:
        raise ValueError("the id is missing.")
    above = buffers.blocks.values()
    if is_total(name) and len(above) > 1 and block.size == sum(other.size for other in above):
        raise ValueError("this is the total of the rows above it. Take it out, or rename it.")
    # A saved id that a spreadsheet would take for a formula has an apostrophe before it.
    buffers.add(name[1:] if name.startswith(("'-", "'=", "'+", "'@")) else name, block)


def _number(column: str, cell: str, separator: str) -> int:
    """A whole number as people write one. What could be read in two ways is refused."""
    if not cell:
        raise ValueError(f"{column} is missing.")
    if len(cell) > 2 * MAX_DIGITS:
        raise ValueError(f"a number may have up to {MAX_DIGITS} digits.")
    if cell.isascii() and cell.isdigit():
        return int(cell)
    cell = cell.replace("−", "-")
    if whole := _WHOLE.fullmatch(cell):
        return int(whole[1])
    if grouped := _GROUPED.fullmatch(cell):
        mark = grouped[1]
        if mark in ",." and cell.count(mark) == 1 and mark != separator:
            raise ValueError(f"{column} is {cell!r}, which may be a fraction. Write digits only.")
        return int(cell.replace(mark, ""))
    if re.fullmatch("0x[0-9a-f]+", cell.lower()):
        return int(cell, 16)
    if scientific := re.fullmatch(r"(\d+)(?:[.,](\d+))?e\+?(\d{1,2})", cell.lower()):
        digits, exponent = scientific[2] or "", int(scientific[3])
        if len(digits) < exponent:
            raise ValueError(
                f"{column} is {cell!r}, which a spreadsheet may have rounded. Save all its digits."
            )
        if not digits[exponent:].strip("0"):
            return int(scientific[1] + digits[:exponent])
    if column == "size" and re.fullmatch(r"\d+\s*([kmgtpe]?b|[kmgtpe]ib?)", cell.lower()):
        with suppress(UsageError):
            return parse_size(cell)
    raise ValueError(f"{column} is {_quoted(cell)}, which is not a whole number.")


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:59]}…")
