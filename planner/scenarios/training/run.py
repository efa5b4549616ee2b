"""A model and a setup, to be planned at any dimensions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from liverange.analysis.analyzer import Analyzer
from liverange.analysis.binding import Dims
from liverange.analysis.orders import Order
from liverange.analysis.usage import Usage
from liverange.frontends.transformer.architecture import Architecture
from liverange.ir.graph import Graph
from liverange.ir.progress import report_progress
from liverange.results.training import Alternative, StageUsage, TrainingBasis, TrainingPlan
from liverange.scenarios.planning import order_name
from liverange.scenarios.training import alternatives, words
from liverange.scenarios.training.auto_recompute import AutoRecompute
from liverange.scenarios.training.setup import TrainingSetup
from liverange.scenarios.training.stages import Built, Stage, make_stages, parameter_counts
from liverange.scenarios.transformers import context_of, window_notes
from liverange.targets.devices import Budget
from liverange.targets.target import Target


@dataclass(frozen=True, eq=False)
class TrainingRun:
    model: Architecture
    setup: TrainingSetup
    target: Target
    order: Order | None
    time_limit: float
    budget: Budget | None
    built: Built = field(default_factory=dict)

    @cached_property
    def stages(self) -> list[Stage]:
        return make_stages(self.model, self.setup, self.built)

    @cached_property
    def analyzers(self) -> list[Analyzer]:
        return [self._analyzer(stage.step.graph) for stage in self.stages]

    def plan_at(self, dims: Dims) -> TrainingPlan:
        stages = [self._stage_usage(stage, dims) for stage in self.stages]
        fullest = max(stages, key=lambda stage: stage.usage.peak or 0)
        peak, (parameters, trained) = fullest.usage.peak, parameter_counts(self.stages)
        sizes = {n: v for n, v in fullest.usage.binding.values.items() if isinstance(v, int)}
        attempt = partial(self._attempt, sizes, peak or 0)
        basis = TrainingBasis(
            graph=fullest.step.graph,
            usage=fullest.usage,
            budget=self.budget,
            notes=list(self._notes(fullest)),
            context=context_of(self.model),
            plan_at=self.plan_at,
            stages=stages,
            fullest=fullest,
            settings=self.setup.values(),
            described=words.described(self.setup, self.model),
            parameters=parameters,
            trained_parameters=trained,
            schedules=lambda: alternatives.schedules(self.setup, attempt) if peak else [],
            suggestions=lambda: (
                alternatives.suggestions(self.setup, sizes, peak, attempt) if peak else []
            ),
        )
        return TrainingPlan(basis, order_name(self.analyzers[0]))

    def _attempt(self, dims: Dims, peak: int, changes: alternatives.Changes) -> Alternative:
        """The fullest device under a changed setup. No best order is searched for."""
        report_progress(f"Trying {alternatives.as_flags(changes)}")
        options = {name: value for name, value in changes.items() if name != "batch"}
        setup = replace(self.setup, **options).checked(self.model)
        if setup != self.setup or "batch" in changes:
            sizes = {n: changes.get(n, v) for n, v in dims.items()}
            stages = self.stages if setup == self.setup else replace(self, setup=setup).stages
            peak = self._peak(stages, sizes)
        fits = peak <= self.budget.size if self.budget else None
        return Alternative(alternatives.as_flags(changes), peak, fits)

    def _peak(self, stages: Sequence[Stage], sizes: dict[str, int]) -> int:
        distinct = {stage.kind: stage for stage in reversed(stages)}.values()
        order = self.order if isinstance(self.order, str) and self.order != "best" else None
        graphs = (stage.step_at(sizes).graph for stage in distinct)
        return max(Analyzer(graph, self.target, order).usage(sizes).peak or 0 for graph in graphs)

    def _analyzer(self, graph: Graph) -> Analyzer:
        return Analyzer(graph, self.target, self.order, self.time_limit / self.setup.pp)

    def _stage_usage(self, stage: Stage, dims: Dims) -> StageUsage:
        usage = self.analyzers[stage.index].usage(dims)
        if (step := stage.step_at(usage.binding.values)) is not stage.step:
            usage = self._analyzer(step.graph).usage(dims)
        layers = [layer for part in stage.layers for layer in part]
        found = StageUsage(stage.index, layers, max(map(sum, stage.in_flight)), step, usage)
        if self.setup.recompute != "auto" or self.budget is None or usage.peak is None:
            return found

        def measure(graph: Graph) -> Usage:
            return Analyzer(graph, self.target).usage(dims)

        auto = AutoRecompute(stage.unabridged, measure, self.budget.size)
        chosen = self._analyzer(auto.step.graph).usage(dims)
        if (chosen.peak or 0) > max(self.budget.size, usage.peak):  # Whole layers do better.
            return found
        return replace(found, step=auto.step, usage=chosen, auto=auto)

    def _notes(self, fullest: StageUsage) -> Iterator[str]:
        setup, model = self.setup, self.model
        yield from window_notes(model, setup.recipe(model), fullest.usage.binding.values.get("seq"))
        yield from words.setup_notes(setup, model)
        if setup.pp > 1 and fullest.usage.peak is None:
            yield "which stage is fullest depends on the dimensions. The formula is the first's."
        if setup.recompute == "auto" and fullest.auto is None:
            yield "these are the figures of recomputing whole layers."
