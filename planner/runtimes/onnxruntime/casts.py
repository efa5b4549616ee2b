"""A float16 graph as ONNX Runtime runs it on an x86-64 CPU: mostly in float32, with casts.

The rules are those of its InsertCastTransformer. A node with no float16 kernel runs in float32,
and so does a lone node between two such. A cast stands wherever the two kinds meet.
"""

from liverange.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from liverange.ir.ops.elementwise import Cast
from liverange.ir.passes import graph_pass
from liverange.ir.rewriter import MutableNode
from liverange.ir.tensors import Tensor
from liverange.runtimes.onnxruntime.graph import ALL_HAVE_KERNELS, CONSTANTS_LIFTED, OrtGraph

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


def _half_consumers(graph: OrtGraph) -> list[MutableNode]:
    return [node for node in graph.nodes if not node.bodies and any(map(_is_half, node.reads))]


def without_kernel(graph: OrtGraph) -> set[MutableNode]:
    return {
        node
        for node in _half_consumers(graph)
        if node.op.domain in HALF_KERNELS and node.op.name not in HALF_KERNELS[node.op.domain]
    }


def _widened_nodes(graph: OrtGraph) -> set[MutableNode]:
    widened = without_kernel(graph)
    for node in _half_consumers(graph):
        producers = {t: graph.producers[t] for t in node.reads if t in graph.producers}
        producers = {
            t: producer for t, producer in producers.items() if producer.kind != "Constant"
        }
        neighbours = [producer for tensor, producer in producers.items() if _is_half(tensor)]
        neighbours += [
            r for tensor in filter(_is_half, node.writes) for r in graph.consumers[tensor]
        ]
        stays_inside = node.kind != "Cast" and graph.outputs.isdisjoint(node.writes)
        if producers and stays_inside and widened.issuperset(neighbours):
            widened.add(node)
    return widened


@graph_pass(ensures=[ALL_HAVE_KERNELS])
def widen(graph: OrtGraph) -> None:
    """A tensor keeps its name where it is made, and each copy has its dtype added to that."""
    widened, wide = _widened_nodes(graph), dict[Tensor | None, Tensor]()
    graph.without_kernel.clear()
    for node in [node for node in graph.order() if node in widened]:
        for tensor in filter(_is_half, node.reads):
            if tensor not in wide:
                kind = tensor.type.like(dtype=FLOAT32).with_values(tensor.type.value)
                copy = graph.tensor(tensor, f"as {FLOAT32}", kind)
                wide[tensor] = graph.add(AddedCast(to=FLOAT32), [tensor], copy).y
        graph.set_inputs(node, [wide.get(tensor, tensor) for tensor in node.inputs])
        for tensor in filter(_is_half, node.writes):
            index = node.outputs.index(tensor)
            copy = graph.tensor(tensor, f"as {FLOAT16}", tensor.type.like(dtype=FLOAT32))
            graph.names |= {copy: tensor.name, tensor: copy.name}
            graph.set_output(node, index, copy)
            graph.add(AddedCast(to=FLOAT16), [copy], tensor, name=copy.name)


@graph_pass(requires=[ALL_HAVE_KERNELS])
def join_casts(graph: OrtGraph) -> None:
    """A cast of a cast reads the source itself, unless the model rounds on purpose."""
    for node in [node for node in graph.nodes if node.kind == "Cast"]:
        if node not in graph.nodes:
            continue
        casts = [consumer for consumer in graph.consumers[node.y] if consumer.kind == "Cast"]
        loses = _loses(node.x.dtype, node.y.dtype, node)
        if loses and any(_loses(cast.y.dtype, cast.x.dtype, cast) for cast in casts):
            continue
        for cast in casts:
            if cast.y.dtype == node.x.dtype:
                graph.bypass(cast, node.x)
        left = graph.consumers[node.y]
        if casts and all(
            r.kind == "Cast" and not (loses and r.y.dtype.kind == "bool") for r in left
        ):
            graph.bypass(node, node.x)


def _loses(source: DType, to: DType, node: MutableNode) -> bool:
    if {source, to} == {FLOAT16, BFLOAT16}:
        return True
    if source.kind == to.kind or source.kind == "bool":
        return source.bits > to.bits and not isinstance(node.op, AddedCast)
    widens = (source.kind, to.kind) in (("uint", "int"), ("uint", "float"), ("int", "float"))
    return not widens or to.bits <= source.bits


@graph_pass(requires=[CONSTANTS_LIFTED, ALL_HAVE_KERNELS])
def widen_weights(graph: OrtGraph) -> None:
    """A weight that one node reads in float32 is stored so. Others are cast in every run."""
    for node in graph.order():
        is_of_weight = isinstance(node.op, AddedCast) and node.x in graph.constants
        if is_of_weight and graph.uses(node.y) == 1:
            graph.remove(node)
            graph.make_constant(node.y, [node.x], [node.x])
