"""The axes that operators carry one to one from their inputs to their results."""

from collections.abc import Iterable

from liverange.ir.graph import Node
from liverange.ir.ops import attention, elementwise, fused, layout, norms, products, quantised
from liverange.ir.ops.axes import Along, Dependence, axis_rule, squeezes_by_size
from liverange.ir.ops.base import Op, normal_axis
from liverange.ir.ops.einsum import Einsum, MatMul
from liverange.ir.ops.indexing import Gather, Rearranged, TopK
from liverange.ir.ops.reduce import AlongAxis, ArgExtreme, CumSum, Reduce
from liverange.ir.ops.slicing import Concat, Split
from liverange.ir.symbolic.dims import exact_quotient, product

_FIRST_OPSET_OF_SOFTMAX_ON_ONE_AXIS = 13


def _rank(node: Node) -> int:
    return node.writes[0].type.rank


def _broadcast(node: Node, axis: int, among: Iterable[int] | None = None) -> dict[int, Along]:
    """Shapes are matched from their ends. An input that lacks the axis, or has 1, is read whole."""
    found = {}
    for index in range(len(node.inputs)) if among is None else among:
        if index < len(node.inputs) and (tensor := node.inputs[index]):
            own = axis - _rank(node) + tensor.type.rank
            if own >= 0 and tensor.shape[own] != 1:
                found[index] = Along(own)
    return found


def _first_unless(axis: int, *mixed: int) -> Dependence:
    return None if axis in mixed else {0: Along(axis)}


def _axis_of(op: Op, node: Node, default: int) -> int:
    return normal_axis(op.attrs.get("axis", default), node.reads[0].type.rank)


@axis_rule.register(elementwise.Elementwise)
@axis_rule.register(elementwise.Clip)
@axis_rule.register(layout.Identity)
def _elementwise(op: Op, node: Node, axis: int) -> Dependence:
    return None if op.attrs.get("broadcast") else _broadcast(node, axis)


@axis_rule.register(elementwise.CastLike)
@axis_rule.register(layout.Expand)
def _of_first_input(op: Op, node: Node, axis: int) -> Dependence:
    return _broadcast(node, axis, [0])


@axis_rule.register
def _activation(op: fused.Activation, node: Node, axis: int) -> Dependence:
    has_channels = op.name == "ImageScaler" and axis == 1
    has_bias = len(node.reads) > 1 and axis == _rank(node) - 1
    return None if has_channels or has_bias else _broadcast(node, axis)


@axis_rule.register(fused.Gated)
@axis_rule.register(products.Projection)
def _row_by_row(op: Op, node: Node, axis: int) -> Dependence:
    others = [tensor.shape for tensor in node.reads[1:]]
    if node.reads[0].shape in others or op.attrs.get("axis", -1) != -1:
        return None
    return _first_unless(axis, _rank(node) - 1)


@axis_rule.register
def _einsum(op: Einsum, node: Node, axis: int) -> Dependence:
    factors = node.reads[:2] if isinstance(op, MatMul) else node.reads
    terms, output = op.terms([tensor.type.rank for tensor in factors])
    found = _broadcast(node, axis, range(len(factors), len(node.inputs)))
    for index, (term, tensor) in enumerate(zip(terms, factors)):
        if term.count(output[axis]) > 1:
            return None
        if (own := term.find(output[axis])) >= 0 and tensor.shape[own] != 1:
            found[index] = Along(own)
    return found


@axis_rule.register
def _product(op: products.Product, node: Node, axis: int) -> Dependence:
    """Rows and batches. Scales, zero points and biases must be the same for all of those."""
    left, right = op.operands or (0, 1)
    a, b = op.operand_shapes(node)
    rest = [t for i, t in enumerate(node.inputs) if t and i not in (left, right)]
    if op.name == "DynamicQuantizeMatMul":  # It takes its scale from all rows.
        return None
    if any(op.attrs.get(name) for name in ("transA", "transBatchA", "transBatchB")):
        return None
    if min(len(a), len(b)) < 2 or axis == _rank(node) - 1:
        return None
    is_rows = axis == _rank(node) - 2
    if any(t.type.rank > 1 or (is_rows and t.shape == a[-2:-1] != b[-1:]) for t in rest):
        return None
    return _broadcast(node, axis, [left] if is_rows else [left, right])


