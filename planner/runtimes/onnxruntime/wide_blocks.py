"""A plan again for AVX-512, whose blocked layout pads channels to 16 and not to 8."""

from contextlib import suppress
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from liverange.analysis.aliasing import Storage
from liverange.analysis.liveness import Lifetimes
from liverange.analysis.orders import reordered
from liverange.analysis.usage import Usage
from liverange.ir.graph import Node
from liverange.runtimes.onnxruntime.graph import Optimised, kind_of
from liverange.support.errors import UsageError

_WIDE = 16
_twins: WeakKeyDictionary[Lifetimes, Lifetimes | None] = WeakKeyDictionary()


def with_wide_blocks(usage: Usage) -> Usage:
    """The usage itself if the processor is known, or if the width changes nothing."""
    if usage.lifetimes not in _twins:
        _twins[usage.lifetimes] = _twin(usage)
    twin = _twins[usage.lifetimes]
    return Usage(twin, usage.binding) if twin else usage


def _twin(usage: Usage) -> Lifetimes | None:
    lifetimes = usage.lifetimes
    graph, target = lifetimes.graph, lifetimes.storage.target
    runtime: Any = target.runtime
    if not (isinstance(graph, Optimised) and graph.source and runtime.block is None):
        return None
    if not any(map(_is_narrow, lifetimes.all_steps)):
        return None
    storage = Storage(graph.source, replace(target, runtime=replace(runtime, block=_WIDE)))
    wide = Usage(Lifetimes(storage), usage.binding)
    if reordered(usage, target.order, 0).steps != lifetimes.steps:
        with suppress(UsageError):  # The other layout may have nodes that this order lacks.
            return reordered(wide, [n for s in lifetimes.steps for n in graph.stands_for[s]], 0)
    return reordered(wide, target.order, 0)


def _is_narrow(node: Node) -> bool:
    """Whether a blocked tensor of this node has channels that do not fill wide blocks."""
    blocked = node.writes if kind_of(node.op) in ("nchwc.Conv", "nchwc.ReorderInput") else ()
    return any(tensor.shape[1] % _WIDE != 0 for tensor in blocked if tensor.type.known_shape)
