"""A report as plain data. A builder makes one from a result, and text.py and html.py render it.

Document
  facts       what was assumed
  answer      the main figures and the verdict
  sections    blocks under a title: paragraphs, tables, snippets and views
  notes       the result's warnings
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from liverange.frameworks.launch.snippet import Snippet
from liverange.jobs.devices import Budget

Json = dict[str, Any]


class Bytes(NamedTuple):
    """A size. It is shown in binary units, and a page also has the exact count."""

    size: int | None
    qualifier: str = ""
    """Such as "at least ", for a bound."""
    signed: bool = False


class Mark(NamedTuple):
    """A verdict. A page gives it a sign and a colour."""

    holds: bool | None
    text: str
    reason: str = ""
    """Why, and what would cure it. A page sets this in plain type."""


class Code(NamedTuple):
    """A name from a model. In a table that is too wide for the terminal, it loses its middle."""

    text: str


class Flags(NamedTuple):
    """Options of a command line. A line breaks only between them."""

    text: str


class Bar(NamedTuple):
    size: int
    whole: int
    width: int = 20


Cell = str | Bytes | Mark | Code | Flags | Bar


def fit_mark(fits: bool | None) -> Cell:
    return "" if fits is None else Mark(fits, "yes" if fits else "no")


def change(size: int) -> Cell:
    return Bytes(size, signed=True) if size else "none"


class Table(NamedTuple):
    head: Sequence[str]
    """In lower case, or empty for a table without one. A column with no content is left out."""
    align: str
    """A `<` or a `>` for each column."""
    rows: Sequence[Sequence[Cell]]
    most_rows: int | None = None
    """How many the text shows. A page shows more."""

    def without_empty_columns(self) -> "Table":
        columns = enumerate(zip(*self.rows))
        kept = [i for i, cells in columns if not all(c in ("", Bytes(None)) for c in cells)]
        head = [self.head[i] for i in kept] if self.head else []
        rows = [[row[i] for i in kept] for row in self.rows]
        return Table(head, "".join(self.align[i] for i in kept), rows, self.most_rows)


class Lines(NamedTuple):
    """Text that is already laid out, such as a chart of block characters."""

    lines: Sequence[str]


class View(NamedTuple):
    """What only a page can show, with what the text has in its place."""

    name: str
    """A template in assets/, such as `lanes.html`, or the name of a script's view."""
    text: "Callable[[], Sequence[Block]]" = tuple
    caption: str = ""
    content: Callable[[], object] = tuple
    """What a template draws. A script's view gets its data from charts/."""


Block = str | Table | Snippet | Lines | View
"""A string is a paragraph. Empty blocks are left out, and so are sections that have no other."""


@dataclass(frozen=True)
class Section:
    title: str
    content: Sequence[Block] | Callable[[], Sequence[Block]]
    """A function if it takes time. The calculator then sends it after the answer."""
    has_text_title: bool = False
    """Whether the text prints the title too."""
    place: Literal["opening", "body", "closing"] = "body"
    """In the text, the opening precedes the answer and the closing follows the notes."""
    is_for_planned_dims: bool = False
    """Whether a page hides it while the sliders are at other values."""

    def blocks(self) -> list[Block]:
        blocks = self.content() if callable(self.content) else self.content
        return [b for b in blocks if (b.rows if isinstance(b, Table) else b)]


class Figure(NamedTuple):
    key: str
    """Its name in the JSON."""
    label: str
    value: Bytes | str
    note: str = ""


class Fact(NamedTuple):
    label: str
    text: str
    separator: str = ": "


@dataclass(frozen=True)
class Answer:
    headline: Figure
    verdicts: Sequence[Mark] = ()
    remark: str = ""
    parts: Sequence[Figure] = ()
    """What the headline consists of. A plan's page has a stacked bar instead."""
    bars: Sequence[Figure] = ()
    """Sizes that a page draws on one scale with the budget, such as Reserved and Required."""
    budget: Budget | None = None
    figures: Sequence[Figure] = ()
    text: Sequence[Block] | None = None
    """What the text has in place of the headline, the parts and the figures, if not a table."""

    @property
    def explanation(self) -> str:
        """All that follows the verdicts."""
        return " ".join(filter(None, (*(mark.reason for mark in self.verdicts), self.remark)))


@dataclass(frozen=True)
class Document:
    command: str
    title: str
    subtitle: str
    heading: str
    """The title and the subtitle as the first line of the text."""
    answer: Answer
    facts: Sequence[Fact] = ()
    sections: Sequence[Section] = ()
    notes: Sequence[str] = ()
