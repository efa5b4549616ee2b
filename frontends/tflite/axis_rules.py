"""How an axis of each operator's result depends on its inputs, for cutting it into strips."""

import math

from liverange.frontends.tflite.model import Operator
from liverange.frontends.tflite.ops import DOMAIN, ELEMENTWISE, RESHAPES, TfliteOp, operator_of
from liverange.frontends.tflite.windows import CONVOLUTIONS, POOLS, window
from liverange.ir.graph import Node
from liverange.ir.ops.axes import Along, Dependence, axis_rule

_REDUCERS = ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
_ROW_BY_ROW = ("FULLY_CONNECTED", "SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION")


@axis_rule.register
def _tflite(op: TfliteOp, node: Node, axis: int) -> Dependence:
    if op.domain != DOMAIN or len(node.outputs) != 1 or not node.reads:
        return None
    x, y = node.reads[0].shape, node.writes[0].shape
    if op.name in ELEMENTWISE:
        return _broadcast(node, axis)
    if op.name in (*CONVOLUTIONS, *POOLS):
        return _sliding(operator_of(node), axis)
    if op.name in ("PAD", "PADV2"):
        return {0: Along(axis, before=node.reads[1].type.ints()[2 * axis])}
    if op.name == "CONCATENATION" and axis != operator_of(node).options.get("axis", 0) % len(y):
        return {position: Along(axis) for position in range(len(node.inputs))}
    if op.name == "TRANSPOSE":
        return {0: Along(node.reads[1].type.ints()[axis])}
    if op.name in _ROW_BY_ROW and x[:-1] == y[:-1] and axis < len(y) - 1:
        return {0: Along(axis)}
    if op.name in _REDUCERS and len(x) == len(y) and x[axis] == y[axis] != 1:
        return {0: Along(axis)}
    if op.name == "RESIZE_NEAREST_NEIGHBOR":
        return _repeated(node, axis)
    return _reshaped(node, axis) if op.name in RESHAPES else None


def _broadcast(node: Node, axis: int) -> Dependence:
    result = node.writes[0].shape
    found = {}
    for position, tensor in enumerate(node.reads):
        own = axis - len(result) + len(tensor.shape)
        if own >= 0 and tensor.shape[own] == result[axis]:
            found[position] = Along(own)
    return found


def _sliding(op: Operator, axis: int) -> Dependence:
    windows = [window(op, 1), window(op, 2)]
    if op.name not in (*CONVOLUTIONS, "MAX_POOL_2D") and any(w.before or w.after for w in windows):
        return None  # An average leaves its padding out of the count, which no PAD can imitate.
    if axis in (1, 2):
        own = windows[axis - 1]
        return {0: Along(axis, own.reach, own.stride, own.before)}
    return {0: Along(0)} if axis == 0 else None


def _repeated(node: Node, axis: int) -> Dependence:
    """The kernel scales positions in floating point, which is exact for a power of two."""
    before, after = node.reads[0].shape[axis], node.writes[0].shape[axis]
    aligns_corners = operator_of(node).options.get("align_corners")
    if aligns_corners or not isinstance(before, int) or not isinstance(after, int):
        return None
    times, rest = divmod(after, before)
    return None if rest or times.bit_count() != 1 else {0: Along(axis, spread=times)}


def _reshaped(node: Node, axis: int) -> Dependence:
    """An axis that the reshape neither splits nor merges, as around a one-dimensional layer."""
    x, y = node.reads[0].shape, node.writes[0].shape
    for own, size in enumerate(x):
        if size == y[axis] and math.prod(x[:own]) == math.prod(y[:axis]):
            return {0: Along(own)}
    return None
