"""Matrix products that take in the bias, scale, transpose or activation beside them."""

import math
from collections.abc import Sequence

from liverange.ir.dtypes import FLOAT32, FLOAT64
from liverange.ir.passes import match, on, operand_orders
from liverange.ir.rewriter import MutableNode
from liverange.ir.symbolic.dims import product
from liverange.ir.tensors import Tensor
from liverange.runtimes.onnxruntime.graph import OrtGraph
from liverange.runtimes.onnxruntime.known_shapes import Known, is_fixed
from liverange.runtimes.onnxruntime.rewrites.reshapes import fixed_sizes
from liverange.runtimes.onnxruntime.rewrites.transposes import permutation

_GEMM_ACTIVATIONS = (
    *("Elu", "HardSigmoid", "LeakyRelu", "Relu", "Selu", "Sigmoid", "Softplus", "Softsign"),
    *("Tanh", "ThresholdedRelu"),
)


@on("MatMul")
def fuse_bias_outside_attention(graph: OrtGraph, node: MutableNode) -> None:
    """At first the projections of attention are left alone, in case they can all be fused."""
    add = graph.only_consumer(node.y, "Add")
    if add and (graph.rank(node.x) == 2 or not _is_in_attention(graph, node, add)):
        fuse_bias.apply(graph, node)


def _is_in_attention(graph: OrtGraph, node: MutableNode, add: MutableNode) -> bool:
    """It reads a norm that feeds three products and a sum, or it gives that sum's other side."""
    residual = graph.only_consumer(add.y, "Add")
    sources = [node.x, residual.other_input(add.y)] if residual else [node.x]
    for source in sources:
        consumers = [consumer for consumer in graph.consumers[source] if consumer.kind != "Shape"]
        kinds = sorted(consumer.kind for consumer in consumers)
        if graph.producer(source, "LayerNormalization") and kinds == ["Add", *["MatMul"] * 3]:
            (total,) = (consumer for consumer in consumers if consumer.kind == "Add")
            if graph.producer(total.other_input(source), "Add"):
                return True
    return False


@on("MatMul")
def fuse_bias(graph: OrtGraph, node: MutableNode) -> None:
    """A Gemm takes matrices. More axes are flattened for it, but only if their sizes are fixed."""
    add, (x, weight) = graph.only_consumer(node.y, "Add"), node.reads
    left, right = graph.shape(x), graph.shape(weight)
    if not add or not left or not right or len(right) != 2 or x.dtype.kind != "float":
        return
    bias, rows, width = add.other_input(node.y), left[0], right[1]
    matrices: list[Known] = [(1, width)] if len(left) == 2 else []
    if matrices and rows:
        matrices += [(rows, width), (rows, 1)]
    if x.dtype == FLOAT64 or width is None or graph.shape(bias) not in [(width,), *matrices]:
        return
    if len(left) == 2:
        graph.fuse([node, add], graph.op("Gemm"), [x, weight, bias])
    elif is_fixed(left) and is_fixed(right) and add.y.type.known_shape and x.type.known_shape:
        *outer, inner = fixed_sizes(graph, x)
        flat_x, flat_y = (_as_matrix(graph, tensor) for tensor in (x, add.y))
        shape = graph.vector(flat_x, "shape", [math.prod(outer), inner])
        graph.add(graph.op("Reshape"), [x, shape], flat_x)
        shape = graph.vector(add.y, "shape", [*outer, *fixed_sizes(graph, weight)[1:]])
        graph.add(graph.op("Reshape"), [flat_y, shape], add.y)
        graph.fuse([node, add], graph.op("Gemm"), [flat_x, weight, bias], [flat_y])


def _as_matrix(graph: OrtGraph, tensor: Tensor) -> Tensor:
    shape = (product(tensor.shape[:-1]), tensor.shape[-1])
    return graph.tensor(tensor, "as a matrix", tensor.type.like(shape))


@on("Gemm")
def fuse_transposes_of_gemm(graph: OrtGraph, node: MutableNode) -> None:
    inputs, attrs = list(node.inputs), dict(node.op.attrs)
    for index, flag in enumerate(("transA", "transB")):
        transpose = graph.producer(inputs[index], "Transpose")
        consumers = graph.consumers[transpose.y] if transpose else ()
        is_turn = (
            transpose
            and permutation(graph, transpose) == (1, 0)
            and transpose.y not in graph.outputs
        )
        if transpose and is_turn and all(consumer.kind == "Gemm" for consumer in consumers):
            inputs[index], attrs[flag] = transpose.x, 1 - attrs.get(flag, 0)
    if inputs != node.inputs:
        graph.fuse([node], graph.op("Gemm", **attrs), inputs)
        graph.prune(*node.reads[:2])


@on("Gemm")
def fuse_activation_of_gemm(graph: OrtGraph, node: MutableNode) -> None:
    activation = graph.only_consumer(node.y, *_GEMM_ACTIVATIONS)
    if activation and node.y.dtype == FLOAT32:
        op = graph.op("ms.FusedGemm", **node.op.attrs, activation=activation.kind)
        graph.fuse([node, activation], op, node.inputs)