@axis_rule.register
def _along_axis(op: AlongAxis, node: Node, axis: int) -> Dependence:
    if len(node.reads) > 1:
        return None
    if op.opset < _FIRST_OPSET_OF_SOFTMAX_ON_ONE_AXIS:
        return _first_unless(axis, *range(_axis_of(op, node, 1), _rank(node)))
    return _first_unless(axis, _axis_of(op, node, -1))


@axis_rule.register
def _running_sum(op: CumSum, node: Node, axis: int) -> Dependence:
    return _first_unless(axis, normal_axis(node.reads[1].type.ints()[0], _rank(node)))


def _reduced(op: Op, node: Node, axis: int, gone: list[int]) -> Dependence:
    if op.attrs.get("keepdims", 1):
        return _first_unless(axis, *gone)
    return {0: Along([own for own in range(node.reads[0].type.rank) if own not in gone][axis])}


@axis_rule.register
def _reduce(op: Reduce, node: Node, axis: int) -> Dependence:
    return _reduced(op, node, axis, op.reduced(*(tensor.type for tensor in node.reads)))


@axis_rule.register
def _arg_extreme(op: ArgExtreme, node: Node, axis: int) -> Dependence:
    return _reduced(op, node, axis, [_axis_of(op, node, 0)])


@axis_rule.register
def _top_k(op: TopK, node: Node, axis: int) -> Dependence:
    return _first_unless(axis, _axis_of(op, node, -1))


@axis_rule.register
def _norm(op: norms.Norm, node: Node, axis: int) -> Dependence:
    if op.name == "LpNormalization":
        return _first_unless(axis, _axis_of(op, node, -1))
    if op.name == "LRN" and not op.domain:
        return _first_unless(axis, 1)
    by_sample = ("InstanceNormalization", "GroupNormalization", "GroupNorm")
    return {0: Along(0)} if axis == 0 and op.name in by_sample else None


@axis_rule.register
def _layer_norm(op: norms.LayerNormalization, node: Node, axis: int) -> Dependence:
    return _broadcast(node, axis) if axis < _axis_of(op, node, -1) else None


@axis_rule.register
def _skip_norm(op: norms.SkipNorm, node: Node, axis: int) -> Dependence:
    return _broadcast(node, axis) if axis < _rank(node) - 1 else None


@axis_rule.register
def _batch_norm(op: norms.BatchNormalization, node: Node, axis: int) -> Dependence:
    trains = len(node.writes) > 1 or op.attrs.get("training_mode")
    is_plain = not op.domain and op.attrs.get("spatial", 1)
    return _first_unless(axis, 1) if is_plain and not trains else None


@axis_rule.register
def _embedding_norm(op: norms.EmbedLayerNormalization, node: Node, axis: int) -> Dependence:
    if axis or op.name != "EmbedLayerNormalization":
        return None
    return _by_sample(node, 0, 1, 7, 8)


def _by_sample(node: Node, *inputs: int) -> dict[int, Along]:
    given = {index: node.inputs[index] for index in inputs if index < len(node.inputs)}
    return {index: Along(0) for index, tensor in given.items() if tensor and tensor.shape[0] != 1}


def _only_has(node: Node, *inputs: int) -> bool:
    return all(index in inputs for index, tensor in enumerate(node.inputs) if tensor)


def _has_row_for_each_sample(node: Node, index: int) -> bool:
    """A mask of one axis may also hold starts after its ends, and is then longer than the batch."""
    mask = node.inputs[index] if index < len(node.inputs) else None
    return mask is None or mask.type.rank > 1 or mask.shape[0] == node.reads[0].shape[0]


@axis_rule.register
def _projected_attention(op: attention.ProjectedAttention, node: Node, axis: int) -> Dependence:
    is_plain = op.name == "Attention" and len(node.writes) == 1 and _only_has(node, 0, 1, 2, 3, 5)
    if axis or not is_plain or not _has_row_for_each_sample(node, 3):
        return None
    return _by_sample(node, 0, 3, 5)


