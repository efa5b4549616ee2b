"""The contraction orders of a comparison, a table for each einsum."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from liverange.report import text
from liverange.report.verdict import qualified
from liverange.results.plan import Plan
from liverange.support.units import format_size


def contraction_tables(base: Plan, contractions: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    return [_table(base, einsum["node"], einsum["orders"]) for einsum in contractions]


def _table(base: Plan, node: str, orders: Sequence[Mapping[str, Any]]) -> list[str]:
    rows = [["contraction", "with weights", "intermediate", "FLOPs"]]
    for order in orders:
        between = order["largest_intermediate_bytes"]
        sizes = (qualified(base, order["peak_bytes"]), format_size(between) if between else "none")
        rows.append([order["name"], *sizes, f"{Decimal(order['flops']):.3g}"])
    if base.basis.budget:
        verdicts = {True: "yes", False: "no", None: "-"}
        for row, fits in zip(rows, ["fits", *(verdicts[order["fits"]] for order in orders)]):
            row.append(fits)
    align = "<" + ">" * (len(rows[0]) - 1)
    room = max(text.page_width() - max(map(len, text.table(rows, align))) - 2, 12)
    groups = ["grouping", *(text.shortened(order["grouping"], room) for order in orders)]
    return [
        *text.paragraph(f"Einsum {text.shortened(node, 60)}, within the {base.order} order:"),
        *text.table([(*row, group) for row, group in zip(rows, groups)], f"{align}<"),
    ]
