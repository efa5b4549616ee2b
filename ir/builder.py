"""Builds a graph node by node, inferring each output as it goes."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from liverange.ir import dtypes
from liverange.ir.blocks import Blocks
from liverange.ir.dtypes import DType
from liverange.ir.graph import Constraint, Graph, Node
from liverange.ir.ops.base import Conflict, Context, Op, make_op
from liverange.ir.records import quick_constructor
from liverange.ir.symbolic.dims import Dim, symbol
from liverange.ir.symbolic.facts import Facts
from liverange.ir.symbolic.polynomial import TooLong
from liverange.ir.tensors import Role, Space, Tensor, TensorType, Undetermined
from liverange.support.errors import GraphError, LimitError, ShapeError

MAX_NODES = 2_000_000

Types = tuple[TensorType, ...]
Refine = Callable[[Context, Types], Types]
_tensor, _node = quick_constructor(Tensor), quick_constructor(Node)
NOT_KNOWN = TensorType(dtypes.UNKNOWN, None)


class GraphBuilder:
    """Collects tensors and nodes in the order that they run.

    >>> b = GraphBuilder()
    >>> x, w = b.input("x", ["batch", 64]), b.weight("w", [64, 10])
    >>> b.build(b.apply("Relu", b.apply("MatMul", x, w))).outputs
    (Relu_1: float32[batch, 10],)
    """

    def __init__(self, name: str = "graph") -> None:
        self.name = name
        self.inputs: list[Tensor] = []
        self.resident: list[Tensor] = []
        self.nodes: list[Node] = []
        self.tensors: dict[str, Tensor] = {}
        self.warnings: list[str] = []
        self.scope = ""
        self.phase = ""
        self.constraints: dict[tuple[Dim, ...], Constraint] = {}
        self.assumptions: dict[Dim, None] = {}
        self.blocks = Blocks()
        """Where there are blocks, nodes are numbered within their module. Equal blocks then have
        equal names, however many of them are built."""
        self.space = Space.DEVICE
        self._is_shared = False
        self._returned: list[Tensor] = []
        self._facts = Facts()
        self._counts: Counter[str] = Counter()
        self._inferred: dict[tuple[Any, ...], Types] = {}
        self._by_identity: dict[tuple[Any, ...], Types] = {}
        """The same cache, keyed by the ids of the input types, which are far quicker to hash."""
        self._asked: list[TensorType | None] = []
        self._types: dict[TensorType, TensorType] = {}

    @classmethod
    def continuing(cls, graph: Graph, with_nodes: bool = True) -> "GraphBuilder":
        """A builder that starts from a graph's tensors, for a transform. `extend` finishes it."""
        builder = cls(graph.name)
        builder.inputs, builder.resident = list(graph.inputs), list(graph.resident)
        builder.blocks, builder._is_shared = graph.blocks, True
        builder.nodes = list(graph.nodes) if with_nodes else []
        builder.constraints = {constraint.zeros: constraint for constraint in graph.constraints}
        builder.tensors = {tensor.name: tensor for tensor in graph.tensors()}
        return builder

    def extend(self, graph: Graph) -> Graph:
        """`graph` with this builder's tensors and nodes."""
        return replace(
            graph,
            inputs=tuple(self.inputs),
            resident=tuple(self.resident),
            nodes=tuple(self.nodes),
            constraints=tuple(self.constraints.values()),
            blocks=self.blocks,
        )

    def input(
        self, name: str, shape: Iterable[Dim | str], dtype: DType | str = "float32"
    ) -> Tensor:
        """A graph input. A string in the shape is a named dimension."""
        return self.declare(name, _tensor_type(shape, dtype), Role.INPUT)

    def weight(
        self, name: str, shape: Iterable[Dim | str], dtype: DType | str = "float32"
    ) -> Tensor:
        return self.declare(name, _tensor_type(shape, dtype), Role.WEIGHT)

    def declare(self, name: str, kind: TensorType, role: Role) -> Tensor:
        """A tensor that no node makes: an input, or with any other role a resident one."""
        tensor = self._define(name, self._types.setdefault(kind, kind), role)
        (self.inputs if role is Role.INPUT else self.resident).append(tensor)
        return tensor

    def apply(self, op: Op | str, *inputs: Tensor | None, **options: Any) -> Tensor:
        """Add a node and return its first output. Options are those of `add`."""
        outputs = self.add(op, inputs, **options).outputs
        return outputs[0] or next(filter(None, outputs))

    def add(
        self,
        op: Op | str,
        inputs: Sequence[Tensor | None],
        outputs: Sequence[str] | None = None,
        *,
        name: str = "",
        role: Role = Role.INTERMEDIATE,
        overwrites: int | None = None,
        after: tuple[str, ...] = (),
        refine: Refine | None = None,
    ) -> Node:
        """Add a node. Without `outputs` it has all that its rule gives, named after it.

        An empty name omits an output. `refine` may improve on the inferred types, which are
        `NOT_KNOWN` where the rule could not tell.
        """
        if len(self.nodes) >= MAX_NODES:
            raise LimitError(f"the graph has more than {MAX_NODES:,} nodes, which is the limit.")
        op = make_op(op) if isinstance(op, str) else op
        name = name or self._free_name(op)
        given, count = tuple(inputs), len(outputs) if outputs else 0
        key = (op, count, *[tensor and id(tensor.type) for tensor in given])
        types, context = None if refine else self._by_identity.get(key), None
        if types is None:
            types, context = self._infer(Node(name, op, given, ()), key, refine)
        if outputs is None:
            outputs = [f"{name}:{i}" if i else name for i in range(len(types))]
        made = [self._define(out, kind, role) if out else None for out, kind in zip(outputs, types)]
        bodies = tuple(context.bodies) if context else ()
        node = _node(
            name, op, given, tuple(made), self.scope, self.phase, bodies, overwrites, (), after
        )
        for zeros, reason in context.constraints if context else ():
            self.constraints.setdefault(zeros, Constraint(zeros, reason, node))
        if context and (context.assumptions or bodies):
            inner = (size for body in bodies for size in body.assumptions)
            self.assumptions.update(dict.fromkeys((*context.assumptions, *inner)))
        if overwrites is not None:
            _expect_same_size(node.reads[overwrites], node.writes[0], node)
        self.nodes.append(node)
        return node

    def can_repeat(self, node: Node) -> bool:
        """Whether it has one output, whose whole type follows from its operator and its inputs'."""
        key = (node.op, len(node.outputs), *[tensor and id(tensor.type) for tensor in node.inputs])
        types = self._by_identity.get(key)
        output = node.outputs[0] if len(node.outputs) == 1 else None
        return bool(types and output and output.type is types[0] and types[0].nbytes is not None)

    def repeat(
        self, like: Node, inputs: tuple[Tensor | None, ...], name: str, output: str
    ) -> Tensor:
        """As `add`, for a node that `can_repeat` and inputs of the very same types."""
        made, scope = like.outputs[0], self.scope
        if made is None or output in self.tensors or len(self.nodes) >= MAX_NODES:
            return self.add(like.op, inputs, [output], name=name).writes[
                0
            ]  # The slow path reports the error.
        tensor = self.tensors[output] = _tensor(output, made.type, made.role, scope)
        self.nodes.append(_node(name, like.op, inputs, (tensor,), scope))
        return tensor

    def revise(self, revised: Mapping[Tensor, Tensor]) -> list[Tensor]:
        """Replace outputs of the last node, before any node has consumed them."""
        last = self.nodes[-1]
        outputs = tuple(output and revised.get(output, output) for output in last.outputs)
        self.nodes[-1] = replace(last, outputs=outputs)
        self.tensors.update((tensor.name, tensor) for tensor in revised.values())
        return list(revised.values())

    def hold(self, *tensors: Tensor | None) -> None:
        """Keep tensors until the last node added has run, as a Python variable would."""
        last = self.nodes[-1]
        held = tuple(t for t in tensors if t is not None and t not in last.inputs)
        if held:
            self.nodes[-1] = replace(last, holds=last.holds + held)

    @contextmanager
    def inside(self, module: str) -> Iterator[None]:
        """Put what is added into a module below the current one."""
        outer = self.scope
        self.scope = f"{outer}.{module}" if outer else module
        try:
            yield
        finally:
            self.scope = outer

    def build(self, *outputs: Tensor, **fields: Any) -> Graph:
        """The finished graph. `fields` sets others of `Graph`'s."""
        roles = {t: Role.INTERMEDIATE for t in self._returned if t not in outputs}
        if not self._is_shared:  # No graph shares these tensors yet, so they may be changed.
            self._returned = [tensor for tensor in outputs if tensor.role is Role.INTERMEDIATE]
            for tensor in self._returned:
                object.__setattr__(tensor, "role", Role.OUTPUT)
        self._is_shared = True
        return Graph(
            self.name,
            tuple(self.inputs),
            tuple(self.resident),
            tuple(self.nodes),
            outputs,
            tuple(self.constraints.values()),
            tuple(dict.fromkeys(self.warnings)),
            assumptions=tuple(self.assumptions),
            **{"blocks": self.blocks, "roles": roles, **fields},
        )

    def _free_name(self, op: Op) -> str:
        stem = f"{self.scope}.{op.name}_" if self.scope else f"{op.name}_"
        if not self.blocks.names:
            name = f"{stem}{len(self.nodes)}"
            while name in self.tensors:
                name += "_"
            return name
        count = self._counts[stem]
        while (name := f"{stem}{count}") in self.tensors:
            count += 1
        self._counts[stem] = count + 1
        return name

    def _define(self, name: str, kind: TensorType, role: Role) -> Tensor:
        if name in self.tensors:
            raise GraphError(f"tensor {name!r} is defined twice. Give one of them another name.")
        tensor = self.tensors[name] = _tensor(name, kind, role, self.scope, self.space)
        return tensor

    def _infer(
        self, node: Node, identity: tuple[Any, ...], refine: Refine | None
    ) -> tuple[Types, Context]:
        given = [None if tensor is None else tensor.type for tensor in node.inputs]
        key = (*identity[:2], *given)
        context = Context(node.name, node.op, identity[1])
        context.facts = self._facts
        types = self._inferred.get(key)
        if types is None:
            types = tuple(self._types.setdefault(t, t) for t in _run_rule(context, node, given))
        if not (context.unknown_count or context.bodies):  # Those belong to this node alone.
            self._inferred[key] = self._by_identity[identity] = types
            self._asked += given  # An id is unique only while its object is alive.
        if refine is not None:
            types = refine(context, types)
        self.warnings += context.warnings
        return types, context


