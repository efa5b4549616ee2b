"""The page of `phases`: one step to scale, with a lane for each tenant."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from liverange.report import phase_lanes, text
from liverange.report import phases as words
from liverange.report.html.page import Answer, Bytes, Cell, Figure, Mark, Page, Section, Table
from liverange.results.phases import Handoff, PhasePlan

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
        verdicts.append(Mark(host <= room, words.fit_sentence(host, room, "the host's budget")))
    resident = "if no tenant left the device"
    if budget:
        fits = words.resident_need(plan) <= budget.size
        resident += "; that fits" if fits else "; that does not fit"
    figures = [Figure("resident_bytes", "All resident", Bytes(plan.resident_bytes), resident)]
    if not plan.unified:
        figures.insert(0, Figure("host_peak_bytes", "Host", Bytes(host), "at its fullest"))
    required = Bytes(plan.required_bytes)
    figures.insert(0, Figure("required_bytes", "Required", required, words.REQUIRED_ADDS))
    if plan.step_seconds is not None:
        share = "" if plan.handoff_share is None else f"{plan.handoff_share:.1%} in hand-offs"
        figures.append(Figure("step_seconds", "Step", words.time_text(plan.step_seconds), share))
    return Answer(
        Figure("peak_bytes", f"Peak, in {plan.peak_phase}", Bytes(plan.peak_bytes)),
        sorted(verdicts, key=lambda mark: bool(mark.holds)),
        " ".join(words.utilization_sentences(plan)),
        figures,
    )


def _lanes(plan: PhasePlan) -> Lanes:
    budget = plan.basis.budget
    top = max(plan.peak_bytes, plan.budget_bytes or 0, 1)
    where = text.budget_text(budget) if budget else ""
    return Lanes(list(plan.tenants), list(_stretches(plan)), top, plan.budget_bytes, where)


def _stretches(plan: PhasePlan) -> Iterator[Stretch]:
    names, step = list(plan.tenants), plan.step_seconds

    def timed(seconds: float | None) -> tuple[str, float]:
        return words.time_text(seconds), (seconds or 0) / step if step else 1

    for number, (phase, handoff) in enumerate(zip(plan.phases, plan.handoffs), 1):
        states = [_STATES[phase_lanes.in_phase(phase, name)] for name in names]
        time, changes = timed(phase.seconds), words.changes_text(handoff)
        yield Stretch(str(number), phase.name, *time, phase.device_bytes, states, changes)
        if step and handoff.seconds:
            states = [_STATES[phase_lanes.between(phase, handoff, name)] for name in names]
            yield Stretch("", "hand-off", *timed(handoff.seconds), handoff.device_bytes, states)
    if step and (plan.untimed_seconds or 0) > 0:
        yield Stretch("", "untimed", *timed(plan.untimed_seconds), None, ["untimed"] * len(names))


def _phase_table(plan: PhasePlan) -> Table:
    rows: list[list[Cell]] = []
    for number, (phase, handoff) in enumerate(zip(plan.phases, plan.handoffs), 1):
        for moment in (phase, handoff):
            if isinstance(moment, Handoff):
                label, doing = ("▾", "hand-off"), words.changes_text(moment)
            else:
                label, doing = (str(number), moment.name), words.doing_text(moment)
            sizes = (Bytes(moment.device_bytes), Bytes(None if plan.unified else moment.host_bytes))
            rows += [[*label, *sizes, words.time_text(moment.seconds), doing]] if doing else []
    return Table(("", "Phase", "Device", "Host", "Time", "What happens"), "><>>><", rows)


def _tenant_table(plan: PhasePlan) -> Table:
    rows: list[list[Cell]] = []
    for name, (kind, own, parts) in plan.basis.tenants.items():
        dims = text.dims_text({n: v for n, v in own.dims.items() if n in ("batch", "seq")})
        what = f"{kind} {own.basis.name}{dims and ', '}{dims}"
        rows.append([name, what, Bytes(own.peak_bytes), *(Bytes(parts.get(p)) for p in _PARTS)])
    return Table(("Tenant", "Plan", "Peak", *_PARTS.values()), "<<>>>>>", rows)
