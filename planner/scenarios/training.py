"""`train`: what one training step needs on each device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

from liverange.analysis.analyzer import DEFAULT_TIME_LIMIT, Analyzer, check_time_limit
from liverange.analysis.binding import Dims
from liverange.analysis.fit import LARGEST_TRIED, last_true
from liverange.analysis.orders import Order
from liverange.analysis.target import Target
from liverange.analysis.usage import Usage
from liverange.devices import Budget, find_budget
from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.config import Config, read_architecture
from liverange.ir.errors import ShapeError, UsageError
from liverange.ir.graph import Graph
from liverange.planning import Question, Sweep, order_name
from liverange.results import Largest
from liverange.scenarios import options
from liverange.scenarios.auto_recompute import AutoRecompute
from liverange.scenarios.training_plan import StageUsage, TrainingPlan
from liverange.scenarios.training_setup import TrainingSetup
from liverange.scenarios.training_stages import Stage, make_stages


def train(
    model: Config,
    *,
    batch: int | None = None,
    seq: int | None = None,
    set: Mapping[str, Any] | None = None,
    dims: Dims | None = None,
    target: Target | str = "pytorch",
    align: int | None = None,
    order: Order | None = None,
    time_limit: float = DEFAULT_TIME_LIMIT,
    budget: int | str | None = None,
    device: str | None = None,
    max: str | None = None,
    sweep: Sweep | None = None,
    **setup: Any,
) -> TrainingPlan:
    """One training step of a transformer, on its fullest device.

    `model` is a preset, a config.json, a folder, a hub id or a dict, and `set` overrides its keys.
    `batch` is the micro-batch on one device. The other keywords are the command's options:
    `precision`, `kernels`, `attention`, `recompute`, `loss_chunks`, `optimizer`, `optimizer_impl`,
    `fp32_gradients`, `microbatches`, `tp`, `sequence_parallel`, `pp`, `interleave`, `schedule`,
    `dp`, `zero`, `ep`, `imbalance`, `lora`, `lora_targets` and `weights`.
    """
    check_time_limit(time_limit)
    sizes = options.with_sizes(dims, batch=batch, seq=seq)
    question = Question(sizes, find_budget(budget, device), max, sweep)
    architecture = read_architecture(model, set)
    options.expect_context(architecture, sizes, sweep)
    checked = options.make_setup(TrainingSetup, setup).checked(architecture)
    if setup.get("lora_targets") is not None and not checked.lora:
        raise UsageError("--lora-targets says where the adapters go. Add --lora RANK.")
    if checked.recompute == "auto" and question.budget is None:
        raise UsageError("--recompute auto needs something to fit in. Add --budget or --device.")
    where = options.stateful_target(target, align)
    run = TrainingRun(architecture, checked, where, order, time_limit, question.budget)
    plan = question.answer(run.analyzers, run.plan_at)
    if checked.recompute != "auto" or max is None:
        return plan
    if not plan.sweep or not sweep:
        return _past_whole_layers(run, plan, sizes)
    plan.sweep = [
        _past_whole_layers(run, row, sizes | {name: row.dims[name] for name in sweep})
        for row in cast(list[TrainingPlan], plan.sweep)
    ]
    return plan


def _past_whole_layers(run: "TrainingRun", plan: TrainingPlan, dims: Dims) -> TrainingPlan:
    """The search for the largest value recomputes whole layers. `auto` can need less than that."""
    if plan.max is None or plan.max.value is None:
        return plan
    name = plan.max.name

    def fits(value: int) -> bool:
        try:
            return bool(run.plan_at({**dims, name: value}).fits)
        except (ShapeError, UsageError):
            return False

    value = last_true(fits, plan.max.value, LARGEST_TRIED)
    if value > plan.max.value:
        plan = run.plan_at({name: value, **dims})
        plan.max = Largest(name, value)
    return plan


@dataclass(frozen=True, eq=False)
class TrainingRun:
    """A model and a setup, to be planned at any dimensions."""

    model: Architecture
    setup: TrainingSetup
    target: Target
    order: Order | None
    time_limit: float
    budget: Budget | None

    @cached_property
    def stages(self) -> list[Stage]:
        return make_stages(self.model, self.setup)

    @cached_property
    def analyzers(self) -> list[Analyzer]:
        return [self._analyzer(stage.step.graph) for stage in self.stages]

    def plan_at(self, dims: Dims) -> TrainingPlan:
        usages = [self._stage_usage(stage, dims) for stage in self.stages]
        return TrainingPlan(self, usages, order_name(self.analyzers[0]))

    def peak_with(self, dims: Dims, **changes: Any) -> int | None:
        """The fullest device's peak under a changed setup. No best order is searched for."""
        setup = replace(self.setup, **changes).checked(self.model)
        stages: Sequence[Stage] = make_stages(self.model, setup) if changes else self.stages
        distinct = {stage.kind: stage for stage in reversed(stages)}.values()
        order = self.order if isinstance(self.order, str) and self.order != "best" else None
        sizes = {name: size for name, size in dims.items() if isinstance(size, int)}
        graphs = (stage.step_at(sizes).graph for stage in distinct)
        peaks = [Analyzer(graph, self.target, order).usage(dims).peak for graph in graphs]
        return None if None in peaks else max(peak or 0 for peak in peaks)

    def _analyzer(self, graph: Graph) -> Analyzer:
        return Analyzer(graph, self.target, self.order, self.time_limit / self.setup.pp)

    def _stage_usage(self, stage: Stage, dims: Dims) -> StageUsage:
        usage = self.analyzers[stage.index].usage(dims)
        if (step := stage.step_at(usage.binding.values)) is not stage.step:
            usage = self._analyzer(step.graph).usage(dims)
        if self.setup.recompute != "auto" or self.budget is None or usage.peak is None:
            return StageUsage(stage, step, usage, None)

        def measure(graph: Graph) -> Usage:
            return Analyzer(graph, self.target).usage(dims)

        auto = AutoRecompute(stage, measure, self.budget.size)
        chosen = self._analyzer(auto.step.graph).usage(dims)
        if (chosen.peak or 0) > max(self.budget.size, usage.peak):  # Whole layers do better.
            return StageUsage(stage, step, usage, None)
        return StageUsage(stage, auto.step, chosen, auto)
