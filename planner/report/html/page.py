"""What a page holds, before it is HTML."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from liverange.report.verdict import Rung

Json = dict[str, Any]
Live = Callable[[Json], None] | None
"""For the calculator. It takes the tensors' data, before any verdict is worked out."""


class Bytes(NamedTuple):
    """A size, shown in binary units with the exact count at hand."""

    size: int | None
    qualifier: str = ""
    signed: bool = False


class Mark(NamedTuple):
    """A verdict, told by a sign and a word as well as by colour."""

    holds: bool | None
    text: str


def fit_mark(fits: bool | None) -> Mark | str:
    return "" if fits is None else Mark(fits, "fits" if fits else "does not fit")


class Code(NamedTuple):
    text: str


Cell = str | Bytes | Mark | Code


class Figure(NamedTuple):
    key: str
    """Its name in the JSON."""
    label: str
    value: Cell
    note: str = ""


@dataclass(frozen=True)
class Table:
    head: Sequence[str]
    align: str
    """A `<` or a `>` for each column."""
    rows: Sequence[Sequence[Cell]]


@dataclass(frozen=True)
class Section:
    """A heading over a view that a script draws, a table, or a template of its own."""

    title: str
    lead: str = ""
    view: str = ""
    table: Table | None = None
    template: str = ""
    content: object = None
    """What the template shows."""
    fixed: str = ""
    """What the reader is told if some of it does not follow the sliders."""
    data: Json = field(default_factory=dict)
    """What its view reads."""
    later: "Callable[[], list[Section]] | None" = None
    """In the calculator, it stands for the sections that this makes, which take a while."""


def slow(title: str, make: Callable[[], list[Section]], is_live: bool) -> list[Section]:
    return [Section(title, later=make)] if is_live else make()


class Ladder(NamedTuple):
    """From the live tensors to the memory to ask for, on one scale with the limit."""

    rungs: Sequence[Rung]
    limit: int | None
    limit_text: str


class Answer(NamedTuple):
    """The top of a page without sliders. With them, a script writes it."""

    headline: Figure
    verdicts: Sequence[Mark]
    remark: str = ""
    figures: Sequence[Figure] = ()
    ladder: "Ladder | None" = None


@dataclass
class Page:
    command: str
    title: str
    subtitle: str = ""
    answer: Answer | None = None
    assumptions: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    data: Json = field(default_factory=dict)
    """What the scripts read, besides the sections' own data and the sizes."""
    sizes: Callable[[], Json] | None = None
    """It is asked last, when every section has added its expressions."""

    def data_for(self, sections: Sequence[Section]) -> Json:
        own = {key: value for section in sections for key, value in section.data.items()}
        return own | ({"sizes": self.sizes()} if self.sizes else {})
