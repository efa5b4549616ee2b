"""Matrix products that take in the bias, scale, transpose or activation beside them."""

import math
from collections.abc import Sequence

from liverange.ir.dtypes import FLOAT32, FLOAT64
from liverange.ir.symbolic.dims import product
from liverange.ir.tensors import Tensor
from liverange.runtimes.onnxruntime.draft import Draft, Step
from liverange.runtimes.onnxruntime.known_shapes import is_fixed
from liverange.runtimes.onnxruntime.rewrites.reshapes import fixed_sizes
from liverange.runtimes.onnxruntime.rewrites.rules import match, on
from liverange.runtimes.onnxruntime.rewrites.transposes import permutation

_GEMM_ACTIVATIONS = (
    *("Elu", "HardSigmoid", "LeakyRelu", "Relu", "Selu", "Sigmoid", "Softplus", "Softsign"),
    *("Tanh", "ThresholdedRelu"),
)


@on("MatMul")
def fuse_bias_outside_attention(draft: Draft, step: Step) -> None:
    """At first the projections of attention are left alone, in case they can all be fused."""
    add = draft.only_reader(step.y, "Add")
    if add and (draft.rank(step.x) == 2 or not _is_in_attention(draft, step, add)):
        fuse_bias.apply(draft, step)


def _is_in_attention(draft: Draft, step: Step, add: Step) -> bool:
    """It reads a norm that feeds three products and a sum, or it gives that sum's other side."""
    residual = draft.only_reader(add.y, "Add")
    sources = [step.x, residual.besides(add.y)] if residual else [step.x]
    for source in sources:
        readers = [reader for reader in draft.readers[source] if reader.kind != "Shape"]
        kinds = sorted(reader.kind for reader in readers)
        if draft.maker(source, "LayerNormalization") and kinds == ["Add", *["MatMul"] * 3]:
            (total,) = (reader for reader in readers if reader.kind == "Add")
            if draft.maker(total.besides(source), "Add"):
                return True
    return False


@on("MatMul")
def fuse_bias(draft: Draft, step: Step) -> None:
    """A Gemm takes matrices. More axes are flattened for it, but only if their sizes are fixed."""
    add, (x, weight) = draft.only_reader(step.y, "Add"), step.reads
    left, right = draft.shape(x), draft.shape(weight)
    if not add or not left or not right or len(right) != 2 or x.dtype.kind != "float":
        return
    bias, rows, width = add.besides(step.y), left[0], right[1]
    matrices = (
        [(1, width), (rows, width), (rows, 1)]
        if len(left) == 2 and rows
        else [(1, width)] * (len(left) == 2)
    )
    if x.dtype == FLOAT64 or width is None or draft.shape(bias) not in [(width,), *matrices]:
        return
    if len(left) == 2:
        draft.fuse([step, add], draft.op("Gemm"), [x, weight, bias])
    elif is_fixed(left) and is_fixed(right) and add.y.type.known_shape and x.type.known_shape:
        *outer, inner = fixed_sizes(draft, x)
        flat_x, flat_y = (_as_matrix(draft, tensor) for tensor in (x, add.y))
        shape = draft.vector(flat_x, "shape", [math.prod(outer), inner])
        draft.add(draft.op("Reshape"), [x, shape], flat_x)
        shape = draft.vector(add.y, "shape", [*outer, *fixed_sizes(draft, weight)[1:]])
        draft.add(draft.op("Reshape"), [flat_y, shape], add.y)
        draft.fuse([step, add], draft.op("Gemm"), [flat_x, weight, bias], [flat_y])


def _as_matrix(draft: Draft, tensor: Tensor) -> Tensor:
    shape = (product(tensor.shape[:-1]), tensor.shape[-1])
    return draft.tensor(tensor, "as a matrix", tensor.type.like(shape))


@on("Gemm")
def fuse_transposes_of_gemm(draft: Draft, step: Step) -> None:
    inputs, attrs = list(step.inputs), dict(step.op.attrs)
    for index, flag in enumerate(("transA", "transB")):
        turn = draft.maker(inputs[index], "Transpose")
        readers = draft.readers[turn.y] if turn else ()
        is_turn = turn and permutation(draft, turn) == (1, 0) and turn.y not in draft.outputs
        if turn and is_turn and all(reader.kind == "Gemm" for reader in readers):
            inputs[index], attrs[flag] = turn.x, 1 - attrs.get(flag, 0)
    if inputs != step.inputs:
        draft.fuse([step], draft.op("Gemm", **attrs), inputs)
        draft.prune(*step.reads[:2])


@on("Gemm")
def fuse_activation_of_gemm(draft: Draft, step: Step) -> None:
    activation = draft.only_reader(step.y, *_GEMM_ACTIVATIONS)
    if activation and step.y.dtype == FLOAT32:
        op = draft.op("ms.FusedGemm", **step.op.attrs, activation=activation.kind)
        draft.fuse([step, activation], op, step.inputs)


