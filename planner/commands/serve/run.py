"""A served model and a setup, to be planned at any dimensions."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from liverange.analysis.binding import Dims
from liverange.analysis.kv_cache import cache_bytes
from liverange.analysis.usage import Usage
from liverange.commands.plan import order_name
from liverange.commands.serve.pool import Cache
from liverange.commands.serve.stages import ServingStages, numbers
from liverange.frameworks.serving_options import FLOATS
from liverange.ir.tensors import Role
from liverange.results.serving import FrontierPoint, PrecisionRow, ServingBasis, ServingPlan
from liverange.support.errors import UsageError
from liverange.support.notes import Note
from liverange.support.progress import report_progress

_FORMATS = ("fp32", "bf16", "fp8", "int8", "int4")
_USUAL_CHUNK = 2048
"""For the frontier's comparison, where no chunk is given."""
_LARGEST_BATCH = 4096


@dataclass(frozen=True, eq=False)
class ServingRun(ServingStages):
    def plan_at(self, dims: Dims) -> ServingPlan:
        needs = [analyzer.usage(dims) for analyzer in self.analyzers]
        new, seq = map(needs[0].binding.values.get, ("new_tokens", "seq"))
        if isinstance(new, int) and isinstance(seq, int) and new > seq:
            raise UsageError(f"seq counts the new tokens too, so new_tokens can be up to {seq:,}.")
        return self.plan_of(needs)

    def plan_of(self, needs: Sequence[Usage]) -> ServingPlan:
        """`needs` are the stages with the cache of the sequences."""
        source, setup, model = self.source, self.setup, self.source.architecture
        cache = Cache(self, needs)
        usages = cache.usages
        stage = max(range(len(usages)), key=lambda index: usages[index].peak or 0)
        sizes = {n: size for n, size in numbers(needs[stage]).items() if n in ("batch", "seq")}
        checks = setup.engine.refusals(self.server(sizes), cache.as_pool()) if model else ()
        basis = ServingBasis(
            graph=usages[stage].lifetimes.graph,
            usage=usages[stage],
            footprint=self.footprint(usages),
            refusals=[*checks, *cache.refusals()],
            notes=[*self._notes(usages[stage], sizes), *cache.notes(stage)],
            context=source.context,
            plan_at=self.plan_at,
            framework=setup.engine.title,
            stage=stage,
            needs=needs,
            usages=usages,
            settings=source.settings(setup) | {"overhead": self.limit.overhead.size},
            described=source.described(setup),
            parameters=source.parameters(self.programs),
            tensor_budget=self.tensor_budget.size if self.tensor_budget else None,
            has_windows=bool(model and any(model.windows)),
            frontier_chunk=_frontier_chunk(self),
            bytes_per_token=lambda: cache.bytes_per_token(stage) if self.built else 0,
            capacity=cache.logged_tokens,
            concurrency=lambda: cache.concurrency,
            decode_peak=partial(self.decode_peak, sizes, needs[stage]),
            precisions=functools.cache(partial(_precisions, self, sizes)),
            frontier=lambda: list(_frontier(self)),
        )
        return ServingPlan(basis, order_name(self.analyzers[0]))

    def _notes(self, usage: Usage, sizes: Mapping[str, int]) -> Iterator[str]:
        yield from self.source.notes(self.setup, sizes)
        if self.source.architecture:
            yield from self.setup.engine.notes(self.server(sizes))
        if self.setup.pp > 1 and usage.peak is None:
            yield Note(
                "fullest-stage",
                "which stage is fullest depends on the dimensions. This is the first.",
            )


def _precisions(run: ServingRun, sizes: Dims) -> list[tuple[PrecisionRow, Sequence[Usage]]]:
    """A plain float sets the precision too."""
    if not (run.budget and run.source.architecture):
        return []
    runs = {
        name: run.changed(weights=name, precision=name if name in FLOATS else run.setup.precision)
        for name in _FORMATS
    }
    for name, each in runs.items():
        if each.setup.precision == run.setup.precision:
            runs[name] = replace(each, same_cache=run)
    runs[run.source.settings(run.setup)["weights"]] = run
    return [_row(each, name, sizes) for name, each in runs.items()]


def _row(run: ServingRun, name: str, dims: Dims) -> tuple[PrecisionRow, Sequence[Usage]]:
    report_progress(f"Planning {name} weights")
    needs = [analyzer.unchecked(dims) for analyzer in run.analyzers]
    plan, fullest = run.plan_of(needs), max(needs, key=lambda need: need.peak or 0)
    row = PrecisionRow(
        name,
        fullest.bytes_with_role(Role.WEIGHT),
        cache_bytes(fullest),
        fullest.activation_peak,
        fullest.peak,
        plan.fits,
        plan.kv_bytes_per_token,
        run.largest("batch", dims) if "seq" in dims else None,
        run.largest("seq", dims) if "batch" in dims else None,
        plan.kv_capacity_tokens,
    )
    return row, needs


def _frontier_chunk(run: ServingRun) -> int | None:
    model = run.source.architecture
    return (run.setup.chunk or _USUAL_CHUNK) if model and model.causal else None


def _frontier(run: ServingRun) -> Iterator[FrontierPoint]:
    batch = 1
    while run.budget and run.source.architecture and batch <= _LARGEST_BATCH:
        report_progress(f"Finding the longest sequences at batch {batch}")
        sizes = (run.setup.step_sizes(chunk) for chunk in (None, _frontier_chunk(run)))
        whole, chunked = (run.largest("seq", {**size, "batch": batch}) for size in sizes)
        if whole == chunked == 0:
            return
        yield FrontierPoint(batch, whole, chunked)
        batch *= 2
