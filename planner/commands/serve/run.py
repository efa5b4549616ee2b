"""A served model and a setup, to be planned at any dimensions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache, cached_property, partial

from liverange.analysis import kv_cache
from liverange.analysis.analyzer import Analyzer
from liverange.analysis.binding import Dims
from liverange.analysis.largest_value import largest_fitting, largest_running
from liverange.analysis.orders import Order
from liverange.analysis.target import Target
from liverange.analysis.usage import Usage
from liverange.commands.plan import order_name
from liverange.commands.serve import vllm
from liverange.commands.serve.notes import described, vllm_notes
from liverange.commands.serve.setup import FLOATS, ServingSetup
from liverange.commands.transformers import context_of, window_notes
from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.blocks.base import Kept
from liverange.frontends.transformer.builder import build_forward
from liverange.frontends.transformer.stacks import STACKS
from liverange.ir.graph import Graph
from liverange.ir.program import Program
from liverange.jobs.devices import Budget
from liverange.jobs.footprint import Footprint
from liverange.jobs.job import Job, Run
from liverange.jobs.memory_limit import MemoryLimit
from liverange.jobs.runtime import NO_ALLOCATOR, Overhead
from liverange.results.serving import FrontierPoint, PrecisionRow, ServingBasis, ServingPlan
from liverange.support.errors import UsageError
from liverange.support.notes import Note
from liverange.support.progress import checkpoint, report_progress

_TABLE_FORMATS = ("fp32", "bf16", "fp8", "int8", "int4")
_USUAL_CHUNK = 2048
"""For the frontier's comparison, where no chunk is given."""
_LARGEST_BATCH = 4096


def _numbers(usage: Usage) -> dict[str, int]:
    return {name: size for name, size in usage.binding.values.items() if isinstance(size, int)}


def _own(analyzer: Analyzer, sizes: Dims) -> Dims:
    """A stage has only some of a step's dimensions."""
    return {name: size for name, size in sizes.items() if name in analyzer.graph.symbols}


