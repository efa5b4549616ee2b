"""The report of `phases`."""

import os
from collections.abc import Iterator, Sequence
from functools import partial

from liverange.report.document import (
    Answer,
    Bytes,
    Cell,
    Document,
    Figure,
    Mark,
    Section,
    Table,
    View,
)
from liverange.report.phase_lanes import changes_text, lanes, lanes_text, time_text
from liverange.report.verdict import size_verdict
from liverange.report.words import budget_text, plural, sentences, shortened
from liverange.results.phases import Handoff, Phase, PhasePlan
from liverange.support.units import format_size

_PARTS = ("weights", "kv_cache", "gradients", "optimizer")
_NAME_WIDTH = 20


def phases_report(plan: PhasePlan) -> Document:
    name, about = os.path.basename(plan.source), "one step, for each device"
    if plan.unified:
        about += ". Host and device are one memory, so offloading frees nothing"
    chart = View("lanes.html", partial(lanes_text, plan), content=partial(lanes, plan))
    sections = [
        Section("Tenants", [_tenants(plan)], place="opening"),
        Section("Phases and hand-offs", [_phases(plan)], place="opening"),
        Section("One step, to scale" if plan.step_seconds else "One step, not to scale", [chart]),
        Section("Time", [sentences(*_time_sentences(plan))]),
    ]
    heading = f"{name}: {about}."
    return Document("phases", name, about, heading, _answer(plan), (), sections, plan.warnings)


def _answer(plan: PhasePlan) -> Answer:
    peak = Figure("peak_bytes", "Peak", Bytes(plan.peak_bytes), f"in {plan.peak_phase}")
    neediest = max(plan.phases, key=lambda phase: phase.required_bytes)
    adds = f"in {neediest.name}, with the allocator and each tenant's overhead"
    required = Figure("required_bytes", "Required", Bytes(plan.required_bytes), adds)
    size, resident = plan.resident_required_bytes, "required if no tenant left the device"
    if plan.budget:
        fits = size_verdict(size, plan.budget.size, "").holds
        resident += ", which fits" if fits else ", which does not fit"
    figures = [Figure("resident_required_bytes", "All resident", Bytes(size), resident)]
    if not plan.unified:
        host = Figure("host_peak_bytes", "Host", Bytes(plan.host_peak_bytes), "at its fullest")
        figures.insert(0, host)
    verdicts = sorted(_verdicts(plan), key=lambda mark: bool(mark.holds))
    remark = sentences(*_utilization_sentences(plan))
    return Answer(peak, verdicts, remark, bars=[required], budget=plan.budget, figures=figures)


def _verdicts(plan: PhasePlan) -> Iterator[Mark]:
    for name, engine in plan.starved.items():
        has, needs = format_size(engine.kv_cache_bytes), format_size(engine.kv_needed_bytes)
        yield Mark(False, f"Does not fit: {name}'s pool has {has}, and its batch needs {needs}.")
    if plan.budget:
        yield size_verdict(plan.required_bytes, plan.budget.size, budget_text(plan.budget))
    if not plan.unified and (room := plan.host_budget_bytes) is not None:
        yield size_verdict(plan.host_peak_bytes, room, f"the host's budget of {format_size(room)}")


def phase_table(plan: PhasePlan) -> list[Sequence[object]]:
    columns = ("device_bytes", "host_bytes", "to_device_bytes", "to_host_bytes", "seconds")
    rows = []
    for phase, handoff in zip(plan.phases, plan.handoffs):
        between = f"{handoff.after} to {handoff.before}"
        for kind, name, moment in (("phase", phase.name, phase), ("handoff", between, handoff)):
            rows.append([kind, name, *(getattr(moment, column, None) for column in columns)])
            for timer, seconds in getattr(moment, "timers", {}).items():
                rows.append(["timer", f"{name}.{timer}", None, None, None, None, seconds])
    return [["kind", "name", *columns], *rows]


