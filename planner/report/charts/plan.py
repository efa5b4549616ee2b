"""The data of a plan's page: its lifetimes, and its answer at each stop of the sliders."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from liverange.analysis.liveness import Lifetimes
from liverange.analysis.lower_bounds import may_be_zero, node_lower_bounds
from liverange.analysis.orders import SIZED_ORDERS
from liverange.analysis.rounding import needs_concrete_shapes
from liverange.ir.tensors import Role
from liverange.jobs.verdict import Demand, judge
from liverange.report.charts.base import Charts
from liverange.report.charts.runs import run_json
from liverange.report.charts.sizes import Sizes
from liverange.report.charts.stops import Stops
from liverange.report.command_line import command_line
from liverange.report.document import Answer, Bytes, Figure, Json, Mark
from liverange.report.plan import plan_answer
from liverange.report.verdict import where_text, worded
from liverange.report.words import QUALIFIERS, budget_text, dims_text, printable
from liverange.results.plan import Plan

ACTIVATIONS: Json = {"highest_of": ["inputs", "intermediates", "outputs", "scratch"]}
_PARTS_SHOWN = ("activation_peak_bytes", "kv_cache_bytes")
"""The stacked bar has the other parts of the peak."""
_GAP = "{gap}"
"""In a sentence, where the script writes how much is spare or over."""


class FixedChoice(NamedTuple):
    """A choice that was made for the planned values, and that the page does not make again."""

    caveat: str
    may_fall: bool = False
    may_rise: bool = False
    """Which way the peak may go if the choice is made for other values."""


class PlanCharts(Charts):
    command = "analyze"

    @property
    def plan(self) -> Any:
        return self.result

    @cached_property
    def sizes(self) -> Sizes:
        usage, is_symbolic = self.plan.usage, self.plan.is_symbolic
        sizes = Sizes([usage.binding], self.chosen, is_symbolic=is_symbolic, is_live=self.is_live)
        if sizes.sliders:
            sizes.may_be_zero = may_be_zero(usage.binding.graph, usage.lifetimes)
        return sizes

    @property
    def planned_dims(self) -> str:
        return dims_text(self.sizes.free) if self.sizes.sliders else ""

    def stages(self) -> Sequence[Lifetimes]:
        return [self.plan.usage.lifetimes]

    def run(self, stage: int) -> Json:
        """`formulas` has the figures that follow the sliders, by their keys."""
        lifetimes = self.stages()[stage]
        weights = (buffer.size for buffer in lifetimes.trace.buffers if buffer.role is Role.WEIGHT)
        others = map(lifetimes.storage.size, lifetimes.besides_weights())
        total = {"size": self.sizes.total([*weights, *others])}
        formulas = {"activation_peak_bytes": ACTIVATIONS, "total_bytes": total}
        return run_json(lifetimes, self.sizes) | {"formulas": formulas}

    def answer(self, plan: Any) -> Answer:
        return plan_answer(plan)

    def tensors(self) -> Json:
        budget = self.plan.budget
        return {
            "runs": [self.run(stage) for stage in range(len(self.stages()))],
            "qualifier": QUALIFIERS[self.sizes.accuracy],
            "budget": budget and {"bytes": str(budget.size), "text": budget_text(budget)},
        }

    def answers(self) -> Json:
        """Answers are keyed by the sliders' values. The script only looks a verdict up."""
        plan, sliders = self.plan, self.sizes.sliders
        start = {name: self.sizes.free[name] for name in sliders}
        choices = list(self.fixed_choices()) if sliders else []
        by_peak = self._verdicts_by_peak(choices) if sliders else {}
        stops = Stops(plan, start, self.answer_json)
        is_fixed = any(choice.may_fall or choice.may_rise for choice in choices)
        if sliders and plan.budget and plan.peak_bytes is not None and not is_fixed:
            stops.add_largest()
            if not by_peak.get("within"):
                stops.fill()
        return {
            "answers": {",".join(map(str, at)): answer for at, answer in stops.answers.items()},
            "stops": stops.json(),
            "by_peak": by_peak,
            "caveats": [choice.caveat for choice in choices],
            "command": sliders and command_line(self.command, self.result.call, plan.name, start),
        }

    def expressions(self) -> Json:
        return {"sizes": self.sizes.to_json()}

    def fixed_choices(self) -> Iterator[FixedChoice]:
        plan, graph = self.plan, self.plan.usage.binding.graph
        if plan.order in SIZED_ORDERS:
            chosen = f"The {plan.order} order was chosen at {self.planned_dims}, and is kept here."
            caveat = f"{chosen} Another may need less at these values."
            yield FixedChoice(caveat, may_fall=True, may_rise=plan.order != "best")
        if self.sizes.accuracy != "exact":
            may_fall = self.sizes.accuracy == "upper_bound" and graph.origin is not None
            yield FixedChoice("Planning again at these values may give a tighter bound.", may_fall)
        elif needs_concrete_shapes(graph).is_inexact or needs_concrete_shapes(graph).is_narrow:
            caveat = "The model rounds sizes in a way that only planning can follow."
            yield FixedChoice(caveat, may_fall=True, may_rise=True)

    def notes(self, plan: Plan) -> list[str]:
        """The sliders themselves warn of a length past the model's context."""
        beside = plan.context.notes(plan.dims) if plan.context and self.sizes.sliders else []
        return [note for note in plan.warnings if note not in beside]

    def answer_json(self, plan: Any) -> Json:
        answer = self.answer(plan)
        has_figures = plan.peak_bytes is not None
        parts = [part for part in answer.parts if part.key in _PARTS_SHOWN]
        return {
            "verdict": _mark_json(answer.verdicts[0]) if answer.verdicts and has_figures else None,
            "remark": printable(answer.explanation),
            "bars": list(map(_figure_json, answer.bars)),
            "figures": list(map(_figure_json, [*parts, *answer.figures])),
            "notes": list(map(printable, self.notes(plan))),
            "has_figures": has_figures,
        }

    def _verdicts_by_peak(self, choices: Sequence[FixedChoice]) -> Json:
        """What `judge` says of any peak above `room`, and of any within it, if the peak decides."""
        plan, limit, accuracy = self.plan, self.plan.limit, self.sizes.accuracy
        if limit.budget is None or getattr(plan, "has_pool", False):
            return {}
        size, where = limit.budget.size, where_text(plan)
        adds_more = limit.allocator.is_replayed or (
            plan.peak_bytes is not None
            and plan.required_bytes != plan.peak_bytes + limit.overhead.size
        )
        least = "lower_bound" if adds_more and accuracy == "exact" else accuracy
        above = worded(judge(Demand(size + 1, least), size), where, _GAP)
        within = worded(judge(Demand(size, accuracy), size, doubts=limit.doubts), where, _GAP)
        is_open = adds_more or any(choice.may_rise for choice in choices)
        may_fall = any(choice.may_fall for choice in choices)
        unsure = f"As it was planned, this is {_GAP} over {where}. Planning again may need less."
        unsure = above.text if accuracy == "upper_bound" else unsure
        has_bounds = may_fall and accuracy != "upper_bound"
        return {
            "room": str(size - limit.overhead.size),
            "within": None if is_open else _mark_json(within),
            "above": _mark_json(above),
            "unsure": _mark_json(Mark(None, unsure)) if may_fall else None,
            "lower_bounds": list(map(self._lower_bound, self.stages())) if has_bounds else [],
            "peaks": [peak_of(stage, self.sizes) for stage in self.stages()],
        }

    def _lower_bound(self, lifetimes: Lifetimes) -> list[int]:
        """What is resident, and the most that one node needs. No choice lowers their sum."""
        resident = (buffer.size for buffer in lifetimes.trace.buffers if buffer.resident)
        needs = (sum(needed) for needed in node_lower_bounds(lifetimes))
        return [self.sizes.total(resident), self.sizes.highest([0, *needs])]