@dataclass(frozen=True, eq=False)
class ServingRun:
    model: Architecture
    asked: ServingSetup
    target: Target
    order: Order | None
    time_limit: float
    asked_limit: MemoryLimit

    @property
    def budget(self) -> Budget | None:
        return self.asked_limit.budget

    @cached_property
    def setup(self) -> ServingSetup:
        return self.asked.checked(self.model, self.budget.device if self.budget else None)

    @cached_property
    def limit(self) -> MemoryLimit:
        """An engine sizes its pool by a run of its own, so no allocator is replayed for one."""
        limit, setup = self.asked_limit, self.setup
        if setup.utilization is not None:
            limit = replace(limit, allocator=NO_ALLOCATOR)
        if setup.overhead is not None:
            return limit
        size, what = limit.overhead
        if setup.utilization is not None:
            size, what = vllm.outside_pytorch(limit.device, setup.ranks), "memory outside PyTorch"
        # Before 0.21 the graphs come out of what --utilization leaves of the device.
        if setup.kernels == "vllm" and (setup.accounting.is_current or not setup.utilization):
            size, what = size + vllm.cuda_graphs(self.model, setup.pp), f"{what}, and CUDA graphs"
        return replace(limit, overhead=Overhead(size, what))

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
        return list(self._build(pooled=False))

    @cached_property
    def analyzers(self) -> list[Analyzer]:
        return [self._analyzer(program.graph) for program in self.programs]

    def plan_at(self, dims: Dims) -> ServingPlan:
        needs = [analyzer.usage(dims) for analyzer in self.analyzers]
        new, seq = map(needs[0].binding.values.get, ("new_tokens", "seq"))
        if isinstance(new, int) and isinstance(seq, int) and new > seq:
            raise UsageError(f"seq counts the new tokens too, so new_tokens can be up to {seq:,}.")
        return self._plan(needs, self._pools(needs) if self.setup.utilization else needs)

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
        grows = STACKS[self.setup.kernels].grows_cache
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

    def _plan(self, needs: Sequence[Usage], usages: Sequence[Usage]) -> ServingPlan:
        model, setup = self.model, self.setup
        stage = max(range(len(usages)), key=lambda index: usages[index].peak or 0)
        sizes = {n: size for n, size in _numbers(needs[stage]).items() if n in ("batch", "seq")}
        counts = {p.tensor.name: own.count(p) for own in self.programs for p in own.parameters}
        basis = ServingBasis(
            graph=usages[stage].lifetimes.graph,
            usage=usages[stage],
            footprint=self._footprint(usages),
            refusals=list(self._refusals(needs, usages)),
            notes=list(self._notes(usages[stage], sizes)),
            context=context_of(model),
            plan_at=self.plan_at,
            stage=stage,
            needs=needs,
            usages=usages,
            settings=setup.values()
            | {"weights": self._format, "overhead": self.limit.overhead.size},
            described=described(setup, model),
            parameters=sum(counts.values()),
            allowance=self.allowance.size if self.allowance else None,
            has_windows=any(model.windows),
            frontier_chunk=self._frontier_chunk,
            bytes_per_token=lambda: kv_cache.bytes_per_token(self._pooled(needs, {})[stage]),
            capacity=partial(self._logged_capacity, needs, usages),
            concurrency=partial(self._concurrency, needs, usages),
            decode_peak=partial(self._decode_peak, sizes),
            precisions=cache(partial(self._precisions, sizes)),
            frontier=lambda: list(self._frontier()),
        )
        return ServingPlan(basis, order_name(self.analyzers[0]))

    def _notes(self, usage: Usage, sizes: Dims) -> Iterator[str]:
        yield from window_notes(self.model, self.setup.recipe(self.model), sizes.get("seq"))
        yield from vllm_notes(self.model, self.setup, sizes, self.budget)
        if not self.model.causal and self.setup.logits == "last":
            yield (
                "this encoder's head is planned on one token, as for embeddings or a classifier. "
                "A masked language model makes logits for all of them: add --logits all."
            )
        if self.setup.pp > 1 and usage.peak is None:
            yield "which stage is fullest depends on the dimensions. This is the first."

    @property
    def _format(self) -> str:
        weights = self.setup.recipe(self.model).weights
        return weights.name if weights else str(self.setup.precision)

    def _build(self, pooled: bool) -> Iterator[Program]:
        recipe, sizes = (
            self.setup.recipe(self.model, pooled),
            self.setup.step_sizes(self.setup.chunk),
        )

        def build(layers: range, folded: bool) -> Program:
            program = build_forward(self.model, recipe, layers, folded)
            dims = {name: size for name, size in sizes.items() if name in program.graph.symbols}
            if not {"batch", "seq"} & program.graph.symbols.keys():  # A pool takes them as numbers.
                dims = {name: size for name, size in dims.items() if isinstance(size, int)}
            whole = cache(lambda: build(layers, False).graph) if program.blocks.repeats else None
            return replace(program, graph=replace(program.graph, dims=dims, unfolded=whole))

        for layers in self.setup.stage_layers(self.model):
            yield build(layers, True)

    def _analyzer(self, graph: Graph) -> Analyzer:
        return Analyzer(graph, self.target, self.order, self.time_limit / self.setup.pp)

    @cached_property
    def _pool_analyzers(self) -> list[Analyzer]:
        return [self._analyzer(program.graph) for program in self._build(pooled=True)]

    def _pooled(self, needs: Sequence[Usage], pool: Dims) -> list[Usage]:
        """Each stage with a pool, at the dimensions of these needs. No order is searched for."""
        pairs = zip(self._pool_analyzers, needs)
        return [a.unchecked(_own(a, {**_numbers(need), **pool})) for a, need in pairs]

    def _pools(self, needs: Sequence[Usage]) -> list[Usage]:
        """Each stage with as many pages as the tightest of them has room for."""

        def usages(pool: Dims) -> list[Usage]:
            pairs = zip(self._pool_analyzers, needs)
            return [a.usage(_own(a, {**_numbers(need), **pool})) for a, need in pairs]

        empty = usages({kv_cache.POOL: 0})
        tokens = None if any(u.peak is None for u in empty) else self._capacity(needs, empty)
        return usages({} if tokens is None else {kv_cache.POOL: tokens})

    def _capacity(self, needs: Sequence[Usage], usages: Sequence[Usage]) -> int | None:
        if self.allowance is None:
            return None
        pools = list(map(kv_cache.pool_size, self._pooled(needs, {})))
        return kv_cache.token_capacity(
            usages, pools, self.allowance.size, self.setup.block_size or 1
        )

    def _concurrency(self, needs: Sequence[Usage], usages: Sequence[Usage]) -> Fraction | None:
        """As vLLM logs it, for sequences of `seq` tokens, or else of the model's longest."""
        tokens = self._capacity(needs, usages) if self.setup.kernels == "vllm" else None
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
        """Today's vLLM counts whole sequences' tokens, of which some layers keep only part."""
        keeps_all = all(block.keeps in (None, Kept()) for block in self.model.blocks)
        if keeps_all or not (self.setup.vllm_version and self.setup.accounting.is_current):
            return self._capacity(needs, usages)
        times = self._concurrency(needs, usages)
        return None if times is None else int(times * self._length(needs))

    def _decode_peak(self, sizes: Dims) -> int | None:
        if self.setup.utilization or not self.model.causal:
            return None
        dims = {**sizes, **self.setup.decode_sizes()}
        return max(a.unchecked(_own(a, dims)).peak or 0 for a in self.analyzers)

    def _precisions(self, sizes: Dims) -> list[tuple[PrecisionRow, Sequence[Usage]]]:
        if self.budget is None:
            return []
        runs = {name: self._with_weights(name) for name in _TABLE_FORMATS} | {self._format: self}
        return [run._row(name, sizes) for name, run in runs.items()]

    def _with_weights(self, weights: str) -> "ServingRun":
        """The same in another format, in which a plain float sets the precision too."""
        precision = weights if weights in FLOATS else self.setup.precision
        return replace(self, asked=replace(self.asked, weights=weights, precision=precision))

    def _row(self, name: str, dims: Dims) -> tuple[PrecisionRow, Sequence[Usage]]:
        report_progress(f"Planning {name} weights")
        needs = [analyzer.unchecked(dims) for analyzer in self.analyzers]
        plan = self._plan(needs, needs)
        pooled = self._plan(needs, self._pools(needs)) if self.setup.utilization else plan
        row = PrecisionRow(
            name,
            plan.weight_bytes,
            plan.kv_cache_bytes,
            plan.activation_peak_bytes,
            plan.peak_bytes,
            pooled.fits,
            plan.kv_bytes_per_token,
            self.largest("batch", dims) if "seq" in dims else None,
            self.largest("seq", dims) if "batch" in dims else None,
            pooled.kv_capacity_tokens,
        )
        return row, needs

    @property
    def _frontier_chunk(self) -> int | None:
        return self.setup.chunk or _USUAL_CHUNK if self.model.causal else None

    def _frontier(self) -> Iterator[FrontierPoint]:
        batch = 1
        while self.budget and batch <= _LARGEST_BATCH:
            report_progress(f"Finding the longest sequences at batch {batch}")
            sizes = (self.setup.step_sizes(chunk) for chunk in (None, self._frontier_chunk))
            whole, chunked = (self.largest("seq", {**size, "batch": batch}) for size in sizes)
            if whole == chunked == 0:
                return
            yield FrontierPoint(batch, whole, chunked)
            batch *= 2
