"""`train`: what one training step needs on each device."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, cast

from liverange.analysis.binding import Dims
from liverange.analysis.largest_value import LARGEST_TRIED
from liverange.commands.options.files import FileOptions
from liverange.commands.plan import with_options
from liverange.commands.train.models import Transformer
from liverange.commands.train.run import TrainingRun
from liverange.commands.train.stages import Trainable
from liverange.commands.transformers import ConfigOptions
from liverange.frameworks.base import NAMES, find_framework
from liverange.frameworks.training_setup import TrainingSetup
from liverange.frontends.loading import Inputs
from liverange.frontends.torch.loading import is_pytorch
from liverange.frontends.transformer.architecture import Architecture
from liverange.results.layouts import Remedy
from liverange.results.plan import Plan
from liverange.results.plan_parts import Largest
from liverange.results.training import TrainingPlan
from liverange.support.bisection import last_true
from liverange.support.errors import ShapeError, UsageError
from liverange.support.option_kinds import Patterns
from liverange.support.options import option, taking


@dataclass(frozen=True, kw_only=True)
class TrainOptions(FileOptions, TrainingSetup, ConfigOptions):
    topic = "Traced PyTorch models"

    inputs: Inputs | None = None
    checkpoint: str | Sequence[str] | None = option(
        None, Patterns(), "Modules to checkpoint, by name or class. * matches any text."
    )
    freeze: str | Sequence[str] | None = option(
        None, Patterns(), "Modules that are not trained, named in the same way."
    )

    @classmethod
    def read(cls, *args: Any, **given: Any) -> Self:
        """One's own module is trained in a plain loop, where a config would take the Trainer."""
        options = super().read(*args, **given)
        plain = options.code.for_modules
        if plain and "framework" not in options.asked and is_pytorch(options.model):
            return cls.read(*args, **given | {"framework": plain})
        return options

    def run(self) -> TrainingRun:
        budget, subject = self.question().budget, self.subject(self.inputs)
        setup, target = self.part(TrainingSetup), self.stateful_target()
        if setup.recompute == "auto" and budget is None:
            raise UsageError(
                "--recompute auto needs something to fit in. Add --budget or --device."
            )
        setup.expect_host(budget)
        model: Trainable
        if isinstance(subject, Architecture):
            for name in ("checkpoint", "freeze"):
                if name in self.asked:
                    words = f"--{name} names the modules of a traced model. Add --trace."
                    raise UsageError(words, name)
            model = Transformer(subject)
            setup = model.checked(setup)
        else:
            from liverange.commands.traced.training import trainable

            model, setup = trainable(subject, setup, self.asked)
        limit = self.limit(target, setup.devices)
        return TrainingRun(model, setup, target, self.order, self.time_limit, limit, self.asked)


@taking(TrainOptions)
def train(options: TrainOptions) -> TrainingPlan:
    """One training step of a model, on its fullest device.

    `model` is a preset, a config.json, a folder, a hub id or a dict, and `set` overrides its keys.
    It may also be a PyTorch model as `plan` takes one, with `inputs` for a module's example.
    `batch` is the micro-batch on one device. The other keywords are the command's options.
    """
    run = options.run()
    plan = with_options(answer(options, run), vars(options))
    offer = partial(_remedy, options, run, plan.dims)
    notes = [*options.file_notes, *plan.basis.notes]
    others = partial(_under_other_frameworks, options, run, plan.dims)
    return replace(plan, basis=replace(plan.basis, remedy=offer, notes=notes, other_code=others))


def _under_other_frameworks(
    options: TrainOptions, run: TrainingRun, dims: Dims
) -> Iterator[tuple[str, Plan]]:
    """A traced model is left out, since each would cost another trace."""
    if "framework" in options.asked or not isinstance(run.model, Transformer):
        return
    given = dict(options.asked)
    for name in NAMES:
        if name != options.framework and find_framework(name).is_common_for(given):
            with suppress(UsageError):  # It lacks one of the options.
                other = TrainOptions.read(options.model, **given | {"framework": name}).run()
                yield f"--framework {name}", other.plan_at(dims)


def _remedy(options: TrainOptions, run: TrainingRun, dims: Dims) -> Remedy | None:
    from liverange.commands.train.search.remedy import remedy  # Few plans need the search.

    return remedy(run, options.limits(), dims)


def answer(options: TrainOptions, run: TrainingRun) -> TrainingPlan:
    question = options.question()
    plan = question.answer(run.analyzers, run.plan_at, run.limit)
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
