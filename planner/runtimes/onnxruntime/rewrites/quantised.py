"""Statically quantised graphs: a node between DequantizeLinear and QuantizeLinear works on bytes.

`Quantize(Conv(Dequantize(x), Dequantize(w)))` becomes one QLinearConv. A node that has no such form
keeps its floats, and so does one whose bytes are signed where the kernels want them unsigned.
"""

from collections.abc import Sequence

from liverange.ir.dtypes import INT8, UINT8
from liverange.ir.tensors import Tensor
from liverange.runtimes.onnxruntime.draft import Draft, Step
from liverange.runtimes.onnxruntime.rewrites import transposes
from liverange.runtimes.onnxruntime.rewrites.reshapes import fixed_sizes
from liverange.runtimes.onnxruntime.rewrites.rules import on, sweep

Q, DQ = "QuantizeLinear", "DequantizeLinear"
_CARRYING = ("MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice")
_MOVING = (*_CARRYING, "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "Tile")
_SELECTING = (*_MOVING, "ReduceMax", "ReduceMin", "Resize", "Split")
"""Their results are among their inputs, so they need no scale."""
_UNARY = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
_DEFAULT_ACCURACY_LEVEL = 4


@on(DQ)
def give_each_reader_its_own(draft: Draft, step: Step) -> None:
    readers = [reader for reader in draft.readers[step.y] if not reader.node.bodies]
    for reader in sorted(readers, key=lambda reader: reader.number)[step.y not in draft.outputs :]:
        copy = draft.tensor(step.y, "again", step.y.type, draft.shape(step.y))
        draft.add(step.op, step.inputs, copy)
        draft.set_input(reader, reader.inputs.index(step.y), copy)


def _has_one_scale(draft: Draft, step: Step) -> bool:
    return all(t in draft.constants and t.type.size == 1 for t in step.reads[1:])


def _insert_pair(draft: Draft, like: Step, source: Tensor, result: Tensor) -> None:
    dtype = like.y.dtype if like.kind == Q else like.x.dtype
    quantised = draft.tensor(source, "quantised", source.type.like(dtype=dtype))
    draft.add(draft.op(Q), [source, *like.inputs[1:]], quantised)
    draft.add(draft.op(DQ), [quantised, *like.inputs[1:]], result)


@on(DQ)
def carry_forwards(draft: Draft, step: Step) -> None:
    """A node that only moves dequantised values gets a pair after it, and so can be fused."""
    mover = draft.only_reader(step.y, *_CARRYING)
    if not mover or mover.x is not step.y or step.x in draft.constants:
        return
    if _has_one_scale(draft, step) and all(r.kind != Q for r in draft.readers[mover.y]):
        result = mover.y
        draft.set_output(mover, 0, draft.tensor(result, "unrounded", result.type))
        _insert_pair(draft, step, mover.y, result)
        carry_forwards.apply(draft, draft.makers[result])


@on(Q)
def carry_backwards(draft: Draft, step: Step) -> None:
    mover = draft.maker(step.x, *_CARRYING)
    if not mover or draft.uses(mover.y) != 1 or draft.maker(mover.x, DQ):
        return
    if _has_one_scale(draft, step):
        rounded = draft.tensor(mover.x, "rounded", mover.x.type)
        _insert_pair(draft, step, mover.x, rounded)
        draft.set_input(mover, 0, rounded)
        carry_backwards.apply(draft, draft.makers[draft.makers[rounded].x])


@on("Relu")
def drop_relu_before_rounding(draft: Draft, step: Step) -> None:
    """Where zero is the least value, quantising clips already."""
    rounding = draft.only_reader(step.y, Q)
    if rounding and (draft.scalar(rounding.input(2)) or 0) == -128 * (rounding.y.dtype == INT8):
        draft.bypass(step, step.x)


@on(Q)
def make_unsigned(draft: Draft, step: Step) -> None:
    """Only bytes that one node reads. The others stay signed, and their nodes stay in floats."""
    reader, zero = draft.only_reader(step.y, DQ), step.input(2)
    if reader and zero and zero.dtype == INT8 and (value := draft.scalar(zero)) is not None:
        shifted = draft.weight(
            zero, "unsigned", zero.type.like(dtype=UINT8).with_values([value + 128])
        )
        draft.set_output(step, 0, draft.tensor(step.y, "unsigned", step.y.type.like(dtype=UINT8)))
        draft.set_input(step, 2, shifted)
        draft.set_inputs(reader, [step.y, reader.inputs[1], shifted])


@on(Q)
def drop_idle_pair(draft: Draft, step: Step) -> None:
    """A transpose that was pushed away leaves bytes that are dequantised and quantised again."""
    dq = draft.maker(step.x, DQ)
    if dq and draft.uses(dq.y) == 1 and dq.x.dtype == step.y.dtype and _same_scale(draft, dq, step):
        draft.bypass(step, dq.x)
        draft.prune(dq.y)


def push_transposes(draft: Draft) -> None:
    transposes.push_transposes(draft)
    if draft.kinds[DQ] and draft.kinds["Transpose"]:
        sweep(drop_idle_pair, _carry_over_transpose)(draft)


@on("Transpose")
def _carry_over_transpose(draft: Draft, step: Step) -> None:
    if (dq := draft.maker(step.x, DQ)) and len(draft.readers[step.y]) <= 1:
        carry_forwards.apply(draft, dq)


def _parts(step: Step) -> list[Tensor | None]:
    """The bytes, the scale and the zero point."""
    return [step.x, step.input(1), step.input(2)]


def _same_scale(draft: Draft, a: Step, b: Step) -> bool:
    given = [(a.input(index), b.input(index)) for index in (1, 2)]
    return all(x is y or (x and y and x.type == y.type and draft.values(x)) for x, y in given)


@on(*_SELECTING, *_UNARY, "Add", "Mul", "Concat", "Conv", "MatMul", "Gemm")
def work_on_bytes(draft: Draft, step: Step) -> None:
    if not draft.kinds[DQ]:
        return
    operands = step.reads[:1] if step.kind in _SELECTING else step.reads
    before = [
        dq for tensor in operands if (dq := draft.maker(tensor, DQ)) and draft.uses(tensor) == 1
    ]
    after = [q for tensor in step.writes if (q := draft.only_reader(tensor, Q))]
    dtypes = {*(dq.x.dtype for dq in before), *(q.y.dtype for q in after)}
    if len(before) < len(operands):
        if step.kind == "MatMul":
            _pack_weight(draft, step)
    elif step.kind in ("Conv", "MatMul", "Gemm"):
        _product(draft, step, before, after)
    elif len(after) == len(step.writes) and len(dtypes) == 1:
        _other(draft, step, before, after)


def _other(draft: Draft, step: Step, before: Sequence[Step], after: Sequence[Step]) -> None:
    steps, result = [step, *before, *after], _parts(after[0])[1:]
    given = [part for dq in before for part in _parts(dq)]
    if step.kind in _SELECTING:
        is_exact = step.op.attrs.get("mode", "nearest") == "nearest" or step.kind != "Resize"
        if is_exact and all(_same_scale(draft, before[0], q) for q in after):
            inputs, number = [before[0].x, *step.inputs[1:]], step.number
            new = draft.fuse(steps, step.op, inputs, [q.y for q in after])
            new.number = new.number if step.kind == "Split" else number
    elif before[0].x.dtype.bits == 8:
        inputs = [*result, *given] if step.kind == "Concat" else [*given, *result]
        draft.fuse(steps, draft.op(f"ms.QLinear{step.kind}", **step.op.attrs), inputs)


def _product(draft: Draft, step: Step, before: Sequence[Step], after: Sequence[Step]) -> None:
    x, weight, *bias = before
    if x.x.dtype != UINT8 and not (step.kind == "Gemm" and x.x.dtype == weight.x.dtype == INT8):
        return
    if weight.x.dtype.bits != 8 or any(q.y.dtype != x.x.dtype for q in after):
        return
    steps, given, biases = [step, *before, *after], _parts(x) + _parts(weight), [b.x for b in bias]
    result = _parts(after[0])[1:] if after else []
    if step.kind == "Gemm":
        inputs = [*given, biases[0] if biases else None, *result]
        draft.fuse(
            steps, draft.op("ms.QGemm", **step.op.attrs), inputs, (after or [step])[0].outputs
        )
    elif after:
        draft.fuse(
            steps, draft.op(f"QLinear{step.kind}", **step.op.attrs), [*given, *result, *biases]
        )
    elif step.kind == "MatMul":
        inputs = [given[index] for index in (0, 3, 1, 4, 2, 5)]
        draft.fuse(steps, draft.op("ms.MatMulIntegerToFloat"), inputs, step.outputs)


def _pack_weight(draft: Draft, step: Step) -> None:
    """A weight that is quantised in blocks is multiplied as it is."""
    dq = draft.maker(step.input(1), DQ)
    if not dq or draft.uses(dq.y) != 1 or any(t not in draft.constants for t in dq.reads):
        return
    sizes, block = fixed_sizes(draft, dq.x), dq.op.attrs.get("block_size", 0)
    is_by_rows = dq.op.attrs.get("axis", 1) == 0 and block >= 16 and block.bit_count() == 1
    if len(sizes) == 2 and is_by_rows and dq.x.dtype.bits <= 8 and dq.x.dtype.is_integer:
        attrs = {"K": sizes[0], "N": sizes[1], "bits": dq.x.dtype.bits, "block_size": block}
        op = draft.op("ms.MatMulNBits", **attrs, accuracy_level=_DEFAULT_ACCURACY_LEVEL)
        weights = [draft.weight(t, "packed", t.type.like(), [t, t]) for t in dq.reads]
        draft.fuse([step, dq], op, [step.x, *weights], step.outputs)


def use_channels_last(draft: Draft) -> None:
    """Each QLinearConv is put between two transposes, most of which then cancel."""
    convolutions = [step for step in draft.order() if step.kind == "QLinearConv"]
    for step in convolutions:
        if (rank := draft.rank(step.x)) and step.y.type.known_shape:
            first = transposes.channels_first(rank)
            transposes.transpose_input(draft, step, 0, transposes.inverse(first))
            transposes.transpose_outputs(draft, step, first)
            draft.fuse(
                [step], draft.op("ms.QLinearConv", **step.op.attrs, channels_last=1), step.inputs
            )
    if convolutions:
        push_transposes(draft)
