"""Layer norms that exporters spell out, and the sums before them."""

from liverange.ir.passes import Match, Pattern, match, on
from liverange.ir.rewriter import MutableNode
from liverange.ir.tensors import Tensor
from liverange.runtimes.onnxruntime.graph import OrtGraph
from liverange.runtimes.onnxruntime.known_shapes import same_shape

FIRST_OPSET_OF_LAYER_NORM = 17


def _scaled(x: Pattern) -> Pattern:
    spread = ("Sqrt", ("Add", ("ReduceMean", ("Pow", x, "two")), "epsilon"))
    return ("Mul", ("Div", x, spread), "scale")


_RMS_NORM = _scaled("x")
_LAYER_NORM = ("Add", _scaled(("Sub", "x", ("ReduceMean", "x"))), "bias")


@on("Add")
def fuse_layer_norm(graph: OrtGraph, node: MutableNode) -> None:
    found = match(graph, node, _LAYER_NORM) if graph.kinds["ReduceMean"] else None
    if found and _is_over_last_axis(graph, found) and graph.rank(found.tensors["bias"]) == 1:
        inputs = [found.tensors[name] for name in ("x", "scale", "bias")]
        # The runtime takes a cast of the exponent for one of the base, and gives up.
        if not graph.producer(found.tensors["two"], "Cast"):
            graph.fuse(found.nodes, graph.op("LayerNormalization", axis=-1), inputs)


@on("Mul")
def fuse_rms_norm(graph: OrtGraph, node: MutableNode) -> None:
    found = match(graph, node, _RMS_NORM) if graph.kinds["ReduceMean"] else None
    if found and _is_over_last_axis(graph, found):
        inputs = [found.tensors["x"], found.tensors["scale"]]
        graph.fuse(found.nodes, graph.op("SimplifiedLayerNormalization", axis=-1), inputs)
        graph.prune(found.tensors["two"], found.tensors["epsilon"])


def _is_over_last_axis(graph: OrtGraph, found: Match) -> bool:
    last = [(-1,), ((graph.rank(found.tensors["x"]) or 0) - 1,)]
    means = [node for node in found.nodes if node.kind == "ReduceMean"]
    is_last = all(graph.ints(mean, "axes", 1) in last for mean in means)
    return is_last and graph.rank(found.tensors["scale"]) == 1


@on("LayerNormalization")
def fuse_residual(graph: OrtGraph, node: MutableNode) -> None:
    """Only where the two sides are known to have one shape, and nothing else reads their sum."""
    add = graph.producer(node.x, "Add")
    if add is None or graph.uses(add.y) != 1 or graph.rank(add.x) != 3 or len(node.writes) > 1:
        return
    if not same_shape(*map(graph.shape, add.reads)) or node.y.dtype.bits > 32:
        return
    if node.op.attrs.get("axis", -1) not in (-1, 2) or graph.rank(node.input(1)) != 1:
        return
    nodes, inputs = [add, node], [*add.reads, node.input(1), node.input(2)]
    for index, side in enumerate(add.reads):
        biased = graph.producer(side, "Add")
        if biased and graph.uses(side) == 1 and _is_bias(graph, biased.reads[1], biased.x):
            inputs[index] = biased.x
            nodes, inputs = [biased, *nodes], [*inputs, biased.reads[1]]
            break
    graph.fuse([node, *nodes[:-1]], graph.op("ms.SkipLayerNormalization"), inputs, node.outputs)


def _is_bias(graph: OrtGraph, bias: Tensor, x: Tensor) -> bool:
    shape = graph.shape(x) or ()
    return bias in graph.constants and len(shape) == 3 and graph.shape(bias) == shape[2:]


@on("ms.SkipLayerNormalization")
def fuse_bias_of_residual(graph: OrtGraph, node: MutableNode) -> None:
    """The bias of a MatMul, on either side of its Add."""
    for index, side in enumerate(node.reads[:2] if len(node.inputs) == 4 else ()):
        add = graph.producer(side, "Add")
        for x, bias in (add.reads, add.reads[::-1]) if add and graph.uses(side) == 1 else ():
            is_bias = bias in graph.constants and graph.shape(bias) == graph.shape(node.input(2))
            if add and is_bias and graph.producer(x, "MatMul"):
                inputs = [*node.inputs, bias]
                inputs[index] = x
                graph.fuse([node, add], node.op, inputs, node.outputs)
                return
