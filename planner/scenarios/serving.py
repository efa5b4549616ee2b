"""`serve`: what weights, the KV cache and prefill need, and how many tokens fit."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

from liverange.analysis.analyzer import DEFAULT_TIME_LIMIT, Analyzer, check_time_limit
from liverange.analysis.binding import Dims
from liverange.analysis.fit import largest_fitting
from liverange.analysis.orders import Order
from liverange.analysis.target import Target
from liverange.analysis.usage import Usage
from liverange.devices import Budget, find_budget
from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.builder import Forward, build_forward
from liverange.frontends.transformer.config import Config, read_architecture
from liverange.ir.errors import UsageError
from liverange.planning import Question, Sweep, order_name
from liverange.scenarios import options
from liverange.scenarios.serving_plan import ServingPlan, token_capacity
from liverange.scenarios.serving_setup import FLOATS, ServingSetup
from liverange.transforms.pipeline import split_layers


def serve(
    model: Config,
    *,
    batch: int | None = None,
    seq: int | None = None,
    set: Mapping[str, Any] | None = None,
    dims: Dims | None = None,
    target: Target | str = "pytorch",
    align: int | None = None,
    order: Order | None = None,
    time_limit: float = DEFAULT_TIME_LIMIT,
    budget: int | str | None = None,
    device: str | None = None,
    max: str | None = None,
    sweep: Sweep | None = None,
    **setup: Any,
) -> ServingPlan:
    """The worst prefill step of `batch` sequences of `seq` tokens, on the fullest device.

    `model` is a preset, a config.json, a folder, a hub id or a dict, and `set` overrides its keys.
    The other keywords are the command's options: `chunk`, `precision`, `weights`, `kv_dtype`,
    `logits`, `kernels`, `attention`, `max_seqs`, `block_size`, `tp`, `pp`, `utilization` and
    `overhead`.
    """
    check_time_limit(time_limit)
    sizes = options.with_sizes(dims, batch=batch, seq=seq)
    architecture = read_architecture(model, set)
    options.expect_context(architecture, sizes, sweep)
    asked = options.make_setup(ServingSetup, setup)
    where = options.stateful_target(target, align)
    run = ServingRun(architecture, asked, where, order, time_limit, find_budget(budget, device))
    if run.setup.utilization and run.budget is None:
        raise UsageError("--utilization is a fraction of something. Add --device or --budget.")
    if max in ("new_tokens", "step_tokens", "sampled"):
        raise UsageError(f"{max} follows from batch, seq and --chunk. Ask for --max batch or seq.")
    plan = Question(sizes, run.allowance, max, sweep).answer(run.analyzers, run.plan_at)
    if max == "seq" and max not in sizes and plan.max and plan.max.value is None:
        # Any length fits, so show the longest that the model is made for.
        largest, plan = plan.max, run.plan_at({**sizes, "seq": architecture.context})
        plan.max = largest
    return plan


@dataclass(frozen=True, eq=False)
class ServingRun:
    """A model and a setup, to be planned at any dimensions."""

    model: Architecture
    asked: ServingSetup
    target: Target
    order: Order | None
    time_limit: float
    budget: Budget | None

    @cached_property
    def setup(self) -> ServingSetup:
        return self.asked.checked(self.model, self.budget.device if self.budget else None)

    @cached_property
    def allowance(self) -> Budget | None:
        """What the tensors may take. Only a pool leaves room for the overhead."""
        if self.budget is None or self.setup.utilization is None:
            return self.budget
        share = int(self.budget.size * Fraction(str(self.setup.utilization)))
        return Budget(max(share - self.setup.overhead_bytes, 0))

    @cached_property
    def forwards(self) -> list[Forward]:
        """Each stage, with a cache of `batch` sequences of `seq` tokens."""
        return self._build(pooled=False)

    @cached_property
    def analyzers(self) -> list[Analyzer]:
        return list(map(self._analyzer, self.forwards))

    def plan_at(self, dims: Dims) -> ServingPlan:
        needs = [analyzer.usage(dims) for analyzer in self.analyzers]
        new, seq = map(needs[0].binding.values.get, ("new_tokens", "seq"))
        if isinstance(new, int) and isinstance(seq, int) and new > seq:
            raise UsageError(f"seq counts the new tokens too, so new_tokens can be up to {seq:,}.")
        return self.plan_of(needs)

    def plan_of(self, needs: list[Usage]) -> ServingPlan:
        pools = self._pools(needs) if self.setup.utilization else None
        return ServingPlan(self, needs, pools, order_name(self.analyzers[0]))

    def with_weights(self, weights: str | None) -> "ServingRun":
        """The same in another format, in which a plain float sets the precision too."""
        precision = weights if weights in FLOATS else self.setup.precision
        return replace(self, asked=replace(self.asked, weights=weights, precision=precision))

    def step_dims(self, analyzer: Analyzer, sizes: Dims) -> dict[str, int | str]:
        return {name: size for name, size in sizes.items() if name in analyzer.graph.symbols}

    def largest(self, name: str, dims: Dims) -> int | None:
        """The largest value of a dimension at which every stage fits, or None for no limit."""
        room = self.allowance.size if self.allowance else 0
        found = (largest_fitting([a], self.step_dims(a, dims), name, room) for a in self.analyzers)
        return min((value for value in found if value is not None), default=None)

    def _build(self, pooled: bool) -> list[Forward]:
        recipe = self.setup.recipe(self.model, pooled)
        stages = split_layers(self.model.layers, self.setup.pp, 1)
        return [build_forward(self.model, recipe, layers) for (layers,) in stages]

    def _analyzer(self, forward: Forward) -> Analyzer:
        graph, sizes = forward.graph, self.setup.step_sizes(self.setup.chunk)
        dims = {name: size for name, size in sizes.items() if name in graph.symbols}
        seconds = self.time_limit / self.setup.pp
        return Analyzer(replace(graph, dims=dims), self.target, self.order, seconds)

    @cached_property
    def _pool_analyzers(self) -> list[Analyzer]:
        return list(map(self._analyzer, self._build(pooled=True)))

    def _pools(self, needs: list[Usage]) -> list[Usage]:
        """Each stage with as many pages as the tightest of them has room for."""
        bound = [{n: v for n, v in u.binding.values.items() if isinstance(v, int)} for u in needs]

        def usages(pool: Dims) -> list[Usage]:
            pairs = zip(self._pool_analyzers, bound)
            return [
                analyzer.usage(self.step_dims(analyzer, {**d, **pool})) for analyzer, d in pairs
            ]

        empty, block = usages({"pool": 0}), self.setup.block_size or 1
        if self.allowance is None or any(usage.peak is None for usage in empty):
            return usages({})
        return usages({"pool": token_capacity(empty, self.allowance.size, block)})
