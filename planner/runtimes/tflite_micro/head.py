"""The arena's head: activations and scratch, where the runtime's greedy planner puts them.

This replays `AllocationInfoBuilder` and `GreedyMemoryPlanner`, since the answer must be theirs to
the byte. Their lifetimes differ from the analysis's in corners: a tensor that nothing uses still
gets room, and one in a subgraph that is called twice lives from the first call to the second.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from liverange.frontends.tflite.model import Model, Operator, TensorDef
from liverange.runtimes.tflite_micro.builds import aligned
from liverange.support.errors import LimitError

NEVER = -1
"""The time of a tensor that nothing writes, or that nothing uses."""
MAX_PAIRS = 2_000_000
"""Of buffers that are in use at the same time. Placing takes time for each."""


@dataclass(slots=True, eq=False)
class Buffer:
    """`size` bytes that are in use from time `first` to time `last`, inclusive."""

    owner: TensorDef | Operator
    """A tensor, or the operator whose scratch it is."""
    size: int
    first: int = NEVER
    last: int = NEVER
    offset: int | None = None

    def use(self, time: int, writes: bool) -> None:
        if writes and self.first == NEVER:
            self.first = time
        self.last = time


@dataclass
class Timeline:
    """Time 0 has the model's inputs. Each operator and each entry to a subgraph adds 1."""

    buffers: list[Buffer]
    """In the runtime's order: each subgraph's tensors, and then the scratch."""
    operators: list[Operator | None] = field(default_factory=lambda: [None])
    """What starts at each time."""


def timeline(model: Model, scratch: Mapping[Operator, Sequence[int]]) -> Timeline:
    """The buffers that the head holds, with the offsets that an offline plan gives them."""
    offsets = model.offsets or {}
    handles = {t for op in model.operators() if op.name == "VAR_HANDLE" for t in op.outputs}
    of_tensor = {
        tensor: Buffer(tensor, aligned(tensor.nbytes), offset=offsets.get(tensor))
        for tensor in model.tensors()
        if _is_planned(tensor, offsets) and tensor not in handles
    }
    of_operator = {op: [Buffer(op, aligned(n)) for n in sizes] for op, sizes in scratch.items()}
    found = Timeline([*of_tensor.values(), *(b for own in of_operator.values() for b in own)])

    def use(tensors: Sequence[TensorDef | None], writes: bool) -> None:
        for tensor in tensors:
            if tensor in of_tensor:
                of_tensor[tensor].use(len(found.operators) - 1, writes)

    def run(index: int) -> None:
        subgraph = model.subgraphs[index]
        use(subgraph.inputs, writes=True)
        for operator in subgraph.operators:
            start = len(found.operators)
            found.operators.append(operator)
            use(operator.outputs, writes=True)
            for called in operator.calls:
                found.operators.append(None)
                run(called)
            use(operator.inputs + operator.outputs, writes=False)
            for buffer in of_operator.get(operator, ()):
                buffer.use(start, writes=True)
                buffer.use(len(found.operators) - 1, writes=False)
        use(subgraph.outputs, writes=True)

    run(0)
    return found


def _is_planned(tensor: TensorDef, offsets: Mapping[TensorDef, int]) -> bool:
    """A variable is in the tail, unless an offline plan puts it here."""
    if tensor.is_variable:
        return tensor in offsets
    return tensor.data is None and tensor.nbytes > 0


def place(buffers: Sequence[Buffer]) -> int:
    """Give each buffer that has no offset the lowest that is free, and return the head's size.

    The largest goes first, and of equal ones the last in the list.
    """
    waiting = [buffer for buffer in reversed(buffers) if buffer.offset is None]
    order = [b for b in buffers if b.offset is not None] + sorted(waiting, key=lambda b: -b.size)
    first, last = np.array([b.first for b in order]), np.array([b.last for b in order])
    apart = np.searchsorted(np.sort(last), first).sum()
    if len(order) * (len(order) - 1) // 2 - apart > MAX_PAIRS:
        raise LimitError(f"more than {MAX_PAIRS:,} pairs of tensors are alive together, the limit.")
    taken = [(b.offset, b.offset + b.size) for b in order if b.offset is not None]
    for turn in range(len(taken), len(order)):
        buffer, offset = order[turn], 0
        meets = (first[:turn] <= buffer.last) & (last[:turn] >= buffer.first)
        for bottom, top in sorted(taken[index] for index in meets.nonzero()[0].tolist()):
            if bottom - offset >= buffer.size:
                break
            offset = max(offset, top)
        buffer.offset = offset
        taken.append((offset, offset + buffer.size))
    return max((top for _, top in taken), default=0)