def _run_rule(context: Context, node: Node, given: list[TensorType | None]) -> Types:
    try:
        types = context.run(given)
    except (Undetermined, TooLong):
        types = (NOT_KNOWN,)
    except Conflict as conflict:
        raise shape_conflict(node, str(conflict)) from None
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        reason = f"its inputs or attributes are not what {node.op.name} takes ({error!r:.120})"
        raise shape_conflict(node, reason) from error
    if any(isinstance(d, int) and d < 0 for kind in types for d in kind.known_shape or ()):
        raise shape_conflict(node, "an output would have a negative size")
    return types + (NOT_KNOWN,) * (context.output_count - len(types))


def shape_conflict(node: Node, reason: str) -> ShapeError:
    inputs = "; ".join(map(repr, node.reads[:8])) or "none"
    return ShapeError(
        f"shape conflict at node {node.name!r} ({node.op.name}): {reason}. Its inputs: {inputs}. "
        "Correct the model, or an input's shape with --input NAME=2x3x224x224."
    )


def _expect_same_size(old: Tensor, new: Tensor, node: Node) -> None:
    if old.type.nbytes != new.type.nbytes:
        raise ShapeError(
            f"node {node.name!r} cannot write {new.type} in the place of {old}: the sizes differ."
        )


def _tensor_type(shape: Iterable[Dim | str], dtype: DType | str) -> TensorType:
    sizes = tuple(symbol(size) if isinstance(size, str) else size for size in shape)
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise ShapeError(f"the shape {list(sizes)} has a negative size. Name that dimension.")
    return TensorType(dtypes.dtype(dtype), sizes)
