"""What ONNX Runtime's CPU kernels allocate for themselves, one size for each request.

Each rule comes from tracing the allocations of that kernel alone.
"""

from functools import singledispatch

from liverange.ir.graph import Node
from liverange.ir.ops import attention
from liverange.ir.ops.base import Context, Op
from liverange.ir.ops.convolution import Conv, ConvInteger, ConvTranspose, QLinearConv
from liverange.ir.ops.einsum import Einsum
from liverange.ir.ops.elementwise import Elementwise, Where
from liverange.ir.ops.fused import Activation
from liverange.ir.ops.indexing import GatherND, ScatterElements, ScatterND
from liverange.ir.ops.norms import Norm
from liverange.ir.ops.products import Product, Projection
from liverange.ir.ops.recurrent import Recurrent
from liverange.ir.ops.reduce import Softmax
from liverange.ir.ops.selection import NonZero
from liverange.ir.symbolic.dims import Dim, maximum, minimum, product, select
from liverange.ir.tensors import Tensor
from liverange.runtimes.onnxruntime.graph import names

# These allocate their scratch and then their outputs. All others go the other way round.
_EARLY = ("Where", "Sum", "Mean", "Min", "Max", "Einsum", "DynamicQuantizeMatMul", "Loop", "Scan")
_FROM_THE_HEAP = ("GatherND", "ScatterND", "Scatter", "ScatterElements", "NonZero")
_NOT_TRACED = names("""DecoderAttention DynamicSparseAttention FlexAttention GatedDeltaNet
    LongformerAttention MoE PackedAttention PackedMultiHeadAttention PagedAttention QMoE
    QOrderedAttention QOrderedLongformerAttention SparseAttention SparsePagedAttention""")
_CONV_TILE = 65536


def is_unbounded(node: Node) -> bool:
    """Whether its kernel may hold much, and no rule says how much."""
    is_unknown = not node.op.has_rule or node.op.name in _NOT_TRACED
    return is_unknown and type(node.op).scratch is Op.scratch


def precedes_outputs(node: Node) -> bool:
    return node.op.name in _EARLY


def is_in_arena(node: Node) -> bool:
    return node.op.name not in _FROM_THE_HEAP


@singledispatch
def scratch(op: Op, node: Node) -> list[Dim]:
    return []


@scratch.register
def _attention(op: attention.Attention, node: Node) -> list[Dim]:
    """The scores, and a mask of floats unless it is given one that it need not change."""
    if op.domain:
        return []
    query, key, _ = op.node_parts(node)
    mask = node.inputs[3] if len(node.inputs) > 3 else None
    counts = [product(query[:3]) * key.length]
    if op.attrs.get("is_causal") or (mask and mask.dtype.kind == "bool"):
        counts.append(mask.type.size if mask else query.length * key.length)
    return list(map(node.reads[0].dtype.nbytes, counts))


def _unfused(query: attention.Heads, keys: Dim, value_size: Dim, masked: bool) -> list[Dim]:
    """Attention without tiles holds a full mask, the scores, and the result head by head."""
    per_query = (keys * masked, query.heads * keys, query.heads * value_size)
    return [4 * query.batch * query.length * count for count in per_query]


@scratch.register
def _multi_head(op: attention.MultiHeadAttention, node: Node) -> list[Dim]:
    """Its inputs head by head, and all the scores unless it can work on them in tiles."""
    if op.name != "MultiHeadAttention":
        return []
    query, key, value = op.node_parts(node)
    copies = [4 * x.type.size for x in node.inputs[:3] if x and x.type.rank != 4]
    causal = bool(op.attrs.get("unidirectional"))
    is_plain = not (causal or any(node.inputs[4:]) or any(node.outputs[1:]))
    if is_plain and len(copies) == 3 and query.size == value.size:
        # A bias is added to one input after another, each time into a further copy.
        return [*copies, copies[-1]] if any(node.inputs[3:4]) else copies
    return copies + _unfused(query, key.length, value.size, causal)


