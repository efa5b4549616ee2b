"""A served model and a setup, to be planned at any dimensions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache, cached_property, partial
from typing import Any

from liverange.analysis import kv_cache
from liverange.analysis.analyzer import Analyzer
from liverange.analysis.binding import Dims
from liverange.analysis.largest_value import largest_fitting, largest_running
from liverange.analysis.orders import Order
from liverange.analysis.target import Target
from liverange.analysis.usage import Usage
from liverange.commands.plan import order_name
from liverange.commands.serve import tables
from liverange.commands.serve.models import Servable
from liverange.frameworks.engine import Server
from liverange.frameworks.serving_setup import ServingSetup
from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.stacks import STACKS
from liverange.ir.program import Program
from liverange.jobs.devices import Budget
from liverange.jobs.footprint import Footprint
from liverange.jobs.job import Job, Run
from liverange.jobs.memory_limit import MemoryLimit
from liverange.jobs.runtime import NO_ALLOCATOR
from liverange.results.serving import ServingBasis, ServingPlan
from liverange.support.errors import UsageError
from liverange.support.notes import Note
from liverange.support.progress import checkpoint


def _numbers(usage: Usage) -> dict[str, int]:
    return {name: size for name, size in usage.binding.values.items() if isinstance(size, int)}


def _own(analyzer: Analyzer, sizes: Dims) -> Dims:
    """A stage has only some of a step's dimensions."""
    return {name: size for name, size in sizes.items() if name in analyzer.graph.symbols}


