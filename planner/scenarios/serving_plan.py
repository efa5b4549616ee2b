"""The result of `serve`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from liverange.analysis.usage import Usage
from liverange.frontends.transformer.attention import window_notes
from liverange.ir.progress import report_progress
from liverange.ir.tensors import Role
from liverange.results import Plan, as_dict
from liverange.scenarios.options import context_notes
from liverange.scenarios.serving_notes import vllm_notes

if TYPE_CHECKING:
    from liverange.scenarios.serving import ServingRun

_TABLE_FORMATS = ("fp32", "bf16", "fp8", "int8", "int4")
_USUAL_CHUNK = 2048
"""For the frontier's comparison, where no chunk is given."""
_LARGEST_BATCH = 4096


def bytes_per_token(usage: Usage) -> int:
    """What one more token adds to the cache, while it is within every layer's window."""
    caches = (t.type for t in usage.lifetimes.graph.resident if t.role is Role.KV_CACHE)
    return usage.total(cache.like(cache.shape[-2:]).nbytes or 0 for cache in caches) or 0


def cache_bytes(usage: Usage) -> int | None:
    """A target without views makes passing copies of the cache. Those are no part of it."""
    buffers = usage.lifetimes.buffers
    return usage.bytes_of(b for b in buffers if b.resident and b.role is Role.KV_CACHE)


def token_capacity(stages: Sequence[Usage], allowance: int, block: int) -> int:
    """Tokens, in whole pages, for which every stage has room beside all else that it holds."""
    rooms = (
        (allowance - (usage.peak or 0) + (cache_bytes(usage) or 0)) // bytes_per_token(usage)
        for usage in stages
    )
    return max(min(rooms), 0) // block * block


@dataclass(frozen=True, slots=True)
class PrecisionRow:
    """A largest value is 0 if nothing fits, and None if it is not known or has no limit."""

    weights: str
    weight_bytes: int | None
    kv_cache_bytes: int | None
    activation_peak_bytes: int | None
    peak_bytes: int | None
    fits: bool | None
    kv_bytes_per_token: int
    max_batch: int | None
    max_seq: int | None
    kv_capacity_tokens: int | None


@dataclass(frozen=True, slots=True)
class FrontierPoint:
    """The longest sequences that fit at a batch size. None means that memory sets no limit."""

    batch: int
    max_seq: int | None
    """With each prompt prefilled whole."""
    max_seq_chunked: int | None


