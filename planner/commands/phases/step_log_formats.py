"""The records of a step log, whether it is JSON Lines, JSON or CSV."""

import csv
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from liverange.support.errors import FileError

STEP_TIME = "step_time_s"
_SEPARATORS = ",;\t| "
_COMMENTS = ("#", "//", "```")
_BETWEEN_VALUES = re.compile(r"(?:[\s,:]++|(?:#|//|```)[^\n]*+)*+")
_JSON_START = re.compile(r"^[ \t]*+(?:\{|\[\s*+[{\]])", re.M)
_LONGEST_PREAMBLE = 100_000


class Record(NamedTuple):
    line: int
    fields: list[tuple[str, Any]]


def column_name(text: str) -> str:
    """`Wake-up Time (s)` and `wake_up_time_s` are the same column."""
    return re.sub(r"[\W_]+", "_", text.casefold()).strip("_")


def records(text: str, path: str) -> Iterator[Record]:
    opening = _JSON_START.search(text, 0, _LONGEST_PREAMBLE)
    header = _header(text[: opening.start() if opening else _LONGEST_PREAMBLE].split("\n"))
    if header:
        return _csv_records(text.split("\n"), path, *header)
    if opening:
        return _JsonReader(text, path).records()
    raise FileError(
        f"{path} is not a step log: it is not JSON, and no line names the columns {STEP_TIME} and "
        "<phase>_time_s. Give JSON Lines, JSON, or CSV with such a header."
    )


def _skip(text: str, position: int) -> int:
    found = _BETWEEN_VALUES.match(text, position)
    return found.end() if found else position


class _Fields(list[tuple[str, Any]]):
    """A JSON object with its repeated keys kept."""


class _JsonReader:
    """Objects one after another or in a list. They are decoded singly, to know each one's line."""

    def __init__(self, text: str, path: str) -> None:
        self._text, self._path = text, path
        self._decoder = json.JSONDecoder(object_pairs_hook=_Fields, parse_int=float)
        self._line, self._counted = 1, 0

    def records(self) -> Iterator[Record]:
        position = _skip(self._text, 0)
        while position < len(self._text):
            value, end = self._decode(position)
            if self._text[position] == "[":
                yield from self._members(position + 1)
            elif (field := _wrapped_steps(value)) is not None:
                yield from self._members(self._start_of_field(position, field) + 1)
            else:
                yield self._record(value, position)
            position = _skip(self._text, end)

    def _members(self, position: int) -> Iterator[Record]:
        while self._text[position := _skip(self._text, position)] != "]":
            value, end = self._decode(position)
            yield self._record(value, position)
            position = end

    def _start_of_field(self, position: int, field: int) -> int:
        position += 1
        for _ in range(2 * field + 1):  # The keys and values before it.
            position = self._decode(_skip(self._text, position))[1]
        return _skip(self._text, position)

    def _decode(self, position: int) -> tuple[Any, int]:
        try:
            return self._decoder.raw_decode(self._text, position)
        except json.JSONDecodeError as error:
            line, cause = error.lineno, error.msg.removesuffix(" at").removesuffix(" starting")
            if self._text[position] == "{" and not self._text[position : error.pos].count("\n "):
                line = self._line_at(position)  # A record that is cut short fails on the next line.
        except RecursionError:
            line, cause = self._line_at(position), "Nested too deeply"
        raise FileError(
            f"{self._path}, line {line}: this is not JSON ({cause.lower()}). Mend or delete it."
        )

    def _record(self, value: Any, position: int) -> Record:
        line = self._line_at(position)
        if not isinstance(value, _Fields):
            raise FileError(
                f"{self._path}, line {line}: a step must be an object, such as "
                f'{{"{STEP_TIME}": 12.5}}. Mend or delete it.'
            )
        return Record(line, value)

    def _line_at(self, position: int) -> int:
        self._line += self._text.count("\n", self._counted, position)
        self._counted = position
        return self._line


def _wrapped_steps(value: Any) -> int | None:
    """In an object like `{"steps": [...]}`, which of the fields is the list of steps."""
    for index, (_, inner) in enumerate(value if isinstance(value, _Fields) else ()):
        steps = (step for step in inner if isinstance(step, _Fields)) if type(inner) is list else ()
        if any(column_name(key) == STEP_TIME for step in steps for key, _ in step):
            return index
    return None


def _csv_records(
    lines: list[str], path: str, first: int, separator: str, header: list[str]
) -> Iterator[Record]:
    body = (
        "" if line.lstrip().startswith(_COMMENTS) else f"{line.strip(' ')}\n"
        for line in lines[first:]
    )
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    read, names = 0, list(map(column_name, header))
    try:
        for cells in reader:
            number, read = first + read + 1, reader.line_num
            is_blank = not any(cell.strip(" \t\xa0-:") for cell in cells)
            if is_blank or (cells[0] == header[0] and list(map(column_name, cells)) == names):
                continue  # A run that resumes writes the header again.
            if fault := _misfit(cells, header, separator):
                raise FileError(f"{path}, line {number}: {fault}. Mend or delete the line.")
            yield Record(number, list(zip(header, cells)))
    except csv.Error as error:
        raise FileError(
            f"{path}, line {first + read + 1}: this is not CSV ({error}). Check its quotes."
        ) from None


def _misfit(cells: list[str], header: list[str], separator: str) -> str | None:
    """Why the cells cannot be laid under the header. Empty ones at the end may be left out."""
    if any(cell.strip() for cell in cells[len(header) :]):
        return f"{len(cells)} values stand under {len(header)} columns"
    if len(cells) == 1 and not cells[0].strip()[:1].isdigit():
        return f"{cells[0]!r:.40} is not a step"
    if separator == " " and len(cells) < len(header):
        return "a value is missing, and spaces do not show which (write null)"
    return None


def _header(lines: list[str]) -> tuple[int, str, list[str]] | None:
    """The number of the line that names the columns, its separator, and those names."""
    for number, line in enumerate(lines, 1):
        for separator in _SEPARATORS if "time" in line.casefold() else ():
            cells = next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True))
            names = list(map(column_name, cells))
            if STEP_TIME in names and sum(name.endswith("_time_s") for name in names) > 1:
                return number, separator, cells
    return None
