"""One step from left to right, with a lane for each tenant."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from liverange.report import text
from liverange.results.phases import Handoff, Phase, PhasePlan

RUNS, HOLDS, MOVES, AWAY, _UNTIMED = "█", "▒", "≈", "·", "?"
_LEGEND = {RUNS: "runs", HOLDS: "holds memory", MOVES: "moves", AWAY: "offloaded"}
_NAME_WIDTH = 16


class _Stretch(NamedTuple):
    label: str
    seconds: float
    marks: Sequence[str]
    """One for each tenant."""


def lanes(plan: PhasePlan) -> list[str]:
    to_scale = bool(plan.step_seconds)
    stretches = [s for s in _stretches(plan, to_scale) if s.seconds > 0]
    names = [text.shortened(name, _NAME_WIDTH) for name in plan.tenants]
    room = text.page_width() - max(map(len, names)) - 4
    if not stretches or len(stretches) > room:
        return []
    widths = column_counts([stretch.seconds for stretch in stretches], room)
    rows = [("", "".join(_label(s.label, width) for s, width in zip(stretches, widths)))]
    for index, name in enumerate(names):
        rows.append((name, "".join(s.marks[index] * n for s, n in zip(stretches, widths))))
    used = {mark for stretch in stretches for mark in stretch.marks}
    legend = (f"{m} {what}" for m, what in {**_LEGEND, _UNTIMED: "untimed"}.items() if m in used)
    title = "One step to scale, with a column at least for each part:"
    return [
        title if to_scale else "One step, not to scale:",
        *text.table(rows, "<<"),
        *text.paragraph("   ".join(legend), "  "),
    ]


def column_counts(seconds: Sequence[float], room: int) -> list[int]:
    """Widths in proportion that fill the room, with none below 1."""
    exact = [room * part / sum(seconds) for part in seconds]
    widths = [max(int(share), 1) for share in exact]
    while change := (sum(widths) < room) - (sum(widths) > room):
        open_to_it = (i for i, width in enumerate(widths) if width + change >= 1)
        widths[max(open_to_it, key=lambda i: change * (exact[i] - widths[i]))] += change
    return widths


def _stretches(plan: PhasePlan, to_scale: bool) -> Iterator[_Stretch]:
    names = list(plan.tenants)
    for phase, handoff in zip(plan.phases, plan.handoffs):
        marks = [in_phase(phase, name) for name in names]
        yield _Stretch(phase.name, (phase.seconds or 0) if to_scale else 1, marks)
        if to_scale and handoff.seconds:
            yield _Stretch("", handoff.seconds, [between(phase, handoff, name) for name in names])
    if to_scale:
        yield _Stretch("", plan.untimed_seconds or 0, _UNTIMED * len(names))


def in_phase(phase: Phase, tenant: str) -> str:
    return RUNS if phase.run == tenant else HOLDS if _owns(tenant, phase.hold) else AWAY


def between(after: Phase, handoff: Handoff, tenant: str) -> str:
    if _owns(tenant, [*handoff.to_host, *handoff.to_device]):
        return MOVES
    return AWAY if in_phase(after, tenant) == AWAY else HOLDS


def _owns(tenant: str, parts: Sequence[str]) -> bool:
    return any(part.rpartition(".")[0] == tenant for part in parts)


def _label(name: str, width: int) -> str:
    """A name stands over its stretch only if it fits there."""
    name = text.printable(name)
    cells = text.cells_of(name)
    return name + " " * (width - cells) if cells < width else " " * width
