"""A log of real steps: how long each phase takes, and how much of a step no timer covers."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from statistics import median

from liverange.commands.phases.step_log_formats import STEP_TIME, Record, records
from liverange.support.errors import FileError
from liverange.support.files import PathLike, read_text
from liverange.support.progress import report_progress
from liverange.support.tables import column_name, is_total

MAX_LOG_BYTES = 64 * 2**20
MAX_SECONDS = 1e9
MAX_TIMERS = 200
PAUSED = "step_paused_s"

_ABSENT = frozenset({"", "null", "none", "nan", "na", "n/a", "#n/a", "-", "–", "—"})
_PLAIN = re.compile(r"\+?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?")
_EITHER_WAY = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")

_Row = tuple[str, dict[str, object]]


def timer_name(phase: str) -> str:
    return f"{column_name(phase)}_time_s"


@dataclass(frozen=True)
class StepLog:
    """The steps that are complete and were not paused."""

    steps: list[tuple[float, ...]]
    """Each has its whole time, and then its phases' in the order asked for."""
    incomplete: int
    paused: int
    other_timers: list[str]
    """The columns that belong to no phase."""
    others: dict[str, float]
    """The medians of those that have any, by timer."""
    within: Mapping[str, dict[str, float]]
    """For each phase, the medians of the timers within it."""

    @property
    def step_seconds(self) -> float:
        return median(step[0] for step in self.steps)

    @property
    def untimed_seconds(self) -> float:
        return median(step[0] - sum(step[1:]) for step in self.steps)

    def seconds(self, *phases: int) -> float:
        """The median time of these phases together."""
        return median(math.fsum(step[1 + index] for index in phases) for step in self.steps)


def read_step_log(
    path: PathLike, phases: Sequence[str], timers: Mapping[str, Sequence[str]] | None = None
) -> StepLog:
    """`timers` has those that lie within each phase, besides any whose name starts with its."""
    source, wanted = os.fspath(path), [STEP_TIME, *map(timer_name, phases)]
    seen: dict[str, None] = {}
    rows = list(_rows(source, {*wanted, PAUSED}, seen))
    if not rows:
        raise FileError(f"{source} has no steps. Give a log with a record for each step.")
    if absent := [column for column in wanted if column not in seen]:
        raise _no_column(source, absent[0], [name for name in seen if name not in wanted])
    numbers = _Numbers(source, rows, {*wanted, PAUSED})
    steps, used, incomplete, paused = [], [], 0, 0
    for place, cells in rows:
        pause, *times = (numbers.read(place, name, cells.get(name)) for name in (PAUSED, *wanted))
        if None in times:
            incomplete += 1
        elif pause:
            paused += 1
        else:
            steps.append(tuple(time or 0.0 for time in times))
            used.append((place, cells))
    if not steps:
        lacking = (n for n in wanted if any(numbers.read(i, n, c.get(n)) is None for i, c in rows))
        raise FileError(
            f"{source} has no usable step: {incomplete:,} lack a time, and {paused:,} were paused. "
            f"Log a step that has {', '.join(lacking) or 'no pause'}."
        )
    extra = [name for name in seen if name.endswith("_time_s") and name not in wanted]
    within = _columns_within(source, phases, timers or {}, extra)
    placed = {column for columns in within.values() for column in columns.values()}
    others = [column for column in extra if column not in placed]
    loose = {column.removesuffix("_time_s"): column for column in others[:MAX_TIMERS]}
    medians = {phase: _medians(source, used, columns) for phase, columns in within.items()}
    return StepLog(steps, incomplete, paused, others, _medians(source, used, loose), medians)


def _columns_within(
    source: str, phases: Sequence[str], timers: Mapping[str, Sequence[str]], extra: Sequence[str]
) -> dict[str, dict[str, str]]:
    """For each phase, its timers and their columns."""
    within: dict[str, dict[str, str]] = {phase: {} for phase in phases}
    for phase, names in timers.items():
        for name in names:
            columns = [c for c in (timer_name(f"{phase} {name}"), timer_name(name)) if c in extra]
            if not columns:
                raise _no_column(source, timer_name(name), extra, "timer")
            within[phase][name] = columns[0]
    named = {column for columns in within.values() for column in columns.values()}
    starts = {f"{column_name(phase)}_": phase for phase in phases}
    for column in [column for column in extra if column not in named][:MAX_TIMERS]:
        name = column.removesuffix("_time_s")
        if start := max(filter(name.startswith, starts), key=len, default=""):
            within[starts[start]].setdefault(name.removeprefix(start), column)
    return within


