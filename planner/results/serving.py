"""The result of `serve`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

from liverange.analysis.kv_cache import cache_bytes
from liverange.analysis.usage import Usage
from liverange.results.base import as_dict
from liverange.results.plan import Basis, Plan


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


@dataclass(frozen=True, eq=False, kw_only=True)
class ServingBasis(Basis):
    """Its graph and its usage are the fullest stage's."""

    stage: int
    needs: Sequence[Usage]
    """Each stage with a cache of exactly `batch` sequences of `seq` tokens."""
    usages: Sequence[Usage]
    """Each stage as it runs: the same, or with a pool."""
    settings: Mapping[str, Any]
    described: str
    """The settings in a sentence."""
    parameters: int
    tensor_budget: int | None
    """What the tensors may take."""
    has_windows: bool
    frontier_chunk: int | None
    bytes_per_token: Callable[[], int]
    capacity: Callable[[], int | None]
    concurrency: Callable[[], Fraction | None]
    decode_peak: Callable[[], int | None]
    precisions: Callable[[], list[tuple[PrecisionRow, Sequence[Usage]]]]
    """Each row with the `needs` that it comes from."""
    frontier: Callable[[], list[FrontierPoint]]

    @property
    def asked(self) -> Usage:
        return self.needs[0]

    @property
    def has_pool(self) -> bool:
        return self.settings["utilization"] is not None

    @property
    def pool_spare(self) -> int:
        """What the sequences leave of the tightest stage's share."""
        sizes = (
            (usage.peak or 0) - (cache_bytes(usage) or 0) + (cache_bytes(need) or 0)
            for usage, need in zip(self.usages, self.needs)
        )
        return (self.tensor_budget or 0) - max(sizes)


@dataclass(frozen=True, eq=False, repr=False)
class ServingPlan(Plan):
    """A `Plan` of the fullest device's worst prefill step."""

    basis: ServingBasis

    @property
    def stage(self) -> int:
        """The pipeline stage that these figures are for."""
        return self.basis.stage

    @property
    def parameters(self) -> int:
        return self.basis.parameters

    @property
    def dims(self) -> dict[str, int | str]:
        asked = self.basis.needs[self.stage].binding.values
        sizes = {n: size for n in ("batch", "seq") if isinstance(size := asked.get(n), int)}
        return {**sizes, **super().dims}

    @property
    def described(self) -> str:
        """The settings in a sentence."""
        return self.basis.described

    @property
    def has_pool(self) -> bool:
        return self.basis.has_pool

    @property
    def settings(self) -> dict[str, Any]:
        """Every option in force."""
        return dict(self.basis.settings)

    @cached_property
    def kv_bytes_per_token(self) -> int:
        return self.basis.bytes_per_token()

    @property
    def kv_cache_bytes(self) -> int | None:
        return cache_bytes(self.basis.usage)

    @property
    def kv_needed_bytes(self) -> int | None:
        """What `batch` sequences of `seq` tokens take. A pool may be larger or smaller."""
        return cache_bytes(self.basis.needs[self.stage])

    @cached_property
    def kv_capacity_tokens(self) -> int | None:
        """Tokens for which there is room beside the weights and these activations.

        Under vLLM it is the figure that its version logs.
        """
        return self.basis.capacity() if self.peak_bytes and self.kv_bytes_per_token else None

    @cached_property
    def max_concurrency(self) -> float | None:
        """Under vLLM: how many sequences of `seq` tokens that room holds, by its own count."""
        times = self.basis.concurrency() if self.kv_capacity_tokens is not None else None
        return None if times is None else round(float(times), 2)

    @cached_property
    def decode_peak_bytes(self) -> int | None:
        """The peak of a step that adds one token to each sequence, with the cache as above."""
        return None if self.peak_bytes is None else self.basis.decode_peak()

    @property
    def precisions(self) -> list[PrecisionRow]:
        """With a budget: the same question for each format of the weights."""
        return [row for row, _ in self.basis.precisions()]

    @property
    def frontier_chunk(self) -> int | None:
        return self.basis.frontier_chunk

    @cached_property
    def frontier(self) -> list[FrontierPoint]:
        """With a budget: batch against sequence length, at each power of two that fits."""
        return self.basis.frontier()

    def to_dict(self) -> dict[str, Any]:
        return {
            "parameters": self.parameters,
            "settings": self.settings,
            "context_limit": self.basis.context and self.basis.context.tokens,
            "precisions": list(map(as_dict, self.precisions)),
            "frontier": list(map(as_dict, self.frontier)),
            "best_fit": self.best_fit and self.best_fit.to_dict(),
            "frontier_chunk": self.frontier_chunk,
            **super().to_dict(),
        }

    def _figures(self) -> dict[str, Any]:
        names = ("kv_bytes_per_token", "kv_cache_bytes", "kv_needed_bytes", "kv_capacity_tokens")
        more = (*names, "max_concurrency", "decode_peak_bytes", "stage")
        return super()._figures() | {name: getattr(self, name) for name in more}
