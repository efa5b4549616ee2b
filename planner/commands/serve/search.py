"""Serving as a problem for the layout search. A candidate is a mesh, and costs its devices."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product

from liverange.commands.layout_search import (
    Branch,
    Candidate,
    Choice,
    Evaluation,
    LayoutProblem,
    Node,
    cheapest,
    first_that_fits,
)
from liverange.commands.search_budget import MOST_SERVING, NODE_SIZE, Effort, Limits, batch_and_seq
from liverange.commands.serve.run import ServingRun
from liverange.commands.transformers import tensor_parallel_sizes
from liverange.frameworks.serving_options import FLOATS
from liverange.frontends.transformer.architecture import Architecture
from liverange.ir.program import CACHE_PADDING
from liverange.ir.tensors import Role
from liverange.jobs.runtime import NO_ALLOCATOR
from liverange.results.layouts import Remedy
from liverange.results.serving import ServingPlan
from liverange.support.errors import UsageError
from liverange.support.progress import report_progress

_ONE_DEVICE = {"tp": 1, "pp": 1, "ep": 1}


@dataclass(eq=False)
class ServingProblem(LayoutProblem):
    run: ServingRun
    """The question's own. A layout is a choice of changes to it."""
    fixed: Collection[str]
    sizes: Mapping[str, int]
    limits: Limits
    effort: Effort
    node_size: int = NODE_SIZE
    nearest_tries = 4

    def roots(self, least: int, most: int) -> Iterator[Branch]:
        """At each number of devices, tensor parallelism comes first, as far as a node goes."""
        model, engine = self._model, self.run.asked.engine
        tps = self._values("tp", tensor_parallel_sizes(model))
        pps = self._values("pp", range(1, min(len(model.layers), most) + 1))
        has_experts = engine.splits_experts and model.expert_count
        meshes = [
            {"tp": tp, "pp": pp, "ep": ep}
            for tp, pp in product(tps, pps)
            for ep in self._values("ep", sorted({1, tp if has_experts else 1}))
        ]
        for mesh in sorted(meshes, key=lambda mesh: (mesh["tp"] > self.node_size, mesh["pp"])):
            if least <= (count := _devices(mesh)) <= most:
                bound = self._least_bytes // count
                candidate = Candidate(count, bound, count, mesh, tuple(mesh.values()))
                yield Branch(count, bound, count, partial(self._if_possible, candidate))

    def may_fit(self, node: Node) -> bool:
        run = self.run_with(node.choice) if isinstance(node, Candidate) else None
        return run is None or node.lower_bound <= run.share

    def evaluations(self, candidate: Candidate) -> Iterator[Evaluation]:
        """From the largest step down. If the smallest has no room, none has."""
        own, *smaller = self._steps
        if (found := self._evaluated({**candidate.choice, **own})) is None:
            return
        yield found
        if smaller and (least := self.leanest(candidate, None)) and _has_room(least):
            others = (self._evaluated({**candidate.choice, **step}) for step in smaller[:-1])
            yield from filter(None, others)
            yield least

    def leanest(self, candidate: Candidate, most: int | None) -> Evaluation | None:
        return self._evaluated({**candidate.choice, **self._steps[-1]})

    def other_numerics(self) -> Iterator[tuple[Choice, LayoutProblem]]:
        asked, model = self.run.asked, self._model
        is_wide = model.causal and "fp8" not in (asked.kv_dtype, model.cache_dtype)
        caches = [{}, {"kv_dtype": "fp8"}] if is_wide and asked.engine.quantises_cache else [{}]
        is_plain = asked.weights in FLOATS or not (asked.weights or model.stored_as)
        formats = [{}, {"weights": "fp8"}, {"weights": "int4"}] if is_plain else [{}]
        for change in (weights | cache for weights, cache in product(formats, caches)):
            if change and change.keys().isdisjoint(self.fixed):
                yield change, replace(self, run=self.run.changed(**change))

    def run_with(self, choice: Choice) -> ServingRun | None:
        run = self.run.changed(**choice)
        run = replace(run, asked_limit=self.limits.on(run.asked.ranks * run.asked.pp))
        try:
            return run if run.setup else None
        except UsageError as error:
            self.refusal = self.refusal or error
            return None

    @property
    def _model(self) -> Architecture:
        assert self.run.source.architecture
        return self.run.source.architecture

    def _values(self, name: str, searched: Collection[int]) -> Collection[int]:
        return [getattr(self.run.asked, name)] if name in self.fixed else searched

    def _if_possible(self, candidate: Candidate) -> list[Candidate]:
        """Some start-up checks fail whatever the memory."""
        self.considered += 1
        if (run := self.run_with({**candidate.choice, **self._steps[-1]})) is None:
            return []
        if failed := next(run.setup.engine.refusals(run.server(self.sizes)), None):
            self.refusal = self.refusal or UsageError(failed, failed.option)
            return []
        return [candidate]

    @cached_property
    def _steps(self) -> list[Choice]:
        """The question's own step, and then ever smaller ones."""
        run = self.run_with(_ONE_DEVICE)
        if not (run and run.model.causal):
            return [{}]
        return [{}, *run.setup.engine.smaller_steps(run.server(self.sizes), self.fixed)]

    @cached_property
    def _least_bytes(self) -> int:
        """The weights and the cache on one device. Any layout has at least these among its own."""
        if (run := self.run_with({**_ONE_DEVICE, **self._steps[-1]})) is None:
            return 0
        usage = run.analyzers[0].usage(self.sizes)
        kept = (b for b in usage.trace.buffers if b.resident and b.scope != CACHE_PADDING)
        return usage.bytes_of(b for b in kept if b.role in (Role.WEIGHT, Role.KV_CACHE)) or 0

    def _evaluated(self, choice: Choice) -> Evaluation | None:
        self.effort.spend()
        report_progress(f"Planning {_devices(choice):,} devices: layout {self.effort.plans}")
        if (run := self.run_with(choice)) is None:
            return None
        try:
            plan = run.plan_at(self.sizes)
        except UsageError as error:  # Such as a model that cannot be cut there.
            self.refusal = self.refusal or error
            return None
        basis, asked = plan.basis, self.run.asked
        return Evaluation(
            {name: v for name, v in choice.items() if v != 1 or getattr(asked, name) != 1},
            basis.footprint,
            basis.usage,
            partial(_at_peak, plan),
            refusals=basis.refusals,
            pool_spare=basis.pool_spare if basis.has_pool else None,
        )


def remedy(run: ServingRun, limits: Limits, dims: Mapping[str, object]) -> Remedy | None:
    """The best combination on a plan's own devices, or else on the fewest that do."""
    if (sizes := batch_and_seq(dims)) is None:
        return None
    problem, own = ServingProblem(run, (), sizes, limits, Effort()), run.asked.ranks * run.asked.pp
    found = first_that_fits(problem, own, cheapest(problem, MOST_SERVING, own + 1))
    return Remedy(found, not problem.effort.ran_out, own)


def _devices(mesh: Choice) -> int:
    count: int = max(mesh["tp"], mesh["ep"]) * mesh["pp"]
    return count


def _has_room(found: Evaluation) -> bool:
    """For its tensors, whatever the allocator adds."""
    limit = replace(found.footprint.limit, allocator=NO_ALLOCATOR)
    return found.footprint.under(limit).judged(found.refusals).fits is not False


def _at_peak(plan: ServingPlan) -> dict[str, int]:
    sizes = (plan.weight_bytes, plan.kv_needed_bytes, plan.activation_peak_bytes)
    return {name: size or 0 for name, size in zip(("weights", "cache", "activations"), sizes)}
