"""What a forward pass leaves for its backward pass, read from the lifetimes."""

from itertools import pairwise
from typing import NamedTuple

from liverange.analysis.lifetimes import Buffer, Lifetimes
from liverange.frontends.transformer.positions import SCOPE as SHARED
from liverange.ir.tensors import Role

WAITING = "waiting"
"""The phase of nodes that stand for other micro-batches' saved tensors."""


class Saved(NamedTuple):
    buffer: Buffer
    module: str
    """The module that needs it, which for a layer's input is that layer."""


def forward_ends(lifetimes: Lifetimes) -> list[int]:
    """The last step of each forward pass."""
    phases = pairwise(node.phase == "forward" for node in lifetimes.steps)
    return [step for step, (this, following) in enumerate(phases) if this and not following]


def is_saved(lifetimes: Lifetimes, buffer: Buffer) -> bool:
    """Whether it is an activation that a forward pass made and that outlives the pass."""
    if buffer.resident or buffer.role not in (Role.INTERMEDIATE, Role.OUTPUT):
        return False
    maker, user = lifetimes.steps[buffer.first], lifetimes.steps[buffer.last]
    if maker.op.name == "GatherWeights":
        return False
    return maker.phase == WAITING or (
        maker.phase in ("forward", "recompute") and user.phase != "forward"
    )


def saved_after(lifetimes: Lifetimes, step: int) -> list[Saved]:
    alive = (buffer for buffer in lifetimes.buffers if buffer.first <= step < buffer.last)
    return [Saved(b, module_of(lifetimes, b)) for b in alive if is_saved(lifetimes, b)]


def module_of(lifetimes: Lifetimes, buffer: Buffer) -> str:
    own, user = buffer.tensors[0].scope, lifetimes.steps[buffer.last]
    if lifetimes.steps[buffer.first].phase == WAITING or own.startswith(SHARED):
        return own
    return own if buffer.role is Role.OUTPUT else user.scope