@dataclass(frozen=True, eq=False)
class ServingRun:
    source: Servable
    asked: ServingSetup
    target: Target
    order: Order | None
    time_limit: float
    asked_limit: MemoryLimit

    @property
    def budget(self) -> Budget | None:
        return self.asked_limit.budget

    @property
    def model(self) -> Architecture:
        """Only of a source that has one."""
        assert self.source.architecture
        return self.source.architecture

    @cached_property
    def setup(self) -> ServingSetup:
        return self.source.checked(self.asked, self.budget)

    def changed(self, **options: Any) -> "ServingRun":
        return replace(self, asked=replace(self.asked, **options))

    def server(self, sizes: Mapping[str, int]) -> Server:
        return Server(self.model, self.setup, self.budget, sizes.get("batch"), sizes.get("seq"))

    @cached_property
    def limit(self) -> MemoryLimit:
        """An engine sizes its pool by a run of its own, so no allocator is replayed for one."""
        limit, setup = self.asked_limit, self.setup
        if setup.utilization is not None:
            limit = replace(limit, allocator=NO_ALLOCATOR)
        if setup.overhead is None and self.source.architecture:
            limit = replace(limit, overhead=setup.engine.overhead(self.server({}), limit))
        return limit

    @property
    def tensor_limit(self) -> MemoryLimit:
        """For searches: with a pool, its share is all that counts."""
        return self.limit if self.setup.utilization is None else MemoryLimit(self.allowance)

    @cached_property
    def allowance(self) -> Budget | None:
        """What the tensors may take."""
        if self.budget is None or self.setup.utilization is None:
            return self.budget and Budget(self.limit.for_tensors)
        share = int(self.budget.size * Fraction(str(self.setup.utilization)))
        return Budget(max(share - self.limit.overhead.size, 0))

    @cached_property
    def programs(self) -> list[Program]:
        """Each stage, with a cache of `batch` sequences of `seq` tokens."""
        return self.source.stages(self.setup, pooled=False)

    @cached_property
    def analyzers(self) -> list[Analyzer]:
        return [self._analyzer(program) for program in self.programs]

    def plan_at(self, dims: Dims) -> ServingPlan:
        needs = [analyzer.usage(dims) for analyzer in self.analyzers]
        new, seq = map(needs[0].binding.values.get, ("new_tokens", "seq"))
        if isinstance(new, int) and isinstance(seq, int) and new > seq:
            raise UsageError(f"seq counts the new tokens too, so new_tokens can be up to {seq:,}.")
        return self.plan_of(needs, self.pools(needs) if self.setup.utilization else needs)

    def largest(self, name: str, dims: Dims) -> int | None:
        """The largest value of a dimension at which every stage fits, or None for no limit."""
        room = self.allowance.size if self.allowance else 0
        found = (largest_fitting([a], _own(a, dims), name, room) for a in self.analyzers)
        value = min((value for value in found if value is not None), default=None)
        if not value or not self.limit.allocator.is_replayed:
            return value
        first = self.analyzers[0]
        return largest_running(
            first, _own(first, dims), name, value, partial(self._runs, dims), 100
        )

    def _runs(self, fixed: Dims, searched: Dims) -> bool:
        checkpoint()
        usages = [a.unchecked(_own(a, {**fixed, **searched})) for a in self.analyzers]
        return self._footprint(usages).fits is not False

    def _footprint(self, usages: Sequence[Usage]) -> Footprint:
        # A trace has the allocations of its own cache.
        grows = bool(self.source.architecture) and STACKS[self.setup.kernels].grows_cache
        fullest_first = sorted(usages, key=lambda usage: -(usage.peak or 0))
        jobs = [Job.repeating(Run(usage, grows_cache=grows)) for usage in fullest_first]
        return Footprint(jobs, self.limit)

    def _refusals(self, needs: Sequence[Usage], usages: Sequence[Usage]) -> Iterator[Note]:
        """A pool must have room for `batch` sequences of `seq` tokens, or without those for any."""
        peaks = [usage.peak for usage in usages]
        if not (self.setup.utilization and self.allowance) or None in peaks:
            return
        sizes = zip(map(kv_cache.cache_bytes, needs), map(kv_cache.cache_bytes, usages))
        has_room = all((needed or 1) <= (pool or 0) for needed, pool in sizes if needed != 0)
        if not has_room or max(peak or 0 for peak in peaks) > self.allowance.size:
            yield Note("pool-too-small", "the KV cache's pool is too small.", "utilization")

    def plan_of(self, needs: Sequence[Usage], usages: Sequence[Usage]) -> ServingPlan:
        """`needs` have the cache of the sequences, and `usages` the one that is allocated."""
        source, setup, model = self.source, self.setup, self.source.architecture
        stage = max(range(len(usages)), key=lambda index: usages[index].peak or 0)
        sizes = {n: size for n, size in _numbers(needs[stage]).items() if n in ("batch", "seq")}
        basis = ServingBasis(
            graph=usages[stage].lifetimes.graph,
            usage=usages[stage],
            footprint=self._footprint(usages),
            refusals=list(self._refusals(needs, usages)),
            notes=list(self._notes(usages[stage], sizes)),
            context=source.context,
            plan_at=self.plan_at,
            stage=stage,
            needs=needs,
            usages=usages,
            settings=source.settings(setup) | {"overhead": self.limit.overhead.size},
            described=source.described(setup),
            parameters=source.parameters(self.programs),
            allowance=self.allowance.size if self.allowance else None,
            has_windows=bool(model and any(model.windows)),
            frontier_chunk=tables.frontier_chunk(self),
            bytes_per_token=partial(self._bytes_per_token, needs, stage),
            capacity=partial(self._logged_capacity, needs, usages),
            concurrency=partial(self._concurrency, needs, usages),
            decode_peak=partial(self._decode_peak, sizes),
            precisions=cache(partial(tables.precisions, self, sizes)),
            frontier=lambda: list(tables.frontier(self)),
        )
        return ServingPlan(basis, order_name(self.analyzers[0]))

    def _notes(self, usage: Usage, sizes: Mapping[str, int]) -> Iterator[str]:
        yield from self.source.notes(self.setup, sizes)
        if self.source.architecture:
            yield from self.setup.engine.notes(self.server(sizes))
        if self.setup.pp > 1 and usage.peak is None:
            yield "which stage is fullest depends on the dimensions. This is the first."

    def _analyzer(self, program: Program) -> Analyzer:
        return Analyzer(program.graph, self.target, self.order, self.time_limit / self.setup.pp)

    @cached_property
    def _pool_analyzers(self) -> list[Analyzer]:
        return list(map(self._analyzer, self.source.stages(self.setup, pooled=True)))

    def _bytes_per_token(self, needs: Sequence[Usage], stage: int) -> int:
        """Without a pool to ask, it is what the second half of a sequence of 16 tokens adds."""
        if self.source.architecture:
            return kv_cache.bytes_per_token(self._pooled(needs, {})[stage])
        analyzer = self.analyzers[0]
        if "seq" not in analyzer.graph.symbols:
            return 0
        usages = (analyzer.usage({"batch": 2, "seq": seq}) for seq in (16, 8))
        longer, shorter = (kv_cache.cache_bytes(usage) or 0 for usage in usages)
        return (longer - shorter) // 16

    def _pooled(self, needs: Sequence[Usage], pool: Dims) -> list[Usage]:
        """Each stage with a pool, at the dimensions of these needs. No order is searched for."""
        pairs = zip(self._pool_analyzers, needs)
        return [a.unchecked(_own(a, {**_numbers(need), **pool})) for a, need in pairs]

    def pools(self, needs: Sequence[Usage]) -> list[Usage]:
        """Each stage with as many pages as the tightest of them has room for."""

        def usages(pool: Dims) -> list[Usage]:
            pairs = zip(self._pool_analyzers, needs)
            return [a.usage(_own(a, {**_numbers(need), **pool})) for a, need in pairs]

        empty = usages({kv_cache.POOL: 0})
        tokens = None if any(u.peak is None for u in empty) else self._capacity(needs, empty)
        return usages({} if tokens is None else {kv_cache.POOL: tokens})

    def _capacity(self, needs: Sequence[Usage], usages: Sequence[Usage]) -> int | None:
        if not (self.allowance and self.source.architecture):
            return None
        pools = list(map(kv_cache.pool_size, self._pooled(needs, {})))
        return kv_cache.token_capacity(
            usages, pools, self.allowance.size, self.setup.block_size or 1
        )

    def _concurrency(self, needs: Sequence[Usage], usages: Sequence[Usage]) -> Fraction | None:
        """As vLLM logs it, for sequences of `seq` tokens, or else of the model's longest."""
        tokens = self._capacity(needs, usages) if self.setup.engine.counts_concurrency else None
        if tokens is None:
            return None
        one = {"batch": 1, "seq": self._length(needs)}
        alone = [analyzer.unchecked(_own(analyzer, one)) for analyzer in self.analyzers]
        return kv_cache.concurrency(
            list(map(kv_cache.pool_size, self._pooled(needs, {}))), tokens, alone
        )

    def _length(self, needs: Sequence[Usage]) -> int:
        return next((n["seq"] for n in map(_numbers, needs) if "seq" in n), self.model.context)

    def _logged_capacity(self, needs: Sequence[Usage], usages: Sequence[Usage]) -> int | None:
        if not (
            self.source.architecture and self.setup.engine.logs_whole_sequences(self.server({}))
        ):
            return self._capacity(needs, usages)
        times = self._concurrency(needs, usages)
        return None if times is None else int(times * self._length(needs))

    def _decode_peak(self, sizes: Dims) -> int | None:
        if self.setup.utilization or not (self.source.architecture and self.model.causal):
            return None
        dims = {**sizes, **self.setup.decode_sizes()}
        return max(a.unchecked(_own(a, dims)).peak or 0 for a in self.analyzers)
