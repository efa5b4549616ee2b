"""A PyTorch process on CUDA: its allocators, and what a job needs under each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from liverange.ir.tensors import Role
from liverange.jobs.job import Job
from liverange.jobs.runtime import Allocator, Cure, Process
from liverange.runtimes.pytorch.caching import CachingState
from liverange.runtimes.pytorch.expandable import ExpandableState
from liverange.runtimes.pytorch.kernels import is_fused_bf16_attention
from liverange.runtimes.pytorch.long_schedules import sample_of
from liverange.runtimes.pytorch.replay import MIB, AllocatorState, Replay, Request, largest_request
from liverange.runtimes.pytorch.requests import requests_of
from liverange.support.notes import Note

# The allowance. docs/figures.md has the measurements behind each.
_UNSPLIT_SHARE = 0.005
_MISPLACED_SHARE = _PINNED_SHARE = 0.04
_PINNED_BY_CACHE_SHARE = 0.12
_STRAY_SEGMENTS, _STRAY_SHARE = 8 * 20 * MIB, 0.07
_CUBLAS_BEFORE_HOPPER, _CUBLAS_FROM_HOPPER = 8 * MIB + 128 * 2**10, 32 * MIB


@dataclass(frozen=True)
class Caching(Allocator):
    name = "caching"
    is_replayed = True

    capability: float | None = None

    @property
    def cublas_workspace(self) -> int:
        is_large = self.capability is not None and self.capability >= 9
        return _CUBLAS_FROM_HOPPER if is_large else _CUBLAS_BEFORE_HOPPER

    def process(self, job: Job) -> Process:
        return CudaProcess(job, self)

    def alternatives(self) -> tuple[Allocator, ...]:
        return (Expandable(self.capability),)

    def replay(self, runs: Sequence[Sequence[Request]]) -> Replay:
        return Replay(self._start(runs), runs)

    def _start(self, runs: Sequence[Sequence[Request]]) -> AllocatorState:
        return CachingState((largest_request(runs) + 21 * MIB) * sum(map(len, runs)))


@dataclass(frozen=True)
class Expandable(Caching):
    name = "expandable"

    def alternatives(self) -> tuple[Allocator, ...]:
        return ()

    def _start(self, runs: Sequence[Sequence[Request]]) -> AllocatorState:
        return ExpandableState()


class CudaProcess(Process):
    reserved_adds = "rounding, cached blocks and cuBLAS's workspace"

    def __init__(self, job: Job, allocator: Caching) -> None:
        super().__init__(job)
        self._allocator, self._sample = allocator, sample_of(job)

    @cached_property
    def replay(self) -> Replay:
        return self._allocator.replay(
            requests_of(self._sample.job, self._allocator.cublas_workspace)
        )

    @cached_property
    def _largest_request(self) -> int:
        """One block for all the weights is never placed again. DDP's buckets, which are loaded
        beside single tensors, are: it rebuilds them in the second step."""
        return largest_request(self.replay.runs[0 if self.job.loading == "tensors" else 1 :])

    @cached_property
    def _grows_cache(self) -> bool:
        runs = self.job.runs
        return any(run.grows_cache and run.usage.bytes_with_role(Role.KV_CACHE) for run in runs)

    @cached_property
    def reserved(self) -> int:
        return self._sample.scaled(self.replay.unlimited.reserved)

    @cached_property
    def least(self) -> int:
        return self._sample.scaled(self.replay.least_capacity())

    @property
    def allowance(self) -> int:
        return self._allowance_above(self.least)

    @property
    def allowance_is(self) -> str:
        own = "one more large block, which real jobs have needed"
        return " and for ".join([own, *(a.what for a in self.job.allowances if not a.is_block)])

    def _allowance_above(self, least: int) -> int:
        """A real job may put one large tensor in a new segment, or fail to release a cached one.

        The sum with `least` grows with it. An unknown card may have the larger cuBLAS workspaces.
        """
        cached = self.reserved - least if self.job.stray_blocks > 1 else 0
        pinned = min(cached, int(least * _PINNED_SHARE))
        share = _PINNED_BY_CACHE_SHARE if self._grows_cache else _MISPLACED_SHARE
        misplaced = int(least * share) if self.job.stray_blocks else 0
        large = min(self._largest_request, misplaced + pinned)
        small = min(_STRAY_SEGMENTS, int(least * _STRAY_SHARE))
        blocks = [each.size for each in self.job.allowances if each.is_block]
        size = int(least * _UNSPLIT_SHARE)
        size += max(large, *blocks) + 2 * small if blocks else max(large, small)
        if self._allocator.capability is None and self.job.runs:
            size += 2 * (_CUBLAS_FROM_HOPPER - _CUBLAS_BEFORE_HOPPER)
        return size + sum(each.size for each in self.job.allowances if not each.is_block)

    @property
    def failure(self) -> str:
        return "the allocator's memory is too fragmented"

    def is_within(self, capacity: int) -> bool:
        """The least capacity is searched for only where its two bounds disagree."""
        if self.reserved + self._allowance_above(self.reserved) <= capacity:
            return True
        lowest = self.replay.lowest_capacity
        return lowest + self._allowance_above(lowest) <= capacity and super().is_within(capacity)

    def doubts(self) -> Iterator[Note]:
        """Only a built-in family's graph is made for its card."""
        capability = self._allocator.capability
        nodes = (node for usage in self.job.usages for node in usage.lifetimes.graph.nodes)
        if capability is not None and capability < 8 and any(map(is_fused_bf16_attention, nodes)):
            yield Note(
                "no-bf16-attention",
                "this card has no fused attention for bf16, and its fallback keeps all the "
                "scores. Plan the model in fp16, or with eager attention.",
                "precision",
            )

    def cures(self) -> Iterator[Cure]:
        for allocator in self._allocator.alternatives():
            setting = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True (--allocator expandable)"
            yield Cure(setting, allocator.process(self.job))
