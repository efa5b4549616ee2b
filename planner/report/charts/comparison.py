"""The data of the page of `compare`: the best order in full, and a timeline of each other."""

from collections.abc import Iterator, Mapping

from liverange.analysis.liveness import Lifetimes
from liverange.analysis.start_values import start_values
from liverange.report.charts.plan import FixedChoice, PlanCharts
from liverange.report.charts.runs import Pool, buffers_json, by_role, differences
from liverange.report.comparison import comparison_answer, required_of
from liverange.report.document import Answer, Json
from liverange.report.words import printable
from liverange.results.comparison import Comparison
from liverange.results.plan import Plan


class OrderCharts(PlanCharts):
    command = "compare"
    result: Comparison

    def __init__(self, result: Comparison, _: Mapping[str, int], is_live: bool = False) -> None:
        super().__init__(result, start_values(result.base.usage.binding), is_live)

    @property
    def plan(self) -> Plan:
        return self.result.best or self.result.base

    def answer(self, plan: Plan) -> Answer:
        return comparison_answer(self.result)

    def notes(self, plan: Plan) -> list[str]:
        return self.result.warnings

    def fixed_choices(self) -> Iterator[FixedChoice]:
        if not self.result.best:
            caveat = (
                "Only fixed orders are compared. A search at these values may find a better one."
            )
            yield FixedChoice(caveat, may_fall=True)
        yield from super().fixed_choices()

    def tensors(self) -> Json:
        """Orders often coincide. Each distinct one is kept once, and names nodes by position."""
        comparison, names = self.result, list(self.result.plans)
        position = {node: step for step, node in enumerate(self.plan.usage.lifetimes.all_steps)}
        distinct, bound = Pool[Lifetimes](), comparison.peak_lower_bound_bytes
        rows = [
            {
                "name": printable(name),
                "order": distinct(plan.usage.lifetimes),
                "required": str(required_of(plan) or ""),
                "fits": plan.fits,
            }
            for name, plan in comparison.plans.items()
        ]
        timelines = [
            buffers_json(trace, self.sizes, (by_role(trace, b)[0] for b in trace.buffers))
            | {"steps": differences(position[node] for node in trace.steps)}
            for trace in (order.trace for order in distinct.indices)
        ]
        orders = {
            "rows": rows,
            "baseline": names.index(comparison.baseline),
            "shown": names.index("best" if comparison.best else comparison.baseline),
            "bound": None if bound is None else str(bound),
            "distinct": timelines,
        }
        return super().tensors() | {"orders": orders}
