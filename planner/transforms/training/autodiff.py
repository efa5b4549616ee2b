"""Reverse-mode differentiation as a rewrite: the graph, followed by its backward pass.

There is no rule for what is saved. A gradient's nodes read forward tensors, and so those live. For
`y = Mul(a, b)` the rule emits `Mul(grad, b)` and `Mul(grad, a)`, which keeps a and b until the
backward pass. If a is frozen, the first is not emitted, and b is not kept. Nodes are taken in
reverse order, as PyTorch's engine takes them.
"""

from collections.abc import Collection, Sequence

from liverange.ir.builder import GraphBuilder
from liverange.ir.graph import Graph, Node
from liverange.ir.ops.base import Op
from liverange.ir.ops.elementwise import Cast
from liverange.ir.ops.kernels.tiled_loss import TiledCrossEntropy
from liverange.ir.ops.layout import Reshape
from liverange.ir.ops.reduce import ReduceSum
from liverange.ir.ops.sources import Fill
from liverange.ir.tensors import Role, Tensor
from liverange.support.errors import UsageError


def differentiate(
    graph: Graph, sources: Collection[Tensor], loss: Tensor | None = None
) -> tuple[Graph, dict[Tensor, Tensor]]:
    """The joint graph, and the gradient of the loss's sum for each source that has one.

    The loss is the first output unless another is named.
    """
    builder = GraphBuilder.continuing(graph)
    builder.phase = "backward"
    varying = _varying(graph, sources)
    result = loss or graph.outputs[0]
    builder.scope = result.scope
    sums = _Sums(builder)
    sums.add(result, builder.apply(Fill(type=result.type.like(), value=1.0)), is_fresh=False)
    for node in reversed(graph.nodes):
        grads = [sums.pending.get(tensor) for tensor in node.writes]
        if any(grads):
            builder.scope = node.scope
            _differentiate_node(builder, node, grads, varying, sums)
    gradients = {source: sums.pending[source] for source in sources if source in sums.pending}
    return builder.extend(graph), gradients


def _varying(graph: Graph, sources: Collection[Tensor]) -> set[Tensor]:
    """The tensors that a gradient must pass through. Frozen weights are not among them."""
    varying = set(sources)
    for node in graph.nodes:
        if not varying.isdisjoint(node.inputs):
            varying.update(tensor for tensor in node.writes if tensor.dtype.kind == "float")
    return varying


class _Sums:
    """Each tensor's gradient so far."""

    def __init__(self, builder: GraphBuilder) -> None:
        self.builder = builder
        self.pending: dict[Tensor, Tensor] = {}
        self._unshared: set[Tensor] = set()

    def add(self, tensor: Tensor, grad: Tensor, is_fresh: bool) -> None:
        """As in PyTorch, a sum is taken in place if nothing else refers to the earlier part."""
        earlier = self.pending.get(tensor)
        if earlier is not None:
            in_place = tensor in self._unshared and earlier.type.nbytes == grad.type.nbytes
            grad = self.builder.apply("Add", earlier, grad, overwrites=0 if in_place else None)
        self.pending[tensor] = grad
        if is_fresh or earlier is not None:
            self._unshared.add(tensor)


class _NodeBackward:
    """The `Backward` that one node's rule sees."""

    def __init__(self, builder: GraphBuilder, node: Node, grads: Sequence[Tensor | None]) -> None:
        self.inputs: Sequence[Tensor] = node.reads
        self.outputs: Sequence[Tensor] = node.writes
        self.grads = grads
        self.builder = builder
        self.emitted: dict[tuple[object, ...], Node] = {}

    @property
    def grad(self) -> Tensor:
        if self.grads[0] is None:
            raise NotImplementedError("only its first output has a gradient rule")
        return self.grads[0]

    def emit(self, op: Op, *inputs: Tensor, overwrites: int | None = None) -> Tensor:
        return self._node(op, inputs, overwrites).writes[0]

    def emit_all(self, op: Op, *inputs: Tensor) -> Sequence[Tensor]:
        return self._node(op, inputs, None).writes

    def _node(self, op: Op, inputs: tuple[Tensor, ...], overwrites: int | None) -> Node:
        key = (op, *inputs)
        if key not in self.emitted:
            self.emitted[key] = self.builder.add(op, inputs, overwrites=overwrites)
        return self.emitted[key]


def _differentiate_node(
    builder: GraphBuilder, node: Node, grads: list[Tensor | None], varying: set[Tensor], sums: _Sums
) -> None:
    back = _NodeBackward(builder, node, grads)
    try:
        raw = [(x, node.op.gradient(back, i)) for i, x in enumerate(node.reads) if x in varying]
    except NotImplementedError as error:
        raise UsageError(f"cannot differentiate node {node.name!r}: {error}.") from None
    emitted = list(back.emitted.values())
    if len(emitted) > 1:  # What a backward function was given or made stays until it returns.
        builder.hold(*dict.fromkeys(tensor for step in emitted for tensor in step.reads))
    allocated = {tensor for step in emitted if not step.op.view for tensor in step.writes}
    results = [grad for _, grad in raw]
    for x, grad in raw:
        if grad is not None:
            fitted = _fitted(builder, grad, x)
            # A matrix's gradient is a transposed view, so tied weights' sum is a third tensor.
            # That of a cast, as under autocast, is a tensor of its own.
            is_view = x.role is Role.WEIGHT and not isinstance(node.op, Cast | TiledCrossEntropy)
            is_fresh = grad in allocated and results.count(grad) == 1 and not is_view
            sums.add(x, fitted, is_fresh or fitted.type.nbytes != grad.type.nbytes)


def _fitted(builder: GraphBuilder, grad: Tensor, x: Tensor) -> Tensor:
    """A gradient in its tensor's shape and dtype: broadcasting and promotion, undone."""
    if grad.shape != x.shape:
        extra = grad.type.rank - x.type.rank
        padded = (1,) * extra + x.shape
        axes = tuple(i for i, size in enumerate(padded) if size == 1 and grad.shape[i] != 1)
        if axes:
            grad = builder.apply(ReduceSum(axes=axes), grad)
        if extra:
            grad = builder.apply(Reshape(shape=x.shape), grad)
    return grad if grad.dtype == x.dtype else builder.apply(Cast(to=x.dtype), grad)
