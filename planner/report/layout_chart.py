"""The chart of `fit`: what each layout requires, against its cost."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from liverange.jobs.devices import Budget
from liverange.report.words import budget_text
from liverange.results.layouts import Layout
from liverange.support.units import format_size

_NEAR = 5
"""Points within so many percent of each other, both ways, share a label."""


class Point(NamedTuple):
    label: str
    x: float
    y: float
    """In percent of the chart, from its lower left corner."""
    changes_numerics: bool


class Chart(NamedTuple):
    points: Sequence[Point]
    x_title: str
    x_ticks: Sequence[tuple[float, str]]
    y_ticks: Sequence[tuple[float, str]]
    limit: str


def layout_chart(layouts: Mapping[str, Layout], budget: Budget) -> Chart:
    """The top of the chart is the budget."""
    costs = [x.costs.relative_cost if x.costs else x.devices for x in layouts.values()]
    is_training = any(layout.costs for layout in layouts.values())
    margin = max((max(costs) - min(costs)) / 10, 0.01) if is_training else 1

    def across(cost: float) -> float:
        return 100 * (cost - min(costs) + margin) / (max(costs) - min(costs) + 2 * margin)

    points: list[Point] = []
    for (label, layout), cost in zip(layouts.items(), costs):
        x, y = across(cost), 100 * layout.required_bytes / budget.size
        near = (i for i, p in enumerate(points) if max(abs(p.x - x), abs(p.y - y)) < _NEAR)
        if (index := next(near, None)) is None:
            points.append(Point(label, x, y, bool(layout.numerics)))
        else:
            points[index] = points[index]._replace(label=f"{points[index].label}, {label}")
    title, digits = ("Relative cost", 2) if is_training else ("Devices", 0)
    x_ticks = [(across(cost), f"{cost:,.{digits}f}") for cost in sorted({min(costs), max(costs)})]
    y_ticks = [(share, format_size(budget.size * share // 100)) for share in (0, 50, 100)]
    return Chart(points, title, x_ticks, y_ticks, budget_text(budget))
