"""A float16 graph as ONNX Runtime runs it on an x86-64 CPU: mostly in float32, with casts.

The rules are those of its InsertCastTransformer. A node with no float16 kernel runs in float32,
and so does a lone node between two such. A cast stands wherever the two kinds meet.
"""

from collections import defaultdict
from dataclasses import replace

from liverange.ir.dtypes import FLOAT16, FLOAT32, DType
from liverange.ir.graph import Graph, Node
from liverange.ir.ops.elementwise import Cast
from liverange.ir.tensors import Role, Tensor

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


def with_casts(graph: Graph) -> Graph:
    """The graph itself if every node has a kernel for its inputs."""
    if not any(kind.dtype == FLOAT16 for kind in graph.types):
        return graph
    widened = _widened_nodes(graph)
    return _Rewrite(graph, widened).result() if widened else graph


def _is_half(tensor: Tensor) -> bool:
    return tensor.dtype == FLOAT16 and tensor.type.members is None


def _widened_nodes(graph: Graph) -> set[Node]:
    readers: dict[Tensor, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for tensor in filter(_is_half, node.reads):
            readers[tensor].append(node)
    takers = [node for node in graph.nodes if not node.bodies and any(map(_is_half, node.reads))]
    widened = {
        node
        for node in takers
        if node.op.domain in HALF_KERNELS and node.op.name not in HALF_KERNELS[node.op.domain]
    }
    outputs = set(graph.outputs)
    for node in takers:
        makers = {t: graph.producers[t] for t in node.reads if t in graph.producers}
        makers = {t: maker for t, maker in makers.items() if maker.op.name != "Constant"}
        neighbours = [maker for tensor, maker in makers.items() if _is_half(tensor)]
        neighbours += [reader for tensor in node.writes for reader in readers.get(tensor, ())]
        stays_inside = node.op.name != "Cast" and outputs.isdisjoint(node.writes)
        if makers and stays_inside and widened.issuperset(neighbours):
            widened.add(node)
    return widened


class _Rewrite:
    """A tensor keeps its name where it is made, and each copy has its dtype added to that."""

    def __init__(self, graph: Graph, widened: set[Node]) -> None:
        self.graph, self.widened = graph, widened
        self.nodes: list[Node] = []
        self.wide: dict[Tensor, Tensor] = {}
        self.only_wide: set[Tensor] = set()
        self.narrow: dict[Tensor, Tensor] = {}

    def result(self) -> Graph:
        for node in self.graph.nodes:
            self._add(node)
        outputs = tuple(map(self._in_half, self.graph.outputs))
        return replace(self.graph, nodes=tuple(self.nodes), outputs=outputs)

    def _add(self, node: Node) -> None:
        if node in self.widened:
            inputs = tuple(tensor and self._in_single(tensor) for tensor in node.inputs)
            outputs = tuple(tensor and self._made_wide(tensor) for tensor in node.outputs)
            node = replace(node, inputs=inputs, outputs=outputs, overwrites=None)
        elif not self.only_wide.isdisjoint(node.reads):
            node = replace(node, inputs=tuple(t and self._in_half(t) for t in node.inputs))
        self.nodes.append(node)

    def _made_wide(self, tensor: Tensor) -> Tensor:
        if not _is_half(tensor):
            return tensor
        self.only_wide.add(tensor)
        kind = tensor.type.like(dtype=FLOAT32)
        self.wide[tensor] = replace(tensor, type=kind, role=Role.INTERMEDIATE)
        return self.wide[tensor]

    def _in_single(self, tensor: Tensor) -> Tensor:
        if _is_half(tensor) and tensor not in self.wide:
            self.wide[tensor] = self._cast(tensor, FLOAT32, Role.INTERMEDIATE)
        return self.wide.get(tensor, tensor)

    def _in_half(self, tensor: Tensor) -> Tensor:
        if tensor in self.only_wide and tensor not in self.narrow:
            self.narrow[tensor] = self._cast(self.wide[tensor], FLOAT16, self.graph.role(tensor))
        return self.narrow.get(tensor, tensor)

    def _cast(self, source: Tensor, to: DType, role: Role) -> Tensor:
        name = f"{source.name} as {to}"
        copy = Tensor(name, source.type.like(dtype=to), role, source.scope)
        self.nodes.append(Node(name, AddedCast(to=to), (source,), (copy,), source.scope))
        return copy