def _medians(source: str, rows: Sequence[_Row], columns: Mapping[str, str]) -> dict[str, float]:
    """Each over the steps that have it as a duration. No step depends on these, so none fails."""
    if not columns:
        return {}
    found, numbers = {}, _Numbers(source, rows, {STEP_TIME, *columns.values()})
    for name, column in columns.items():
        times = []
        for place, cells in rows:
            with suppress(FileError):
                times.append(numbers.read(place, column, cells.get(column)))
        if known := [time for time in times if time is not None]:
            found[name] = median(known)
    return found


def _rows(source: str, wanted: set[str], seen: dict[str, None]) -> Iterator[_Row]:
    """The wanted cells of each step, and its other timers. All columns' names go into `seen`."""
    for count, record in enumerate(records(read_text(source, MAX_LOG_BYTES), source), 1):
        if count % 10_000 == 0:
            report_progress(f"Reading the log: step {count:,}")
        if not record.fields or _is_summary(record):
            continue
        cells: dict[str, object] = {}
        for key, value in record.fields:
            seen[name := column_name(key)] = None
            if (
                name in wanted
                and cells.setdefault(name, value) is not value
                and cells[name] != value
            ):
                raise FileError(
                    f"{source}, {record.place}: {name} has two different values. Keep one."
                )
            if name.endswith("_time_s"):
                cells.setdefault(name, value)
        yield record.place, cells


def _is_summary(record: Record) -> bool:
    """A spreadsheet's row of totals is no step."""
    key, label = record.fields[0]
    is_label = isinstance(label, str) and not column_name(key).endswith("_s")
    return is_label and is_total(label)


def _no_column(source: str, column: str, others: Sequence[str], kind: str = "phase") -> FileError:
    near = get_close_matches(column, others, n=1, cutoff=0.7)
    hint = f" The nearest is {near[0]}." if near else ""
    remedy = "Log it" if column == STEP_TIME else f"Log it, or name the {kind} as the log does"
    return FileError(f"{source} has no column {column}.{hint} {remedy}.")


class _Numbers:
    """Reads seconds. Which mark is the decimal one is settled once, for the whole log."""

    def __init__(self, source: str, rows: Sequence[_Row], columns: set[str]) -> None:
        self._source = source
        values = (cells.get(column) for _, cells in rows for column in columns)
        texts = (value.strip() for value in values if isinstance(value, str))
        self._marks = set(filter(None, map(_decimal_mark, texts)))

    def read(self, place: str, column: str, value: object) -> float | None:
        if isinstance(value, str):
            number = self._from_text(place, column, value)
        elif value is None or isinstance(value, float):
            number = value
        else:
            raise self._error(place, column, value, "Give a number of seconds")
        if number is None or math.isnan(number):
            return None
        if not 0 <= number <= MAX_SECONDS:
            raise self._error(place, column, value, "Give a duration from 0 to 10^9 seconds")
        return number

    def _from_text(self, place: str, column: str, value: str) -> float | None:
        text = value.strip().lower()
        if text in _ABSENT:
            return None
        text = text.removesuffix("s").rstrip()
        mark = _decimal_mark(text)
        if mark is None and _EITHER_WAY.fullmatch(text):
            if len(self._marks) != 1 and ("," in text or "," in self._marks):
                remedy = "That could be thousands or a fraction. Write decimals with a point"
                raise self._error(place, column, value, remedy)
            mark = next(iter(self._marks), ".")
        whole, _, fraction = text.partition(mark or ".")
        if re.fullmatch(r"[0-9]{1,3}(?:[.,'\s][0-9]{3})+", whole):
            whole = re.sub(r"\D", "", whole)
        text = f"{whole}.{fraction}" if fraction else whole
        if not _PLAIN.fullmatch(text):
            raise self._error(place, column, value, "Give a number of seconds, 0 or more")
        return float(text)

    def _error(self, place: str, column: str, value: object, remedy: str) -> FileError:
        return FileError(f"{self._source}, {place}: {column} is {value!r:.40}. {remedy}.")


def _decimal_mark(text: str) -> str | None:
    """The mark before this number's fraction, if the number alone shows it."""
    last = max(text.rfind("."), text.rfind(","))
    if last < 0 or text.count(text[last]) > 1 or _EITHER_WAY.fullmatch(text):
        return None
    return text[last]
