"""Buffers that come without a model: from a CSV file in MiniMalloc's layout, or from a list."""

import csv
import io
import math
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

from liverange.solvers.arena.problem import Block
from liverange.support.errors import FileError, LimitError, UsageError
from liverange.support.files import PathLike, read_text
from liverange.support.units import parse_size

MAX_BUFFERS = 1_000_000
MAX_DIGITS = 60

_TOO_LARGE = 10**MAX_DIGITS
_FIGURES = ("lower", "upper", "size")
_TOTALS = ("total", "totals", "grand total", "sum")
_SEPARATORS = ",;\t| "
_HEADER_WITHIN_LINES = 50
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
        _expect_within_limit(len(self.blocks) + 1)
        if max(map(abs, block)) >= _TOO_LARGE:
            raise ValueError(f"a number may have up to {MAX_DIGITS} digits.")
        if name in self.blocks:
            raise ValueError(f"the id {_quoted(name)} is used twice. Give each buffer its own.")
        if block.size < 0:
            raise ValueError(f"the size is {block.size}. It must be 0 or more.")
        if block.upper <= block.lower:
            raise ValueError(
                f"upper ({block.upper}) must be above lower ({block.lower}). A buffer is alive "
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
        return _find_header(start.replace("\r", "\n")) is not None
    return False


def read_buffer_file(path: PathLike) -> BufferList:
    text = read_text(path)
    header = _find_header(text)
    if header is None:
        first = text.strip().partition("\n")[0]
        raise FileError(
            f"{path} has no header that names the columns id, lower, upper and size. "
            + (f"Its first line is {_quoted(first)}." if first else "It is empty.")
        )
    buffers = BufferList()
    if ignored := sorted(set(header.names) - {"", "id", "alignment", *_FIGURES}):
        buffers.warnings.append(f"these columns are ignored: {', '.join(map(_quoted, ignored))}.")
    if text.count("\n") > MAX_BUFFERS:
        _expect_within_limit(_count_rows(text, header))
    for line, cells in _rows(path, text, header):
        try:
            if not _add_plain_row(buffers, header, cells):
                _add_row(buffers, header, cells)
        except ValueError as error:
            raise FileError(f"{path}, line {line}: {error}") from None
    if buffers.align > 1:
        buffers.warnings.append(
            f"every buffer is aligned to {buffers.align:,} bytes, which meets the whole of the "
            "alignment column."
        )
    return buffers


@dataclass(frozen=True)
class _Header:
    line: int
    separator: str
    names: list[str]

    @cached_property
    def pick(self) -> Callable[[list[str]], tuple[str, ...]] | None:
        """Takes the id and the figures from a row, unless it lacks the one or has an alignment."""
        if "id" not in self.names or "alignment" in self.names:
            return None
        return operator.itemgetter(*map(self.names.index, ("id", *_FIGURES)))


def _find_header(text: str) -> _Header | None:
    """Titles and comments may stand above it."""
    for number, line in enumerate(islice(io.StringIO(text), _HEADER_WITHIN_LINES), 1):
        for separator in _SEPARATORS:
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                names = _column_names(cells)
                # Words with spaces between them may be a sentence about the columns.
                if set(names) >= set(_FIGURES) and (separator != " " or _all_known(names)):
                    return _Header(number, separator, names)
    return None


def _column_names(cells: list[str]) -> list[str]:
    return [cell.strip(" \t\n\xa0\ufeff#").lower() for cell in cells]


def _all_known(names: list[str]) -> bool:
    return set(names) <= {"", "id", "offset", "alignment", *_FIGURES}


def _reader(text: str, header: _Header) -> Any:
    lines = islice(io.StringIO(text.rstrip("\x1a")), header.line, None)
    return csv.reader(lines, delimiter=header.separator, skipinitialspace=True)


def _count_rows(text: str, header: _Header) -> int:
    """At least how many buffers there are, in a tenth of the time that it takes to read them."""
    at = header.names.index("size")
    with suppress(csv.Error):
        return sum(len(row) > at and row[at][:1].isdigit() for row in _reader(text, header))
    return 0


def _is_data(cells: list[str], header: _Header) -> bool:
    is_comment = any(cells) and cells[0].startswith("#") and not any(cells[1:])
    return any(cells) and not is_comment and _column_names(cells) != header.names


def _rows(path: PathLike, text: str, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, a comment or the header again, each with its first line."""
    for name in ("id", *_FIGURES):
        if header.names.count(name) > 1:
            raise FileError(f"{path}, line {header.line}: two columns are named {name}. Keep one.")
    reader, line = _reader(text, header), header.line + 1
    try:
        for raw in reader:
            cells = list(map(str.strip, raw))
            if (cells[1:] and cells[-1].isdigit() and header.names[-1] in _FIGURES) or _is_data(
                cells, header
            ):
                yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise FileError(f"{path}, line {line}: {error}. Look for an unclosed quote.") from None


def _add_plain_row(buffers: BufferList, header: _Header, cells: list[str]) -> bool:
    """The quick way, for an ordinary id and three runs of digits. Says whether the row is such."""
    if header.pick is None or len(cells) != len(header.names):
        return False
    name, lower, upper, size = header.pick(cells)
    digits = lower + upper + size
    is_plain = lower and upper and size and digits.isascii() and digits.isdigit()
    if (
        not is_plain
        or len(digits) > MAX_DIGITS
        or name[:1] in "'"
        or name.lower().strip(": ") in _TOTALS
    ):
        return False
    buffers.add(name, Block(int(lower), int(upper), int(size)))
    return True


def _add_row(buffers: BufferList, header: _Header, cells: list[str]) -> None:
    if any(cells[len(header.names) :]):
        raise ValueError(
            f"it has {len(cells)} values, and the header has {len(header.names)}. "
            f"Put quotes around a value that has {header.separator!r} in it."
        )
    row = dict(zip(header.names, cells))
    block = Block(*(_number(name, row.get(name, ""), header.separator) for name in _FIGURES))
    if row.get("alignment"):
        buffers.align = math.lcm(buffers.align, _number("alignment", row["alignment"], ""))
        if not 0 < buffers.align < _TOO_LARGE:
            raise ValueError("the alignment must be at least 1, and should be a power of two.")
    name = row.get("id") if "id" in header.names else str(len(buffers.blocks))
    if not name:
        raise ValueError("the id is missing.")
    if name.lower().strip(": ") in _TOTALS and _is_total(block, buffers):
        raise ValueError("this is the total of the rows above it. Take it out, or rename it.")
    # A saved id that a spreadsheet would take for a formula has an apostrophe before it.
    buffers.add(name[1:] if re.match("'[-=+@]", name) else name, block)


def _is_total(block: Block, above: BufferList) -> bool:
    return len(above.blocks) > 1 and block.size == sum(b.size for b in above.blocks.values())


def _number(column: str, cell: str, separator: str) -> int:
    """A whole number as people write one. What could be read in two ways is refused."""
    if not cell:
        raise ValueError(f"{column} is missing.")
    if len(cell) > 2 * MAX_DIGITS:
        raise ValueError(f"a number may have up to {MAX_DIGITS} digits.")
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
