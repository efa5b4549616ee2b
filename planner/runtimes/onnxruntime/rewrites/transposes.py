"""Transposes are pushed through the nodes after them, in the hope that they meet and cancel.

`Transpose(Relu(Transpose(x)))` becomes `Transpose(Transpose(Relu(x)))`, and then `Relu(x)` if the
two undo each other. A push is made if it leaves fewer axes to transpose than there were.
"""

from collections.abc import Sequence
from typing import TypeVar

from liverange.ir.tensors import Tensor, TensorType
from liverange.runtimes.onnxruntime.draft import Draft, Step, names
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


def permutation(draft: Draft, step: Step) -> Perm | None:
    rank = draft.rank(step.x)
    return step.op.attrs.get("perm") or (None if rank is None else tuple(range(rank))[::-1])


def channels_first(rank: int) -> Perm:
    return (0, rank - 1, *range(1, rank - 1))


def inverse(perm: Perm) -> Perm:
    return tuple(map(perm.index, range(len(perm))))


def _taken(items: Sequence[Item], perm: Sequence[int]) -> tuple[Item, ...]:
    return tuple(items[axis] for axis in perm)


def _turned(draft: Draft, tensor: Tensor, perm: Perm) -> Tensor:
    known = draft.shape(tensor)
    shape = _taken(known, perm) if known and len(known) == len(perm) else None
    return draft.tensor(tensor, "transposed", tensor.type.like(_taken(tensor.shape, perm)), shape)


def transpose_input(draft: Draft, step: Step, index: int, perm: Perm) -> None:
    """Give a step the transpose of its input, with as few new nodes as may be."""
    x = step.inputs[index]
    assert x is not None
    missing = len(perm) - x.type.rank
    if x in draft.constants:
        kind = x.type.like(_taken((1,) * missing + x.shape, perm))
        draft.set_input(
            step, index, x if x.type.size == 1 else draft.weight(x, "transposed", kind, [x])
        )
        return
    if missing:
        x = _unsqueezed(draft, x, missing)
    old, source = x, draft.maker(x, "Transpose")
    if source and (first := source.op.attrs.get("perm")):
        x, perm = source.x, _taken(first, perm)
    if perm != tuple(range(len(perm))):
        same = (
            r for r in draft.readers[x] if r.kind == "Transpose" and r.op.attrs.get("perm") == perm
        )
        turn = next(same, None) if x is old else None
        x = (turn or draft.add(draft.op("Transpose", perm=perm), [x], _turned(draft, x, perm))).y
    draft.set_input(step, index, x)
    draft.prune(old)


def _unsqueezed(draft: Draft, x: Tensor, count: int) -> Tensor:
    known, axes = draft.shape(x) or (), tuple(range(count))
    y = draft.tensor(x, "unsqueezed", x.type.like((1,) * count + x.shape), (1,) * count + known)
    if draft.opset < _FIRST_OPSET_OF_AXES_AS_INPUTS:
        return draft.add(draft.op("Unsqueeze", axes=axes), [x], y).y
    return draft.add(draft.op("Unsqueeze"), [x, draft.vector(y, "axes", axes)], y).y


def transpose_outputs(draft: Draft, step: Step, perm: Perm) -> None:
    """From now on its results need this transpose to be what they were."""
    for index, tensor in enumerate(step.outputs if perm != tuple(range(len(perm))) else ()):
        if tensor is not None:
            turned = _turned(draft, tensor, inverse(perm))
            draft.set_output(step, index, turned)
            draft.add(draft.op("Transpose", perm=perm), [turned], tensor)


def push_transposes(draft: Draft) -> None:
    if not draft.kinds["Transpose"]:
        return
    order, leading = draft.order(), set[Tensor | None]()
    for step in reversed(order):
        if step.kind == "Transpose" or (
            step.kind not in _ENDS and not leading.isdisjoint(step.writes)
        ):
            leading.update(step.inputs[index] for index in _operands(draft, step))
    for step in order:
        operands = _operands(draft, step) if step in draft.steps else ()
        for index in operands:
            turn = draft.maker(step.inputs[index], "Transpose")
            perm = turn and turn.op.attrs.get("perm")
            leads = not leading.isdisjoint(step.writes)
            if turn and perm and _pays(draft, step, perm, leads) and _push(draft, step, turn, perm):
                break


