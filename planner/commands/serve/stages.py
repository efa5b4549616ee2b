"""The graphs of a served model's pipeline stages, and what they must fit in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, partial
from typing import Any, Self

from liverange.analysis.analyzer import Analyzer
from liverange.analysis.binding import Dims
from liverange.analysis.largest_value import largest_fitting, largest_running
from liverange.analysis.orders import Order
from liverange.analysis.target import Target
from liverange.analysis.usage import Usage
from liverange.commands.serve.models import BuiltModel, Servable
from liverange.frameworks.engine import Server
from liverange.frameworks.serving_setup import ServingSetup
from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.stacks import STACKS
from liverange.ir.program import Program
from liverange.ir.tensors import Role
from liverange.jobs.devices import Budget
from liverange.jobs.footprint import Footprint
from liverange.jobs.job import Allowance, Job, Run
from liverange.jobs.memory_limit import MemoryLimit
from liverange.jobs.runtime import NO_ALLOCATOR
from liverange.support.progress import checkpoint


def numbers(usage: Usage) -> dict[str, int]:
    return {name: size for name, size in usage.binding.values.items() if isinstance(size, int)}


def own_dims(analyzer: Analyzer, sizes: Dims) -> Dims:
    """A stage has only some of a step's dimensions."""
    return {name: size for name, size in sizes.items() if name in analyzer.graph.symbols}


@dataclass(frozen=True, eq=False)
class ServingStages:
    source: Servable
    asked: ServingSetup
    target: Target
    order: Order | None
    time_limit: float
    asked_limit: MemoryLimit
    same_cache: "ServingStages | None" = None
    """Others that differ only in their weights, and so can say how a pool grows."""

    @property
    def budget(self) -> Budget | None:
        return self.asked_limit.budget

    @cached_property
    def model(self) -> Architecture:
        """As the engine loads it. Only of a source that has an architecture."""
        assert self.source.architecture
        return self.setup.engine.served(self.source.architecture, self.setup)

    @cached_property
    def built(self) -> Self | None:
        """The run that can be built with a pool or for decoding: itself, or its stand-in."""
        if self.source.architecture:
            return self
        model = self.source.stand_in()
        return replace(self, source=BuiltModel(model)) if model else None

    @cached_property
    def setup(self) -> ServingSetup:
        return self.source.checked(self.asked, self.budget)

    def changed(self, **options: Any) -> Self:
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
        doubts = setup.engine.doubts(self.server({})) if self.source.architecture else ()
        return replace(limit, doubts=(*limit.doubts, *doubts))

    @property
    def tensor_limit(self) -> MemoryLimit:
        """For searches: with a pool, its share is all that counts."""
        return self.limit if self.setup.utilization is None else MemoryLimit(self.tensor_budget)

    @property
    def share(self) -> int:
        """What the overhead leaves of the engine's part of the budget. It needs no plan."""
        part = Fraction(str(self.setup.utilization or 1))
        return max(int(self.budget.size * part) - self.limit.overhead.size, 0) if self.budget else 0

    @cached_property
    def tensor_budget(self) -> Budget | None:
        """What the tensors may take."""
        if not (self.budget and self.setup.utilization):
            return self.budget and Budget(self.share)
        steps = (a.unchecked(own_dims(a, {"batch": 1, "seq": 1})) for a in self.analyzers)
        transient = max(step.activation_peak or 0 for step in steps)
        return Budget(max(self.share - self.setup.engine.kept_free(self.server({}), transient), 0))

    @cached_property
    def programs(self) -> list[Program]:
        """Each stage, with a cache of `batch` sequences of `seq` tokens."""
        return self.source.stages(self.setup, pooled=False)

    @cached_property
    def analyzers(self) -> list[Analyzer]:
        return [self._analyzer(program) for program in self.programs]

    def largest(self, name: str, dims: Dims) -> int | None:
        """The largest value of a dimension at which every stage fits, or None for no limit."""
        room = self.tensor_budget.size if self.tensor_budget else 0
        found = (largest_fitting([a], own_dims(a, dims), name, room) for a in self.analyzers)
        value = min((value for value in found if value is not None), default=None)
        if name == "seq" and (longest := self.setup.engine.longest(self.model)):
            value = longest if value is None else min(value, longest)
        if not value or not self.limit.allocator.is_replayed:
            return value
        first = self.analyzers[0]
        return largest_running(
            first, own_dims(first, dims), name, value, partial(self._runs, dims), 100
        )

    def _runs(self, fixed: Dims, searched: Dims) -> bool:
        checkpoint()
        usages = [a.unchecked(own_dims(a, {**fixed, **searched})) for a in self.analyzers]
        return self.footprint(usages).fits is not False

    def footprint(self, usages: Sequence[Usage]) -> Footprint:
        # A trace has the allocations of its own cache.
        grows = bool(self.source.architecture) and STACKS[self.setup.kernels].grows_cache
        fullest_first = sorted(usages, key=lambda usage: -(usage.peak or 0))
        jobs = [
            Job.repeating(Run(usage, grows_cache=grows), allowances=self._padding(usage))
            for usage in fullest_first
        ]
        return Footprint(jobs, self.limit)

    def _padding(self, usage: Usage) -> tuple[Allowance, ...]:
        """A trace has no padding. Its mask is also made additive, and repeats keys and values."""
        batch, seq = (numbers(usage).get(name, 0) for name in ("batch", "seq"))
        if self.source.architecture or self.setup.sizes == "fixed" or batch < 2:
            return ()
        width = self.built.model.hidden if self.built else 0
        itemsize = 4 if self.setup.precision == "fp32" else 2
        size = batch * seq * (seq * (1 + itemsize) + 2 * width * itemsize)
        return (Allowance(size, "the mask of padded prompts"),)

    def _analyzer(self, program: Program) -> Analyzer:
        return Analyzer(program.graph, self.target, self.order, self.time_limit / self.setup.pp)

    @cached_property
    def pool_analyzers(self) -> list[Analyzer]:
        assert self.built
        if self.same_cache and not self.setup.utilization:
            return self.same_cache.pool_analyzers
        return list(map(self._analyzer, self.built.source.stages(self.built.setup, pooled=True)))

    def decode_peak(self, sizes: Dims, prefill: Usage) -> int | None:
        if self.setup.utilization or not (self.built and self.built.model.causal):
            return None
        dims = {**sizes, **self.setup.decode_sizes()}
        steps = [each.unchecked(own_dims(each, dims)) for each in self.built.analyzers]
        peak = max(step.peak or 0 for step in steps)
        if self.built is self:
            return peak
        traced, built = (usage.bytes_with_role(Role.WEIGHT) or 0 for usage in (prefill, steps[0]))
        return peak - built + traced  # A stand-in's weights are not quantised.
