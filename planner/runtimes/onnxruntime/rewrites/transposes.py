"""Transposes are pushed through the nodes after them, in the hope that they meet and cancel.

`Transpose(Relu(Transpose(x)))` becomes `Transpose(Transpose(Relu(x)))`, and then `Relu(x)` if the
two undo each other. A push is made if it leaves fewer axes to transpose than there were.
"""

from collections.abc import Sequence
from typing import TypeVar

from liverange.ir.rewriter import MutableNode
from liverange.ir.tensors import Tensor, TensorType
from liverange.runtimes.onnxruntime.graph import OrtGraph, names
from liverange.runtimes.onnxruntime.known_shapes import is_fixed

Perm = tuple[int, ...]
Item = TypeVar("Item")

_UNARY = names("""Abs Acos Acosh Asin Asinh Atan Atanh Cast CastLike Ceil Celu Clip Cos Cosh Erf Exp
    Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Neg Not
    Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt
    Tan Tanh ThresholdedRelu ms.QLinearSigmoid ms.QLinearLeakyRelu""")
_BROADCASTING = names("""Add And BitShift Div Equal Greater GreaterOrEqual Less LessOrEqual
    Max Mean Min Mod Mul Or PRelu Pow Sub Sum Where Xor""")
_REDUCING = names("""ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare""")
_DEFAULT_AXES = {
    **{"Concat": 0, "Split": 0, "ms.QLinearConcat": 0, "QuantizeLinear": 1, "DequantizeLinear": 1},
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), -1),
}
_QUANTISED_PAIRS = ("ms.QLinearAdd", "ms.QLinearMul")
_QUANTISED_POOLS = ("ms.QLinearAveragePool", "ms.QLinearGlobalAveragePool")
_ENDS = ("Transpose", "Reshape", "Shape")
"""They take a transpose in, and pass none on."""
_MOVABLE = {
    *(*_UNARY, *_BROADCASTING, *_REDUCING, *_DEFAULT_AXES, *_QUANTISED_PAIRS, *_QUANTISED_POOLS),
    *(*_ENDS, "Slice", "Pad", "Tile", "Squeeze", "Unsqueeze", "MaxPool", "Resize"),
}
_AXES_IF_UNKNOWN = 5
_FIRST_OPSET_OF_AXES_AS_INPUTS = 13


def permutation(graph: OrtGraph, node: MutableNode) -> Perm | None:
    rank = graph.rank(node.x)
    return node.op.attrs.get("perm") or (None if rank is None else tuple(range(rank))[::-1])


def channels_first(rank: int) -> Perm:
    return (0, rank - 1, *range(1, rank - 1))


def inverse(perm: Perm) -> Perm:
    return tuple(map(perm.index, range(len(perm))))


def _taken(items: Sequence[Item], perm: Sequence[int]) -> tuple[Item, ...]:
    return tuple(items[axis] for axis in perm)


def _transposed(graph: OrtGraph, tensor: Tensor, perm: Perm) -> Tensor:
    known = graph.shape(tensor)
    shape = _taken(known, perm) if known and len(known) == len(perm) else None
    return graph.tensor(tensor, "transposed", tensor.type.like(_taken(tensor.shape, perm)), shape)


def transpose_input(graph: OrtGraph, node: MutableNode, index: int, perm: Perm) -> None:
    """Give a node the transpose of its input, with as few new nodes as may be."""
    x = node.inputs[index]
    assert x is not None
    missing = len(perm) - x.type.rank
    if x in graph.constants:
        kind = x.type.like(_taken((1,) * missing + x.shape, perm))
        graph.set_input(
            node, index, x if x.type.size == 1 else graph.weight(x, "transposed", kind, [x])
        )
        return
    if missing:
        x = _unsqueezed(graph, x, missing)
    old, source = x, graph.producer(x, "Transpose")
    if source and (first := source.op.attrs.get("perm")):
        x, perm = source.x, _taken(first, perm)
    if perm != tuple(range(len(perm))):
        same = (
            r
            for r in graph.consumers[x]
            if r.kind == "Transpose" and r.op.attrs.get("perm") == perm
        )
        transpose = next(same, None) if x is old else None
        x = (
            transpose
            or graph.add(graph.op("Transpose", perm=perm), [x], _transposed(graph, x, perm))
        ).y
    graph.set_input(node, index, x)
    graph.prune(old)


def _unsqueezed(graph: OrtGraph, x: Tensor, count: int) -> Tensor:
    known, axes = graph.shape(x) or (), tuple(range(count))
    y = graph.tensor(x, "unsqueezed", x.type.like((1,) * count + x.shape), (1,) * count + known)
    if graph.opset < _FIRST_OPSET_OF_AXES_AS_INPUTS:
        return graph.add(graph.op("Unsqueeze", axes=axes), [x], y).y
    return graph.add(graph.op("Unsqueeze"), [x, graph.vector(y, "axes", axes)], y).y