def _operands(draft: Draft, step: Step) -> Sequence[int]:
    """The inputs that must be transposed if the step is to work on transposes."""
    if step.kind in _BROADCASTING or step.kind == "Concat":
        return [index for index, tensor in enumerate(step.inputs) if draft.rank(tensor) != 0]
    if step.kind == "ms.QLinearConcat":
        return range(2, len(step.inputs), 3)
    return (0, 3) if step.kind in _QUANTISED_PAIRS else (0,) * (step.kind in _MOVABLE)


def _pays(draft: Draft, step: Step, perm: Perm, leads_to_transpose: bool) -> bool:
    def axes(tensor: Tensor | None) -> int:
        shape = draft.shape(tensor)
        return _AXES_IF_UNKNOWN if shape is None else sum(size != 1 for size in shape)

    def cost(tensor: Tensor | None) -> int:
        turn = draft.maker(tensor, "Transpose")
        if turn is None or "perm" not in turn.op.attrs:
            return 0 if tensor in draft.constants else axes(tensor)
        goes = all(reader.kind in _MOVABLE for reader in draft.readers[turn.y])
        return -axes(tensor) * (
            goes and turn.op.attrs["perm"] == perm and tensor not in draft.outputs
        )

    if step.kind in ("Transpose", "MaxPool", *_QUANTISED_POOLS):
        return True
    after = 0 if leads_to_transpose or step.kind in _ENDS else max(map(axes, step.writes))
    return sum(cost(step.inputs[index]) for index in _operands(draft, step)) + after < 0


def _push(draft: Draft, step: Step, turn: Step, perm: Perm) -> bool:
    if step.kind in _ENDS:
        return _take_in(draft, step, turn, perm)
    operands = _operands(draft, step)
    tensors = [*(tensor for index in operands if (tensor := step.inputs[index])), *step.writes]
    if any(tensor.type.known_shape is None for tensor in tensors):
        return False
    broadcasts = step.kind in (*_BROADCASTING, *_QUANTISED_PAIRS)
    ranks = [draft.rank(step.inputs[index]) for index in operands]
    if broadcasts and any(rank is None or rank > len(perm) for rank in ranks):
        return False
    if step.kind == "MaxPool":
        if step.y.dtype.bits != 8 or len(step.writes) > 1 or perm != channels_first(len(perm)):
            return False
        step = draft.fuse([step], draft.op("ms.NhwcMaxPool", **step.op.attrs), step.inputs)
    after = _move_axes(draft, step, perm)
    if after is None:
        return False
    for index in operands:
        transpose_input(draft, step, index, inverse(perm))
    transpose_outputs(draft, step, after)
    return True


def _move_axes(draft: Draft, step: Step, perm: Perm) -> Perm | None:
    """Make a step name the axes of its input before `perm`. Gives the transpose of its results."""
    kind, attrs, rank = step.kind, step.op.attrs, len(perm)
    if kind in _DEFAULT_AXES:
        if "max" in kind and draft.opset < _FIRST_OPSET_OF_AXES_AS_INPUTS:
            return None
        if not kind.endswith("Linear") or draft.rank(step.input(1)):  # One scale has no axis.
            draft.set_attrs(step, axis=perm[attrs.get("axis", _DEFAULT_AXES[kind]) % rank])
    elif kind in _QUANTISED_POOLS:
        if attrs.get("channels_last") or perm != channels_first(rank):
            return None
        draft.set_attrs(step, channels_last=1)
    elif kind in ("Pad", "Tile", "Resize"):
        return perm if _reorder_by_axis(draft, step, inverse(perm)) else None
    elif kind in ("Slice", "Squeeze", "Unsqueeze", *_REDUCING):
        return _rename_axes(draft, step, perm)
    return perm


