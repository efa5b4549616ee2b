"""A model and a setup, to be planned at any dimensions."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from liverange.analysis.analyzer import Analyzer
from liverange.analysis.binding import Dims
from liverange.analysis.orders import Order
from liverange.analysis.target import Target
from liverange.analysis.usage import Usage
from liverange.commands.plan import order_name
from liverange.commands.train import alternatives
from liverange.commands.train.auto_checkpoint import AutoCheckpoint
from liverange.commands.train.auto_recompute import AutoRecompute
from liverange.commands.train.stages import Stage, Trainable, parameter_counts
from liverange.frameworks.base import default_framework
from liverange.frameworks.training_setup import TrainingSetup
from liverange.ir.graph import Graph
from liverange.ir.tensors import Role
from liverange.jobs.footprint import Footprint
from liverange.jobs.job import Job
from liverange.jobs.memory_limit import MemoryLimit
from liverange.results.training import Alternative, StageUsage, TrainingBasis, TrainingPlan
from liverange.support.garbage import collector_paused
from liverange.support.notes import Note
from liverange.support.progress import report_progress


@dataclass(frozen=True, eq=False)
class TrainingRun:
    model: Trainable
    setup: TrainingSetup
    target: Target
    order: Order | None
    time_limit: float
    limit: MemoryLimit
    given: Mapping[str, Any] = field(default_factory=dict)
    """The options that the user gave."""

    @cached_property
    def stages(self) -> list[Stage]:
        return self.model.stages(self.setup)

    @cached_property
    @collector_paused()
    def analyzers(self) -> list[Analyzer]:
        return [self._analyzer(stage.step.graph) for stage in self.stages]

    def plan_at(self, dims: Dims) -> TrainingPlan:
        if self.setup.recompute == "auto" and self.model.checkpointable:
            return self._with_fewest_checkpoints(dims)
        stages = [self._stage_usage(stage, dims) for stage in self.stages]
        fullest = max(stages, key=lambda stage: stage.usage.peak or 0)
        peak, (parameters, trained) = fullest.usage.peak, parameter_counts(self.stages)
        sizes = {n: v for n, v in fullest.usage.binding.values.items() if isinstance(v, int)}
        attempt = partial(self._attempt, sizes)
        usages = [(stage, found.usage) for stage, found in zip(self.stages, stages)]
        footprint = self.footprint(usages, _state_bytes(stages) if peak is None else 0)
        peak = footprint.peak
        basis = TrainingBasis(
            graph=fullest.step.graph,
            usage=fullest.usage,
            footprint=footprint,
            notes=list(self._notes(fullest)),
            context=self.model.context,
            framework=self.setup.code.title,
            plan_at=self.plan_at,
            stages=stages,
            fullest=fullest,
            settings=self.model.settings(self.setup),
            described=self.model.described(self.setup),
            parameters=self.model.text_parameters(self.setup) or parameters,
            trained_parameters=trained,
            largest_eval_batch=partial(self._largest_eval_batch, usages),
            usual_eval_batch=self.setup.code.eval_batch,
            schedules=lambda: alternatives.schedules(self.setup, attempt) if peak else [],
            suggestions=lambda: (
                alternatives.suggestions(self.setup, sizes, peak, attempt) if peak else []
            ),
        )
        return TrainingPlan(basis, order_name(self.analyzers[0]))

    def _checkpointing(self, modules: Sequence[str]) -> "TrainingRun":
        setup = replace(self.setup, recompute="full" if modules else "none")
        return replace(self, model=self.model.checkpointing(modules), setup=setup)

    def _with_fewest_checkpoints(self, dims: Dims) -> TrainingPlan:
        binding = self.analyzers[0].binding(dims)
        if binding.open:
            return self._checkpointing(self.model.checkpointable).plan_at(dims)
        sizes = {name: size for name, size in binding.values.items() if isinstance(size, int)}

        def attempt(modules: Sequence[str]) -> tuple[StageUsage, bool]:
            run = self._checkpointing(modules)
            ((stage, usage),) = run.quickly(sizes)
            return StageUsage(0, [0], 1, stage.quick_step(sizes), usage), run._fits(
                [(stage, usage)]
            )

        auto = AutoCheckpoint(self.model.checkpointable, attempt)
        plan = self._checkpointing(auto.chosen).plan_at(dims)
        basis = replace(
            plan.basis,
            fullest=replace(plan.basis.fullest, auto=auto),
            settings=self.model.settings(self.setup),
            described=self.model.described(self.setup),
            plan_at=self.plan_at,
        )
        return replace(plan, basis=basis)

    def _attempt(self, dims: Dims, changes: alternatives.Changes) -> Alternative:
        """The fullest device under a changed setup."""
        report_progress(f"Trying {alternatives.as_flags(changes)}")
        options = {name: value for name, value in changes.items() if name != "batch"}
        setup = self.model.checked(replace(self.setup, **options))
        run = self if setup == self.setup else replace(self, setup=setup)
        usages = list(run.quickly({name: changes.get(name, n) for name, n in dims.items()}))
        footprint = run.footprint(usages)
        is_default = self.given and "framework" not in self.given
        if is_default and default_framework({**self.given, **changes}) != setup.framework:
            changes = {**changes, "framework": setup.framework}  # Or it would bring another.
        flags, peak = alternatives.as_flags(changes), footprint.peak or 0
        return Alternative(flags, peak, footprint.fits, footprint.required)

    def quickly(self, sizes: Mapping[str, int]) -> Iterable[tuple[Stage, Usage]]:
        """The stages that can be the fullest, the two ends first. No best order is searched for."""
        distinct = {stage.kind: stage for stage in reversed(self.stages)}.values()
        order = self.order if isinstance(self.order, str) and self.order != "best" else None
        for stage in sorted(distinct, key=lambda stage: (stage.index + 1) % self.setup.pp):
            yield stage, Analyzer(stage.quick_step(sizes).graph, self.target, order).usage(sizes)

    def footprint(self, usages: Sequence[tuple[Stage, Usage]], at_least: int = 0) -> Footprint:
        return Footprint(self._jobs(usages, self.setup.eval_batch), self.limit, at_least)

    def _jobs(self, usages: Sequence[tuple[Stage, Usage]], eval_batch: int | None) -> list[Job]:
        """Of the stages that are alike, only the fullest is replayed."""
        jobs: dict[Hashable, list[Job]] = {}
        for stage, usage in sorted(usages, key=lambda pair: -(pair[1].peak or 0)):
            if stage.kind not in jobs:
                jobs[stage.kind] = stage.jobs(usage, stage.evaluations(usage, eval_batch))
        return [job for own in jobs.values() for job in own]

    def _largest_eval_batch(self, usages: Sequence[tuple[Stage, Usage]]) -> int | None:
        """The framework's own if that fits, or else the largest half, quarter and so on, or 0."""
        batch = self.setup.eval_batch or self.setup.code.eval_batch
        if not (batch and self.model.can_evaluate):
            return None
        while batch and Footprint(self._jobs(usages, batch), self.limit).fits is False:
            batch //= 2
        return batch

    def _fits(self, usages: Sequence[tuple[Stage, Usage]]) -> bool:
        return self.footprint(usages).fits is not False

    def _analyzer(self, graph: Graph) -> Analyzer:
        return Analyzer(graph, self.target, self.order, self.time_limit / self.setup.pp)

    def _stage_usage(self, stage: Stage, dims: Dims) -> StageUsage:
        usage = self.analyzers[stage.index].usage(dims)
        if (step := stage.step_at(usage.binding.values)) is not stage.step:
            usage = self._analyzer(step.graph).usage(dims)
        layers = [layer for part in stage.layers for layer in part]
        found = StageUsage(stage.index, layers, max(map(sum, stage.in_flight)), step, usage)
        if self.setup.recompute != "auto" or self.limit.budget is None or usage.peak is None:
            return found

        def measure(graph: Graph) -> Usage:
            return Analyzer(graph, self.target).usage(dims)

        auto = AutoRecompute(stage.unfolded, measure, lambda u: self._fits([(stage, u)]))
        chosen = self._analyzer(auto.step.graph).usage(dims)
        if not self._fits([(stage, chosen)]) and (
            (chosen.peak or 0) > usage.peak or self._fits([(stage, usage)])
        ):
            return found  # Whole layers do better.
        return replace(found, step=auto.step, usage=chosen, auto=auto)

    def _notes(self, fullest: StageUsage) -> Iterator[str]:
        setup = self.setup
        yield from self.model.notes(setup, fullest.usage.binding.values)
        if setup.pp > 1 and fullest.usage.peak is None:
            yield Note(
                "first-stage",
                "which stage is fullest depends on the dimensions. The formula is the first's.",
                "pp",
            )
        if setup.recompute == "auto" and fullest.auto is None:
            yield Note(
                "whole-layers", "these are the figures of recomputing whole layers.", "recompute"
            )


def _state_bytes(stages: Sequence[StageUsage]) -> int:
    """At any size, a step ends with parameters, gradients and optimizer state side by side."""
    roles = Role.WEIGHT, Role.OPTIMIZER
    parts = ((s.gradient_bytes, *map(s.usage.bytes_with_role, roles)) for s in stages)
    return max(sum(size or 0 for size in sizes) for sizes in parts)