def transpose_outputs(graph: OrtGraph, node: MutableNode, perm: Perm) -> None:
    """From now on its results need this transpose to be what they were."""
    for index, tensor in enumerate(node.outputs if perm != tuple(range(len(perm))) else ()):
        if tensor is not None:
            moved = _transposed(graph, tensor, inverse(perm))
            graph.set_output(node, index, moved)
            graph.add(graph.op("Transpose", perm=perm), [moved], tensor)


def push_transposes(graph: OrtGraph) -> None:
    if not graph.kinds["Transpose"]:
        return
    order, leading = graph.order(), set[Tensor | None]()
    for node in reversed(order):
        if node.kind == "Transpose" or (
            node.kind not in _ENDS and not leading.isdisjoint(node.writes)
        ):
            leading.update(node.inputs[index] for index in _operands(graph, node))
    for node in order:
        operands = _operands(graph, node) if node in graph.nodes else ()
        for index in operands:
            transpose = graph.producer(node.inputs[index], "Transpose")
            perm = transpose and transpose.op.attrs.get("perm")
            leads = not leading.isdisjoint(node.writes)
            if (
                transpose
                and perm
                and _pays(graph, node, perm, leads)
                and _push(graph, node, transpose, perm)
            ):
                break


def _operands(graph: OrtGraph, node: MutableNode) -> Sequence[int]:
    """The inputs that must be transposed if the node is to work on transposes."""
    if node.kind in _BROADCASTING or node.kind == "Concat":
        return [index for index, tensor in enumerate(node.inputs) if graph.rank(tensor) != 0]
    if node.kind == "ms.QLinearConcat":
        return range(2, len(node.inputs), 3)
    if node.kind in _QUANTISED_PAIRS:
        return 0, 3
    return (0,) if node.kind in _MOVABLE else ()


def _pays(graph: OrtGraph, node: MutableNode, perm: Perm, leads_to_transpose: bool) -> bool:
    def axes(tensor: Tensor | None) -> int:
        shape = graph.shape(tensor)
        return _AXES_IF_UNKNOWN if shape is None else sum(size != 1 for size in shape)

    def cost(tensor: Tensor | None) -> int:
        transpose = graph.producer(tensor, "Transpose")
        if transpose is None or "perm" not in transpose.op.attrs:
            return 0 if tensor in graph.constants else axes(tensor)
        goes = all(consumer.kind in _MOVABLE for consumer in graph.consumers[transpose.y])
        cancels = goes and transpose.op.attrs["perm"] == perm and tensor not in graph.outputs
        return -axes(tensor) if cancels else 0

    if node.kind in ("Transpose", "MaxPool", *_QUANTISED_POOLS):
        return True
    after = 0 if leads_to_transpose or node.kind in _ENDS else max(map(axes, node.writes))
    return sum(cost(node.inputs[index]) for index in _operands(graph, node)) + after < 0


def _push(graph: OrtGraph, node: MutableNode, transpose: MutableNode, perm: Perm) -> bool:
    if node.kind in _ENDS:
        return _take_in(graph, node, transpose, perm)
    operands = _operands(graph, node)
    tensors = [*(tensor for index in operands if (tensor := node.inputs[index])), *node.writes]
    if any(tensor.type.known_shape is None for tensor in tensors):
        return False
    broadcasts = node.kind in (*_BROADCASTING, *_QUANTISED_PAIRS)
    ranks = [graph.rank(node.inputs[index]) for index in operands]
    if broadcasts and any(rank is None or rank > len(perm) for rank in ranks):
        return False
    if node.kind == "MaxPool":
        if node.y.dtype.bits != 8 or len(node.writes) > 1 or perm != channels_first(len(perm)):
            return False
        node = graph.fuse([node], graph.op("ms.NhwcMaxPool", **node.op.attrs), node.inputs)
    after = _move_axes(graph, node, perm)
    if after is None:
        return False
    for index in operands:
        transpose_input(graph, node, index, inverse(perm))
    transpose_outputs(graph, node, after)
    return True


def _move_axes(graph: OrtGraph, node: MutableNode, perm: Perm) -> Perm | None:
    """Make a node name the axes of its input before `perm`. Gives the transpose of its results."""
    kind, attrs, rank = node.kind, node.op.attrs, len(perm)
    if kind in _DEFAULT_AXES:
        if "max" in kind and graph.opset < _FIRST_OPSET_OF_AXES_AS_INPUTS:
            return None
        if not kind.endswith("Linear") or graph.rank(node.input(1)):  # One scale has no axis.
            graph.set_attrs(node, axis=perm[attrs.get("axis", _DEFAULT_AXES[kind]) % rank])
    elif kind in _QUANTISED_POOLS:
        if attrs.get("channels_last") or perm != channels_first(rank):
            return None
        graph.set_attrs(node, channels_last=1)
    elif kind in ("Pad", "Tile", "Resize"):
        return perm if _reorder_by_axis(graph, node, inverse(perm)) else None
    elif kind in ("Slice", "Squeeze", "Unsqueeze", *_REDUCING):
        return _rename_axes(graph, node, perm)
    return perm


