"""Which tensors may share bytes under an offline plan, whose offsets the runtime does not check.

These hold for any kernels, since each element is read before it is written, or copied onto itself:

- A reshape's result lies on its input, and a slice of whole rows within its input.
- An elementwise result takes the place of an input that nothing reads afterwards.
- The inputs of a concatenation are made where they will lie in its result.

The portable PAD and that of CMSIS-NN write from front to back, so a result may also grow over its
input. Other vendors' kernels need not, so that is done only where the kernels are named.
"""

import math
from dataclasses import dataclass, field

from liverange.frontends.tflite.model import Model, Operator, TensorDef
from liverange.frontends.tflite.ops import ELEMENTWISE, RESHAPES
from liverange.runtimes.tflite_micro import head
from liverange.runtimes.tflite_micro.builds import ALIGNMENT, aligned
from liverange.solvers.arena.problem import Block

_PADS = ("PAD", "PADV2")


@dataclass(eq=False)
class Group:
    """Bytes that some tensors share, or the scratch of one operator, at the timeline's times."""

    size: int
    first: int
    last: int
    members: dict[TensorDef, int] = field(default_factory=dict)
    """Each with its offset within the group."""
    extent: int = 0
    """Where the last of its members ends, before alignment."""
    is_returned: bool = False
    """Whether it holds an output of a subgraph, which is read after the last operator."""

    @property
    def block(self) -> Block:
        """Step 0 is the first operator, and has the model's inputs too."""
        return Block(max(self.first - 1, 0), max(self.last, 1), self.size)


def unshared(buffer: head.Buffer) -> Group:
    if isinstance(buffer.owner, TensorDef):
        return Group(buffer.size, buffer.first, buffer.last, {buffer.owner: 0}, buffer.owner.nbytes)
    return Group(buffer.size, buffer.first, buffer.last)


def groupings(model: Model, timeline: head.Timeline, overlaps_pads: bool) -> list[list[Group]]:
    """A result that holds its inputs takes its room early, so it is tried both ways."""
    names = {operator.name for operator in model.operators()}
    joins = [False, True] if "CONCATENATION" in names else [False]
    pads = [False, True] if overlaps_pads and not names.isdisjoint(_PADS) else [False]
    return [_Sharing(model, timeline).groups(join, pad) for join in joins for pad in pads]


class _Sharing:
    def __init__(self, model: Model, timeline: head.Timeline) -> None:
        self.timeline = timeline
        # What nothing uses is left to the runtime, which puts it where it is in nobody's way.
        groups = [unshared(buffer) for buffer in timeline.buffers if buffer.last != head.NEVER]
        self.group_of = {tensor: group for group in groups for tensor in group.members}
        self.scratch = [group for group in groups if not group.members]
        for tensor in (tensor for subgraph in model.subgraphs for tensor in subgraph.outputs):
            if tensor in self.group_of:
                self.group_of[tensor].is_returned = True

    def groups(self, joins: bool, overlaps_pads: bool) -> list[Group]:
        # An operator that is called twice counts at its last call, which is when its inputs die.
        times = {op: time for time, op in enumerate(self.timeline.operators) if op}
        for op in sorted(times, key=times.__getitem__):
            if op.is_custom or len(op.outputs) != 1 or op.outputs[0] not in self.group_of:
                continue
            if op.name in RESHAPES:
                self._reshape(op)
            elif op.name == "SLICE":
                self._slice(op)
            elif op.name in ELEMENTWISE:
                self._overwrite(op, times[op])
            elif op.name == "CONCATENATION" and joins:
                self._join(op)
            elif op.name in _PADS and overlaps_pads:
                self._pad(op, times[op])
        return [*dict.fromkeys(self.group_of.values()), *self.scratch]

    def _reshape(self, op: Operator) -> None:
        x, y = op.reads[0], op.outputs[0]
        if x in self.group_of and x.nbytes == y.nbytes:
            self._merge(y, self.group_of[x], self.group_of[x].members[x])

    def _slice(self, op: Operator) -> None:
        """Only if the input lives as long anyway."""
        x, y, begin = op.reads[0], op.outputs[0], op.reads[1].integers()
        if (
            x not in self.group_of
            or begin is None
            or not len(begin) == len(x.shape) == len(y.shape)
        ):
            return
        end = [start + size - 1 for start, size in zip(begin, y.shape)]
        offset, group = _byte_offset(x, begin), self.group_of[x]
        is_contiguous = _byte_offset(x, end) - offset == _byte_offset(y, [n - 1 for n in y.shape])
        if is_contiguous and offset % ALIGNMENT == 0 and group.last >= self.group_of[y].last:
            self._merge(y, group, group.members[x] + offset)

    def _overwrite(self, op: Operator, time: int) -> None:
        y = op.outputs[0]
        for x in (tensor for tensor in op.reads if self._is_free_after(tensor, time)):
            readers = [tensor for tensor in op.reads if tensor in self.group_of[x].members]
            if all((tensor.shape, tensor.nbytes) == (y.shape, y.nbytes) for tensor in readers):
                self._merge(y, self.group_of[x], 0)
                return

    def _join(self, op: Operator) -> None:
        y, offset = op.outputs[0], 0
        if math.prod(y.shape[: op.options.get("axis", 0)]) != 1:
            return  # Its inputs are interleaved.
        for x in op.reads:
            is_apart = self._fills_its_group(x) and self.group_of[x] is not self.group_of[y]
            if is_apart and offset % ALIGNMENT == 0:
                self._merge(x, self.group_of[y], offset)
            offset += x.nbytes

    def _pad(self, op: Operator, time: int) -> None:
        """The input starts so late that writing stays a row behind reading, to its last element."""
        x, y, paddings = op.reads[0], op.outputs[0], op.reads[1].integers()
        if paddings is None or (len(op.reads) > 2 and not op.reads[2].is_constant):
            return
        last = [size - 1 for size in x.shape]
        moved = [index + before for index, before in zip(last, paddings[::2])]
        row = math.prod(x.shape[-2:]) * x.dtype.bits // 8
        offset = aligned(_byte_offset(y, moved) - _byte_offset(x, last) + row)
        if self._is_free_after(x, time) and offset < y.nbytes:
            self._merge(x, self.group_of[y], offset)

    def _is_free_after(self, tensor: TensorDef, time: int) -> bool:
        if not self._fills_its_group(tensor):
            return False
        group = self.group_of[tensor]
        return group.last == time and not group.is_returned

    def _fills_its_group(self, tensor: TensorDef) -> bool:
        group = self.group_of.get(tensor)
        return group is not None and group.extent == tensor.nbytes

    def _merge(self, tensor: TensorDef, into: Group, offset: int) -> None:
        """Move a tensor into another group, with all that shares its bytes."""
        group = self.group_of[tensor]
        into.size = max(into.size, offset + group.size)
        into.extent = max(into.extent, offset + group.extent)
        into.is_returned |= group.is_returned
        into.first, into.last = min(into.first, group.first), max(into.last, group.last)
        for member, inner in group.members.items():
            into.members[member], self.group_of[member] = offset + inner, into


def _byte_offset(tensor: TensorDef, index: list[int]) -> int:
    flat = 0
    for position, size in zip(index, tensor.shape):
        flat = flat * size + position
    return flat * tensor.dtype.bits // 8
