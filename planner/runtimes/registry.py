"""The targets that can be named."""

from dataclasses import replace
from typing import Any

from liverange.analysis.target import Runtime, Target
from liverange.ir.graph import Graph
from liverange.ir.ops.base import View
from liverange.runtimes.onnxruntime.runtime import ONNXRUNTIME
from liverange.runtimes.pytorch.kernels import PYTORCH, PyTorchOnCpu
from liverange.support.errors import unknown_name
from liverange.support.spellings import spelt
from liverange.support.units import parse_count

PLAIN = Target("plain", "a buffer for every tensor, freed after its last reader")
STATIC = Target(
    "static",
    "views, in-place reuse, folded constants and aligned buffers",
    "kernel scratch and the runtime's own memory",
    views=frozenset({View.FLAT}),
    in_place=True,
    overwrites=True,
    folds=True,
    drops_dead_nodes=True,
    align=64,
    groups_quantised=True,
)
TARGETS = {target.name: target for target in (PLAIN, STATIC, ONNXRUNTIME, PYTORCH)}


def target_of(graph: Graph, target: Target | str | None, align: int | None = None) -> Target:
    """The graph's own unless another is named."""
    found = find_target(target or graph.target, align)
    return on_backend(found, graph.traced.backend) if graph.traced else found


def on_backend(target: Target, backend: str | None) -> Target:
    if backend != "cpu" or target.runtime != PYTORCH.runtime:
        return target
    return replace(
        target, runtime=PyTorchOnCpu(), leaves_out="what kernels allocate for themselves"
    )


def find_target(target: Target | str, align: Any = None) -> Target:
    if not isinstance(target, Target):
        if (name := spelt(str(target), TARGETS)) is None:
            raise unknown_name("target", str(target), TARGETS)
        target = TARGETS[name]
    elif target.name in TARGETS and target.runtime == Runtime():
        # Users write `Target("onnxruntime", align=64)` for that runtime's kernels.
        target = replace(target, runtime=TARGETS[target.name].runtime)
    if isinstance(align, str):
        align = parse_count(align) or align
    return target if align is None else replace(target, align=align)