@on("MatMul", "ms.FusedMatMul")
def fuse_transposes(draft: Draft, step: Step) -> None:
    if step.x.dtype.kind != "float" or step.inputs[0] is step.inputs[1]:
        return
    inputs, attrs = step.reads, dict(step.op.attrs)
    same_rank = draft.rank(inputs[0]) is not None and len(set(map(draft.rank, inputs))) == 1
    for index, side in enumerate("AB"):
        turn = draft.maker(inputs[index], "Transpose")
        flags = _as_flags(permutation(draft, turn) or ()) if turn else None
        if not turn or not flags or turn.y in draft.outputs or attrs.get(f"transBatch{side}"):
            continue
        if same_rank or not flags[1]:
            inputs[index] = turn.x
            attrs[f"trans{side}"] = attrs.get(f"trans{side}", 0) ^ flags[0]
            attrs[f"transBatch{side}"] = int(flags[1])
    if inputs != step.reads:
        draft.fuse([step], draft.op("ms.FusedMatMul", **attrs), inputs)
        draft.prune(*step.reads)


def _as_flags(perm: Sequence[int]) -> tuple[bool, bool] | None:
    """Whether it swaps the last two axes, and whether it first moves axis 0 behind the batch."""
    axes = list(range(len(perm)))
    for moves, order in enumerate([axes, [*axes[1:-1], 0, len(axes) - 1]][: len(axes) - 1]):
        for swaps, turned in enumerate([order, [*order[:-2], order[-1], order[-2]]]):
            if list(perm) == turned:
                return bool(swaps), bool(moves)
    return None


@on("MatMul", "ms.FusedMatMul")
def fuse_scales(draft: Draft, step: Step) -> None:
    if step.x.dtype not in (FLOAT32, FLOAT64):
        return
    inputs, alpha, steps = step.reads, step.op.attrs.get("alpha", 1.0), [step]
    for index, tensor in enumerate(step.reads):
        scaled = _scaled(draft, draft.maker(tensor, "Mul", "Div"))
        if scaled and draft.rank(scaled[0]):
            inputs[index], alpha = scaled[0], alpha * scaled[1]
    follower = draft.only_reader(step.y, "Mul", "Div")
    if follower and (scaled := _scaled(draft, follower)):
        steps, alpha = [step, follower], alpha * scaled[1]
    if len(steps) > 1 or inputs != step.reads:
        draft.fuse(steps, draft.op("ms.FusedMatMul", **step.op.attrs | {"alpha": alpha}), inputs)
        draft.prune(*step.reads)


def _scaled(draft: Draft, step: Step | None) -> tuple[Tensor, float] | None:
    """What a step multiplies by a constant number, and that number."""
    if step is None:
        return None
    for x, constant in (step.reads, step.reads[::-1])[: 1 + (step.kind == "Mul")]:
        value = draft.scalar(constant)
        if value is not None and constant.type.rank <= (draft.rank(x) or 0):
            return x, value if step.kind == "Mul" else 1 / value if value else math.inf
    return None


@on("ms.MatMulNBits")
def fuse_bias_of_packed(draft: Draft, step: Step) -> None:
    add = draft.only_reader(step.y, "Add")
    if add and not step.input(5) and draft.shape(add.besides(step.y)) == (step.op.attrs["N"],):
        draft.set_input(step, 5, add.besides(step.y))
        draft.absorb(step, add)


@on("Mul")
def fuse_integer_product(draft: Draft, step: Step) -> None:
    """A MatMulInteger with the cast, the scales and the bias that bring its result to floats."""
    pattern = ("Mul", ("Cast", ("MatMulInteger",)), ("Mul", "a", "b"))
    found = match(draft, step, pattern) if draft.kinds["MatMulInteger"] else None
    if found is None or step.y.dtype != FLOAT32:
        return
    steps, integer = found.steps, found.steps[0]
    scales = [found.tensors["a"], found.tensors["b"]]
    inputs = [*integer.reads[:2], *scales, integer.input(2), integer.input(3)]
    add = draft.only_reader(step.y, "Add")
    if add and (bias := add.besides(step.y)) in draft.constants:
        *outer, width = fixed_sizes(draft, bias) or [1]
        if width > 1 and set(outer) <= {1}:
            steps, inputs = [*steps, add], [*inputs, bias]
    draft.fuse(steps, draft.op("ms.MatMulIntegerToFloat"), inputs)


@on("ms.MatMulIntegerToFloat")
def fuse_dynamic_quantisation(draft: Draft, step: Step) -> None:
    source = draft.maker(step.x, "DynamicQuantizeLinear")
    is_own = source and source.outputs == [step.x, step.input(2), step.input(4)]
    if source and is_own and all(draft.uses(tensor) == 1 for tensor in source.writes):
        inputs = [source.x, *map(step.input, (1, 3, 5, 6))]
        draft.fuse([step, source], draft.op("ms.DynamicQuantizeMatMul"), inputs, step.outputs)
