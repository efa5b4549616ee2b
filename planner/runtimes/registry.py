"""The targets that can be named."""

from dataclasses import replace
from typing import Any

from liverange.analysis.target import Target
from liverange.ir.graph import Graph
from liverange.ir.ops.base import View
from liverange.jobs.devices import Device
from liverange.jobs.runtime import runtime_of
from liverange.runtimes.onnxruntime.runtime import ONNXRUNTIME
from liverange.runtimes.pytorch.runtime import PYTORCH
from liverange.runtimes.tflite_micro.runtime import TFLITE_MICRO
from liverange.support.errors import unknown_name
from liverange.support.spellings import spelt
from liverange.support.units import parse_count

PLAIN = Target("plain", "a buffer for every tensor, freed after its last reader")
STATIC = Target(
    "static",
    "views, in-place reuse, folded constants and aligned buffers",
    leaves_out="kernel scratch and the runtime's own memory",
    views=frozenset({View.FLAT}),
    in_place=True,
    overwrites=True,
    folds=True,
    drops_dead_nodes=True,
    align=64,
    groups_quantised=True,
)
TARGETS = {target.name: target for target in (PLAIN, STATIC, ONNXRUNTIME, PYTORCH, TFLITE_MICRO)}
ALLOCATORS = {
    allocator.name: allocator
    for target in TARGETS.values()
    for allocator in runtime_of(target).allocators()
}


def target_of(
    graph: Graph,
    target: Target | str | None,
    align: int | None = None,
    device: Device | None = None,
    backend: str | None = None,
    is_deployed: bool = False,
) -> Target:
    """Unless one is named: the graph's own, or the runtime that it is usually deployed on."""
    backend = graph.traced.backend if graph.traced else backend
    if target is None and is_deployed:
        target = next((t for t in TARGETS.values() if runtime_of(t).is_usual_for(graph)), None)
    return placed(find_target(target or graph.target, align), device, backend)


def placed(target: Target, device: Device | None, backend: str | None) -> Target:
    """With the kernels that its runtime takes on that device."""
    own = runtime_of(target)
    runtime = own.placed_on(device, backend)
    if runtime == own:
        return target
    return replace(target, runtime=runtime, assumes=runtime.assumes or target.assumes)


def find_target(target: Target | str, align: Any = None) -> Target:
    if not isinstance(target, Target):
        if (name := spelt(str(target), TARGETS)) is None:
            raise unknown_name("target", str(target), TARGETS)
        target = TARGETS[name]
    if isinstance(align, str):
        align = parse_count(align) or align
    return target if align is None else replace(target, align=align)
