"""The phases of one step on one screen, and as CSV."""

import os
from collections.abc import Iterator, Sequence

from liverange.jobs.devices import Budget
from liverange.report import text
from liverange.report.phase_lanes import lanes
from liverange.report.verdict import fit_sentence
from liverange.results.phases import Handoff, Phase, PhasePlan
from liverange.support.units import format_size

_PARTS = ("weights", "kv_cache", "gradients", "optimizer")
_NAME_WIDTH = 20
REQUIRED_ADDS = "with the allocator and each tenant's overhead"


def phases_text(plan: PhasePlan) -> str:
    return text.sections(
        _heading(plan),
        _tenant_table(plan),
        _phase_table(plan),
        [line for sentence in _verdicts(plan) for line in text.paragraph(sentence)],
        lanes(plan),
        text.paragraph(" ".join(time_sentences(plan))),
        text.warning_lines(plan.warnings),
    )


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


def _heading(plan: PhasePlan) -> list[str]:
    subject = f"{os.path.basename(plan.basis.source)}: one step, for each device"
    shared = ". Host and device are one memory, so offloading frees nothing" * plan.unified
    return text.paragraph(f"{subject}{shared}.")


def _tenant_table(plan: PhasePlan) -> list[str]:
    tenants = plan.basis.tenants
    shown = [name for name in _PARTS if any(name in tenant.parts for tenant in tenants.values())]
    rows = [["tenant", "", "peak", *shown]]
    for name, (kind, own, parts, peak, shares) in tenants.items():
        cells = [format_size(size) for size in (peak, *map(parts.get, shown))]
        cells[1] = f"{_name(shares)}'s" if shares else cells[1]
        rows.append([_name(name), f"{kind} {text.shortened(own.basis.name, _NAME_WIDTH)}", *cells])
    return text.table(rows, "<<" + ">" * (1 + len(shown)))


def _phase_table(plan: PhasePlan) -> list[str]:
    rows, actions = [["phase", "device", "host", "time"]], [""]
    for phase, handoff in zip(plan.phases, plan.handoffs):
        rows.append([_name(phase.name), *_figures(phase)])
        actions.append(doing_text(phase))
        for timer, seconds in phase.timers.items():
            rows.append([f"  {_name(timer)}", "", "", time_text(seconds)])
            actions.append(within_text(phase, seconds))
        if changes := changes_text(handoff):
            rows.append(["  hand-off", *_figures(handoff)])
            actions.append(changes)
    kept = [0, 1, *[2] * (not plan.unified), *[3] * any(row[3] for row in rows[1:])]
    rows, align = [[row[column] for column in kept] for row in rows], "<>>>"[: len(kept)]
    lines = text.table(rows, align)
    width = max(map(text.cells_of, lines))
    leads = (line + " " * (width + 2 - text.cells_of(line)) for line in lines)
    wrapped = (text.paragraph(action, lead) or [lead] for action, lead in zip(actions, leads))
    return [line.rstrip() for part in wrapped for line in part]


def _figures(moment: Phase | Handoff) -> list[str]:
    return [
        format_size(moment.device_bytes),
        format_size(moment.host_bytes),
        time_text(moment.seconds),
    ]


def doing_text(phase: Phase) -> str:
    parts = (phase.run and f"runs {phase.run}", phase.hold and f"holds {', '.join(phase.hold)}")
    return "; ".join(map(str, filter(None, parts))) or "holds nothing"


def within_text(phase: Phase, seconds: float) -> str:
    return f"within {phase.name}{_of(seconds, phase.seconds)}"


def changes_text(handoff: Handoff) -> str:
    parts = (
        handoff.to_host and f"{format_size(handoff.to_host_bytes)} out",
        handoff.dropped and f"drops {', '.join(handoff.dropped)}",
        handoff.to_device and f"{format_size(handoff.to_device_bytes)} in",
        handoff.allocated and f"makes {', '.join(handoff.allocated)}",
    )
    return "; ".join(map(str, filter(None, parts)))


def _verdicts(plan: PhasePlan) -> Iterator[str]:
    budget = plan.basis.budget
    peak = f"The peak is {format_size(plan.peak_bytes)}, in {plan.peak_phase}."
    peak += f" {format_size(plan.required_bytes)} is required, {REQUIRED_ADDS}."
    yield f"{peak} {device_verdict(plan, budget)[1]}" if budget else peak
    yield from starved_sentences(plan)
    if not plan.unified:
        host, room = plan.host_peak_bytes, plan.host_budget_bytes
        fit = "" if room is None else fit_sentence(host, room, f"its budget of {format_size(room)}")
        yield f"The host holds up to {format_size(host)}. {fit}"
    resident = f"Keeping every tenant resident would need {format_size(resident_need(plan))}"
    if budget:
        resident += ", which fits" if resident_need(plan) <= budget.size else ", which does not fit"
    yield f"{resident}."
    yield from utilization_sentences(plan)


def device_verdict(plan: PhasePlan, budget: Budget) -> tuple[bool, str]:
    needed = plan.required_bytes
    return needed <= budget.size, fit_sentence(needed, budget.size, text.budget_text(budget))


def resident_need(plan: PhasePlan) -> int:
    return plan.resident_required_bytes


def starved_sentences(plan: PhasePlan) -> Iterator[str]:
    for name, engine in plan.basis.starved.items():
        yield (
            f"Does not fit: {name}'s pool has {format_size(engine.kv_cache_bytes)}, and its batch "
            f"needs {format_size(engine.kv_needed_bytes)}."
        )


def utilization_sentences(plan: PhasePlan) -> Iterator[str]:
    for name, share in plan.max_utilization.items():
        if share is None:
            yield f"No utilization of {name} both fits and has room for its batch."
        else:
            kept = plan.resident_max_utilization[name]
            yield (
                f"The largest utilization of {name} that fits is {share:.2f}. With every tenant "
                f"resident, {f'it is {kept:.2f}' if kept else 'none fits'}."
            )


def time_sentences(plan: PhasePlan) -> Iterator[str]:
    log, link, step = plan.basis.log, plan.basis.bandwidth, plan.step_seconds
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
            yield f"Timers of no phase: {', '.join(others[:10])}{', ...' * (len(others) > 10)}."
        left = [(log.incomplete, "incomplete"), (log.paused, "paused")]
        yield f"These are medians over {_steps(log.used)}{_leaving(left)}."
    elif step is None:
        link_hint = ", and --bandwidth for the hand-offs" if plan.handoff_seconds is None else ""
        yield f"For a step's time add --log FILE, or give running phases their seconds{link_hint}."


def _leaving(counts: Sequence[tuple[int, str]]) -> str:
    listed = " and ".join(f"{count:,} {why}" for count, why in counts if count)
    return f", leaving out {listed}" if listed else ""


def _steps(count: int) -> str:
    return f"{count:,} step{'s' * (count != 1)}"


def _of(seconds: float, step: float | None) -> str:
    return f", {seconds / step:.1%} of it" if step else ""


def time_text(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1000:.2g} ms" if 0 < seconds < 0.01 else f"{seconds:,.2f} s"


def _name(name: str) -> str:
    return text.shortened(name, _NAME_WIDTH)
