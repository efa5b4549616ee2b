"""Reshapes to computed shapes that need no computing, and slices that make one Split."""

from collections.abc import Iterator

from liverange.ir.ops.base import replaced
from liverange.ir.passes import graph_pass, on
from liverange.ir.rewriter import MutableNode
from liverange.ir.tensors import Tensor, TensorType
from liverange.runtimes.onnxruntime.graph import CONSTANTS_LIFTED, OrtGraph
from liverange.runtimes.onnxruntime.known_shapes import is_fixed, same_shape

_FIRST_OPSET_OF_SPLITS = 13


@on("Reshape")
def simplify_reshape(graph: OrtGraph, node: MutableNode) -> None:
    if not node.op.attrs.get("allowzero") and not _fix_shape(graph, node):
        _join_reshapes(graph, node)


def _fix_shape(graph: OrtGraph, node: MutableNode) -> bool:
    """A size that is copied from the same axis is written 0, and one other size -1."""
    concat = graph.producer(node.input(1), "Concat")
    if concat is None or graph.uses(concat.y) != 1:
        return False
    sizes: list[int] = []
    for part in concat.reads:
        if (values := graph.values(part)) is not None:
            sizes += values
        elif _copies_axis(graph, part, node.x, len(sizes)):
            sizes.append(0)
        elif _is_one_size(graph, part):
            sizes.append(-1)
        else:
            return False
    if sizes.count(-1) > 1:
        return False
    graph.set_input(node, 1, graph.vector(concat.y, "fixed", sizes))
    graph.prune(concat.y)
    return True


def _gathered(graph: OrtGraph, part: Tensor) -> tuple[Tensor, Tensor] | None:
    """The `x` and `i` of `Unsqueeze(Gather(Shape(x), i))`."""
    unsqueeze = graph.producer(part, "Unsqueeze")
    gather = unsqueeze and graph.producer(unsqueeze.x, "Gather")
    shape = gather and graph.producer(gather.x, "Shape")
    if not gather or not shape or shape.op.attrs.get("start") or "end" in shape.op.attrs:
        return None
    return shape.x, gather.reads[1]


def _copies_axis(graph: OrtGraph, part: Tensor, x: Tensor, axis: int) -> bool:
    found = _gathered(graph, part)
    if found is None or graph.scalar(found[1]) != axis:
        return False
    source = found[0]
    if source is x:
        return True
    if graph.shape(source) is not None and graph.shape(x) is not None:
        return same_shape(graph.shape(source), graph.shape(x))
    # A square projection of the source has the source's shape.
    add = graph.producer(x, "Add")
    product = add and graph.producer(add.x, "MatMul")
    if not add or not product or product.x is not source or source not in graph.producers:
        return False
    width = graph.shape(add.reads[1]) if add.reads[1] in graph.constants else None
    return width is not None and len(width) == 1 and graph.shape(product.reads[1]) == width * 2


def _is_one_size(graph: OrtGraph, part: Tensor) -> bool:
    def is_single(tensor: Tensor) -> bool:
        shape = graph.shape(tensor)
        return shape is not None and set(shape) <= {1}

    found, unsqueeze = _gathered(graph, part), graph.producer(part, "Unsqueeze")
    if is_single(part) or (found and is_single(found[1])):
        return True
    arithmetic = unsqueeze and graph.producer(unsqueeze.x, "Mul", "Div")
    return bool(arithmetic and is_single(arithmetic.x))


def _join_reshapes(graph: OrtGraph, node: MutableNode) -> None:
    row = [node]
    while follower := graph.only_consumer(row[-1].y, "Reshape", "Squeeze", "Unsqueeze"):
        is_plain = follower.x is row[-1].y and not follower.op.attrs.get("allowzero")
        if not is_plain or not is_fixed(graph.shape(follower.y)):
            break
        row.append(follower)
    if len(row) > 1 and all(sizes := fixed_sizes(graph, row[-1].y)):
        graph.fuse(row, node.op, [node.x, graph.vector(row[-1].y, "shape", sizes)])


def fixed_sizes(graph: OrtGraph, tensor: Tensor) -> list[int]:
    return [size for size in graph.shape(tensor) or () if isinstance(size, int)]


@graph_pass(requires=[CONSTANTS_LIFTED])
def split_at_once(graph: OrtGraph) -> None:
    """Slices and Gathers that share out one axis of a tensor between them become a Split."""
    if graph.opset < _FIRST_OPSET_OF_SPLITS or graph.kinds["Slice"] + graph.kinds["Gather"] < 2:
        return
    made = (node.y for node in graph.order() if len(node.writes) == 1 and node.kind != "Shape")
    for x in [*graph.source.inputs, *graph.constants, *made]:
        slices = [s for s in graph.consumers[x] if s.kind in ("Slice", "Gather") and s.x is x]
        pieces = [piece for node in slices for piece in _piece(graph, node)]
        if len(slices) > 1 and len(pieces) == len(slices):
            _split(graph, x, sorted(pieces, key=lambda piece: piece[1].start))


def _piece(graph: OrtGraph, node: MutableNode) -> Iterator[tuple[int, range, MutableNode]]:
    """The axis and the stretch of it that a node takes, if those are fixed."""
    shape = graph.shape(node.x)
    if node.kind == "Gather":
        axis, start = node.op.attrs.get("axis", 0), graph.scalar(node.input(1))
        end = None if start in (None, -1) else start + 1
    else:
        start, end, axis = (graph.scalar(node.input(index)) for index in (1, 2, 3))
        if end is None or (node.input(4) and graph.scalar(node.input(4)) != 1):
            return
    if shape and start is not None and axis is not None and -len(shape) <= axis < len(shape):
        size = shape[axis]
        if isinstance(size, int) and (stretch := range(size)[start:end]):
            yield axis % len(shape), stretch, node


def _split(graph: OrtGraph, x: Tensor, pieces: list[tuple[int, range, MutableNode]]) -> None:
    axes, stretches, nodes = zip(*pieces)
    axis, shape = axes[0], graph.shape(x) or ()
    starts, stops = [each.start for each in stretches], [each.stop for each in stretches]
    if len(set(axes)) > 1 or [*starts, shape[axis]] != [0, *stops] or x.type.known_shape is None:
        return
    outputs = [node.y for node in nodes]
    for index, node in enumerate(nodes):
        if node.kind == "Gather" and not node.reads[1].type.rank:
            kind: TensorType = x.type.like(replaced(x.shape, axis, 1))
            outputs[index] = graph.tensor(node.y, "unsqueezed", kind)
            axes_given = graph.vector(node.y, "axes", [axis])
            graph.add(graph.op("Squeeze"), [outputs[index], axes_given], node.y)
    sizes = graph.vector(x, "split", map(len, stretches))
    split = graph.fuse(nodes, graph.op("Split", axis=axis), [x, sizes], outputs)
    split.position = min(node.position for node in nodes)
