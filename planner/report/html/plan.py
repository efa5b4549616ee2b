"""The page of `analyze`, and the parts that every page of a plan has."""

from collections.abc import Sequence

from liverange.analysis.lifetimes import Lifetimes
from liverange.analysis.orders import SIZED_ORDERS
from liverange.ir.tensors import Role
from liverange.report import summary, text
from liverange.report.html.page import Bytes, Cell, Code, Json, Page, Section, Table, fit_mark
from liverange.report.html.runs import run_json
from liverange.report.html.sizes import Sizes
from liverange.report.verdict import QUALIFIERS, ladder, verdict_text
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


def plan_page(asked: Plan) -> Page:
    plan, start = with_numbers(asked)
    lifetimes = plan.basis.usage.lifetimes
    sizes = Sizes([plan.basis.usage.binding], start, is_symbolic=plan.basis.is_symbolic)
    arena = None if plan.basis.target.runtime.has_own_arena else plan.arena_bytes
    figures = [
        ACTIVATION_PEAK,
        *planned_figure(
            "arena_bytes", "Arena", arena, "the activations at fixed offsets, packed quickly"
        ),
        figure("total_bytes", "Total", _total(lifetimes, sizes), "every tensor, nothing reused"),
    ]
    run = run_json(lifetimes, sizes) | {"figures": figures}
    return Page(
        "analyze",
        plan.basis.name,
        f"{len(lifetimes.steps):,} steps",
        assumptions=assumptions(plan),
        notes=plan.warnings,
        sections=[TIMELINE, TREEMAP, *sweep_section(asked, sizes), TENSORS],
        data=plan_json(plan, sizes, [run], largest_remark(asked)),
    )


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


def ladder_figures(plan: Plan) -> list[Json]:
    return [figure for rung in ladder(plan) for figure in planned_figure(*rung)]


def plan_json(
    plan: Plan, sizes: Sizes, runs: Sequence[Json], remark: str = "", kept: Sequence[str] = ()
) -> Json:
    """`remark` is about the values that were planned.

    `kept` tells of choices that were made for those values, and that the page cannot make again.
    """
    budget, room, caveats = plan.basis.budget, plan.basis.room, list(kept)
    if plan.order in SIZED_ORDERS:
        caveats.append(
            f"The {plan.order} order was chosen at {text.dims_text(sizes.free)}, and is kept "
            "here. Another may need less at these values."
        )
    is_revisable = bool(caveats)
    if sizes.accuracy != "exact":
        caveats.append("Planning again at these values may give a tighter bound.")
    return {
        "runs": [run | {"figures": [*ladder_figures(plan), *run["figures"]]} for run in runs],
        "verdict": budget and {"fits": plan.fits, "text": text.printable(verdict_text(plan))},
        "process": {
            "judged": room.judges_process,
            "replayed": room.allocator != "none",
            "overhead": str(room.overhead),
            "vouches": room.vouches,
        },
        "accuracy": sizes.accuracy,
        "budget": budget and {"bytes": str(budget.size), "text": text.budget_text(budget)},
        "remark": text.printable(remark),
        "caveats": caveats,
        "revisable": is_revisable,
        "sizes": sizes.to_json(),
    }


def assumptions(plan: Plan, settings: str = "", with_order: bool = True) -> list[tuple[str, str]]:
    target = plan.basis.target
    order = f", {plan.order} order" if with_order else ""
    return [
        ("Target", f"{target.name}{order}{': ' if target.assumes else ''}{target.assumes}."),
        *([("Settings", settings)] if settings else []),
        ("Not counted", f"{target.leaves_out}."),
    ]


def sweep_section(plan: Plan, sizes: Sizes) -> list[Section]:
    rows = plan.sweep or []
    if not rows:
        return []
    names = [n for n in rows[0].dims if any(row.dims[n] != plan.dims.get(n) for row in rows)]
    largest = rows[0].max.name if rows[0].max else None
    head = [f"largest {name}" if name == largest else name for name in names]
    table = Table(
        [*head, "Peak", "Activations", "Peak at", ""],
        ">" * (len(names) + 2) + "<<",
        [_sweep_row(row, names) for row in rows],
    )
    fixed = "Each row was planned at its own values. They do not follow the sliders."
    return [Section("Sweep", table=table, fixed=fixed if sizes.sliders else "")]


def _sweep_row(row: Plan, names: Sequence[str]) -> list[Cell]:
    values = (row.max.value if row.max and n == row.max.name else row.dims[n] for n in names)
    return [
        *(f"{v:,}" if isinstance(v, int) else v or "no limit" for v in values),
        hedged(row, row.peak_bytes),
        hedged(row, row.activation_peak_bytes),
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
