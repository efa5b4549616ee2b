"""The same question for each format of the weights, and at each size of the batch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from liverange.analysis.binding import Dims
from liverange.analysis.kv_cache import cache_bytes
from liverange.analysis.usage import Usage
from liverange.frameworks.serving_setup import FLOATS
from liverange.ir.tensors import Role
from liverange.results.serving import FrontierPoint, PrecisionRow
from liverange.support.progress import report_progress

if TYPE_CHECKING:
    from liverange.commands.serve.run import ServingRun

_FORMATS = ("fp32", "bf16", "fp8", "int8", "int4")
_USUAL_CHUNK = 2048
"""For the frontier's comparison, where no chunk is given."""
_LARGEST_BATCH = 4096


def precisions(run: ServingRun, sizes: Dims) -> list[tuple[PrecisionRow, Sequence[Usage]]]:
    """A plain float sets the precision too."""
    if not (run.budget and run.source.architecture):
        return []
    runs = {
        name: run.changed(weights=name, precision=name if name in FLOATS else run.setup.precision)
        for name in _FORMATS
    }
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


def frontier_chunk(run: ServingRun) -> int | None:
    model = run.source.architecture
    return (run.setup.chunk or _USUAL_CHUNK) if model and model.causal else None


def frontier(run: ServingRun) -> Iterator[FrontierPoint]:
    batch = 1
    while run.budget and run.source.architecture and batch <= _LARGEST_BATCH:
        report_progress(f"Finding the longest sequences at batch {batch}")
        sizes = (run.setup.step_sizes(chunk) for chunk in (None, frontier_chunk(run)))
        whole, chunked = (run.largest("seq", {**size, "batch": batch}) for size in sizes)
        if whole == chunked == 0:
            return
        yield FrontierPoint(batch, whole, chunked)
        batch *= 2
