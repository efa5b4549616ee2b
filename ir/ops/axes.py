"""How an axis of an operator's result depends on its inputs: one to one, by a window, or wholly.

A rule promises that the operator, given a run of each dependent input that starts at a multiple of
its stride, gives the matching run of every output. Only elements whose window leaves that run may
differ. An operator without a rule cannot be cut. The rules are in `axis_rules.py` and
`window_rules.py`.
"""

from collections.abc import Mapping
from functools import cache, singledispatch
from importlib import import_module
from typing import NamedTuple

from liverange.ir.graph import Node
from liverange.ir.ops.base import Conflict, Op
from liverange.ir.tensors import Undetermined


class Along(NamedTuple):
    """The axis of an input that an axis of the result follows. By default, one to one.

    Element `i` of the result reads `reach` elements from `i * stride - before` on, of an input in
    which each element stands `spread` times.
    """

    axis: int
    reach: int = 1
    stride: int = 1
    before: int = 0
    spread: int = 1

    @property
    def is_one_to_one(self) -> bool:
        return self[1:] == (1, 1, 0, 1)

    def needs(self, start: int, stop: int) -> tuple[int, int]:
        """The input's elements that these of the result read. Any beyond its ends are padding."""
        first = start * self.stride - self.before
        last = (stop - 1) * self.stride - self.before + self.reach - 1
        return first // self.spread, last // self.spread + 1


Dependence = Mapping[int, Along] | None
"""By position, the inputs that follow the axis. All others are read wholly. It is None if the
result cannot be made in pieces along that axis."""


@singledispatch
def axis_rule(op: Op, node: Node, axis: int) -> Dependence:
    """Add a rule for a class of operators with `@axis_rule.register`."""
    return None


def dependence(node: Node, axis: int) -> Dependence:
    """How this axis, which all of the node's outputs have, depends on the node's inputs."""
    _load_rules()
    if node.op.random or node.bodies:
        return None
    try:
        if any(tensor.type.rank <= axis for tensor in node.writes):
            return None
        return axis_rule(node.op, node, axis)
    except (Undetermined, Conflict):
        return None


def shape_operand(node: Node) -> int | None:
    """The input that states the result's shape, and so must state that of a piece."""
    index = {"Reshape": 1, "Expand": 1, "Resize": 3}.get(node.op.name)
    given = node.inputs[index] if index is not None and index < len(node.inputs) else None
    return index if given is not None and given.type.known_shape != (0,) else None


def squeezes_by_size(node: Node) -> bool:
    """A Squeeze that names no axes would also drop a piece of length 1."""
    return node.op.name == "Squeeze" and len(node.reads) == 1 and not node.op.attrs.get("axes")


def reads_only_shape(node: Node) -> bool:
    return node.op.name in ("Shape", "Size") and not node.op.domain


@cache
def _load_rules() -> None:
    import_module("liverange.ir.ops.axis_rules")
    import_module("liverange.ir.ops.window_rules")
