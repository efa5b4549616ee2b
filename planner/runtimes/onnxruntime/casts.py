"""A float16 graph as ONNX Runtime runs it on an x86-64 CPU: mostly in float32, with casts.

The rules are those of its InsertCastTransformer. A node with no float16 kernel runs in float32,
and so does a lone node between two such. A cast stands wherever the two kinds meet.
"""

from liverange.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from liverange.ir.ops.elementwise import Cast
from liverange.ir.tensors import Tensor
from liverange.runtimes.onnxruntime.draft import Draft, Step

# What onnxruntime 1.32 registers for float16, in ONNX's domain and in com.microsoft, and the
# operators that take a tensor of any type.
_KERNEL_NAMES = {
    "": """Attention BitCast Cast CastLike Celu Clip Compress Concat ConstantOfShape
        DequantizeLinear Dropout DynamicSlice Expand Flatten Gather GatherElements GatherND
        Identity If IsInf IsNaN LayerNormalization Loop Max MemcpyFromHost MemcpyToHost Min Mod
        Optional OptionalGetElement OptionalHasElement QuantizeLinear RMSNormalization
        RandomNormalLike RandomUniformLike Reshape ReverseSequence RotaryEmbedding Round Scan
        Scatter ScatterElements ScatterND SequenceAt SequenceConstruct SequenceInsert Shape Shrink
        Sign SimplifiedLayerNormalization Slice Split SplitToSequence Squeeze TensorScatter
        Transpose Unsqueeze""",
    "com.microsoft": """BranchwiseRMSNorm EngramGate ExpandDims GatedAdd GatedDeltaNet
        GatedRMSNorm GatherBlockQuantized GatherND GatherPacked GroupQueryAttention
        HyperConnectionPostMix HyperConnectionPreMix Inverse LinearAttentionGate MRotaryEmbedding
        MatMulNBits MoEGroupRouter QMoE RotaryEmbedding ScaledSiLU SkipLayerNormalization
        SkipSimplifiedLayerNormalization SparseAttention UnfoldTensor VarlenCausalConvWithState""",
}
HALF_KERNELS = {domain: frozenset(names.split()) for domain, names in _KERNEL_NAMES.items()}


class AddedCast(Cast):
    """A cast that is not in the model."""

    name = "Cast"


def _is_half(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.dtype == FLOAT16 and tensor.type.members is None


def _takers(draft: Draft) -> list[Step]:
    return [step for step in draft.steps if not step.node.bodies and any(map(_is_half, step.reads))]


def without_kernel(draft: Draft) -> set[Step]:
    return {
        step
        for step in _takers(draft)
        if step.op.domain in HALF_KERNELS and step.op.name not in HALF_KERNELS[step.op.domain]
    }


def _widened_steps(draft: Draft) -> set[Step]:
    widened = without_kernel(draft)
    for step in _takers(draft):
        makers = {t: draft.makers[t] for t in step.reads if t in draft.makers}
        makers = {t: maker for t, maker in makers.items() if maker.kind != "Constant"}
        neighbours = [maker for tensor, maker in makers.items() if _is_half(tensor)]
        neighbours += [r for tensor in filter(_is_half, step.writes) for r in draft.readers[tensor]]
        stays_inside = step.kind != "Cast" and draft.outputs.isdisjoint(step.writes)
        if makers and stays_inside and widened.issuperset(neighbours):
            widened.add(step)
    return widened


def widen(draft: Draft) -> None:
    """A tensor keeps its name where it is made, and each copy has its dtype added to that."""
    widened, wide = _widened_steps(draft), dict[Tensor | None, Tensor]()
    draft.without_kernel.clear()
    for step in [step for step in draft.order() if step in widened]:
        for tensor in filter(_is_half, step.reads):
            if tensor not in wide:
                kind = tensor.type.like(dtype=FLOAT32).with_values(tensor.type.value)
                copy = draft.tensor(tensor, f"as {FLOAT32}", kind)
                wide[tensor] = draft.add(AddedCast(to=FLOAT32), [tensor], copy).y
        draft.set_inputs(step, [wide.get(tensor, tensor) for tensor in step.inputs])
        for tensor in filter(_is_half, step.writes):
            index = step.outputs.index(tensor)
            copy = draft.tensor(tensor, f"as {FLOAT16}", tensor.type.like(dtype=FLOAT32))
            draft.names |= {copy: tensor.name, tensor: copy.name}
            draft.set_output(step, index, copy)
            draft.add(AddedCast(to=FLOAT16), [copy], tensor, name=copy.name)


def join_casts(draft: Draft) -> None:
    """A cast of a cast reads the source itself, unless the model rounds on purpose."""
    for step in [step for step in draft.steps if step.kind == "Cast"]:
        if step not in draft.steps:
            continue
        casts = [reader for reader in draft.readers[step.y] if reader.kind == "Cast"]
        loses = _loses(step.x.dtype, step.y.dtype, step)
        if loses and any(_loses(cast.y.dtype, cast.x.dtype, cast) for cast in casts):
            continue
        for cast in casts:
            if cast.y.dtype == step.x.dtype:
                draft.bypass(cast, step.x)
        left = draft.readers[step.y]
        if casts and all(
            r.kind == "Cast" and not (loses and r.y.dtype.kind == "bool") for r in left
        ):
            draft.bypass(step, step.x)


def _loses(source: DType, to: DType, step: Step) -> bool:
    if {source, to} == {FLOAT16, BFLOAT16}:
        return True
    if source.kind == to.kind or source.kind == "bool":
        return source.bits > to.bits and not isinstance(step.op, AddedCast)
    widens = (source.kind, to.kind) in (("uint", "int"), ("uint", "float"), ("int", "float"))
    return not widens or to.bits <= source.bits


def widen_weights(draft: Draft) -> None:
    """A weight that one node reads in float32 is stored so. Others are cast in every run."""
    for step in draft.order():
        is_of_weight = isinstance(step.op, AddedCast) and step.x in draft.constants
        if is_of_weight and draft.uses(step.y) == 1:
            draft.remove(step)
            draft.make_constant(step.y, [step.x], [step.x])