def _tenants(plan: PhasePlan) -> Table:
    rows: list[Sequence[Cell]] = []
    for name, tenant in plan.tenant_plans.items():
        sizes: list[Cell] = [Bytes(tenant.parts.get(part)) for part in _PARTS]
        if tenant.shares:
            sizes[0] = f"{_name(tenant.shares)}'s"
        what = f"{tenant.kind} {_name(tenant.plan.name)}"
        rows.append([_name(name), what, Bytes(tenant.peak_bytes), *sizes])
    return Table(("tenant", "", "peak", "weights", "KV cache", *_PARTS[2:]), "<<>>>>>", rows)


def _phases(plan: PhasePlan) -> Table:
    def host(moment: Phase | Handoff) -> Cell:
        return "" if plan.unified else Bytes(moment.host_bytes)

    rows: list[Sequence[Cell]] = []
    for phase, handoff in zip(plan.phases, plan.handoffs):
        sizes = Bytes(phase.device_bytes), Bytes(phase.required_bytes), host(phase)
        rows.append([_name(phase.name), *sizes, time_text(phase.seconds), _doing_text(phase)])
        for timer, seconds in phase.timers.items():
            within = f"within {phase.name}{_of(seconds, phase.seconds)}"
            rows.append([f"  {_name(timer)}", "", "", "", time_text(seconds), within])
        if changes := changes_text(handoff):
            time = time_text(handoff.seconds)
            if not time and plan.log and (handoff.to_host or handoff.to_device):
                changes += "; timed within the phases"
            rows.append(
                ["  hand-off", Bytes(handoff.device_bytes), "", host(handoff), time, changes]
            )
    return Table(("phase", "peak", "required", "host", "time", ""), "<>>>><", rows)


def _doing_text(phase: Phase) -> str:
    parts = (phase.run and f"runs {phase.run}", phase.hold and f"holds {', '.join(phase.hold)}")
    return "; ".join(map(str, filter(None, parts))) or "holds nothing"


def _utilization_sentences(plan: PhasePlan) -> Iterator[str]:
    for name, share in plan.max_utilization.items():
        if share is None:
            yield f"No utilization of {name} both fits and has room for its batch."
        else:
            kept = plan.resident_max_utilization[name]
            yield (
                f"The largest utilization of {name} that fits is {share:.2f}. With every tenant "
                f"resident, {f'it is {kept:.2f}' if kept else 'none fits'}."
            )


def _time_sentences(plan: PhasePlan) -> Iterator[str]:
    log, link, step = plan.log, plan.bandwidth, plan.step_seconds
    if step is not None:
        yield f"A step takes {time_text(step)}."
    if plan.handoff_seconds:
        on = f" at {format_size(link)}/s" if link and not log else ""
        share = _of(plan.handoff_seconds, step)
        yield f"Hand-offs take {time_text(plan.handoff_seconds)}{on}{share}."
    if log:
        if (untimed := plan.untimed_seconds or 0) >= 0.005:
            share = _of(untimed, step)
            yield f"No timer covers {time_text(untimed)}{share}."
        if others := [f"{name} {time_text(s)}" for name, s in plan.other_timers.items()]:
            yield f"Timers of no phase: {', '.join(others[:10])}{', ...' if others[10:] else ''}."
        left = [(log.incomplete, "incomplete"), (log.paused, "paused")]
        yield f"These are medians over {plural(log.used, 'step')}{_leaving(left)}."
    elif step is None:
        link_hint = ", and --bandwidth for the hand-offs" if plan.handoff_seconds is None else ""
        yield f"For a step's time add --log FILE, or give running phases their seconds{link_hint}."


def _leaving(counts: Sequence[tuple[int, str]]) -> str:
    listed = " and ".join(f"{count:,} {why}" for count, why in counts if count)
    return f", leaving out {listed}" if listed else ""


def _of(seconds: float, step: float | None) -> str:
    return f", {seconds / step:.1%} of it" if step else ""


def _name(name: str) -> str:
    return shortened(name, _NAME_WIDTH)