def _set_ints(
    graph: OrtGraph, node: MutableNode, name: str, index: int, values: Sequence[int]
) -> None:
    if name in node.op.attrs:
        graph.set_attrs(node, **{name: tuple(values)})
    else:
        graph.set_input(node, index, graph.vector(node.y, name, values))


def _reorder_by_axis(graph: OrtGraph, node: MutableNode, perm: Perm) -> bool:
    """For an input with one or two values for each axis."""
    is_resize = node.kind == "Resize"
    index = len(node.inputs) - 1 if is_resize else 1
    given, values = node.input(index), graph.ints(node, "pads", index)
    if not values or len(values) % len(perm) or (is_resize and node.y.dtype.bits != 8):
        return False
    rows = (values[start : start + len(perm)] for start in range(0, len(values), len(perm)))
    moved = tuple(value for row in rows for value in _taken(row, perm))
    if given:
        graph.set_input(
            node, index, graph.weight(given, "transposed", given.type.with_values(moved))
        )
    else:
        graph.set_attrs(node, pads=moved)
    return True


def _rename_axes(graph: OrtGraph, node: MutableNode, perm: Perm) -> Perm | None:
    index = 3 if node.kind == "Slice" else 1
    given = graph.ints(node, "axes", index)
    if not given:
        return None
    if node.kind == "Unsqueeze":
        rank = len(perm) + len(given)
        old = [axis for axis in range(rank) if axis not in given and axis - rank not in given]
        moved = dict(zip(old, _taken(old, perm)))
        return tuple(moved.get(axis, axis) for axis in range(rank))
    axes = _taken(perm, given)
    _set_ints(graph, node, "axes", index, axes)
    if node.kind == "Slice" or (node.kind in _REDUCING and node.op.attrs.get("keepdims", 1)):
        return perm
    left = [axis for axis in perm if axis not in axes]
    return tuple(map(sorted(left).index, left))


def _take_in(graph: OrtGraph, node: MutableNode, transpose: MutableNode, perm: Perm) -> bool:
    if node.kind == "Shape":
        _shape_of_source(graph, node, transpose.x, perm)
    else:
        second = (
            node.op.attrs.get("perm") if node.kind == "Transpose" else _as_transpose(graph, node)
        )
        if not second or len(second) != len(perm):
            return False
        _join(graph, node, transpose.x, _taken(perm, second))
    graph.prune(transpose.y)
    return True


def _join(graph: OrtGraph, node: MutableNode, x: Tensor, perm: Perm) -> None:
    producer = graph.producers.get(x)
    if perm != tuple(range(len(perm))):
        if node.kind == "Transpose":
            graph.set_attrs(node, perm=perm)
            graph.set_inputs(node, [x])
        else:
            graph.fuse([node], graph.op("Transpose", perm=perm), [x])
    elif node.y not in graph.outputs:
        graph.bypass(node, x)
    elif producer and x not in graph.outputs:
        graph.remove(node)
        graph.set_output(producer, producer.outputs.index(x), node.y)
        graph.replace_uses(x, node.y)
    else:
        graph.fuse([node], graph.op("Identity"), [x])


def _as_transpose(graph: OrtGraph, node: MutableNode) -> Perm | None:
    """A Reshape that only moves axes of size 1 is a transpose."""
    old, new = graph.shape(node.x) or (), graph.shape(node.y) or ()
    if not is_fixed(old + new) or node.input(1) not in graph.constants or len(old) != len(new):
        return None
    if [size for size in old if size != 1] != [size for size in new if size != 1]:
        return None
    ones, others = (
        [a for a, size in enumerate(old) if (size == 1) == one] for one in (True, False)
    )
    return tuple((ones if size == 1 else others).pop(0) for size in new)


def _shape_of_source(graph: OrtGraph, node: MutableNode, x: Tensor, perm: Perm) -> None:
    picked, result = perm[node.op.attrs.get("start") : node.op.attrs.get("end")], node.y
    sizes = TensorType.vector(x.type.known_shape or [None] * len(perm))
    node.op = graph.op("Shape")
    graph.set_inputs(node, [x])
    graph.set_output(node, 0, graph.tensor(x, "shape", sizes))
    graph.add(graph.op("Gather", axis=0), [node.y, graph.vector(result, "axes", picked)], result)
