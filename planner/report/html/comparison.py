"""The page of `compare`: the orders laid over each other, then the best of them in full."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from liverange.analysis.binding import dim_flags
from liverange.analysis.liveness import Lifetimes
from liverange.analysis.orders import SIZED_ORDERS
from liverange.analysis.start_values import start_values
from liverange.report import text
from liverange.report.comparison import conclusion_text
from liverange.report.html import plan as common
from liverange.report.html.page import Bytes, Code, Json, Page, Section, Table, fit_mark
from liverange.report.html.runs import Pool, buffers_json, by_role, differences, run_json
from liverange.report.html.sizes import Sizes
from liverange.results.comparison import Comparison


def comparison_page(comparison: Comparison) -> Page:
    plan = comparison.best or comparison.basis.base
    lifetimes, start = plan.basis.usage.lifetimes, start_values(plan.basis.usage.binding)
    sizes = common.graph_sizes(plan, start)
    bound = comparison.peak_lower_bound_bytes
    figures = [
        common.ACTIVATION_PEAK,
        *common.planned_figure(
            "peak_lower_bound_bytes", "Lower bound", bound, "no order has a lower peak"
        ),
    ]
    run = run_json(lifetimes, sizes) | {"figures": figures}
    remark = f"Only fixed orders are compared. For a search, add {dim_flags(start)}"
    if comparison.best:
        remark = conclusion_text(comparison, comparison.best)
    fixed = (
        f"The {' and '.join(SIZED_ORDERS)} orders and the lower bound were found at "
        f"{text.dims_text(sizes.free)}. The sliders resize each order, but search for no other."
    )
    orders = _orders_json(comparison, lifetimes, sizes)
    unsearched = common.Kept("A search at these values may find a better order.", may_fall=True)
    return Page(
        "compare",
        plan.basis.name,
        f"{len(lifetimes.steps):,} steps",
        assumptions=common.assumptions(plan, with_order=False),
        notes=comparison.warnings,
        sections=[
            Section("Orders", view="orders", fixed=fixed if sizes.sliders and not start else ""),
            *(_contractions(einsum, sizes) for einsum in comparison.contractions),
            Section(f"Memory in the {plan.order} order", view="timeline"),
            common.TREEMAP,
            common.TENSORS,
        ],
        data={
            "orders": orders,
            **common.runs_json(plan, sizes, [run]),
            **common.plan_json(plan, sizes, remark, [] if comparison.best else [unsearched]),
        },
        sizes=sizes.to_json,
    )


def _orders_json(comparison: Comparison, shown: Lifetimes, sizes: Sizes) -> Json:
    """Orders often coincide. Each distinct one is kept once, and names its nodes by position."""
    position = {node: step for step, node in enumerate(shown.all_steps)}
    distinct, bound = Pool[Lifetimes](), comparison.peak_lower_bound_bytes
    rows = [
        {
            "name": text.printable(name),
            "order": distinct(plan.basis.usage.lifetimes),
            "fits": plan.fits,
        }
        for name, plan in comparison.plans.items()
    ]
    return {
        "rows": rows,
        "baseline": list(comparison.plans).index(comparison.baseline),
        "shown": list(comparison.plans).index("best" if comparison.best else comparison.baseline),
        "bound": None if bound is None else str(bound),
        "distinct": [
            buffers_json(
                order.trace, sizes, (by_role(order.trace, b)[0] for b in order.trace.buffers)
            )
            | {"steps": differences(position[n] for n in order.all_steps)}
            for order in distinct.indices
        ],
    }


def _contractions(einsum: Mapping[str, Any], sizes: Sizes) -> Section:
    rows = [
        (
            order["name"],
            Bytes(order["peak_bytes"]),
            Bytes(order["largest_intermediate_bytes"]),
            f"{Decimal(order['flops']):.3g}",
            Code(order["grouping"]),
            fit_mark(order.get("fits")),
        )
        for order in einsum["orders"]
    ]
    head = ("Contraction", "Peak", "Largest intermediate", "FLOPs", "Grouping", "")
    title = f"Ways to contract {text.shortened(einsum['node'], 60)}"
    return Section(title, table=Table(head, "<>>><<", rows), fixed=sizes.fixed_note)
