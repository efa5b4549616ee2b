"""The result of `train`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

from liverange.analysis.liveness import Lifetimes
from liverange.analysis.saved_activations import Saved, by_category, forward_ends, saved_after
from liverange.analysis.usage import Usage
from liverange.ir.symbolic.dims import Dim
from liverange.ir.tensors import Role, Space
from liverange.results.base import as_dict
from liverange.results.plan import Basis, Plan
from liverange.results.plan_parts import StepRow
from liverange.transforms.training.recompute import repeated_fraction
from liverange.transforms.training.step import TrainingStep


@dataclass(frozen=True, slots=True)
class Alternative:
    options: str
    """As on the command line."""
    peak_bytes: int
    fits: bool | None
    required_bytes: int | None = None


@dataclass(frozen=True, slots=True)
class CurvePoint:
    recompute_flops_fraction: float
    peak_bytes: int


@dataclass(frozen=True, slots=True)
class Recomputed:
    """These layers make the results of these modules again, and keep the rest."""

    layers: list[int]
    modules: list[str]


class Recomputation(Protocol):
    """What `--recompute auto` chose."""

    def recomputed(self) -> list[Recomputed]: ...

    def curve(self) -> list[CurvePoint]: ...


@dataclass(frozen=True, eq=False)
class StageUsage:
    index: int
    layers: list[int]
    in_flight: int
    step: TrainingStep
    usage: Usage
    auto: Recomputation | None = None

    @cached_property
    def saved_moments(self) -> list[list[Saved]]:
        """What is alive when each forward pass ends."""
        lifetimes = self.usage.lifetimes
        if list(lifetimes.steps) != lifetimes.storage.nodes:  # Another order mixes the passes.
            lifetimes = Lifetimes(lifetimes.storage)
        trace = lifetimes.trace
        return [saved_after(trace, step, self.step.shared) for step in forward_ends(trace)]

    @cached_property
    def saved(self) -> list[Saved]:
        """The same at the moment when it is most."""
        moments = self.saved_moments
        return max(moments, key=lambda saved: self.usage.bytes_of(s.buffer for s in saved) or 0)

    @property
    def saved_bytes(self) -> int | None:
        return self.usage.bytes_of(saved.buffer for saved in self.saved)

    @property
    def gradient_sizes(self) -> list[Dim]:
        blocks, size = self.step.graph.blocks, self.usage.lifetimes.storage.size
        grads = (pair for pair in self.step.gradients.items() if pair[1].space is Space.DEVICE)
        return [size(grad) for weight, grad in grads for _ in range(blocks.copies(weight.scope))]

    @property
    def gradient_bytes(self) -> int | None:
        return self.usage.total(self.gradient_sizes)


@dataclass(frozen=True, slots=True)
class StagePlan:
    stage: int
    layers: list[int]
    in_flight: int
    """Micro-batches whose activations it holds, counted once for each chunk that holds them."""
    parameter_bytes: int | None
    gradient_bytes: int | None
    optimizer_bytes: int | None
    saved_bytes: int | None
    peak_bytes: int | None


@dataclass(frozen=True, slots=True)
class EvaluationPlan:
    batch: int
    rows: int | None
    """The sequences whose logits are gathered."""
    peak_bytes: int | None


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainingBasis(Basis):
    """Its graph and its usage are the fullest stage's."""

    stages: Sequence[StageUsage]
    fullest: StageUsage
    settings: Mapping[str, Any]
    described: str
    """The settings in a sentence."""
    parameters: int
    trained_parameters: int
    usual_eval_batch: int | None
    """The framework's own."""
    largest_eval_batch: Callable[[], int | None]
    schedules: Callable[[], list[Alternative]]
    suggestions: Callable[[], list[Alternative]]