def _mark_json(mark: Mark) -> Json:
    return {"fits": mark.holds, "text": printable(mark.text)}


def _figure_json(figure: Figure) -> Mapping[str, object]:
    size = figure.value.size if isinstance(figure.value, Bytes) else None
    return {
        "key": figure.key,
        "label": figure.label[:1].upper() + figure.label[1:],
        "note": printable(figure.note),
        "bytes": None if size is None else str(size),
        "text": printable(figure.value) if isinstance(figure.value, str) else None,
    }


def peak_of(lifetimes: Lifetimes, sizes: Sizes) -> int:
    return sizes.highest(term.size for term in lifetimes.peak_terms)


def role_total(lifetimes: Lifetimes, sizes: Sizes, role: Role) -> int:
    return sizes.total(buffer.size for buffer in lifetimes.trace.buffers if buffer.role is role)


def limit_context(sizes: Sizes, plan: Plan) -> None:
    """A model with learned positions cannot run past them. Others get a warning."""
    if (context := plan.context) is None:
        return
    reason = f"seq is past the model's own context limit of {context.tokens:,} tokens."
    if context.is_learned:
        reason = f"{plan.name} has learned only {context.tokens:,} positions"
    sizes.limit("seq", context.tokens, reason, is_advice=not context.is_learned)
