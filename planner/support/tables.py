"""The one reader of CSV tables as people save them: with a title, comments or another separator."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

from liverange.support.errors import FileError

_SEPARATORS = ",;\t| "
_HEADER_WITHIN_LINES = 1_000
_END = "\n#\n"
"""A comment that is added to the text. It turns up in a cell if a quote is left open."""
_TOTALS = {
    "total",
    "totals",
    "grand total",
    "sum",
    "mean",
    "median",
    "average",
    "avg",
    "min",
    "max",
}


@lru_cache(maxsize=4096)
def column_name(heading: str) -> str:
    """`Wake-up Time (s)` and `wake_up_time_s` are the same column."""
    return re.sub(r"[\W_]+", "_", heading.casefold()).strip("_")


def is_total(label: str) -> bool:
    """Whether a spreadsheet's row with this label sums up the others."""
    return label.strip(" :").lower() in _TOTALS


@dataclass(frozen=True)
class Table:
    source: str
    text: str
    header_line: int
    separator: str
    columns: list[str]
    """As `column_name` spells them."""

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row with its line. Blank rows, comments and repeats of the header are skipped.

        Empty cells at a row's end may be missing.
        """
        lines = islice(io.StringIO(self.text.rstrip("\x1a") + _END), self.header_line, None)
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True)
        line, width = self.header_line + 1, len(self.columns)
        try:
            for raw in reader:
                cells = list(map(str.strip, raw))
                if raw and raw[-1].endswith(_END):
                    raise csv.Error("a quote is never closed")
                if (len(cells) > 1 and cells[-1].isdigit()) or self._is_data(cells):
                    if len(cells) > width and any(cells[width:]):
                        raise self.error(
                            line,
                            f"it has {len(cells)} values, and the header has {width}. "
                            f"Put quotes around a value that has {self.separator!r} in it.",
                        )
                    yield line, cells
                line = self.header_line + reader.line_num + 1
        except csv.Error as error:
            raise self.error(line, f"this is not CSV ({error}). Check its quotes.") from None

    def error(self, line: int, message: object) -> FileError:
        return FileError(f"{self.source}, line {line}: {message}")

    def _is_data(self, cells: list[str]) -> bool:
        is_blank = not any(cell.strip("-:") for cell in cells)  # Or a Markdown table's rule.
        if is_blank or (cells[0].startswith("#") and not any(cells[1:])):
            return False
        names = map(column_name, cells)
        return any(name != column for name, column in zip(names, self.columns))


def find_table(text: str, source: str, is_header: Callable[[list[str], str], bool]) -> Table | None:
    """The table under the first line whose columns and separator pass `is_header`."""
    for number, line in enumerate(islice(io.StringIO(text), _HEADER_WITHIN_LINES), 1):
        for separator in (separator for separator in _SEPARATORS if separator in line):
            with suppress(csv.Error):
                cells = next(
                    csv.reader([line.strip(" \n")], delimiter=separator, skipinitialspace=True), []
                )
                if is_header(columns := list(map(column_name, cells)), separator):
                    return Table(source, text, number, separator, columns)
    return None
