"""What a forward pass leaves for its backward pass, read from the trace."""

from collections.abc import Collection
from itertools import pairwise
from typing import NamedTuple

from liverange.analysis.trace import Buffer, Trace
from liverange.analysis.usage import Usage
from liverange.ir.ops.kernels.collectives import GatherWeights
from liverange.ir.tensors import Role, Space

WAITING = "waiting"
"""The phase of nodes that stand for other micro-batches' saved tensors."""
CATEGORIES = ("parameters", "gradients", "optimizer", "activations", "temporaries")
_BY_ROLE = {Role.WEIGHT: "parameters", Role.GRADIENT: "gradients", Role.OPTIMIZER: "optimizer"}


class Saved(NamedTuple):
    buffer: Buffer
    module: str
    """The module that needs it, which for a layer's input is that layer."""


def forward_ends(trace: Trace) -> list[int]:
    """The last step of each forward pass."""
    phases = pairwise([node.phase == "forward" for node in trace.steps])
    return [step for step, (this, following) in enumerate(phases) if this and not following]


def is_saved(trace: Trace, buffer: Buffer) -> bool:
    """Whether it is an activation that a forward pass made and that outlives the pass."""
    if buffer.resident or buffer.role not in (Role.INTERMEDIATE, Role.OUTPUT):
        return False
    producer, user = trace.steps[buffer.first], trace.steps[buffer.last]
    if isinstance(producer.op, GatherWeights):
        return False
    return producer.phase == WAITING or (
        producer.phase in ("forward", "recompute") and user.phase != "forward"
    )


def category(trace: Trace, buffer: Buffer) -> str:
    """Activations are what a backward pass reads of a forward pass. The rest is temporary."""
    if buffer.role in _BY_ROLE:
        return _BY_ROLE[buffer.role]
    return "activations" if is_saved(trace, buffer) else "temporaries"


def by_category(usage: Usage) -> dict[str, int]:
    """The bytes at the worst step."""
    totals = dict.fromkeys(CATEGORIES, 0)
    for buffer in usage.trace.alive_at(usage.peak_step or 0):
        totals[category(usage.trace, buffer)] += usage.number(buffer.size) or 0
    return totals


def saved_after(trace: Trace, step: int, shared: Collection[str]) -> list[Saved]:
    alive = (buffer for buffer in trace.buffers if buffer.first <= step < buffer.last)
    return [Saved(b, module_of(trace, b, shared)) for b in alive if is_saved(trace, b)]


def module_of(trace: Trace, buffer: Buffer, shared: Collection[str]) -> str:
    """What the `shared` modules make stays theirs, whichever block reads it last."""
    is_own = trace.steps[buffer.first].phase == WAITING or buffer.role is Role.OUTPUT
    if is_own or buffer.tensors[0].scope in shared:
        return buffer.scope
    return trace.scope_at(buffer.first if buffer.space is Space.HOST else buffer.last)
