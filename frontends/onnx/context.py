"""What all the graphs and functions of one model share while it is imported."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from liverange.frontends.onnx import declared, fallback
from liverange.frontends.onnx.declared import Dimensions, Stated
from liverange.frontends.onnx.functions import Functions
from liverange.frontends.onnx.limits import MAX_REPEATED_NODES, NODES_PER_BODY
from liverange.frontends.onnx.order import Entry
from liverange.frontends.onnx.values import Values, text
from liverange.ir import dtypes
from liverange.ir.builder import GraphBuilder
from liverange.ir.graph import Node
from liverange.ir.ops.base import LATEST_OPSET, Op, find_op
from liverange.ir.ops.control.bodies import truth
from liverange.ir.symbolic.dims import Dim, Expr, Unknown, name_after, symbol
from liverange.ir.tensors import Role, Tensor, TensorType, shape_text
from liverange.support.errors import LimitError

if TYPE_CHECKING:
    import onnx

_LONGEST_NAME = 48
_BLOCKED = "com.microsoft.nchwc"
_FORMER_DOMAINS = dict.fromkeys(
    ("finn.custom_op.general", "onnx.brevitas"), "qonnx.custom_op.general"
)


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in owner.opset_import}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else text(name)


def rule_for(name: str, domain: str) -> type[Op] | None:
    """TensorRT identifies a plugin by name alone, and QONNX has used three domains."""
    usual = (
        "trt" if name.startswith("TRT_") or name.endswith("_TRT") else _FORMER_DOMAINS.get(domain)
    )
    return find_op(name, domain) or (find_op(name, usual) if usual else None)


def _block_width(graph: onnx.GraphProto) -> int:
    """A file in the blocked layout does not name its processor, but its filters fill the blocks."""
    shapes = {tensor.name: [*tensor.dims, 0, 0] for tensor in graph.initializer}
    producers = (n for n in graph.node if n.domain == _BLOCKED and n.op_type != "ReorderOutput")
    blocked = {name for node in producers for name in node.output}
    for node in graph.node:
        if (node.domain, node.op_type) == (_BLOCKED, "Conv") and len(node.input) > 1:
            filters, depth = shapes.get(node.input[1], [0, 0])[:2]
            if filters % 16 or (depth % 16 == 8 and node.input[0] in blocked):
                return 8
    return 16


class ModelContext:
    def __init__(
        self,
        model: onnx.ModelProto,
        path: Path | None,
        dimensions: Dimensions,
        trusts_declared: bool,
        evaluates: bool,
    ) -> None:
        self.dimensions, self._graph = dimensions, model.graph
        self.trusts_declared = trusts_declared
        self.evaluates = evaluates
        """Whether nodes whose inputs are numbers are run, where their rules give no values."""
        self.functions = Functions(model)
        self.values = Values(path, self._attribute_type)
        self.builder = GraphBuilder(text(model.graph.name) or "graph")
        self.stale: dict[str, str] = {}
        """For each tensor whose declared shape is wrong, how."""
        self.used_declared = False
        self.embedded: list[Tensor] = []
        self.hoisted: dict[str, Tensor] = {}
        """The weights of subgraphs by their paths. The model's own graph declares them."""
        self.omissions: dict[str, str] = {}
        """For each operator with memory that is not counted, a sentence on its first node."""
        self.unknown_ops: dict[str, tuple[str, bool]] = {}
        """For each, its first node, or its first without declared shapes, and which it is."""
        self._classes: dict[tuple[str, str, int], type[Op]] = {}
        self._ops: dict[tuple[Any, ...], Op] = {}
        self._names: WeakKeyDictionary[GraphBuilder, dict[str, int]] = WeakKeyDictionary()
        self.top_names: dict[str, int] = {}
        self._agreeing: set[tuple[bytes, TensorType]] = set()
        self._unknowns: dict[str, Dim] = {}
        self._is_past_fork = False
        self._repeated_nodes = 0

    def op(
        self, entry: Entry, attributes: Sequence[onnx.AttributeProto], opsets: Mapping[str, int]
    ) -> Op:
        """Equal operators are one object, so that repeated layers convert their attributes once."""
        domain = entry.proto.domain
        key: tuple[Any, ...] = (
            entry.op_type,
            domain,
            opsets.get(_domain(domain) if domain else ""),
        )
        if attributes:
            key += tuple([attribute.SerializeToString() for attribute in attributes])
        op = self._ops.get(key)
        if op is None:
            op_class, opset = self.op_class(entry, opsets)
            attrs = self.attributes(attributes)
            if (domain, entry.op_type) == (_BLOCKED, "ReorderInput"):
                attrs["block"] = _block_width(self._graph)
            op = self._ops[key] = op_class(opset, **attrs)
        return op

    def op_class(self, entry: Entry, opsets: Mapping[str, int]) -> tuple[type[Op], int]:
        name, domain = entry.op_type, _domain(entry.proto.domain)
        opset = opsets.get(domain, LATEST_OPSET)
        key = (name, domain, opset)
        if key not in self._classes:
            self._classes[key] = rule_for(name, domain) or fallback.op_class(*key)
        return self._classes[key], opset

    def attributes(self, protos: Iterable[onnx.AttributeProto]) -> dict[str, Any]:
        return {text(proto.name): self.values.attribute(proto) for proto in protos}

    def initializers(self, graph: onnx.GraphProto) -> Iterator[tuple[str, TensorType]]:
        for tensor in graph.initializer:
            yield text(tensor.name), self.values.tensor(tensor)
        for sparse in graph.sparse_initializer:
            yield text(sparse.values.name), self.values.sparse(sparse)

    def hoist(self, path: str, kind: TensorType) -> Tensor:
        """A weight of a subgraph or of a node. It is on the device throughout."""
        name = path
        while name in self.builder.tensors:
            name += "'"
        tensor = self.builder.declare(name, kind, Role.WEIGHT)
        # Two weights with one path cannot be told apart, so the second is not shared.
        self.hoisted[path] = replace(tensor) if path in self.hoisted else tensor
        return tensor

    def unique(self, name: str, builder: GraphBuilder) -> str:
        """A node's name, with a number after it if another node of this graph has it."""
        taken = self.top_names if builder is self.builder else self._names.setdefault(builder, {})
        unique = name
        while unique in taken:
            taken[name] += 1
            unique = f"{name}#{taken[name]}"
        taken[unique] = 1
        return unique

    def reconcile(self, node: Node, tensor: Tensor, kind: onnx.TypeProto | None) -> TensorType:
        """The type of a node's output, checked against the declared one or completed from it."""
        inferred = tensor.type
        if kind is not None and inferred.known_shape is not None:
            self._check_declared(tensor, kind)
        if inferred.members is not None or not _lacks_rank_or_dtype(inferred):
            return inferred
        if node.op.name == "If" and isinstance(truth(node.reads[0].type), Expr):
            # Its rank depends on a dimension, so later declared shapes hold for one rank only.
            self._is_past_fork = True
        if kind is not None and self.trusts_declared and not self._is_past_fork:
            inferred = self._completed(node, tensor, kind)
        if isinstance(node.op, fallback.UnknownOp):
            self._note_unknown(node, inferred)
        return inferred

    def _check_declared(self, tensor: Tensor, kind: onnx.TypeProto) -> None:
        key = (kind.SerializeToString(), tensor.type)
        if key in self._agreeing:
            return
        stated = declared.stated_shape(kind)
        if stated is not None and declared.contradicts(stated, tensor.shape):
            shapes = f"declared {declared.stated_text(stated)} and is {shape_text(tensor.shape)}"
            self.stale[tensor.name] = shapes
        else:
            self._agreeing.add(key)

    def _completed(self, node: Node, tensor: Tensor, kind: onnx.TypeProto) -> TensorType:
        def size(dim: Stated, label: str) -> Dim:
            self.used_declared |= isinstance(dim, int)
            if (known := self.dimensions.size(dim)) is not None:
                return known
            name = str(dim or self.dimensions.unused_name(tensor.name, label, self._unknowns))
            if len(name) > _LONGEST_NAME:  # Exporters write whole formulas as a dimension's name.
                name = name_after(name, "size")
            fresh = symbol(name, low=0, unknown=Unknown(node.name, node.op.name))
            return self._unknowns.setdefault(name, fresh)

        return declared.completed(tensor.type, kind, size)

    def _note_unknown(self, node: Node, kind: TensorType) -> None:
        name = ".".join(filter(None, (node.op.domain, node.op.name)))
        size = kind.nbytes
        is_sized = isinstance(size, int) or bool(size and not any(s.unknown for s in size.symbols))
        if name not in self.unknown_ops or (self.unknown_ops[name][1] and not is_sized):
            self.unknown_ops[name] = (node.name, is_sized)

    def _attribute_type(self, kind: onnx.TypeProto) -> TensorType:
        stated = declared.stated_shape(kind)
        sizes: Any = None if stated is None else [self.dimensions.size(dim) for dim in stated]
        return declared.read_type(kind, None if sizes is None or None in sizes else sizes)

    @property
    def can_repeat(self) -> bool:
        """Optional inference stops well before the limit, to leave room for what is required."""
        return self._repeated_nodes < MAX_REPEATED_NODES // 2

    def count_repeat(self, nodes: int, depth: int) -> None:
        self._repeated_nodes += nodes + NODES_PER_BODY * depth
        if self._repeated_nodes > MAX_REPEATED_NODES:
            raise LimitError(
                f"following the model's loops means inferring more than {MAX_REPEATED_NODES:,} "
                "nodes again, which is the limit. Plan a loop's body as a model by itself."
            )


def _lacks_rank_or_dtype(kind: TensorType) -> bool:
    return kind.known_shape is None or kind.dtype == dtypes.UNKNOWN
