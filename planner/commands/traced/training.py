"""A training step of a traced model."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from liverange.analysis.analyzer import Analyzer
from liverange.analysis.binding import Dims
from liverange.analysis.usage import Usage
from liverange.commands.traced.subjects import attention_of
from liverange.commands.traced.trainable import TracedStage, TracedTrainable
from liverange.commands.train.run import TrainingRun
from liverange.commands.train.stages import Stage
from liverange.frameworks.training_setup import TrainingSetup
from liverange.frontends.torch.request import Request, Sizes, Subject, read_backend
from liverange.ir.blocks import Blocks
from liverange.results.training import CurvePoint, Recomputed, StageUsage, TrainingPlan
from liverange.support.bisection import bisect_last
from liverange.support.progress import report_progress
from liverange.transforms.training.recompute import repeated_fraction

_PRECISIONS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def trainable(
    subject: Subject, setup: TrainingSetup, asked: Mapping[str, Any]
) -> tuple[TracedTrainable, TrainingSetup]:
    """`asked` has the options that were given. Unless told otherwise, a module keeps its dtype."""
    backend, frozen = read_backend(asked.get("backend")), tuple(asked.get("freeze", ()))
    request = Request(backend, "train", frozen=frozen, attention=attention_of(asked, subject))
    if subject.is_config:
        request = replace(request, dtype=setup.formats()[0].name)
    model = TracedTrainable(subject, request, tuple(asked.get("checkpoint", ())))
    if "precision" not in asked and not subject.is_config and setup.precision != "fp32":
        own = _PRECISIONS.get(model.outline.dtype, "fp32")
        own = "autocast" if setup.code.autocasts and own == "fp32" else own
        setup = setup if setup.code.casts_model else replace(setup, precision=own)
    if model.named and setup.recompute == "none":
        setup = replace(setup, recompute="full")
    return model, model.checked(setup)


@dataclass(frozen=True, eq=False)
class TracedTrainingRun(TrainingRun):
    model: TracedTrainable

    @cached_property
    def stages(self) -> list[Stage]:
        return [self._stage]

    @cached_property
    def _stage(self) -> TracedStage:
        return TracedStage(self.model, self.setup, 0, [range(1)])

    def plan_at(self, dims: Dims) -> TrainingPlan:
        if self.setup.recompute == "auto":
            return self._with_least_wrapped(dims)
        plan, model = super().plan_at(dims), self.model
        own: dict[str, Any] = {
            "backend": model.request.backend,
            "freeze": list(model.request.frozen),
        }
        own |= {"checkpoint": list(model.named), "trace": model.subject.is_config}
        own = {name: value for name, value in own.items() if value}
        counted = model.subject.is_config and model.traced(self.setup).text_parameters
        settings = {**plan.basis.settings, **own}
        basis = replace(plan.basis, settings=settings, parameters=counted or plan.parameters)
        return replace(plan, basis=basis)

    def quickly(self, sizes: Mapping[str, int]) -> list[tuple[Stage, Usage]]:
        """From one trace, with no search for formulas."""
        return [(self._stage, self._at(sizes).usage)]

    def _at(self, sizes: Sizes) -> StageUsage:
        step = self._stage.step_of(self.model.traced(self.setup).concrete(sizes, whole=True))
        return StageUsage(0, [0], 1, step, Analyzer(step.graph, self.target).usage(sizes))

    def _wrapping(self, names: Sequence[str]) -> "TracedTrainingRun":
        setup = replace(self.setup, recompute="full" if names else "none")
        return replace(self, model=replace(self.model, chosen=frozenset(names)), setup=setup)

    def _with_least_wrapped(self, dims: Dims) -> TrainingPlan:
        """The modules that save most go first, and a bisection finds how many it takes."""
        binding, names = self.analyzers[0].binding(dims), self.model.candidates
        if binding.open:
            return self._wrapping(names).plan_at(dims)
        sizes = {n: size for n, size in binding.values.items() if isinstance(size, int)}
        wrapped = _Wrapped(names, _by_saving(self._wrapping(())._at(sizes), names))

        def fits(count: int) -> bool:
            report_progress(f"Choosing what to recompute: trying {count} of {len(names)} modules")
            run = self._wrapping(wrapped.order[:count])
            wrapped.tried[count] = run._at(sizes).usage
            return run._fits([(run._stage, wrapped.tried[count])])

        if fits(0):
            wrapped.count = 0
        elif fits(len(names)):
            wrapped.count = bisect_last(lambda count: not fits(count), 0, len(names) - 1) + 1
        else:
            wrapped.count = min(wrapped.tried, key=lambda count: wrapped.tried[count].peak or 0)
        plan = self._wrapping(wrapped.order[: wrapped.count]).plan_at(dims)
        basis = replace(
            plan.basis,
            fullest=replace(plan.basis.fullest, auto=wrapped),
            settings={**plan.basis.settings, "recompute": "auto"},
            described=self.model.described(self.setup),
            plan_at=self.plan_at,
        )
        return replace(plan, basis=basis)


def _by_saving(stage: StageUsage, names: Sequence[str]) -> list[str]:
    block_of, saved = Blocks(tuple(names)).of, Counter[str]()
    for buffer, module in stage.saved:
        saved[block_of(module)] += stage.usage.number(buffer.size) or 0
    return sorted(names, key=lambda name: -saved[name])


@dataclass
class _Wrapped:
    """A `Recomputation` by whole modules."""

    names: Sequence[str]
    order: Sequence[str]
    count: int = 0
    tried: dict[int, Usage] = field(default_factory=dict)

    def recomputed(self) -> list[Recomputed]:
        chosen = [
            (i, name) for i, name in enumerate(self.names) if name in self.order[: self.count]
        ]
        return [Recomputed([i for i, _ in chosen], [name for _, name in chosen])] if chosen else []

    def curve(self) -> list[CurvePoint]:
        usages = (self.tried[count] for count in sorted(self.tried))
        return [
            CurvePoint(repeated_fraction(u.lifetimes.graph, u.number) or 0.0, u.peak or 0)
            for u in usages
        ]