@on("MatMul", "ms.FusedMatMul")
def fuse_transposes(graph: OrtGraph, node: MutableNode) -> None:
    if node.x.dtype.kind != "float" or node.inputs[0] is node.inputs[1]:
        return
    inputs, attrs = node.reads, dict(node.op.attrs)
    same_rank = graph.rank(inputs[0]) is not None and len(set(map(graph.rank, inputs))) == 1
    for index, side in enumerate("AB"):
        transpose = graph.producer(inputs[index], "Transpose")
        flags = _as_flags(permutation(graph, transpose) or ()) if transpose else None
        if (
            not transpose
            or not flags
            or transpose.y in graph.outputs
            or attrs.get(f"transBatch{side}")
        ):
            continue
        if same_rank or not flags[1]:
            inputs[index] = transpose.x
            attrs[f"trans{side}"] = attrs.get(f"trans{side}", 0) ^ flags[0]
            attrs[f"transBatch{side}"] = int(flags[1])
    if inputs != node.reads:
        graph.fuse([node], graph.op("ms.FusedMatMul", **attrs), inputs)
        graph.prune(*node.reads)


def _as_flags(perm: Sequence[int]) -> tuple[bool, bool] | None:
    """Whether it swaps the last two axes, and whether it first moves axis 0 behind the batch."""
    axes = list(range(len(perm)))
    for moves, order in enumerate([axes, [*axes[1:-1], 0, len(axes) - 1]][: len(axes) - 1]):
        for swaps, order_after in enumerate([order, [*order[:-2], order[-1], order[-2]]]):
            if list(perm) == order_after:
                return bool(swaps), bool(moves)
    return None


@on("MatMul", "ms.FusedMatMul")
def fuse_scales(graph: OrtGraph, node: MutableNode) -> None:
    if node.x.dtype not in (FLOAT32, FLOAT64):
        return
    inputs, alpha, nodes = node.reads, node.op.attrs.get("alpha", 1.0), [node]
    for index, tensor in enumerate(node.reads):
        scaled = _scaled(graph, graph.producer(tensor, "Mul", "Div"))
        if scaled and graph.rank(scaled[0]):
            inputs[index], alpha = scaled[0], alpha * scaled[1]
    follower = graph.only_consumer(node.y, "Mul", "Div")
    if follower and (scaled := _scaled(graph, follower)):
        nodes, alpha = [node, follower], alpha * scaled[1]
    if len(nodes) > 1 or inputs != node.reads:
        graph.fuse(nodes, graph.op("ms.FusedMatMul", **node.op.attrs | {"alpha": alpha}), inputs)
        graph.prune(*node.reads)


def _scaled(graph: OrtGraph, node: MutableNode | None) -> tuple[Tensor, float] | None:
    """What a node multiplies by a constant number, and that number."""
    if node is None:
        return None
    for x, constant in operand_orders(node):
        value = graph.scalar(constant)
        if value is not None and constant.type.rank <= (graph.rank(x) or 0):
            return x, value if node.kind == "Mul" else 1 / value if value else math.inf
    return None


@on("ms.MatMulNBits")
def fuse_bias_of_packed(graph: OrtGraph, node: MutableNode) -> None:
    add = graph.only_consumer(node.y, "Add")
    if add and not node.input(5) and graph.shape(add.other_input(node.y)) == (node.op.attrs["N"],):
        graph.set_input(node, 5, add.other_input(node.y))
        graph.absorb(node, add)


@on("Mul")
def fuse_integer_product(graph: OrtGraph, node: MutableNode) -> None:
    """A MatMulInteger with the cast, the scales and the bias that bring its result to floats."""
    pattern = ("Mul", ("Cast", ("MatMulInteger",)), ("Mul", "a", "b"))
    found = match(graph, node, pattern) if graph.kinds["MatMulInteger"] else None
    if found is None or node.y.dtype != FLOAT32:
        return
    nodes, integer = found.nodes, found.nodes[0]
    scales = [found.tensors["a"], found.tensors["b"]]
    inputs = [*integer.reads[:2], *scales, integer.input(2), integer.input(3)]
    add = graph.only_consumer(node.y, "Add")
    if add and (bias := add.other_input(node.y)) in graph.constants:
        *outer, width = fixed_sizes(graph, bias) or [1]
        if width > 1 and set(outer) <= {1}:
            nodes, inputs = [*nodes, add], [*inputs, bias]
    graph.fuse(nodes, graph.op("ms.MatMulIntegerToFloat"), inputs)


@on("ms.MatMulIntegerToFloat")
def fuse_dynamic_quantisation(graph: OrtGraph, node: MutableNode) -> None:
    source = graph.producer(node.x, "DynamicQuantizeLinear")
    is_own = source and source.outputs == [node.x, node.input(2), node.input(4)]
    if source and is_own and all(graph.uses(tensor) == 1 for tensor in source.writes):
        inputs = [source.x, *map(node.input, (1, 3, 5, 6))]
        graph.fuse([node, source], graph.op("ms.DynamicQuantizeMatMul"), inputs, node.outputs)
