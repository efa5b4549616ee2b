"""One step from left to right, with a lane for each tenant."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from liverange.report.document import Block, Lines, Table
from liverange.report.text import page_width, paragraph, width_of
from liverange.report.words import budget_text, printable, shortened
from liverange.results.phases import Handoff, Phase, PhasePlan
from liverange.support.units import format_size

STATES = {
    "runs": ("█", "runs"),
    "holds": ("▒", "holds memory"),
    "moves": ("≈", "moves"),
    "away": ("·", "offloaded"),
    "untimed": ("?", "untimed"),
}
"""Each with its sign in the text, and its words in the legend."""
_NAME_WIDTH = 16


class Stretch(NamedTuple):
    """A column of the chart: a phase, a hand-off that takes time, or the time without a timer."""

    name: str
    time: str
    share: float
    device_bytes: int | None
    states: Sequence[str]
    """One for each tenant."""
    handoff: str = ""
    """What changes at its end."""
    required_bytes: int | None = None
    is_peak: bool = False
    timers: Sequence[tuple[str, str, float]] = ()
    """The name and the time of each within it, and its share of the stretch."""


class Lanes(NamedTuple):
    tenants: Sequence[str]
    stretches: Sequence[Stretch]
    top: int
    budget_bytes: int | None
    budget_text: str
    legend: dict[str, str]


def lanes(plan: PhasePlan) -> Lanes:
    stretches = list(_stretches(plan))
    top = max(plan.peak_bytes, plan.required_bytes, plan.budget_bytes or 0, 1)
    where = budget_text(plan.budget) if plan.budget else ""
    used = {state for stretch in stretches for state in stretch.states}
    legend = {state: words for state, (_, words) in STATES.items() if state in used}
    return Lanes(list(plan.tenants), stretches, top, plan.budget_bytes, where, legend)


def lanes_text(plan: PhasePlan) -> list[Block]:
    chart = lanes(plan)
    stretches = [stretch for stretch in chart.stretches if stretch.share > 0]
    names = [shortened(name, _NAME_WIDTH) for name in chart.tenants]
    room = page_width() - max(map(width_of, names)) - 4
    if not stretches or len(stretches) > room:
        return []
    columns = list(zip(stretches, column_counts([s.share for s in stretches], room)))
    rows = [("", "".join(_label(s.name if s.required_bytes else "", n) for s, n in columns))]
    for index, name in enumerate(names):
        rows.append((name, "".join(STATES[s.states[index]][0] * n for s, n in columns)))
    legend = "   ".join(" ".join(STATES[state]) for state in chart.legend)
    scale = (
        " to scale, with a column at least for each part" if plan.step_seconds else ", not to scale"
    )
    return [f"One step{scale}:", Table([], "<<", rows), Lines(paragraph(legend, "  "))]


def column_counts(seconds: Sequence[float], room: int) -> list[int]:
    """Widths in proportion that fill the room, with none below 1."""
    exact = [room * part / sum(seconds) for part in seconds]
    widths = [max(int(share), 1) for share in exact]
    while change := (sum(widths) < room) - (sum(widths) > room):
        open_to_it = (i for i, width in enumerate(widths) if width + change >= 1)
        widths[max(open_to_it, key=lambda i: change * (exact[i] - widths[i]))] += change
    return widths


def _stretches(plan: PhasePlan) -> Iterator[Stretch]:
    names, step, peak = (
        list(plan.tenants),
        plan.step_seconds,
        max(plan.phases, key=lambda p: p.device_bytes),
    )

    def timed(seconds: float | None) -> tuple[str, float]:
        return time_text(seconds), (seconds or 0) / step if step else 1

    for phase, handoff in zip(plan.phases, plan.handoffs):
        states = [_in_phase(phase, name) for name in names]
        time, changes = timed(phase.seconds), changes_text(handoff)
        size, required, is_peak = phase.device_bytes, phase.required_bytes, phase is peak
        whole = max(phase.seconds or 0, sum(phase.timers.values())) or 1
        timers = [(name, time_text(s), s / whole) for name, s in phase.timers.items()]
        yield Stretch(phase.name, *time, size, states, changes, required, is_peak, timers)
        if step and handoff.seconds:
            states = [_between(phase, handoff, name) for name in names]
            yield Stretch("hand-off", *timed(handoff.seconds), handoff.device_bytes, states)
    if step and (plan.untimed_seconds or 0) > 0:
        yield Stretch("untimed", *timed(plan.untimed_seconds), None, ["untimed"] * len(names))


def _in_phase(phase: Phase, tenant: str) -> str:
    return "runs" if phase.run == tenant else "holds" if _owns(tenant, phase.hold) else "away"


def _between(after: Phase, handoff: Handoff, tenant: str) -> str:
    if _owns(tenant, [*handoff.to_host, *handoff.to_device]):
        return "moves"
    return "away" if _in_phase(after, tenant) == "away" else "holds"


def _owns(tenant: str, parts: Sequence[str]) -> bool:
    return any(part.rpartition(".")[0] == tenant for part in parts)


def _label(name: str, width: int) -> str:
    """A name stands over its stretch only if it fits there."""
    name = printable(name)
    cells = width_of(name)
    return name + " " * (width - cells) if cells < width else " " * width


def changes_text(handoff: Handoff) -> str:
    parts = (
        handoff.to_host and f"{format_size(handoff.to_host_bytes)} out",
        handoff.dropped and f"drops {', '.join(handoff.dropped)}",
        handoff.to_device and f"{format_size(handoff.to_device_bytes)} in",
        handoff.allocated and f"makes {', '.join(handoff.allocated)}",
    )
    return "; ".join(map(str, filter(None, parts)))


def time_text(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1000:.2g} ms" if 0 < seconds < 0.01 else f"{seconds:,.2f} s"
