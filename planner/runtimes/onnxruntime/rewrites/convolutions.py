"""Convolutions that take in the padding before them, and the norm, sum and activation after."""

from liverange.ir.dtypes import FLOAT32
from liverange.ir.passes import on
from liverange.ir.rewriter import MutableNode
from liverange.runtimes.onnxruntime.graph import OrtGraph
from liverange.runtimes.onnxruntime.known_shapes import same_shape

_ACTIVATIONS = ("Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid", "Clip")


def _has_constant_weights(graph: OrtGraph, node: MutableNode) -> bool:
    return all(tensor in graph.constants for tensor in node.reads[1:])


def _is_by_channel(
    graph: OrtGraph, conv: MutableNode, follower: MutableNode, or_scalar: bool
) -> bool:
    """Whether the follower's second input has one constant for each of the filters."""
    filters, constant = graph.shape(conv.reads[1]) or (), follower.reads[1]
    if follower.x is not conv.y or constant not in graph.constants or len(filters) < 3:
        return False
    by_channel = (filters[0], *[1] * (len(filters) - 2))
    shape = graph.shape(constant)
    return shape in (by_channel, (1, *by_channel)) or (or_scalar and shape == ())


def _rescale(
    graph: OrtGraph, conv: MutableNode, follower: MutableNode, changes_filters: bool
) -> None:
    """Put the follower's constants into the convolution's own."""
    x, filters, *bias = conv.reads
    if changes_filters:
        filters = graph.weight(filters, "scaled", filters.type.like(), [filters, filters])
    if bias or follower.kind != "Mul":
        like = bias[0] if bias else follower.reads[min(2, len(follower.reads) - 1)]
        bias = [graph.weight(like, "as bias", filters.type.like(filters.shape[:1]))]
    graph.set_inputs(conv, [x, filters, *bias])
    graph.absorb(conv, follower)


@on("Conv")
def fold_into_filters(graph: OrtGraph, node: MutableNode) -> None:
    for kind in ("Add", "Mul", "BatchNormalization") if _has_constant_weights(graph, node) else ():
        follower = graph.only_consumer(node.y, kind)
        if follower is None:
            continue
        if kind == "BatchNormalization":
            folds = len(follower.writes) == 1 and _has_constant_weights(graph, follower)
        else:
            folds = _is_by_channel(graph, node, follower, or_scalar=kind == "Mul")
        if folds:
            _rescale(graph, node, follower, changes_filters=kind != "Add")


@on("Pad")
def fuse_padding(graph: OrtGraph, node: MutableNode) -> None:
    window = graph.only_consumer(node.y, "Conv", "MaxPool", "AveragePool")
    pads, attrs = graph.ints(node, "pads", 1), node.op.attrs
    value = graph.scalar(node.input(2)) if node.input(2) else attrs.get("value", 0)
    if (
        not window
        or not pads
        or value != 0
        or None in node.inputs
        or node.input(3)
        or window.x is not node.y
    ):
        return
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    if attrs.get("mode", "constant") != "constant" or min(pads) < 0 or any(before[:2] + after[:2]):
        return
    own = window.op.attrs.get("pads") or (0,) * (len(pads) - 4)
    skips_own = window.kind == "AveragePool" and not window.op.attrs.get("count_include_pad")
    is_explicit = window.op.attrs.get("auto_pad", "NOTSET") == "NOTSET"
    if is_explicit and len(window.writes) == 1 and not (skips_own and any(own)):
        graph.set_attrs(window, pads=tuple(map(sum, zip(own, before[2:] + after[2:]))))
        graph.bypass(node, node.x)


def _activation_after(graph: OrtGraph, node: MutableNode) -> MutableNode | None:
    follower = graph.only_consumer(node.y, *_ACTIVATIONS)
    return follower if follower and _has_constant_weights(graph, follower) else None


@on("Conv")
def fuse_activation(graph: OrtGraph, node: MutableNode) -> None:
    if node.y.dtype == FLOAT32 and (activation := _activation_after(graph, node)):
        op = graph.op("ms.FusedConv", **node.op.attrs, activation=activation.kind)
        graph.fuse([node, activation], op, node.inputs)


@on("Conv")
def fuse_sum(graph: OrtGraph, node: MutableNode) -> None:
    """For the convolutions that were left out of the blocked layout."""
    add = graph.only_consumer(node.y, "Add")
    if not add or not node.input(2) or node.y.dtype != FLOAT32 or graph.rank(node.y) != 4:
        return
    if same_shape(*map(graph.shape, add.reads)):
        nodes, attrs = [node, add], node.op.attrs
        if activation := _activation_after(graph, add):
            nodes, attrs = [*nodes, activation], attrs | {"activation": activation.kind}
        graph.fuse(
            nodes, graph.op("ms.FusedConv", **attrs), [*node.inputs, add.other_input(node.y)]
        )