def _set_ints(draft: Draft, step: Step, name: str, index: int, values: Sequence[int]) -> None:
    if name in step.op.attrs:
        draft.set_attrs(step, **{name: tuple(values)})
    else:
        draft.set_input(step, index, draft.vector(step.y, name, values))


def _reorder_by_axis(draft: Draft, step: Step, perm: Perm) -> bool:
    """For an input with one or two values for each axis."""
    is_resize = step.kind == "Resize"
    index = len(step.inputs) - 1 if is_resize else 1
    given, values = step.input(index), draft.ints(step, "pads", index)
    if not values or len(values) % len(perm) or (is_resize and step.y.dtype.bits != 8):
        return False
    rows = (values[start : start + len(perm)] for start in range(0, len(values), len(perm)))
    moved = tuple(value for row in rows for value in _taken(row, perm))
    if given:
        draft.set_input(
            step, index, draft.weight(given, "transposed", given.type.with_values(moved))
        )
    else:
        draft.set_attrs(step, pads=moved)
    return True


def _rename_axes(draft: Draft, step: Step, perm: Perm) -> Perm | None:
    index = 3 if step.kind == "Slice" else 1
    given = draft.ints(step, "axes", index)
    if not given:
        return None
    if step.kind == "Unsqueeze":
        rank = len(perm) + len(given)
        old = [axis for axis in range(rank) if axis not in given and axis - rank not in given]
        moved = dict(zip(old, _taken(old, perm)))
        return tuple(moved.get(axis, axis) for axis in range(rank))
    axes = _taken(perm, given)
    _set_ints(draft, step, "axes", index, axes)
    if step.kind == "Slice" or (step.kind in _REDUCING and step.op.attrs.get("keepdims", 1)):
        return perm
    left = [axis for axis in perm if axis not in axes]
    return tuple(map(sorted(left).index, left))


def _take_in(draft: Draft, step: Step, turn: Step, perm: Perm) -> bool:
    if step.kind == "Shape":
        _shape_of_source(draft, step, turn.x, perm)
    else:
        second = (
            step.op.attrs.get("perm") if step.kind == "Transpose" else _as_transpose(draft, step)
        )
        if not second or len(second) != len(perm):
            return False
        _join(draft, step, turn.x, _taken(perm, second))
    draft.prune(turn.y)
    return True


def _join(draft: Draft, step: Step, x: Tensor, perm: Perm) -> None:
    maker = draft.makers.get(x)
    if perm != tuple(range(len(perm))):
        if step.kind == "Transpose":
            draft.set_attrs(step, perm=perm)
            draft.set_inputs(step, [x])
        else:
            draft.fuse([step], draft.op("Transpose", perm=perm), [x])
    elif step.y not in draft.outputs:
        draft.bypass(step, x)
    elif maker and x not in draft.outputs:
        draft.remove(step)
        draft.set_output(maker, maker.outputs.index(x), step.y)
        draft.redirect(x, step.y)
    else:
        draft.fuse([step], draft.op("Identity"), [x])


def _as_transpose(draft: Draft, step: Step) -> Perm | None:
    """A Reshape that only moves axes of size 1 is a transpose."""
    old, new = draft.shape(step.x) or (), draft.shape(step.y) or ()
    if not is_fixed(old + new) or step.input(1) not in draft.constants or len(old) != len(new):
        return None
    if [size for size in old if size != 1] != [size for size in new if size != 1]:
        return None
    ones, others = (
        [a for a, size in enumerate(old) if (size == 1) == one] for one in (True, False)
    )
    return tuple((ones if size == 1 else others).pop(0) for size in new)


def _shape_of_source(draft: Draft, step: Step, x: Tensor, perm: Perm) -> None:
    picked, result = perm[step.op.attrs.get("start") : step.op.attrs.get("end")], step.y
    sizes = TensorType.vector(x.type.known_shape or [None] * len(perm))
    step.op = draft.op("Shape")
    draft.set_inputs(step, [x])
    draft.set_output(step, 0, draft.tensor(x, "shape", sizes))
    draft.add(draft.op("Gather", axis=0), [step.y, draft.vector(result, "axes", picked)], result)
