"""`train`: what one training step needs on each device."""

from dataclasses import dataclass, replace
from typing import cast

from liverange.analysis.binding import Dims
from liverange.analysis.fit import LARGEST_TRIED, last_true
from liverange.ir.errors import ShapeError, UsageError
from liverange.results.plan import Largest
from liverange.results.training import TrainingPlan
from liverange.scenarios.launch.options import FileOptions
from liverange.scenarios.options.declaration import taking
from liverange.scenarios.planning import with_options
from liverange.scenarios.training.models import Transformer
from liverange.scenarios.training.run import TrainingRun
from liverange.scenarios.training.setup import TrainingSetup
from liverange.scenarios.transformers import ConfigOptions


@dataclass(frozen=True, kw_only=True)
class TrainOptions(FileOptions, TrainingSetup, ConfigOptions):
    def run(self) -> TrainingRun:
        budget, model = self.question().budget, Transformer(self.architecture())
        setup = model.checked(self.part(TrainingSetup))
        if setup.recompute == "auto" and budget is None:
            raise UsageError(
                "--recompute auto needs something to fit in. Add --budget or --device."
            )
        if budget and budget.device and budget.device.unified and setup.uses_host:
            raise UsageError(
                f"{budget.device.name} has one memory for host and device, so offloading or paging "
                "frees nothing. Leave it out."
            )
        target = self.stateful_target()
        return TrainingRun(
            model, setup, target, self.order, self.time_limit, self.room(target, setup.devices)
        )


@taking(TrainOptions)
def train(options: TrainOptions) -> TrainingPlan:
    """One training step of a transformer, on its fullest device.

    `model` is a preset, a config.json, a folder, a hub id or a dict, and `set` overrides its keys.
    `batch` is the micro-batch on one device. The other keywords are the command's options.
    """
    plan = with_options(answer(options, options.run()), vars(options))
    return replace(plan, basis=replace(plan.basis, notes=[*options.file_notes, *plan.basis.notes]))


def answer(options: TrainOptions, run: TrainingRun) -> TrainingPlan:
    question = options.question()
    plan = question.answer(run.analyzers, run.plan_at, run.room)
    if run.setup.recompute != "auto" or question.max is None:
        return plan
    if not plan.sweep or not question.sweep:
        return _past_whole_layers(run, plan, question.dims)
    rows = (
        _past_whole_layers(run, row, {**question.dims, **{n: row.dims[n] for n in question.sweep}})
        for row in cast(list[TrainingPlan], plan.sweep)
    )
    return replace(plan, sweep=list(rows))


def _past_whole_layers(run: TrainingRun, plan: TrainingPlan, dims: Dims) -> TrainingPlan:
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
    if value == plan.max.value:
        return plan
    return replace(run.plan_at({name: value, **dims}), max=Largest(name, value))
