"""A comparison of orders on one screen, and as CSV."""

from collections.abc import Sequence

from liverange.analysis.binding import dim_flags
from liverange.report import text
from liverange.report.contractions import contraction_tables
from liverange.report.summary import at_sizes, growth, verdict
from liverange.report.verdict import qualified
from liverange.results.comparison import Comparison
from liverange.results.plan import Plan, Step
from liverange.support.units import format_size

_ONNXRUNTIME_SETTINGS = (
    "options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED",
    "options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL",
)
_PROVISOS = {
    "exact": "",
    "upper_bound": " This holds with the sizes that data decides at their bounds.",
    "lower_bound": " Some sizes are not known, and with them another order may be better.",
}


def comparison_text(comparison: Comparison) -> str:
    best = comparison.best
    return text.sections(
        _heading(comparison),
        _table(comparison) if best else _without_sizes(comparison),
        text.paragraph(conclusion_text(comparison, best)) if best else [],
        verdict(best or comparison.basis.base),
        *contraction_tables(comparison.basis.base, comparison.contractions),
        _saved(comparison),
        text.warning_lines(comparison.warnings),
    )


def order_table(comparison: Comparison) -> list[Sequence[object]]:
    columns = ("name", "peak_bytes", "activation_peak_bytes", "saving_bytes")
    rows = (
        [*map(row.get, columns), *map((row["peak_step"] or {}).get, ("node", "op"))]
        for row in comparison.schedules
    )
    return [[*columns, "peak_node", "peak_op"], *rows]


def _heading(comparison: Comparison) -> list[str]:
    plan = comparison.basis.base
    lifetimes, target = plan.basis.usage.lifetimes, plan.basis.target
    at = at_sizes(plan)
    assumes = f": {target.assumes}" if target.assumes else ""
    return [
        *text.paragraph(f"{plan.basis.name}, {len(lifetimes.steps):,} steps{at}"),
        *text.paragraph(f"Target {target.name}{assumes}."),
        *text.paragraph(f"Not counted: {target.leaves_out}."),
    ]


def _table(comparison: Comparison) -> list[str]:
    base = comparison.basis.base
    rows: list[Sequence[str]] = [("order", "with weights", "activations", "saving")]
    for name, plan in comparison.plans.items():
        sizes = (qualified(plan, size) for size in (plan.peak_bytes, plan.activation_peak_bytes))
        rows.append((text.shortened(name, 16), *sizes, "" if plan is base else _saving(base, plan)))
    bounds = (comparison.peak_lower_bound_bytes, comparison.lower_bound_bytes)
    rows.append(("lower bound", *map(format_size, bounds), ""))

    room = max(text.page_width() - max(map(len, text.table(rows, "<>>>"))) - 2, 12)
    places = ["peak at", *(_node(plan.peak_step, room) for plan in comparison.plans.values()), ""]
    return text.table([(*row, place) for row, place in zip(rows, places)], "<>>><")


def _saving(base: Plan, plan: Plan) -> str:
    """As a share of what order can change, or in bytes where that share would round to nothing."""
    saved = (base.peak_bytes or 0) - (plan.peak_bytes or 0)
    return _share(saved, _movable(base)) if saved else "none"


def _movable(plan: Plan) -> int:
    return (plan.peak_bytes or 0) - (plan.basis.resident_bytes or 0)


def _share(size: int, whole: int) -> str:
    return f"{size / whole:.1%}" if 0 < whole <= 1000 * abs(size) else format_size(size)


def _node(step: Step | None, width: int) -> str:
    if step is None:
        return "-"
    op = text.shortened(step.op, width // 2)
    return f"{op} {text.shortened(step.node, width - len(op) - 1)}"


def conclusion_text(comparison: Comparison, best: Plan) -> str:
    base = comparison.basis.base
    saved = (base.peak_bytes or 0) - (best.peak_bytes or 0)
    gap = (best.peak_bytes or 0) - (comparison.peak_lower_bound_bytes or 0)
    given = f"the {comparison.baseline} order"
    found = f"The best order saves {format_size(saved)} on {given}"
    if not gap:
        line = f"{found}, and" if saved else f"Order cannot help: {given}"
        line += " is proven optimal." if comparison.optimal else " meets the lower bound."
        if step := comparison.floor_step:
            line += f" The floor is set by {_node(step, 80)}."
    else:
        line = (
            f"{found if saved else f'No order was found that beats {given}'}. It is not proven "
            f"optimal: another could save up to {format_size(gap)} more. "
            "A longer --time-limit may tell."
        )
    return line + _PROVISOS[comparison.accuracy]


def _without_sizes(comparison: Comparison) -> list[str]:
    lead = (
        "Which order is best depends on the dimensions. --json has a formula for each fixed "
        f"order, and this is the {comparison.baseline} order's."
    )
    flags = dim_flags(comparison.basis.base.unbound_dims)
    return [
        *text.paragraph(lead),
        *(growth(comparison.basis.base) or text.paragraph(f"Add {flags}")),
    ]


def _saved(comparison: Comparison) -> list[str]:
    if not comparison.basis.saved:
        return []
    return [
        text.printable(f"Saved to {comparison.basis.saved[-1][0]}."),
        "To make ONNX Runtime follow its order, set both of these SessionOptions:",
        *(f"  {setting}" for setting in _ONNXRUNTIME_SETTINGS),
    ]