@dataclass(frozen=True, eq=False, repr=False)
class TrainingPlan(Plan):
    """A `Plan` of the fullest device's step."""

    basis: TrainingBasis

    @property
    def parameters(self) -> int:
        return self.basis.parameters

    @property
    def trained_parameters(self) -> int:
        return self.basis.trained_parameters

    @property
    def described(self) -> str:
        """The settings in a sentence."""
        return self.basis.described

    @property
    def settings(self) -> dict[str, Any]:
        """Every option in force."""
        return dict(self.basis.settings)

    @property
    def stage(self) -> int:
        """The pipeline stage that these figures are for."""
        return self.basis.fullest.index

    @property
    def peak_bytes(self) -> int | None:
        """The most live bytes in the whole job, which may be in its evaluation."""
        return self.basis.footprint.peak if self.evaluation else self.basis.usage.peak

    @cached_property
    def _evaluating(self) -> tuple[Usage, int] | None:
        """The fullest run of the evaluation, and what training keeps on the device beside it."""
        found = [
            (usage, job.resident_beside(usage))
            for job in self.basis.footprint.jobs
            for usage in job.usages
            if not any(node.phase == "optimizer" for node in usage.trace.steps[-1:])
        ]
        return max(found, key=lambda pair: (pair[0].peak or 0) + pair[1], default=None)

    @cached_property
    def evaluation(self) -> EvaluationPlan | None:
        settings = self.basis.settings
        if not settings["eval_batch"] or self._evaluating is None:
            return None
        usage, beside = self._evaluating
        peak = None if usage.peak is None else usage.peak + beside
        return EvaluationPlan(settings["eval_batch"], settings["eval_rows"], peak)

    @property
    def _peaks_in_evaluation(self) -> bool:
        step = self.basis.usage.peak
        return bool(self.evaluation and step and (self.evaluation.peak_bytes or 0) > step)

    @property
    def usual_eval_batch(self) -> int | None:
        """The framework's default."""
        return self.basis.usual_eval_batch

    @cached_property
    def largest_eval_batch(self) -> int | None:
        """The evaluation's batch if that fits, or else the largest half, quarter and so on that
        does, or 0. Without `eval_batch` it starts from the framework's own. None unless training
        itself fits."""
        if self.fits is None or not (self.fits or self._peaks_in_evaluation):
            return None
        return self.basis.largest_eval_batch()

    @property
    def parameter_bytes(self) -> int | None:
        return self.weight_bytes

    @property
    def gradient_bytes(self) -> int | None:
        return self.basis.fullest.gradient_bytes

    @property
    def optimizer_bytes(self) -> int | None:
        return self.basis.usage.bytes_with_role(Role.OPTIMIZER)

    @cached_property
    def host_bytes(self) -> int | None:
        """The most that one rank keeps in the host's memory. A node needs this for each device."""
        peaks = [stage.usage.host_peak for stage in self.basis.stages]
        return None if None in peaks else max(peak or 0 for peak in peaks)

    @property
    def saved_bytes(self) -> int | None:
        """Activations alive when the forward pass ends, of all micro-batches in flight."""
        return self.basis.fullest.saved_bytes

    @cached_property
    def saved_by_layer(self) -> dict[str, dict[str, int]] | None:
        """Saved bytes by layer and by its part. What is outside the layers is under `other`."""
        if self.saved_bytes is None:
            return None
        table: dict[str, Counter[str]] = {}
        for buffer, module in self.basis.fullest.saved:
            layer = self.basis.graph.blocks.of(module)
            part = module.removeprefix(layer).lstrip(".").partition(".")[0] or "residual"
            table.setdefault(layer or "other", Counter())[part] += (
                self.basis.usage.number(buffer.size) or 0
            )
        return {layer: dict(parts) for layer, parts in table.items()}

    @cached_property
    def at_peak(self) -> dict[str, int] | None:
        """Bytes by category at the worst step."""
        if self._peaks_in_evaluation and self._evaluating:
            usage, beside = self._evaluating
            sizes, state = by_category(usage), self.optimizer_bytes or 0
            return sizes | {
                "optimizer": state,
                "temporaries": sizes["temporaries"] + beside - state,
            }
        return None if self.peak_bytes is None else by_category(self.basis.usage)

    @property
    def peak_step(self) -> StepRow | None:
        if not (self._peaks_in_evaluation and self._evaluating):
            return super().peak_step
        usage = self._evaluating[0]
        step = replace(self.basis, usage=usage).step(usage.peak_step or 0)
        return replace(step, resident_bytes=self.peak_bytes)

    @property
    def peak_phase(self) -> str | None:
        """`forward`, `recompute`, `backward`, `optimizer` or `evaluation`."""
        if self._peaks_in_evaluation:
            return "evaluation"
        step = self.basis.usage.peak_step
        return None if step is None else self.basis.usage.trace.steps[step].phase

    @cached_property
    def recompute_flops_fraction(self) -> float | None:
        return repeated_fraction(self.basis.graph, self.basis.usage.number)

    @cached_property
    def recomputed(self) -> list[Recomputed] | None:
        """What `--recompute auto` chose."""
        return self.basis.fullest.auto.recomputed() if self.basis.fullest.auto else None

    @cached_property
    def recompute_curve(self) -> list[CurvePoint] | None:
        return self.basis.fullest.auto.curve() if self.basis.fullest.auto else None

    @cached_property
    def stages(self) -> list[StagePlan]:
        return [
            StagePlan(
                found.index,
                found.layers,
                found.in_flight,
                found.usage.bytes_with_role(Role.WEIGHT),
                found.gradient_bytes,
                found.usage.bytes_with_role(Role.OPTIMIZER),
                found.saved_bytes,
                found.usage.peak,
            )
            for found in self.basis.stages
        ]

    @cached_property
    def schedules(self) -> list[Alternative]:
        """The fullest device under each pipeline schedule."""
        return self.basis.schedules()

    @cached_property
    def suggestions(self) -> list[Alternative]:
        """If it does not fit: the single changes that lower the peak, the best first."""
        return self.basis.suggestions() if self.fits is False else []

    def to_dict(self) -> dict[str, Any]:
        lists = ("stages", "schedules", "suggestions", "recomputed", "recompute_curve")
        return {
            "parameters": self.parameters,
            "trained_parameters": self.trained_parameters,
            "settings": self.settings,
            "best_fit": self.best_fit and self.best_fit.to_dict(),
            "evaluation": self.evaluation and as_dict(self.evaluation),
            "largest_eval_batch": self.largest_eval_batch,
            "saved_by_layer": self.saved_by_layer,
            **{name: list(map(as_dict, getattr(self, name) or ())) for name in lists},
            **super().to_dict(),
        }

    def _figures(self) -> dict[str, Any]:
        names = ("parameter_bytes", "gradient_bytes", "optimizer_bytes", "saved_bytes", "at_peak")
        more = (*names, "host_bytes", "peak_phase", "stage", "recompute_flops_fraction")
        return super()._figures() | {name: getattr(self, name) for name in more}
