"""The page of `phases`: one step to scale, with a lane for each tenant."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from liverange.report import phase_lanes, text
from liverange.report import phases as words
from liverange.report.html.page import (
    Answer,
    Bytes,
    Cell,
    Figure,
    Ladder,
    Mark,
    Page,
    Section,
    Table,
)
from liverange.report.verdict import Rung, fit_sentence
from liverange.results.phases import Handoff, Phase, PhasePlan

_STATES = {
    phase_lanes.RUNS: "runs",
    phase_lanes.HOLDS: "holds",
    phase_lanes.MOVES: "moves",
    phase_lanes.AWAY: "away",
}
_PARTS = {
    "weights": "Weights",
    "kv_cache": "KV cache",
    "gradients": "Gradients",
    "optimizer": "Optimizer",
}


class Stretch(NamedTuple):
    """A column of the chart: a phase, a hand-off that takes time, or the time without a timer."""

    number: str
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


def phases_page(plan: PhasePlan) -> Page:
    assumptions = [
        ("Dimensions", "those of the file. Each tenant is planned once, so there are no sliders."),
    ]
    if plan.unified:
        assumptions.append(("Memory", "host and device are one, so offloading frees nothing."))
    title = "One step, to scale" if plan.step_seconds else "One step, not to scale"
    times = " ".join(words.time_sentences(plan))
    return Page(
        "phases",
        os.path.basename(plan.basis.source),
        "one step, for each device",
        _answer(plan),
        assumptions,
        plan.warnings,
        [
            Section(title, times, template="lanes.html", content=_lanes(plan)),
            Section("Phases and hand-offs", table=_phase_table(plan)),
            Section("Tenants", table=_tenant_table(plan)),
        ],
    )


def _answer(plan: PhasePlan) -> Answer:
    budget, host, room = plan.basis.budget, plan.host_peak_bytes, plan.host_budget_bytes
    verdicts = [Mark(False, sentence) for sentence in words.starved_sentences(plan)]
    if budget:
        verdicts.append(Mark(*words.device_verdict(plan, budget)))
    if room is not None:
        verdicts.append(Mark(host <= room, fit_sentence(host, room, "the host's budget")))
    resident = "if no tenant left the device"
    if budget:
        fits = words.resident_need(plan) <= budget.size
        resident += "; that fits" if fits else "; that does not fit"
    figures = [Figure("resident_bytes", "All resident", Bytes(plan.resident_bytes), resident)]
    if not plan.unified:
        figures.insert(0, Figure("host_peak_bytes", "Host", Bytes(host), "at its fullest"))
    if plan.step_seconds is not None:
        share = "" if plan.handoff_share is None else f"{plan.handoff_share:.1%} in hand-offs"
        figures.append(Figure("step_seconds", "Step", words.time_text(plan.step_seconds), share))
    return Answer(
        Figure("peak_bytes", f"Peak, in {plan.peak_phase}", Bytes(plan.peak_bytes)),
        sorted(verdicts, key=lambda mark: bool(mark.holds)),
        " ".join(words.utilization_sentences(plan)),
        figures,
        _ladder(plan),
    )


def _ladder(plan: PhasePlan) -> Ladder:
    budget, neediest = plan.basis.budget, max(plan.phases, key=lambda phase: phase.required_bytes)
    required = f"in {neediest.name}, {words.REQUIRED_ADDS}"
    rungs = [
        Rung("", "Live tensors", plan.peak_bytes, f"of every tenant, in {plan.peak_phase}"),
        Rung("required_bytes", "Required", plan.required_bytes, required),
    ]
    return Ladder(rungs, plan.budget_bytes, text.budget_text(budget) if budget else "")


def _lanes(plan: PhasePlan) -> Lanes:
    budget = plan.basis.budget
    top = max(plan.peak_bytes, plan.required_bytes, plan.budget_bytes or 0, 1)
    where = text.budget_text(budget) if budget else ""
    return Lanes(list(plan.tenants), list(_stretches(plan)), top, plan.budget_bytes, where)


def _stretches(plan: PhasePlan) -> Iterator[Stretch]:
    names, step, peak = list(plan.tenants), plan.step_seconds, _peak_number(plan)

    def timed(seconds: float | None) -> tuple[str, float]:
        return words.time_text(seconds), (seconds or 0) / step if step else 1

    for number, (phase, handoff) in enumerate(zip(plan.phases, plan.handoffs), 1):
        states = [_STATES[phase_lanes.in_phase(phase, name)] for name in names]
        time, changes = timed(phase.seconds), words.changes_text(handoff)
        size, required, is_peak = phase.device_bytes, phase.required_bytes, number == peak
        whole = max(phase.seconds or 0, sum(phase.timers.values())) or 1
        timers = [(name, words.time_text(s), s / whole) for name, s in phase.timers.items()]
        yield Stretch(
            str(number), phase.name, *time, size, states, changes, required, is_peak, timers
        )
        if step and handoff.seconds:
            states = [_STATES[phase_lanes.between(phase, handoff, name)] for name in names]
            yield Stretch("", "hand-off", *timed(handoff.seconds), handoff.device_bytes, states)
    if step and (plan.untimed_seconds or 0) > 0:
        yield Stretch("", "untimed", *timed(plan.untimed_seconds), None, ["untimed"] * len(names))


def _peak_number(plan: PhasePlan) -> int:
    return 1 + [phase.device_bytes for phase in plan.phases].index(plan.peak_bytes)


def _phase_table(plan: PhasePlan) -> Table:
    def host(moment: Phase | Handoff) -> Bytes:
        return Bytes(None if plan.unified else moment.host_bytes)

    rows: list[list[Cell]] = []
    following = [*plan.phases[1:], plan.phases[0]]
    for number, (phase, handoff, after) in enumerate(zip(plan.phases, plan.handoffs, following), 1):
        name = f"{number} {phase.name}{' (the peak)' * (number == _peak_number(plan))}"
        sizes = Bytes(phase.device_bytes), Bytes(phase.required_bytes), host(phase)
        time = words.time_text(phase.seconds) or "not given"
        rows.append([name, *sizes, time, words.doing_text(phase)])
        for timer, seconds in phase.timers.items():
            within = words.within_text(phase, seconds)
            rows.append([f"↳ {timer}", "", "", "", words.time_text(seconds), within])
        if changes := words.changes_text(handoff):
            time = _handoff_time(plan, handoff, (after, phase))
            rows.append(
                ["▾ hand-off", Bytes(handoff.device_bytes), "", host(handoff), time, changes]
            )
    return Table(("Phase", "Tensors", "Required", "Host", "Time", "What happens"), "<>>>><", rows)


def _handoff_time(plan: PhasePlan, handoff: Handoff, beside: Sequence[Phase]) -> str:
    """A log has no timer for a hand-off. A phase beside it in which nothing runs has its time."""
    if handoff.seconds is not None:
        return words.time_text(handoff.seconds)
    if not (handoff.to_host or handoff.to_device):
        return "nothing moves"
    if idle := next((p for p in beside if not p.run and p.seconds is not None), None):
        return f"within {idle.name}'s {words.time_text(idle.seconds)}"
    return "within the phases' times" if plan.basis.log else "needs --bandwidth"


def _tenant_table(plan: PhasePlan) -> Table:
    rows: list[list[Cell]] = []
    for name, (kind, own, parts, peak, shares) in plan.basis.tenants.items():
        dims = text.dims_text({n: v for n, v in own.dims.items() if n in ("batch", "seq")})
        what = f"{kind} {own.basis.name}{dims and ', '}{dims}"
        sizes: list[Cell] = [Bytes(parts.get(part)) for part in _PARTS]
        sizes[0] = f"{shares}'s" if shares else sizes[0]
        rows.append([name, what, Bytes(peak), *sizes])
    return Table(("Tenant", "Plan", "Peak", *_PARTS.values()), "<<>>>>>", rows)
