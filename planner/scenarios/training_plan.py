"""The result of `train`."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from liverange.analysis.lifetimes import Buffer, Lifetimes
from liverange.analysis.usage import Usage
from liverange.frontends.transformer.attention import window_notes
from liverange.ir.tensors import Role
from liverange.results import Plan, as_dict
from liverange.scenarios.auto_recompute import (
    AutoRecompute,
    CurvePoint,
    Recomputed,
    repeated_fraction,
)
from liverange.scenarios.options import context_notes
from liverange.scenarios.training_alternatives import Alternative, schedules, suggestions
from liverange.scenarios.training_stages import Stage, parameter_counts
from liverange.transforms.data_parallel import unit_of
from liverange.transforms.saved import Saved, forward_ends, is_saved, saved_after
from liverange.transforms.step import TrainingStep

if TYPE_CHECKING:
    from liverange.scenarios.training import TrainingRun

CATEGORIES = ("parameters", "gradients", "optimizer", "activations", "temporaries")
_BY_ROLE = {Role.WEIGHT: "parameters", Role.GRADIENT: "gradients", Role.OPTIMIZER: "optimizer"}


def category(lifetimes: Lifetimes, buffer: Buffer) -> str:
    """Activations are what a backward pass reads of a forward pass. The rest is temporary."""
    if buffer.role in _BY_ROLE:
        return _BY_ROLE[buffer.role]
    return "activations" if is_saved(lifetimes, buffer) else "temporaries"


@dataclass(frozen=True, eq=False)
class StageUsage:
    stage: Stage
    step: TrainingStep
    usage: Usage
    auto: AutoRecompute | None

    @cached_property
    def saved_moments(self) -> list[list[Saved]]:
        """What is alive when each forward pass ends."""
        lifetimes = self.usage.lifetimes
        if list(lifetimes.steps) != lifetimes.storage.nodes:  # Another order mixes the passes.
            lifetimes = Lifetimes(lifetimes.storage)
        return [saved_after(lifetimes, step) for step in forward_ends(lifetimes)]

    @cached_property
    def saved(self) -> list[Saved]:
        """The same at the moment when it is most."""
        moments = self.saved_moments
        return max(moments, key=lambda saved: self.usage.bytes_of(s.buffer for s in saved) or 0)

    @property
    def saved_bytes(self) -> int | None:
        return self.usage.bytes_of(saved.buffer for saved in self.saved)

    @property
    def gradient_bytes(self) -> int | None:
        return self.usage.total(map(self.usage.lifetimes.storage.size, self.step.gradients))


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


class TrainingPlan(Plan):
    """A `Plan` of the fullest device's step."""

    def __init__(self, run: TrainingRun, stages: Sequence[StageUsage], order: str) -> None:
        self._run, self._stages = run, stages
        self._fullest = max(stages, key=lambda stage: stage.usage.peak or 0)
        super().__init__(self._fullest.step.graph, self._fullest.usage, order, run.budget)
        self.parameters, self.trained_parameters = parameter_counts(run.stages)
        self._notes += [*context_notes(run.model, self.dims), *self._setup_notes()]

    @property
    def settings(self) -> dict[str, Any]:
        """Every option in force."""
        return dataclasses.asdict(self._run.setup) | {
            "lora_targets": [*self._run.setup.lora_targets]
        }

    @property
    def stage(self) -> int:
        """The pipeline stage that these figures are for."""
        return self._fullest.stage.index

    @property
    def parameter_bytes(self) -> int | None:
        return self.weight_bytes

    @property
    def gradient_bytes(self) -> int | None:
        return self._fullest.gradient_bytes

    @property
    def optimizer_bytes(self) -> int | None:
        return self._usage.bytes_with_role(Role.OPTIMIZER)

    @property
    def fits(self) -> bool | None:
        """At any size, a step ends with parameters, gradients and optimizer state side by side."""
        fits = super().fits
        if fits is not None or self._budget is None:
            return fits
        parts = ((s.parameter_bytes, s.gradient_bytes, s.optimizer_bytes) for s in self.stages)
        state = max(sum(size or 0 for size in sizes) for sizes in parts)
        return False if state > self._budget.size else None

    @property
    def saved_bytes(self) -> int | None:
        """Activations alive when the forward pass ends, of all micro-batches in flight."""
        return self._fullest.saved_bytes

    @cached_property
    def saved_by_layer(self) -> dict[str, dict[str, int]] | None:
        """Saved bytes by layer and by its part. What is outside the layers is under `other`."""
        if self.saved_bytes is None:
            return None
        table: dict[str, Counter[str]] = {}
        for buffer, module in self._fullest.saved:
            layer = unit_of(module)
            part = module.removeprefix(layer).lstrip(".").partition(".")[0] or "residual"
            table.setdefault(layer or "other", Counter())[part] += (
                self._usage.number(buffer.size) or 0
            )
        return {layer: dict(parts) for layer, parts in table.items()}

    @cached_property
    def at_peak(self) -> dict[str, int] | None:
        """Bytes by category at the worst step."""
        usage, step = self._usage, self._usage.peak_step
        if step is None:
            return None
        totals = dict.fromkeys(CATEGORIES, 0)
        totals["temporaries"] = usage.number(usage.lifetimes.scratch.get(step, 0)) or 0
        for buffer in usage.alive_at(step):
            totals[category(usage.lifetimes, buffer)] += usage.number(buffer.size) or 0
        return totals

    @property
    def peak_phase(self) -> str | None:
        """`forward`, `recompute`, `backward` or `optimizer`."""
        step = self._usage.peak_step
        return None if step is None else self._usage.lifetimes.steps[step].phase

    @cached_property
    def recompute_flops_fraction(self) -> float | None:
        return repeated_fraction(self.graph, self._usage.number)

    @cached_property
    def recomputed(self) -> list[Recomputed] | None:
        """What `--recompute auto` chose."""
        return self._fullest.auto.recomputed() if self._fullest.auto else None

    @cached_property
    def recompute_curve(self) -> list[CurvePoint] | None:
        return self._fullest.auto.curve() if self._fullest.auto else None

    @cached_property
    def stages(self) -> list[StagePlan]:
        return [
            StagePlan(
                found.stage.index,
                [layer for part in found.stage.layers for layer in part],
                max(map(sum, found.stage.in_flight)),
                found.usage.bytes_with_role(Role.WEIGHT),
                found.gradient_bytes,
                found.usage.bytes_with_role(Role.OPTIMIZER),
                found.saved_bytes,
                found.usage.peak,
            )
            for found in self._stages
        ]

    @cached_property
    def schedules(self) -> list[Alternative]:
        """The fullest device under each pipeline schedule."""
        return schedules(self._run, self.dims, self.peak_bytes)

    @cached_property
    def suggestions(self) -> list[Alternative]:
        """If it does not fit: the single changes that lower the peak, the best first."""
        return suggestions(self._run, self.dims, self.peak_bytes) if self.fits is False else []

    def to_dict(self) -> dict[str, Any]:
        lists = ("stages", "schedules", "suggestions", "recomputed", "recompute_curve")
        return {
            "parameters": self.parameters,
            "trained_parameters": self.trained_parameters,
            "settings": self.settings,
            "saved_by_layer": self.saved_by_layer,
            **{name: list(map(as_dict, getattr(self, name) or ())) for name in lists},
            **super().to_dict(),
        }

    def _figures(self) -> dict[str, Any]:
        names = ("parameter_bytes", "gradient_bytes", "optimizer_bytes", "saved_bytes", "at_peak")
        more = (*names, "peak_phase", "stage", "recompute_flops_fraction")
        return super()._figures() | {name: getattr(self, name) for name in more}

    def __str__(self) -> str:
        from liverange.report.training import training_text

        return training_text(self)

    def _setup_notes(self) -> Iterator[str]:
        setup, model = self._run.setup, self._run.model
        yield from window_notes(model, setup.recipe(model), self.dims.get("seq"))
        if setup.microbatches < setup.pp:
            yield f"the pipeline is not full. For a full one, add --microbatches {setup.pp}."
        if setup.pp > 1 and self.peak_bytes is None:
            yield "which stage is fullest depends on the dimensions. The formula is the first's."
        if setup.zero and setup.dp == 1:
            yield "ZeRO shards over data-parallel ranks, and there is one. Add --dp N."
        if setup.zero >= 2 and setup.dp > 1 and setup.pp > 1:
            yield (
                "each micro-batch's gradients are taken to be sharded at once. PyTorch's pipelines "
                "keep an FSDP stage's weights and gradients whole until the last: see --zero 1."
            )
        if setup.schedule == "gpipe" and setup.pp == 1:
            yield "--schedule is for a pipeline, and there is one stage. Add --pp N."
        if setup.recompute == "selective" and setup.attention == "flash":
            yield "flash attention saves no scores, so selective recomputation changes nothing."
        if setup.recompute == "auto" and self._fullest.auto is None:
            yield "these are the figures of recomputing whole layers."
        if model.stored_as and not setup.lora:
            yield "the checkpoint is quantised, but training all of it needs it unquantised."
        if setup.lora and setup.kernels == "transformers" and setup.precision in ("bf16", "mixed"):
            yield (
                "adapters take 16 bits, as with peft's autocast_adapter_dtype=False. By default "
                "it makes them fp32, and each then saves a copy of its input."
            )
        if setup.lora and model.experts and {"gate", "up", "down"} & {*setup.lora_targets}:
            yield "routed experts get no adapters."
