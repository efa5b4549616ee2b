"""The page of `fit`: each layout's memory against its cost."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from liverange.report import layouts as words
from liverange.report import text
from liverange.report.html.page import Answer, Bytes, Cell, Figure, Mark, Page, Section, Table
from liverange.results.layouts import Layout, Layouts
from liverange.support.units import format_size

_NEAR = 5
"""Points within so many percent of each other, both ways, share a label."""


class Point(NamedTuple):
    label: str
    x: float
    y: float
    """In percent of the chart, from its lower left corner."""
    changes_numerics: bool
    about: str


class Chart(NamedTuple):
    points: Sequence[Point]
    x_title: str
    x_ticks: Sequence[tuple[float, str]]
    y_ticks: Sequence[tuple[float, str]]
    limit: str


def layouts_page(found: Layouts) -> Page:
    best = found.layouts[0] if found.layouts else found.nearest.layout if found.nearest else None
    label = f"The {'best' if found.layouts else 'nearest'} layout requires"
    size = Bytes(best.required_bytes if best else None)
    remark = words.nearest_text(found.nearest) if found.nearest else ""
    answer = Answer(
        Figure("required_bytes", label, size),
        [Mark(found.fits, words.verdict_text(found))],
        f"{remark} {words.fewest_text(found)}".strip(),
    )
    asked = [("Devices", words.where(found)), ("Search", words.effort_text(found))]
    sections = list(_sections(found))
    return Page("fit", found.name, found.question, answer, asked, list(found.warnings), sections)


def _sections(found: Layouts) -> Iterator[Section]:
    numbered = [
        *((str(place), layout) for place, layout in enumerate(found.layouts, 1)),
        *((f"N{place}", layout) for place, layout in enumerate(found.numerics, 1)),
    ]
    if numbered and found.budget:
        lead = "Further left is cheaper, and lower has more room."
        lead += " An N changes the numerics." * bool(found.numerics)
        chart = _chart(numbered, found.budget.size, text.budget_text(found.budget))
        yield Section("Memory against cost", lead, template="layouts.html", content=chart)
    count = len(found.layouts)
    for title, rows in (("Layouts", numbered[:count]), ("With other numerics", numbered[count:])):
        if rows:
            lead = words.RANKING if rows[0][1].costs and rows[0] is numbered[0] else ""
            yield _listing(found, title, lead, rows)
    if found.launch:
        yield Section(words.TO_RUN, template="snippets.html", content=found.launch)


def _listing(
    found: Layouts, title: str, lead: str, numbered: Sequence[tuple[str, Layout]]
) -> Section:
    """Without costs there is room for the options in the table."""
    table, options = _table(found, numbered), [(n, words.flags(x.options)) for n, x in numbered]
    if numbered[0][1].costs:
        return Section(title, lead, table=table, template="options.html", content=options)
    rows = [(f"{n}. {flags}", *row[1:]) for (n, flags), row in zip(options, table.rows)]
    return Section(title, lead, table=Table(table.head, table.align, rows))


def _table(found: Layouts, numbered: Sequence[tuple[str, Layout]]) -> Table:
    costs = [name.capitalize() for name in words.TRAINING_HEAD] if numbered[0][1].costs else []
    rows: list[Sequence[Cell]] = [
        (
            label,
            f"{layout.devices:,}",
            Bytes(layout.required_bytes),
            format_size(layout.spare_bytes),
            *words.cost_cells(layout.costs),
        )
        for label, layout in numbered
    ]
    head = ("Layout", "Devices", "Required", "To spare", *costs)
    return Table(head, "<" + ">" * (len(head) - 1), rows)


def _cost(layout: Layout) -> float:
    return layout.costs.relative_cost if layout.costs else layout.devices


def _chart(numbered: Sequence[tuple[str, Layout]], size: int, limit: str) -> Chart:
    """Memory is what a layout takes of the device, so the top of the chart is the limit."""
    costs, is_training = [_cost(layout) for _, layout in numbered], bool(numbered[0][1].costs)
    margin = max((max(costs) - min(costs)) / 10, 0.01) if is_training else 1
    left, right = min(costs) - margin, max(costs) + margin
    points: list[Point] = []
    for label, layout in numbered:
        x, y = 100 * (_cost(layout) - left) / (right - left), 100 - 100 * layout.spare_bytes / size
        point = Point(label, x, y, bool(layout.numerics), f"{label}: {words.flags(layout.options)}")
        near = (i for i, p in enumerate(points) if max(abs(p.x - x), abs(p.y - y)) < _NEAR)
        if (index := next(near, None)) is None:
            points.append(point)
        else:
            old = points[index]
            about = f"{old.about}; {point.about}"
            points[index] = Point(
                f"{old.label}, {label}", old.x, old.y, old.changes_numerics, about
            )
    ends = sorted({min(costs), max(costs)})
    digits = 2 if is_training else 0
    x_ticks = [(100 * (cost - left) / (right - left), f"{cost:,.{digits}f}") for cost in ends]
    y_ticks = [(share, format_size(size * share // 100)) for share in (0, 50, 100)]
    return Chart(points, "Relative cost" if is_training else "Devices", x_ticks, y_ticks, limit)
