"""The data of a training page. It holds every stage, so it knows the fullest at any values."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, partial

from liverange.analysis.liveness import Lifetimes
from liverange.analysis.saved_activations import category, module_of
from liverange.analysis.trace import Buffer, Trace
from liverange.report.charts.plan import FixedChoice, PlanCharts, limit_context
from liverange.report.charts.runs import run_json
from liverange.report.charts.sizes import Sizes
from liverange.report.document import Answer, Json
from liverange.report.training import PHASES, ranges_text, training_answer
from liverange.results.training import TrainingPlan


class TrainingCharts(PlanCharts):
    command = "train"
    result: TrainingPlan

    @cached_property
    def sizes(self) -> Sizes:
        bindings = [stage.usage.binding for stage in self.result.basis.stages]
        sizes = Sizes(bindings, self.chosen, is_live=self.is_live)
        limit_context(sizes, self.result)
        return sizes

    def stages(self) -> Sequence[Lifetimes]:
        return [stage.usage.lifetimes for stage in self.result.basis.stages]

    def run(self, stage: int) -> Json:
        own, sizes = self.result.basis.stages[stage], self.sizes
        formulas: Json = {
            "saved_bytes": {"saved": True},
            "gradient_bytes": {"size": sizes.total(own.gradient_sizes)},
        }
        if sizes.sliders and self.result.host_bytes:
            terms = (term.size for lifetimes in self.stages() for term in lifetimes.host_terms)
            formulas["host_bytes"] = {"size": sizes.highest(terms)}
        layers = f"{'layers' if own.layers[1:] else 'layer'} {ranges_text(own.layers)}"
        return run_json(own.usage.lifetimes, sizes, partial(_describe, own.step.shared)) | {
            "about": f"{layers}, {own.in_flight:,} in flight",
            "saved": [
                [(saved.buffer.name, saved.module, sizes.of(saved.buffer.size)) for saved in moment]
                for moment in own.saved_moments
            ],
            "formulas": formulas,
        }

    def answer(self, plan: TrainingPlan) -> Answer:
        return training_answer(plan)

    def answer_json(self, plan: TrainingPlan) -> Json:
        """The charts are of the training step. The whole job may peak in its evaluation."""
        if plan.peak_phase != "evaluation":
            return super().answer_json(plan)
        return super().answer_json(plan) | {"evaluation_peak": str(plan.peak_bytes)}

    def tensors(self) -> Json:
        return super().tensors() | {
            "phases": PHASES,
            "evaluates": bool(self.plan.settings.get("eval_batch")),
        }

    def fixed_choices(self) -> Iterator[FixedChoice]:
        chosen, settings = (
            f"was chosen at {self.planned_dims}, and is kept here.",
            self.plan.settings,
        )
        if settings["recompute"] == "auto":
            again = "--recompute auto would choose again at these values."
            yield FixedChoice(f"What to recompute {chosen} {again}", may_fall=True)
        if settings["interleave"] > 1:
            other = "At these values another may be fuller."
            yield FixedChoice(f"The schedule's fullest moment {chosen} {other}", may_rise=True)
        yield from super().fixed_choices()


def _describe(shared: Collection[str], trace: Trace, buffer: Buffer) -> tuple[str, str]:
    kind = category(trace, buffer)
    return kind, module_of(trace, buffer, shared) if kind == "activations" else ""
