"""The page of `analyze`, and the parts that every page of a plan has."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from liverange.analysis.liveness import Lifetimes
from liverange.analysis.lower_bounds import emptiable, floors
from liverange.analysis.orders import SIZED_ORDERS
from liverange.analysis.rounding import delicate
from liverange.ir.tensors import Role
from liverange.jobs.runtime import runtime_of
from liverange.report import summary, text
from liverange.report.html.page import Bytes, Cell, Code, Json, Live, Page, Section, Table, fit_mark
from liverange.report.html.runs import run_json
from liverange.report.html.sizes import Sizes
from liverange.report.verdict import QUALIFIERS, WORDS, Rung, ladder, verdict_text
from liverange.results.plan import Plan, with_numbers

TIMELINE = Section("Memory over the steps", view="timeline")
TREEMAP = Section("What the memory holds", view="treemap")
TENSORS = Section("Tensors", view="tensors")
ACTIVATION_PEAK: Json = {
    "key": "activation_peak_bytes",
    "label": "Activations",
    "note": "the most that inputs, intermediates, outputs and scratch take",
    "highest_of": ["inputs", "intermediates", "outputs", "scratch"],
}


class Kept(NamedTuple):
    """A choice that was made for the planned values, and that the page cannot make again."""

    caveat: str
    may_fall: bool = False
    may_rise: bool = False
    """Which way the peak may go if the choice is made for other values."""


def plan_page(asked: Plan, live: Live = None) -> Page:
    plan, start = with_numbers(asked)
    lifetimes, sizes = plan.basis.usage.lifetimes, graph_sizes(plan, start, bool(live))
    arena = None if runtime_of(plan.basis.target).has_own_arena else plan.arena_bytes
    figures = [
        ACTIVATION_PEAK,
        *planned_figure(
            "arena_bytes", "Arena", arena, "the activations at fixed offsets, packed quickly"
        ),
        figure("total_bytes", "Total", _total(lifetimes, sizes), "every tensor, nothing reused"),
    ]
    runs = runs_json(plan, sizes, [run_json(lifetimes, sizes) | {"figures": figures}], live)
    return Page(
        "analyze",
        plan.basis.name,
        f"{len(lifetimes.steps):,} steps",
        assumptions=assumptions(plan),
        notes=plan.warnings,
        sections=[TIMELINE, TREEMAP, *sweep_section(asked, sizes, summary.SWEPT), TENSORS],
        data=runs | plan_json(plan, sizes, largest_remark(asked)),
        sizes=sizes.to_json,
    )


def graph_sizes(plan: Plan, start: Mapping[str, int], is_live: bool = False) -> Sizes:
    usage = plan.basis.usage
    sizes = Sizes([usage.binding], start, is_symbolic=plan.basis.is_symbolic, is_live=is_live)
    if sizes.sliders:
        sizes.emptiable = emptiable(usage.binding.graph, usage.lifetimes)
    return sizes


def largest_remark(plan: Plan) -> str:
    if plan.max and plan.max.value == 0:
        which = "that the model allows" if plan.max.is_certain else "that was tried"
        return f"No {plan.max.name} {which} fits."
    return summary.largest_text(plan)


def figure(key: str, label: str, size: int, note: str = "") -> Json:
    """A figure that follows the sliders. `size` is an index of `Sizes`."""
    return {"key": key, "label": label, "note": note, "size": size}


def planned_figure(key: str, label: str, value: int | str | None, note: str = "") -> list[Json]:
    """A count of bytes, or a text, that holds only at the values that the page opens at."""
    shown = {"bytes": str(value)} if isinstance(value, int) else {"text": value}
    return [] if value is None else [{"key": key, "label": label, "note": note, **shown}]


def runs_json(
    plan: Plan, sizes: Sizes, runs: Sequence[Json], live: Live = None, **more: object
) -> Json:
    """What the peak, the timeline and the treemap need. The calculator gets it at once."""
    budget = plan.basis.budget
    data = {
        **more,
        "runs": runs,
        "accuracy": sizes.accuracy,
        "qualifier": QUALIFIERS[sizes.accuracy],
        "budget": budget and {"bytes": str(budget.size), "text": text.budget_text(budget)},
    }
    if live:
        live(data | {"sizes": sizes.to_json()})
    return {} if live else data


def plan_json(
    plan: Plan,
    sizes: Sizes,
    remark: str = "",
    kept: Sequence[Kept] = (),
    stages: Sequence[Lifetimes] = (),
) -> Json:
    """`remark` is about the values that were planned. `stages` has the lifetimes of the runs."""
    budget, limit = plan.basis.budget, plan.basis.limit
    kept = [*kept, *_own_choices(plan, sizes)] if sizes.sliders else []
    stages = stages or [plan.basis.usage.lifetimes]
    has_floor = budget and sizes.accuracy != "upper_bound" and any(k.may_fall for k in kept)
    is_planned = budget and plan.peak_bytes is not None
    return {
        "ladder": [
            {"key": key, "label": label, "size": str(size), "adds": adds}
            for key, label, size, adds in _explained(plan)
        ],
        "verdict": is_planned and {"fits": plan.fits, "text": text.printable(verdict_text(plan))},
        "judging": {
            "words": WORDS,
            "room": str(limit.for_tensors),
            "replayed": limit.allocator.is_replayed,
            "vouches": not limit.doubts,
            "may_fall": any(choice.may_fall for choice in kept),
            "may_rise": any(choice.may_rise for choice in kept),
            "floors": [_floor(stage, sizes) for stage in stages] if has_floor else [],
            "peaks": [peak_of(stage, sizes) for stage in stages] if sizes.sliders else [],
        },
        "remark": text.printable(remark),
        "caveats": [choice.caveat for choice in kept],
    }


def _explained(plan: Plan) -> list[Rung]:
    """A bar that passes the limit under "Fits" needs its reason."""
    rungs = ladder(plan)
    if plan.touched_bytes is None and rungs and rungs[0].size > rungs[-1].size:
        key, label, size, adds = rungs[0]
        rungs[0] = Rung(key, label, size, f"{adds}, and gives some back under pressure")
    return rungs


def _own_choices(plan: Plan, sizes: Sizes) -> Iterator[Kept]:
    graph, at = plan.basis.usage.binding.graph, text.dims_text(sizes.free)
    if plan.order in SIZED_ORDERS:
        chosen = f"The {plan.order} order was chosen at {at}, and is kept here."
        yield Kept(f"{chosen} Another may need less at these values.", True, plan.order != "best")
    if sizes.accuracy != "exact":
        may_fall = sizes.accuracy == "upper_bound" and graph.origin is not None
        yield Kept("Planning again at these values may give a tighter bound.", may_fall)
    elif delicate(graph).is_inexact or delicate(graph).is_narrow:
        yield Kept("The model rounds sizes in a way that only planning can follow.", True, True)


def peak_of(lifetimes: Lifetimes, sizes: Sizes) -> int:
    return sizes.highest(term.size for term in lifetimes.peak_terms)


def _floor(lifetimes: Lifetimes, sizes: Sizes) -> list[int]:
    """What is resident, and the most that one node needs. No choice lowers their sum."""
    resident = sizes.total(buffer.size for buffer in lifetimes.trace.buffers if buffer.resident)
    return [resident, sizes.highest([0, *(sum(needed) for needed in floors(lifetimes))])]


def assumptions(plan: Plan, settings: str = "", with_order: bool = True) -> list[tuple[str, str]]:
    target = plan.basis.target
    order = f", {plan.order} order" if with_order else ""
    return [
        ("Target", f"{target.name}{order}{': ' if target.assumes else ''}{target.assumes}."),
        *([("Settings", settings)] if settings else []),
        ("Not counted", f"{target.leaves_out}."),
    ]


def sweep_section(plan: Plan, sizes: Sizes, columns: Mapping[str, str]) -> list[Section]:
    """`columns` are those of the command's own table."""
    rows = plan.sweep or []
    if not rows:
        return []
    names = [n for n in rows[0].dims if any(row.dims[n] != plan.dims.get(n) for row in rows)]
    largest = rows[0].max.name if rows[0].max else None
    names += [largest] if largest and largest not in names else []
    head = [f"largest {name}" if name == largest else name for name in names]
    table = Table(
        [*head, "Peak", *map(str.capitalize, columns), "Peak at", ""],
        ">" * (len(names) + len(columns) + 1) + "<<",
        [_sweep_row(row, names, columns.values()) for row in rows],
    )
    fixed = "Each row was planned at its own values. They do not follow the sliders."
    return [Section("Sweep", table=table, fixed=fixed if sizes.sliders else "")]


def _sweep_row(row: Plan, names: Sequence[str], figures: Iterable[str]) -> list[Cell]:
    values = (row.max.value if row.max and n == row.max.name else row.dims[n] for n in names)
    return [
        *(f"{v:,}" if isinstance(v, int) else v or "no limit" for v in values),
        *(hedged(row, getattr(row, name)) for name in ("peak_bytes", *figures)),
        Code(row.peak_step.node if row.peak_step else ""),
        fit_mark(row.fits),
    ]


def hedged(plan: Plan, size: int | None) -> Bytes:
    return Bytes(size, QUALIFIERS[plan.accuracy])


def role_total(lifetimes: Lifetimes, sizes: Sizes, role: Role) -> int:
    return sizes.total(buffer.size for buffer in lifetimes.trace.buffers if buffer.role is role)


def _total(lifetimes: Lifetimes, sizes: Sizes) -> int:
    weights = (buffer.size for buffer in lifetimes.trace.buffers if buffer.role is Role.WEIGHT)
    others = lifetimes.besides_weights()
    return sizes.total([*weights, *map(lifetimes.storage.size, others)])
