"""The records of a step log, whether it is JSON Lines, JSON or CSV."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from liverange.support.errors import FileError
from liverange.support.tables import Table, column_name, find_table

STEP_TIME = "step_time_s"
_COMMENT_LINE = re.compile(r"^[ \t]*+(?:#|//|```).*", re.M)
_BETWEEN_VALUES = re.compile(r"(?:[\s,]++|(?:#|//|```)[^\n]*+)*+")
_JSON_START = re.compile(r"^[ \t]*+(?:\{|\[\s*+[{\]])", re.M)
_LONGEST_PREAMBLE = 100_000


class Record(NamedTuple):
    place: str
    """Such as `line 4`, for errors."""
    fields: list[tuple[str, Any]]


class _JsonObject(list[tuple[str, Any]]):
    """Its pairs of key and value, so that a repeated key is not lost."""


def records(text: str, path: str) -> Iterator[Record]:
    opening = _JSON_START.search(text, 0, _LONGEST_PREAMBLE)
    if table := find_table(
        text[: opening.start() if opening else _LONGEST_PREAMBLE], path, _is_header
    ):
        return _csv_records(replace(table, text=_COMMENT_LINE.sub("", text)))
    if opening:
        return _json_records(text, path)
    raise FileError(
        f"{path} is not a step log: it is not JSON, and no line names the columns {STEP_TIME} and "
        "<phase>_time_s. Give JSON Lines, JSON, or CSV with such a header."
    )


def _is_header(columns: list[str], separator: str) -> bool:
    return STEP_TIME in columns and sum(name.endswith("_time_s") for name in columns) > 1


def _csv_records(table: Table) -> Iterator[Record]:
    for line, cells in table.rows():
        if len(cells) == 1 and not cells[0][:1].isdigit():
            raise table.error(line, f"{cells[0]!r:.40} is not a step. Mend or delete the line.")
        if table.separator == " " and sum(map(bool, cells)) < len(table.columns):
            raise table.error(line, "a value is missing, and spaces do not show which. Write null.")
        yield Record(f"line {line}", list(zip(table.columns, cells)))


def _json_records(text: str, path: str) -> Iterator[Record]:
    for line, value in _json_values(text, path):
        steps = value if type(value) is list else _wrapped_steps(value)
        for index, step in enumerate([value] if steps is None else steps, 1):
            place = f"line {line}" if steps is None else f"item {index} of the list of steps"
            if not isinstance(step, _JsonObject):
                raise FileError(
                    f"{path}, {place}: a step must be an object, such as "
                    f'{{"{STEP_TIME}": 12.5}}. Mend or delete it.'
                )
            yield Record(place, step)


def _json_values(text: str, path: str) -> Iterator[tuple[int, Any]]:
    """The values that follow one another in the text, each with its first line."""
    decoder = json.JSONDecoder(object_pairs_hook=_JsonObject, parse_int=float)
    line, start, end = 1, 0, 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A record that is cut short fails on the next line, and its own is the one to name.
            is_one_line = text[start] == "{" and "\n " not in text[start : error.pos]
            raise _not_json(path, line if is_one_line else error.lineno, error.msg) from None
        except RecursionError:
            raise _not_json(path, line, "nested too deeply") from None
        yield line, value


def _not_json(path: str, line: int, cause: str) -> FileError:
    cause = cause.lower().removesuffix(" at").removesuffix(" starting")
    return FileError(f"{path}, line {line}: this is not JSON ({cause}). Mend or delete it.")


def _wrapped_steps(value: Any) -> list[Any] | None:
    """The list of steps in an object like `{"steps": [...]}`."""
    for _, inner in value if isinstance(value, _JsonObject) else ():
        steps = [step for step in inner if type(step) is _JsonObject] if type(inner) is list else []
        if any(column_name(key) == STEP_TIME for step in steps for key, _ in step):
            return list(inner)
    return None