class ServingPlan(Plan):
    """A `Plan` of the fullest device's worst prefill step."""

    def __init__(
        self, run: ServingRun, needs: Sequence[Usage], pools: Sequence[Usage] | None, order: str
    ) -> None:
        usages = pools or needs
        self.stage = max(range(len(usages)), key=lambda stage: usages[stage].peak or 0)
        """The pipeline stage that these figures are for."""
        self._run, self._needs, self._usages = run, needs, usages
        usage = usages[self.stage]
        super().__init__(usage.lifetimes.graph, usage, order, run.budget)
        found = {p.tensor.name: p.count for forward in run.forwards for p in forward.parameters}
        self.parameters = sum(found.values())
        self._notes += context_notes(run.model, self.dims)
        self._notes += window_notes(run.model, run.setup.recipe(run.model), self.dims.get("seq"))
        self._notes += vllm_notes(run.model, run.setup, self.dims)
        if run.setup.pp > 1 and self.peak_bytes is None:
            self._notes.append(
                "which stage is fullest depends on the dimensions. This is the first."
            )

    @property
    def dims(self) -> dict[str, int | str]:
        asked = self._needs[self.stage].binding.values
        sizes = {n: size for n in ("batch", "seq") if isinstance(size := asked.get(n), int)}
        return {**sizes, **super().dims}

    @property
    def settings(self) -> dict[str, Any]:
        """Every option in force."""
        setup = self._run.setup
        weights = setup.recipe(self._run.model).weights
        name = weights.name if weights else setup.precision
        return dataclasses.asdict(setup) | {"weights": name, "overhead": self.overhead_bytes}

    @property
    def kv_bytes_per_token(self) -> int:
        return bytes_per_token(self._usage)

    @property
    def kv_cache_bytes(self) -> int | None:
        return cache_bytes(self._usage)

    @property
    def kv_needed_bytes(self) -> int | None:
        """What `batch` sequences of `seq` tokens take. A pool may be larger or smaller."""
        return cache_bytes(self._needs[self.stage])

    @property
    def overhead_bytes(self) -> int:
        """Memory outside the tensors. It is no part of the peak, and comes off a pool."""
        return self._run.setup.overhead_bytes

    @property
    def kv_capacity_tokens(self) -> int | None:
        """Tokens for which all layers have room, beside the weights and these activations."""
        allowance, block = self._run.allowance, self._run.setup.block_size or 1
        if allowance is None or self.peak_bytes is None or not self.kv_bytes_per_token:
            return None
        return token_capacity(self._usages, allowance.size, block)

    @property
    def fits(self) -> bool | None:
        """With a pool: whether it has room for `batch` sequences of `seq` tokens, or for any."""
        if not self._run.setup.utilization or self.peak_bytes is None:
            return super().fits
        sizes = zip(map(cache_bytes, self._needs), map(cache_bytes, self._usages))
        return all((needed or 1) <= (pool or 0) for needed, pool in sizes)

    @cached_property
    def decode_peak_bytes(self) -> int | None:
        """The peak of a step that adds one token to each sequence, with the cache as above."""
        if self.peak_bytes is None or self._run.setup.utilization or not self._run.model.causal:
            return None
        dims = {**self.dims, **self._run.setup.decode_sizes()}
        usages = (a.unchecked(self._run.step_dims(a, dims)) for a in self._run.analyzers)
        return max(usage.peak or 0 for usage in usages)

    @cached_property
    def precisions(self) -> list[PrecisionRow]:
        """With a budget: the same question for each format of the weights."""
        if self._budget is None:
            return []
        own = self.settings["weights"]
        runs = {name: self._run.with_weights(name) for name in _TABLE_FORMATS} | {own: self._run}
        return [self._row(name, run) for name, run in runs.items()]

    @property
    def frontier_chunk(self) -> int | None:
        return self._run.setup.chunk or _USUAL_CHUNK if self._run.model.causal else None

    @cached_property
    def frontier(self) -> list[FrontierPoint]:
        """With a budget: batch against sequence length, at each power of two that fits."""
        run, points, batch = self._run, list[FrontierPoint](), 1
        while self._budget and batch <= _LARGEST_BATCH:
            report_progress(f"Finding the longest sequences at batch {batch}")
            sizes = (run.setup.step_sizes(chunk) for chunk in (None, self.frontier_chunk))
            whole, chunked = (run.largest("seq", {**size, "batch": batch}) for size in sizes)
            if whole == chunked == 0:
                break
            points.append(FrontierPoint(batch, whole, chunked))
            batch *= 2
        return points

    def to_dict(self) -> dict[str, Any]:
        return {
            "parameters": self.parameters,
            "settings": self.settings,
            "context_limit": self._run.model.context,
            "precisions": list(map(as_dict, self.precisions)),
            "frontier": list(map(as_dict, self.frontier)),
            "frontier_chunk": self.frontier_chunk,
            **super().to_dict(),
        }

    def _figures(self) -> dict[str, Any]:
        names = ("kv_bytes_per_token", "kv_cache_bytes", "kv_needed_bytes", "kv_capacity_tokens")
        more = (*names, "decode_peak_bytes", "overhead_bytes", "stage")
        return super()._figures() | {name: getattr(self, name) for name in more}

    def __str__(self) -> str:
        from liverange.report.serving import serving_text

        return serving_text(self)

    def _row(self, name: str, run: ServingRun) -> PrecisionRow:
        report_progress(f"Planning {name} weights")
        dims = {n: size for n, size in self.dims.items() if n in ("batch", "seq")}
        dims = {n: size for n, size in dims.items() if isinstance(size, int)}
        needs = [analyzer.unchecked(dims) for analyzer in run.analyzers]
        plan = ServingPlan(run, needs, None, self.order)
        room = run.allowance.size if run.allowance else 0
        least = plan.weight_bytes if plan.peak_bytes is None else plan.peak_bytes
        fits = False if (least or 0) > room else None if plan.peak_bytes is None else True
        pooled = run.plan_of(needs) if run.setup.utilization else plan
        return PrecisionRow(
            name,
            plan.weight_bytes,
            plan.kv_cache_bytes,
            plan.activation_peak_bytes,
            plan.peak_bytes,
            pooled.fits if fits is None else fits,
            plan.kv_bytes_per_token,
            run.largest("batch", dims) if "seq" in dims else None,
            run.largest("seq", dims) if "batch" in dims else None,
            pooled.kv_capacity_tokens,
        )