@scratch.register
def _group_query(op: attention.GroupQueryAttention, node: Node) -> list[Dim]:
    """Its inputs head by head and rotated, and all the scores unless it can work in tiles."""
    x, result = node.reads[0], node.writes[0].type
    sizes = [tensor.type.nbytes or 0 for tensor in node.inputs[:3] if tensor]
    if op.attrs.get("do_rotary"):
        sizes += sizes[:2]
    is_half = x.dtype.bits == 16
    reshapes_scores = op.attrs.get("softcap") or op.attrs.get("smooth_softmax", 0) > 0
    if is_half or reshapes_scores or any(node.inputs[11:12]) or any(node.outputs[3:]):
        cache = node.outputs[1] if len(node.outputs) > 1 else None
        length = cache.shape[2] if cache else x.shape[1]
        sizes += (
            4 * product(x.shape[:2]) * op.attrs["num_heads"] * length,
            4 * result.size if is_half else 0,
        )
    return sizes


@scratch.register
def _projected(op: attention.ProjectedAttention, node: Node) -> list[Dim]:
    """The three projections, and what attention holds without tiles."""
    (batch, length, _), weights, *past = op.operand_shapes(node)
    heads, total = op.attrs["num_heads"], length + (past[0][3] if past else 0)
    mask = node.inputs[3] if op.name == "Attention" and len(node.inputs) > 3 else None
    masked = bool(op.attrs.get("unidirectional") or (mask and mask.type.rank > 2))
    query = attention.Heads(batch, heads, length, node.writes[0].shape[2] // heads)
    return [4 * batch * length * weights[1], *_unfused(query, total, query.size, masked)]


def _is_pointwise(op: Conv, kernel: Dim) -> bool:
    return (
        kernel == 1
        and not any(op.attrs.get("pads", ()))
        and set(op.attrs.get("strides", ())) <= {1}
    )


@scratch.register
def _conv(op: Conv, node: Node) -> list[Dim]:
    """A tile of windows, or all those of one image if it has fewer places than filters."""
    weight = node.reads[1].shape
    is_blocked = op.domain not in ("", "com.microsoft") or op.name not in ("Conv", "FusedConv")
    if is_blocked or _is_pointwise(op, product(weight[2:])):
        return []
    places, filters = product(node.writes[0].shape[2:]), weight[0] // op.attrs.get("group", 1)
    has_few = minimum(maximum(filters - places, 0), 1)
    return [select(has_few, 4 * places * product(weight[1:]), _CONV_TILE)]


@scratch.register
def _quantised_conv(op: QLinearConv, node: Node) -> list[Dim]:
    """Kernels for weights without a zero point read through pointers. The others sum in int32."""
    weight, zero, groups = node.reads[3], node.reads[5].type, op.attrs.get("group", 1)
    (filters, depth, *sizes), (batch, _, outer) = weight.shape, op.split(node.writes[0].type)
    places, kernel, is_depthwise = product(outer), product(sizes), groups > 1 and depth == 1
    is_aligned = (
        filters % 16 == 0 if is_depthwise else groups == 1 and depth % 4 == filters % 8 == 0
    )
    is_direct = _is_pointwise(op, kernel)
    if is_aligned and weight.dtype.kind == "int" and not any(zero.value or ()):
        return [] if is_direct else [8 * batch * places * kernel]
    windows = 8 * places * kernel if is_depthwise else places * kernel * depth * groups
    return [4 * places * filters, windows if is_depthwise or not is_direct else 0]


@scratch.register
def _conv_integer(op: ConvInteger, node: Node) -> list[Dim]:
    """The windows of one image and one group, as columns of bytes."""
    return [product(node.reads[1].shape[1:]) * product(node.writes[0].shape[2:])]


@scratch.register
def _conv_transpose(op: ConvTranspose, node: Node) -> list[Dim]:
    """The columns of one image and one group, before they are summed into the output."""
    x, weight = node.reads[:2]
    return [4 * product(weight.shape[1:]) * product(op.split(x.type)[2])]


@scratch.register
def _einsum(op: Einsum, node: Node) -> list[Dim]:
    """Copies of the operands with their axes in order, and the result before it is copied out."""
    tensors = [*node.reads, *node.writes] if op.name == "Einsum" else []
    return [tensor.type.nbytes or 0 for tensor in tensors]


def _broadcast_bytes(node: Node, operands: list[Tensor]) -> Dim:
    shape = Context(node.name, node.op, 1).broadcast(*(x.shape for x in operands))
    return node.writes[0].type.like(shape).nbytes or 0


@scratch.register
def _variadic(op: Elementwise, node: Node) -> list[Dim]:
    """Sum, Mean, Min and Max take two inputs at a time, and hold the result so far."""
    return [_broadcast_bytes(node, node.reads[:-1])] if len(node.inputs) > 2 else []


@scratch.register
def _where(op: Where, node: Node) -> list[Dim]:
    """It selects from each side into a tensor of its own, and then merges the two."""
    condition, *sides = node.reads
    return [_broadcast_bytes(node, [condition, side]) for side in sides]


@scratch.register
def _biased_gelu(op: Activation, node: Node) -> list[Dim]:
    """The input with its bias added."""
    is_biased = op.name in ("BiasGelu", "FastGelu") and len(node.reads) > 1
    return [4 * node.reads[0].type.size] if is_biased else []


@scratch.register
def _offsets(op: GatherND | ScatterND, node: Node) -> list[Dim]:
    """An int64 offset for each row of indices."""
    return [8 * product(node.reads[1].shape[:-1])]


@scratch.register
def _scatter_elements(op: ScatterElements, node: Node) -> list[Dim]:
    """An int64 copy of the indices."""
    return [8 * node.reads[1].type.size]


@scratch.register
def _lrn(op: Norm, node: Node) -> list[Dim]:
    """LRN holds its divisors, and the squares of one image with padded channels."""
    if op.name != "LRN":
        return []
    channels, *sizes = node.reads[0].shape[1:]
    return [4 * node.reads[0].type.size, 4 * (channels + op.attrs["size"] - 1) * product(sizes)]


@scratch.register
def _quantised_product(op: Product, node: Node) -> list[Dim]:
    if op.name == "DynamicQuantizeMatMul":  # The input, at a byte a value.
        return [node.reads[0].type.size]
    return [4 * node.writes[0].type.size] if op.name == "QLinearMatMul" else []  # int32 sums


@scratch.register
def _packed_product(op: Projection, node: Node) -> list[Dim]:
    """Float32 copies of what the x86-64 kernels cannot read as it is."""
    if op.name not in ("MatMulNBits", "MatMulBnb4"):
        return []
    x, inner, outer = node.reads[0].type, op.attrs["K"], op.attrs["N"]
    if op.attrs.get("accuracy_level") == 4:  # The input in int8, with two floats a block.
        block: int = op.attrs["block_size"]
        return [product(x.shape[:-1]) * -(-int(inner) // block) * (block + 8)]
    widened = [4 * x.size, 4 * node.writes[0].type.size] if x.dtype.bits == 16 else []
    if op.name == "MatMulNBits" and op.attrs.get("bits", 4) == 4:
        return widened[:1]
    return [4 * inner * outer, *widened]


@scratch.register
def _recurrent(op: Recurrent, node: Node) -> list[Dim]:
    """The gates' inputs for all steps at once."""
    x, w, r = op.operand_shapes(node)[:3]
    gates, hidden, step = w[3 - op.input_axis], r[op.input_axis], 4 * product(x[:2])
    if op.name == "RNN":  # Its directions take turns in one buffer.
        return [step * gates]
    # Going backwards, it also holds the input and the output in reverse.
    goes_back = op.attrs.get("direction", "forward") != "forward"
    each = [step * gates] * (2 if op.attrs.get("direction") == "bidirectional" else 1)
    return [*each, *([step * x[2], step * hidden] if goes_back else [])]


@scratch.register
def _softmax(op: Softmax, node: Node) -> list[Dim]:
    """Its kernel takes the last axis only. Any other is transposed there and back."""
    x = node.reads[0].type
    if op.opset < 13 or op.attrs.get("axis", -1) in (-1, x.rank - 1):
        return []
    return [x.nbytes or 0] * 2


@scratch.register
def _non_zero(op: NonZero, node: Node) -> list[Dim]:
    """Room for the coordinates of every element, however few it keeps."""
    x = node.reads[0].type
    return [8 * max(x.rank, 1) * x.size]
