"""The KV cache as a pool: how many tokens have room beside the weights and a step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

from liverange.analysis import kv_cache
from liverange.analysis.analyzer import Analyzer
from liverange.analysis.binding import Dims
from liverange.analysis.usage import Usage
from liverange.commands.serve.stages import ServingStages, numbers, own_dims
from liverange.frameworks.engine import Pool
from liverange.frontends.transformer.profiling import FIRST_START
from liverange.ir.symbolic.dims import Dim
from liverange.support.notes import Note
from liverange.support.units import format_size

_WORTH_A_NOTE = 2**26


@dataclass(frozen=True, eq=False)
class Cache:
    run: ServingStages
    needs: Sequence[Usage]
    """Each stage with a cache of exactly `batch` sequences of `seq` tokens."""

    @cached_property
    def usages(self) -> Sequence[Usage]:
        """Each stage as it runs. A pool has as many pages as the tightest stage has room for."""
        if not self.run.setup.utilization:
            return self.needs
        return self._pooled({} if self.tokens is None else {kv_cache.POOL: self.tokens})

    def _pooled(self, pool: Dims, quickly: bool = False) -> list[Usage]:
        pairs = zip(self.run.pool_analyzers, self.needs)
        at = Analyzer.unchecked if quickly else Analyzer.usage
        return [at(each, own_dims(each, {**numbers(need), **pool})) for each, need in pairs]

    @cached_property
    def _open(self) -> list[Usage]:
        return self._pooled({}, quickly=True)

    @cached_property
    def _sizes(self) -> list[Dim]:
        return list(map(kv_cache.pool_size, self._open))

    def bytes_per_token(self, stage: int) -> int:
        return kv_cache.bytes_per_token(self._open[stage])

    @cached_property
    def tokens(self) -> int | None:
        """For which every layer has room."""
        run = self.run
        steps = self._pooled({kv_cache.POOL: 0}) if run.setup.utilization else self.needs
        if run.tensor_budget is None or any(step.peak is None for step in steps):
            return None
        page = run.setup.block_size or 1
        return kv_cache.token_capacity(steps, self._sizes, run.tensor_budget.size, page)

    @property
    def _length(self) -> int:
        """That of the sequences, or else the model's longest."""
        longest = self.run.setup.engine.longest(self.run.model) or self.run.model.context
        return next((n["seq"] for n in map(numbers, self.needs) if "seq" in n), longest)

    @cached_property
    def concurrency(self) -> Fraction | None:
        if not self.run.setup.engine.counts_concurrency or self.tokens is None:
            return None
        one = {"batch": 1, "seq": self._length}
        alone = [each.unchecked(own_dims(each, one)) for each in self.run.analyzers]
        return kv_cache.concurrency(self._sizes, self.tokens, alone)

    def logged_tokens(self) -> int | None:
        run = self.run
        if not (run.source.architecture and run.setup.engine.logs_whole_sequences(run.server({}))):
            return self.tokens
        return None if self.concurrency is None else int(self.concurrency * self._length)

    def as_pool(self) -> Pool | None:
        if not (self.run.setup.utilization and self.tokens and self.concurrency is not None):
            return None
        pairs = zip(self.usages, (program.cache_block for program in self.run.programs))
        blocks = ((kv_cache.cache_bytes(usage) or 0) // block for usage, block in pairs if block)
        # The first block stands for "none", and holds nothing.
        return Pool(self.concurrency, max(min(blocks, default=0) - 1, 0))

    def refusals(self) -> Iterator[Note]:
        """A pool must have room for the batch, or for one sequence, or without `seq` for any."""
        peaks, room = [usage.peak for usage in self.usages], self.run.tensor_budget
        if not (self.run.setup.utilization and room) or None in peaks:
            return
        sizes = zip(map(kv_cache.cache_bytes, self.needs), map(kv_cache.cache_bytes, self.usages))
        has_room = all((needed or 1) <= (pool or 0) for needed, pool in sizes if needed != 0)
        if any("seq" in numbers(need) for need in self.needs) and self.concurrency is not None:
            has_room = has_room and self.concurrency >= 1
        if not has_room or max(peak or 0 for peak in peaks) > room.size:
            yield Note("pool-too-small", "the KV cache's pool is too small.", "utilization")

    def notes(self, stage: int) -> Iterator[Note]:
        usage = self.usages[stage]
        steps = usage.trace.steps
        if usage.peak_step is None or steps[usage.peak_step].scope != FIRST_START:
            return
        sizes = zip(steps, usage.resident_timeline or ())
        later = max(size for step, size in sizes if step.scope != FIRST_START)
        if (gain := (usage.peak or 0) - later) > _WORTH_A_NOTE:
            yield Note(
                "first-start",
                f"this is the first start, which compiles. Later starts find about "
                f"{format_size(gain)} more for the pool, and so does --enforce-eager.",
                "enforce_eager",
            )
