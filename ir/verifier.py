"""Checks that a graph is well formed, whoever built it."""

from liverange.ir.graph import Graph, Node
from liverange.ir.ops.base import Context
from liverange.ir.tensors import Tensor, Undetermined
from liverange.support.errors import GraphError, ShapeError


def verify(graph: Graph) -> None:
    defined: dict[str, Tensor] = {}
    ran: set[str] = set()
    overwritten: set[Tensor | None] = set()
    for tensor in (*graph.inputs, *graph.resident):
        _define(defined, tensor)
    for node in graph.nodes:
        if node.name in ran:
            raise GraphError(f"two nodes are named {node.name!r}. Rename one.")
        if not ran.issuperset(node.after):
            raise GraphError(f"node {node.name!r} stands before a node that it must follow.")
        for tensor in node.reads:
            _expect_readable(defined, overwritten, tensor, f"node {node.name!r}")
        for tensor in node.writes:
            _define(defined, tensor)
        if node.overwrites is not None:
            overwritten.add(node.inputs[node.overwrites])
        _check_types(node)
        ran.add(node.name)
    for tensor in graph.outputs:
        _expect_readable(defined, overwritten, tensor, "the graph's output list")


def _define(defined: dict[str, Tensor], tensor: Tensor) -> None:
    if tensor.name in defined:
        raise GraphError(f"tensor {tensor.name!r} is defined twice. Rename one.")
    defined[tensor.name] = tensor


def _expect_readable(
    defined: dict[str, Tensor], overwritten: set[Tensor | None], tensor: Tensor, consumer: str
) -> None:
    if defined.get(tensor.name) is not tensor:
        raise GraphError(f"{consumer} reads {tensor.name!r}, which nothing before it defines.")
    if tensor in overwritten:
        raise GraphError(
            f"{consumer} reads {tensor.name!r} after it was overwritten. "
            "Read it earlier, or do not compute in place."
        )


def _check_types(node: Node) -> None:
    """Infer the node again, and compare the sizes that are plain numbers on both sides."""
    if node.bodies:
        return
    context = Context(node.name, node.op, len(node.outputs))
    try:
        inferred = context.run([tensor.type if tensor else None for tensor in node.inputs])
    except Undetermined:
        return
    for tensor, expected in zip(node.outputs, inferred):
        if tensor is None or tensor.type.known_shape is None or expected.known_shape is None:
            continue
        numbers = (
            (a, b) for a, b in zip(tensor.shape, expected.shape) if type(a) is type(b) is int
        )
        if tensor.type.rank != expected.rank or any(a != b for a, b in numbers):
            raise ShapeError(f"node {node.name!r} gives {expected}, but its output is {tensor}.")
