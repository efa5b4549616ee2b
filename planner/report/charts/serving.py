"""The data of a serving page."""

from collections.abc import Sequence
from functools import cached_property

from liverange.analysis.liveness import Lifetimes
from liverange.analysis.usage import Usage
from liverange.ir.symbolic.dims import minimum, symbol
from liverange.ir.tensors import Role
from liverange.report.charts.plan import ACTIVATIONS, PlanCharts, limit_context, peak_of, role_total
from liverange.report.charts.runs import run_json
from liverange.report.charts.sizes import Sizes
from liverange.report.document import Answer, Json
from liverange.report.serving import length_text, past_context_text, serving_answer
from liverange.report.words import budget_text
from liverange.results.serving import PrecisionRow, ServingPlan
from liverange.support.units import format_size

_POOL_MOVES = (
    "The pool takes what the activations leave, and here those change with batch and seq. "
    "So the page has no sliders."
)


class ServingCharts(PlanCharts):
    command = "serve"
    result: ServingPlan

    @cached_property
    def sizes(self) -> Sizes:
        basis = self.result.basis
        bindings = [usage.binding for usage in dict.fromkeys((*basis.needs, *basis.usages))]
        held = {name for binding in bindings for name in binding.values} - {"batch", "seq"}
        sizes = Sizes(bindings, self.chosen, held=held, is_live=self.is_live)
        symbols = {name for lifetimes in self.stages() for name in lifetimes.graph.symbols}
        if basis.has_pool and symbols & {"batch", "seq"}:
            sizes.frozen = _POOL_MOVES
        limit_context(sizes, self.result)
        if sizes.sliders and "new_tokens" in bindings[0].values:
            room = minimum(symbol("seq") - symbol("new_tokens"), 0)
            sizes.require([room], "seq counts the new tokens too, so it cannot be fewer")
        return sizes

    def stages(self) -> Sequence[Lifetimes]:
        return [usage.lifetimes for usage in self.result.basis.usages]

    def run(self, stage: int) -> Json:
        lifetimes, needs = self.stages()[stage], self.result.basis.needs[stage].lifetimes
        formulas = {
            "activation_peak_bytes": ACTIVATIONS,
            "kv_cache_bytes": {"size": role_total(lifetimes, self.sizes, Role.KV_CACHE)},
            "kv_needed_bytes": {"size": role_total(needs, self.sizes, Role.KV_CACHE)},
        }
        return run_json(lifetimes, self.sizes) | {"formulas": formulas}

    def answer(self, plan: ServingPlan) -> Answer:
        return serving_answer(plan)

    def tensors(self) -> Json:
        return super().tensors() | {"has_pool": self.result.has_pool}

    def view(self, name: str) -> Json:
        views = {"precisions": self._precisions, "frontier": self._frontier}
        return {name: views[name]()} if name in views else {}

    def _precisions(self) -> Json:
        basis, budget = self.result.basis, self.plan.budget
        room, limit = basis.tensor_budget or 0, budget_text(budget)
        if room != budget.size:
            limit = f"the share for tensors ({format_size(room)})"
        rows = [self._precision(*row) for row in basis.precisions()]
        return {"rows": rows, "limit": {"bytes": str(room), "text": limit}}

    def _precision(self, row: PrecisionRow, needs: Sequence[Usage]) -> Json:
        stages = [
            {
                "weights": role_total(usage.lifetimes, self.sizes, Role.WEIGHT),
                "cache": role_total(usage.lifetimes, self.sizes, Role.KV_CACHE),
                "peak": peak_of(usage.lifetimes, self.sizes),
            }
            for usage in needs
        ]
        is_own = row.weights == self.result.settings["weights"]
        return {"name": row.weights, "own": is_own, "fits": row.fits, "stages": stages}

    def _frontier(self) -> Json:
        plan = self.result
        points = [(point.batch, point.max_seq, point.max_seq_chunked) for point in plan.frontier]
        return {
            "points": points,
            "lengths": [[length_text(plan, tokens) for tokens in point[1:]] for point in points],
            "past_context": past_context_text(plan),
            "chunk": plan.frontier_chunk,
            "context": plan.context and plan.context.tokens,
            **{name: str(plan.dims[name]) for name in ("batch", "seq")},
        }