@axis_rule.register
def _multi_head_attention(op: attention.MultiHeadAttention, node: Node, axis: int) -> Dependence:
    is_plain = op.name == "MultiHeadAttention" and _only_has(node, *range(8))
    if not is_plain or not _has_row_for_each_sample(node, 4):
        return None
    if axis == 0:
        return _by_sample(node, 0, 1, 2, 4, 5, 6, 7)
    by_row = _only_has(node, 0, 1, 2, 3) and len(node.writes) == 1 and node.inputs[1:2] != (None,)
    is_free = by_row and len(node.reads) > 2 and not op.attrs.get("unidirectional")
    return {0: Along(1)} if axis == 1 and is_free else None


@axis_rule.register
def _attention(op: attention.Attention, node: Node, axis: int) -> Dependence:
    if op.name != "Attention" or not _only_has(node, *range(6)):
        return None
    mask = node.inputs[3] if len(node.inputs) > 3 else None
    if axis == 0:
        return _by_sample(node, 0, 1, 2, 4, 5, *([3] if mask and mask.type.rank == 4 else []))
    plain = {"scale", "softcap", "softmax_precision", "q_num_heads", "kv_num_heads"}
    has_positions = any(value for name, value in op.attrs.items() if name not in plain)
    if axis != _rank(node) - 2 or has_positions or len(node.writes) > 1:
        return None
    if mask and mask.type.rank > 1 and mask.shape[-2] != 1:
        return {0: Along(axis), 3: Along(mask.type.rank - 2)}
    return {0: Along(axis)}


@axis_rule.register(quantised.QuantizeLinear)
@axis_rule.register(quantised.DequantizeLinear)
def _quantise(op: Op, node: Node, axis: int) -> Dependence:
    if op.attrs.get("block_size"):
        return None
    is_per_tensor = node.reads[1].type.size == 1
    return {0: Along(axis)} if is_per_tensor else _first_unless(axis, _axis_of(op, node, 1))


@axis_rule.register
def _quantised_function(op: quantised.QuantisedFunction, node: Node, axis: int) -> Dependence:
    return {0: Along(axis)} if op.name in ("QLinearLeakyRelu", "QLinearSigmoid") else None


@axis_rule.register
def _quantised_pairs(op: quantised.QuantisedElementwise, node: Node, axis: int) -> Dependence:
    return _broadcast(node, axis, op.operands)


@axis_rule.register
def _transpose(op: layout.Transpose, node: Node, axis: int) -> Dependence:
    return {0: Along(op.permutation(_rank(node))[axis])}


@axis_rule.register
def _reshape(op: layout.Reshaping, node: Node, axis: int) -> Dependence:
    """An axis stays, or is the outermost of several that are split or merged."""
    old, new = node.reads[0].shape, node.writes[0].shape
    if squeezes_by_size(node):
        return None
    step = product(new[axis + 1 :])
    for own, size in enumerate(old):
        if size != 1 and product(old[:own]) == product(new[:axis]):
            own_step = product(old[own + 1 :])
            if step == 0 or own_step == 0:
                return None
            if isinstance(ratio := exact_quotient(step, own_step), int):
                return {0: Along(own, reach=ratio, stride=ratio)}
            if isinstance(ratio := exact_quotient(own_step, step), int):
                return {0: Along(own, spread=ratio)}
    return None


@axis_rule.register
def _concat(op: Concat, node: Node, axis: int) -> Dependence:
    if axis == _axis_of(op, node, 1) or any(t.type.rank != _rank(node) for t in node.reads):
        return None
    return dict.fromkeys(range(len(node.inputs)), Along(axis))


@axis_rule.register
def _split(op: Split, node: Node, axis: int) -> Dependence:
    return _first_unless(axis, _axis_of(op, node, 0))


@axis_rule.register
def _gather(op: Gather, node: Node, axis: int) -> Dependence:
    first, count = _axis_of(op, node, 0), node.reads[1].type.rank
    if first <= axis < first + count:
        return {1: Along(axis - first)}
    return {0: Along(axis if axis < first else axis - count + 1)}


@axis_rule.register
def _triangle(op: Rearranged, node: Node, axis: int) -> Dependence:
    return {0: Along(axis)} if op.name == "Trilu" and axis < _rank(node) - 2 else None
