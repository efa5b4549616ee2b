"""The search for the fewest devices that serve some sequences, with their layout and the chunk."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice, product
from typing import Any

from liverange.commands.search_budget import MOST_SERVING, NODE_SIZE, Effort, Limits, batch_and_seq
from liverange.commands.serve.run import ServingRun
from liverange.commands.serve.setup import FLOATS
from liverange.commands.transformers import tensor_parallel_sizes
from liverange.ir.program import CACHE_PADDING
from liverange.ir.tensors import Role
from liverange.results.layouts import Layout, Nearest, Remedy
from liverange.results.serving import ServingPlan
from liverange.support.errors import UsageError
from liverange.support.progress import report_progress

Choice = Mapping[str, Any]
_CHUNKS = (8192, 4096, 2048, 1024, 512, 256)
_NEAREST_TRIES = 4


@dataclass(eq=False)
class ServingSearch:
    run: ServingRun
    """The question's own. A layout is a choice of changes to it."""
    fixed: Collection[str]
    sizes: Mapping[str, int]
    limits: Limits
    effort: Effort
    node_size: int = NODE_SIZE
    considered: int = 0
    refusal: UsageError | None = None
    """Why the first layout that could not be was refused."""
    plans: list[ServingPlan] = field(default_factory=list)
    """Those of the layouts that were found."""

    def fewest(self, least: int, most: int) -> Iterator[Layout]:
        """The layouts that fit within these numbers of devices, from the fewest to twice that."""
        for mesh in self._meshes(least, most):
            if _devices(mesh) > most:
                return
            self.effort.check()
            self.considered += 1
            run = self._run(mesh)
            if run and run.allowance and self._floor <= run.allowance.size * _devices(mesh):
                for layout in self._best_step(mesh):
                    most = min(most, 2 * layout.devices)
                    yield layout

    def nearest(self, most: int) -> Nearest | None:
        """Of the layouts on most devices, the one that needs least with its smallest step."""
        meshes = [mesh for mesh in self._meshes(1, most) if self._run(mesh)]
        meshes.sort(key=lambda mesh: -_devices(mesh))
        choices = [{**mesh, **self._steps[-1]} for mesh in meshes[:_NEAREST_TRIES]]
        planned = [(choice, plan) for choice in choices if (plan := self._plan(choice))]
        if not planned:
            return None
        choice, plan = max(planned, key=lambda pair: _spare(pair[1]))
        sizes = (plan.weight_bytes, plan.kv_needed_bytes, plan.activation_peak_bytes)
        parts = {n: size or 0 for n, size in zip(("weights", "cache", "activations"), sizes)}
        return Nearest(
            self._layout(choice, plan), parts, plan.peak_step.node if plan.peak_step else ""
        )

    def with_other_numerics(self, most: int) -> Iterator[Layout]:
        """For each smaller format, from the mildest on, its layout on the fewest devices."""
        for change in (c for c in self._formats() if c.keys().isdisjoint(self.fixed)):
            run = replace(self.run, asked=replace(self.run.asked, **change))
            other = ServingSearch(
                run, self.fixed, self.sizes, self.limits, self.effort, self.node_size
            )
            for layout in islice(other.fewest(1, most), 1):
                yield replace(layout, options={**change, **layout.options}, numerics=change)

    def _formats(self) -> Iterator[Choice]:
        asked, model = self.run.asked, self.run.model
        is_wide = model.causal and "fp8" not in (asked.kv_dtype, model.cache_dtype)
        cache = {"kv_dtype": "fp8"} if is_wide and asked.kernels == "vllm" else {}
        yield from [cache] if cache else []
        if asked.weights in FLOATS or not (asked.weights or model.stored_as):
            for weights in ("fp8", "int4"):
                yield {"weights": weights}
                yield from [{"weights": weights, **cache}] if cache else []

    def _values(self, name: str, searched: Collection[int]) -> Collection[int]:
        return [getattr(self.run.asked, name)] if name in self.fixed else searched

    def _meshes(self, least: int, most: int) -> list[Choice]:
        """At each number of devices, tensor parallelism first as far as a node goes."""
        model, asked = self.run.model, self.run.asked
        tps = tensor_parallel_sizes(model)
        pps = self._values("pp", range(1, len(model.layers) + 1))
        has_experts = asked.kernels == "vllm" and model.expert_count
        meshes: list[Choice] = [
            {"tp": tp, "pp": pp, "ep": ep}
            for tp, pp in product(self._values("tp", tps), pps)
            for ep in self._values("ep", sorted({1, tp if has_experts else 1}))
        ]
        meshes.sort(key=lambda mesh: (_devices(mesh), mesh["tp"] > self.node_size, mesh["pp"]))
        return [mesh for mesh in meshes if least <= _devices(mesh) <= most]

    @cached_property
    def _steps(self) -> list[Choice]:
        """The question's own step, and then ever smaller ones."""
        asked, batch = self.run.asked, self.sizes["batch"]
        if not self.run.model.causal:
            return [{}]
        budget = self.run.budget
        usual, _ = asked.accounting.limits(budget.device if budget else None)
        own = asked.chunk or (usual if asked.kernels == "vllm" else batch * self.sizes["seq"])
        chunks = [own, *(chunk for chunk in _CHUNKS if chunk < own and "chunk" not in self.fixed)]
        if asked.kernels != "vllm" or "max_seqs" in self.fixed:
            return [{}, *({"chunk": c} for c in chunks[1:] if c >= (asked.max_seqs or 1))]
        return [{}, *({"chunk": chunk, "max_seqs": min(batch, chunk)} for chunk in chunks)]

    @cached_property
    def _floor(self) -> int:
        """The weights and the cache on one device. Any layout has at least these among its own."""
        run = self._run({"tp": 1, "pp": 1, "ep": 1, **self._steps[-1]})
        if run is None:
            return 0
        usage = run.analyzers[0].usage(self.sizes)
        kept = (b for b in usage.trace.buffers if b.resident and b.scope != CACHE_PADDING)
        return usage.bytes_of(b for b in kept if b.role in (Role.WEIGHT, Role.KV_CACHE)) or 0

    def _run(self, choice: Choice) -> ServingRun | None:
        limit = self.limits.on(_devices(choice))
        run = replace(self.run, asked=replace(self.run.asked, **choice), asked_limit=limit)
        try:
            return run if run.setup else None
        except UsageError as error:
            self.refusal = self.refusal or error
            return None

    def _plan(self, choice: Choice) -> ServingPlan | None:
        self.effort.spend()
        report_progress(f"Planning {_devices(choice):,} devices: layout {self.effort.plans}")
        try:
            run = self._run(choice)
            return run.plan_at(self.sizes) if run else None
        except UsageError as error:  # Such as a model that cannot be cut there.
            self.refusal = self.refusal or error
            return None

    def _best_step(self, mesh: Choice) -> Iterator[Layout]:
        """The largest with which a mesh fits."""
        for layout, plan in islice(self._fitting(mesh), 1):
            self.plans.append(plan)
            yield layout

    def _fitting(self, mesh: Choice) -> Iterator[tuple[Layout, ServingPlan]]:
        """From the largest step down. If the smallest has no room, none has."""
        for step in self._steps:
            if (plan := self._plan({**mesh, **step})) is None:
                return
            for limit in self.limits.with_each_allocator(plan.basis.limit):
                judged = replace(
                    plan, basis=replace(plan.basis, footprint=plan.basis.footprint.under(limit))
                )
                if judged.fits is not False:
                    yield self._layout({**mesh, **step}, judged), judged
            if (
                not step
                and len(self._steps) > 1
                and not self._has_room({**mesh, **self._steps[-1]})
            ):
                return

    def _has_room(self, choice: Choice) -> bool:
        plan = self._plan(choice)
        if plan is None or plan.basis.has_pool:
            return plan is not None and plan.fits is not False
        return (plan.peak_bytes or 0) <= (plan.basis.allowance or 0)

    def _layout(self, choice: Choice, plan: ServingPlan) -> Layout:
        asked = self.run.asked
        options = {n: v for n, v in choice.items() if v != 1 or getattr(asked, n) != 1}
        return Layout(
            options=options
            | ({} if plan.basis.has_pool else self.limits.options_for(plan.basis.limit)),
            devices=_devices(choice),
            peak_bytes=plan.peak_bytes or 0,
            required_bytes=plan.required_bytes or 0,
            spare_bytes=_spare(plan),
        )


def remedy(run: ServingRun, limits: Limits, dims: Mapping[str, object]) -> Remedy | None:
    """The best combination on a plan's own devices, or else on the fewest that do."""
    if (sizes := batch_and_seq(dims)) is None:
        return None
    search, own = (
        ServingSearch(run, (), sizes, limits, Effort()),
        run.asked.ranks * run.asked.pp,
    )
    ways = (
        search.fewest(1, own),
        search.with_other_numerics(own),
        search.fewest(own + 1, MOST_SERVING),
    )
    found = None
    with search.effort.lasting():
        found = next(chain(*ways), None)
    return Remedy(found, not search.effort.ran_out, own)


def _devices(mesh: Choice) -> int:
    count: int = max(mesh["tp"], mesh["ep"]) * mesh["pp"]
    return count


def _spare(plan: ServingPlan) -> int:
    if plan.basis.has_pool:
        return plan.basis.pool_spare
    return plan.verdict.spare or 0
