"""Adds the nodes of a graph, a subgraph or a function's body to a builder."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice, starmap
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from liverange.frontends.onnx.context import ModelContext, opsets_of
from liverange.frontends.onnx.declared import read_type, stated_shape
from liverange.frontends.onnx.embedded import (
    COMPILED,
    compiled_file_bytes,
    embedded_weights,
    may_embed,
)
from liverange.frontends.onnx.evaluation import can_run, evaluated
from liverange.frontends.onnx.fallback import Inputs, StandardOp
from liverange.frontends.onnx.order import Entry, entries, in_order, subgraphs
from liverange.frontends.onnx.scopes import scope_from_metadata, scope_from_name
from liverange.frontends.onnx.values import text
from liverange.ir.builder import NOT_KNOWN, GraphBuilder, Types
from liverange.ir.graph import Graph, Node
from liverange.ir.ops.base import Conflict, Context, Op
from liverange.ir.ops.control.bodies import Declared
from liverange.ir.ops.control.flow import ignoring_captures
from liverange.ir.tensors import Role, Tensor, TensorType
from liverange.support.errors import GraphError
from liverange.support.notes import Note
from liverange.support.progress import report_progress

if TYPE_CHECKING:
    import onnx

_TYPE = attrgetter("type")
_NODES_PER_REPORT = 4096
_MAY_NOT_RUN = ("Loop", "SequenceMap")
"""With no trips or no members they have no bodies, and nothing is left out."""


def _report(done: int, count: int) -> None:
    if done and done % _NODES_PER_REPORT == 0:
        report_progress(f"inferring shapes: node {done:,} of {count:,}")


@dataclass
class Frame:
    """A name scope. A subgraph has a builder of its own, and a function shares its caller's."""

    model: ModelContext
    builder: GraphBuilder
    opsets: Mapping[str, int]
    prefix: str = ""
    """Starts the names of its nodes, and keeps them apart from those of other frames."""
    scope: str = ""
    arguments: Mapping[str, onnx.AttributeProto] | None = None
    """Within a function: the attributes that it was called with."""
    results: Mapping[str, str] | None = None
    """For a function's own nodes: the caller's names for its outputs."""
    depth: int = 0
    """How many subgraphs it lies within."""
    is_repeated: bool = False
    """Whether its nodes have been inferred before, with other shapes."""
    path: str = ""
    """Within a subgraph: the prefix of its weights' names, the same each time it is built."""
    outer: dict[Tensor, Tensor] = field(default_factory=dict)
    tensors: dict[str, Tensor | None] = field(default_factory=dict)
    declared: dict[str, onnx.TypeProto] = field(default_factory=dict)

    def declare(self, name: str, kind: TensorType, role: Role) -> None:
        self.tensors[name] = self.builder.declare(name, kind, role)

    def declare_weight(self, local: str, name: str, kind: TensorType) -> None:
        """A subgraph's own weight, which the model's graph holds."""
        tensor = self.tensors[local] = self.builder.declare(name, kind, Role.INPUT)
        hoisted = self.model.hoisted.get(self.path + local.lstrip("/"))
        self.outer[tensor] = hoisted or Tensor(name, kind, Role.WEIGHT)

    def note_declared(self, values: Iterable[onnx.ValueInfoProto]) -> None:
        self.declared.update((text(value.name), value.type) for value in values)

    def add_nodes(self, nodes: Sequence[onnx.NodeProto]) -> None:
        is_top = self.builder is self.model.builder and self.arguments is None
        done = self._add_in_order(nodes) if is_top and not self.model.functions.by_key else 0
        rest = entries(islice(nodes, done, None), start=done)
        for count, entry in enumerate(in_order(rest, self.tensors), done):
            _report(count, len(nodes))
            if self.model.functions.by_key and (
                function := self.model.functions.called_by(entry.proto)
            ):
                self._inline(entry, function)
            else:
                self._add_node(entry)

    def _add_in_order(self, nodes: Sequence[onnx.NodeProto]) -> int:
        """The fast path for large models: a node like an earlier one reuses that one's types.

        Returns how many were added. It stops at the first node that is out of topological order.
        """
        builder, tensors, names, declared = (
            self.builder,
            self.tensors,
            self.model.top_names,
            self.declared,
        )
        earlier: dict[tuple[object, ...], Node] = {}
        find = tensors.get
        for index, proto in enumerate(nodes):
            if not index % _NODES_PER_REPORT:
                _report(index, len(nodes))
            inputs = tuple(map(find, sources := proto.input[:]))
            if all(inputs) and all(sources):
                types = map(id, map(_TYPE, inputs))
            elif all(source in tensors for source in sources if source):
                inputs = tuple(tensors[source] if source else None for source in sources)
                types = map(id, (tensor and tensor.type for tensor in inputs))
            else:
                return index
            name, outputs, attributes = proto.name, proto.output[:], proto.attribute
            key = (proto.op_type, proto.domain, *types, len(outputs))
            if attributes:
                key += tuple([attribute.SerializeToString() for attribute in attributes])
            like, output = earlier.get(key), outputs[0] if outputs else ""
            is_plain = type(name) is type(output) is str and name and name not in names
            if like and is_plain and output and output not in tensors:
                metadata, names[name] = proto.metadata_props, 1
                builder.scope = (metadata and scope_from_metadata(metadata)) or scope_from_name(
                    name
                )
                tensor = tensors[output] = builder.repeat(like, inputs, name, output)
                if output in declared:
                    self.model.reconcile(like, tensor, declared[output])
                continue
            (entry,) = entries([proto], start=index)
            if any(local not in tensors for local in entry.captures):
                return index
            weights = len(builder.resident)
            self._add_node(entry)
            if len(builder.resident) == weights and builder.can_repeat(builder.nodes[-1]):
                earlier[key] = builder.nodes[-1]
        return len(nodes)

    def outputs(self, names: Iterable[str], owner: str) -> Iterator[Tensor]:
        for name in map(text, names):
            tensor = self.tensors.get(name)
            if tensor is None:
                raise GraphError(
                    f"{owner} has the output {name!r}, which nothing defines. "
                    "Remove that output, or export the model again."
                )
            yield tensor

    def _add_node(self, entry: Entry) -> None:
        tensors, builder = self.tensors, self.builder
        name = self._enter(entry)
        attributes = self._attributes(entry)
        if builder is not self.model.builder and (kind := self._constant(entry, attributes)):
            (constant,) = self._output_names(entry)
            self.declare_weight(entry.outputs[0], constant, kind)
            return
        inputs = [tensors.get(source) for source in entry.inputs]
        graphs = subgraphs(attributes) if attributes else None
        if graphs:
            op = self._control_flow(entry, name, attributes, dict(graphs), inputs)
        else:
            op = self.model.op(entry, attributes, self.opsets)
        if isinstance(op, StandardOp):
            op.protos, op.expand = attributes, self._expand
        role = Role.WEIGHT if op.name == "Constant" else Role.INTERMEDIATE
        run = partial(self._run, entry, attributes, inputs) if self.model.evaluates else None
        node = builder.add(op, inputs, self._output_names(entry), name=name, role=role, refine=run)
        if attributes:
            self._note_contents(node, attributes, has_subgraphs=bool(graphs))
        for local, tensor in zip(entry.outputs, node.outputs):
            if tensor is not None:
                tensors[local] = tensor
                if tensor.type.nbytes is None or local in self.declared:
                    kind = self.model.reconcile(node, tensor, self.declared.get(local))
                    if kind is not tensor.type:
                        (tensors[local],) = builder.revise({tensor: replace(tensor, type=kind)})

    def _note_contents(
        self, node: Node, attributes: Sequence[onnx.AttributeProto], has_subgraphs: bool
    ) -> None:
        """Record the weights and the compiled models that a node's attributes contain."""
        model, op = self.model, node.op
        if self.builder is model.builder:  # Within a subgraph they have been declared with it.
            self._embed(type(op), attributes, f"{node.name}/")
        is_idle = op.name in _MAY_NOT_RUN and None not in (t.type.nbytes for t in node.writes)
        if op.name in COMPILED or (has_subgraphs and not node.bodies and not is_idle):
            what = "a compiled model" if op.name in COMPILED else "a subgraph"
            is_absent = compiled_file_bytes(attributes, model.values) is None
            sentence = f"node {node.name!r} ({op.name}) runs {what} whose memory is not planned"
            sentence += ", so the figures are lower bounds."
            if is_absent:
                sentence += " Its file is not in the model's folder, so its weights are left out."
            model.omissions.setdefault(op.name, Note("unplanned-subgraph", sentence))

    def _embed(
        self, rule: type[Op], attributes: Sequence[onnx.AttributeProto], prefix: str
    ) -> None:
        for name, kind in (
            embedded_weights(attributes, self.model.values) if may_embed(rule) else ()
        ):
            self.model.embedded.append(self.model.hoist(prefix + name, kind))

    def _run(
        self,
        entry: Entry,
        attributes: Sequence[onnx.AttributeProto],
        inputs: Sequence[Tensor | None],
        ctx: Context,
        outputs: Types,
    ) -> Types:
        given = [tensor.type if tensor else None for tensor in inputs]
        if not can_run(ctx.op, list(filter(None, given)), outputs):
            return outputs
        return evaluated(entry.proto, attributes, self.opsets, given, outputs)

    def _enter(self, entry: Entry) -> str:
        """Set the builder's scope to the node's module, and return a name of its own for it."""
        metadata = entry.proto.metadata_props
        scope = scope_from_metadata(metadata) if metadata else ""
        self.builder.scope = scope or scope_from_name(entry.name) or self.scope
        name = self.prefix + entry.label.lstrip("/") if self.prefix else entry.label
        return self.model.unique(name, self.builder)

    def _attributes(self, entry: Entry) -> list[onnx.AttributeProto]:
        if self.arguments is None:
            return entry.attributes
        resolved = []
        for attribute in entry.attributes:
            if not attribute.ref_attr_name:
                resolved.append(attribute)
            elif (argument := self.arguments.get(attribute.ref_attr_name)) is not None:
                resolved.append(type(argument)())
                resolved[-1].CopyFrom(argument)
                resolved[-1].name = text(attribute.name)
        return resolved

    def _output_names(self, entry: Entry) -> list[str]:
        for local in entry.outputs:
            if local in self.tensors:
                raise GraphError(
                    f"tensor {local!r} is defined twice, the second time by node {entry.label!r}. "
                    "Give one of them another name, or export the model again."
                )
        if self.results is None:
            return entry.outputs
        return [name and (self.results.get(name) or self.prefix + name) for name in entry.outputs]

    def _inline(self, entry: Entry, function: onnx.FunctionProto) -> None:
        if len(entry.inputs) > len(function.input) or len(entry.outputs) > len(function.output):
            raise GraphError(
                f"node {entry.label!r} has more inputs or outputs than its function "
                f"{function.name!r}. Export the model again."
            )
        callee = self._callee(function, self._enter(entry), self._attributes(entry), self.builder)
        callee.scope = self.builder.scope or entry.label
        callee.path, callee.outer = f"{self.path}{entry.label.lstrip('/')}/", self.outer
        callee.results = dict(zip(map(text, function.output), self._output_names(entry)))
        callee.tensors.update(zip(map(text, function.input), map(self.tensors.get, entry.inputs)))
        for formal, local in zip(map(text, function.output), entry.outputs):
            if local in self.declared:
                callee.declared[formal] = self.declared[local]
        callee.add_nodes(function.node)
        made = callee.outputs(function.output[: len(entry.outputs)], f"function {function.name!r}")
        for local, name, tensor in zip(entry.outputs, self._output_names(entry), made):
            if local:
                self.tensors[local] = tensor if tensor.name == name else self._copy(tensor, name)

    def _copy(self, tensor: Tensor, name: str) -> Tensor:
        """The output of a function that returns one of its inputs, or one tensor twice."""
        node = self.model.unique(f"Identity#{name}", self.builder)
        return self.builder.add("Identity", [tensor], [name], name=node).writes[0]

    def _callee(
        self,
        function: onnx.FunctionProto,
        name: str,
        attributes: Iterable[onnx.AttributeProto],
        builder: GraphBuilder,
    ) -> Frame:
        callee = Frame(
            self.model,
            builder,
            {**self.opsets, **opsets_of(function)},
            f"{name}/",
            arguments={given.name: given for given in (*function.attribute_proto, *attributes)},
            depth=self.depth,
            is_repeated=self.is_repeated,
            tensors=dict.fromkeys(map(text, function.input)),
        )
        callee.note_declared(function.value_info)
        return callee

    def _expand(self, function: onnx.FunctionProto, node: onnx.NodeProto, inputs: Inputs) -> Graph:
        """The body of a function as a graph by itself."""
        callee = self._callee(function, node.name, node.attribute, GraphBuilder(function.name))
        for name, kind in zip(function.input, inputs):
            if kind is not None:
                callee.declare(name, kind, Role.INPUT)
        callee.add_nodes(function.node)
        absent = Tensor("", NOT_KNOWN)
        outputs = function.output[: len(node.output)]
        return callee.builder.build(*(callee.tensors.get(name) or absent for name in outputs))

    def _control_flow(
        self,
        entry: Entry,
        name: str,
        attributes: Sequence[onnx.AttributeProto],
        graphs: Mapping[str, onnx.GraphProto],
        inputs: list[Tensor | None],
    ) -> Op:
        """The operator of a node with subgraphs. What they read is added to `inputs`."""
        captures = {local: self.tensors[local] for local in entry.captures}
        inputs += filter(None, captures.values())
        path = f"{self.path}{entry.label.lstrip('/')}"
        if self.builder is self.model.builder:
            # They are on the device throughout, whichever branch runs and however often.
            path = name
            for key, graph in graphs.items():
                inputs += starmap(self.model.hoist, self._weights_of(graph, f"{path}/{key}/"))
        caller = replace(self, scope=self.builder.scope)
        attrs: dict[str, Any] = self.model.attributes(attributes)
        for key, graph in graphs.items():
            attrs[key] = Subgraph(
                replace(caller, path=f"{path}/{key}/"), graph, f"{name}/{key}", captures
            )
        attrs["captures"] = len(inputs) - len(entry.inputs)
        op_class, opset = self.model.op_class(entry, self.opsets)
        return ignoring_captures(op_class)(opset, **attrs)

    def _weights_of(self, graph: onnx.GraphProto, prefix: str) -> Iterator[tuple[str, TensorType]]:
        """The initializers and constants of a subgraph, at any depth. It embeds the rest."""
        for name, kind in self.model.initializers(graph):
            yield prefix + name.lstrip("/"), kind
        yield from self._weights_in(graph.node, prefix)

    def _weights_in(
        self, nodes: Iterable[onnx.NodeProto], prefix: str
    ) -> Iterator[tuple[str, TensorType]]:
        for entry in entries(nodes):
            attributes, inner = self._attributes(entry), f"{prefix}{entry.label.lstrip('/')}/"
            if function := self.model.functions.called_by(entry.proto):
                callee = self._callee(function, "", attributes, self.builder)
                yield from callee._weights_in(function.node, inner)
            elif kind := self._constant(entry, attributes):
                yield prefix + entry.outputs[0].lstrip("/"), kind
            elif attributes:
                self._embed(self.model.op_class(entry, self.opsets)[0], attributes, inner)
            for key, graph in subgraphs(attributes):
                yield from self._weights_of(graph, f"{inner}{key}/")

    def _constant(
        self, entry: Entry, attributes: Sequence[onnx.AttributeProto]
    ) -> TensorType | None:
        is_constant = entry.op_type == "Constant" and entry.proto.domain in ("", "ai.onnx")
        if is_constant and len(attributes) == len(entry.outputs) == 1 and entry.outputs[0]:
            return self.model.values.constant(attributes[0])
        return None


@dataclass(eq=False)
class Subgraph:
    """A graph attribute, which a control-flow rule builds with the inputs that it chooses.

    What it captures and its own weights belong to the outer graph, so here they are inputs too.
    """

    caller: Frame
    proto: onnx.GraphProto
    name: str
    captures: Mapping[str, Tensor | None]
    builds: int = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """Its node has the bodies that it built, so a pickle need not hold the whole importer."""
        return str, (self.name,)

    @property
    def can_repeat(self) -> bool:
        return self.caller.model.can_repeat

    def build(self, inputs: Sequence[TensorType], tag: str = "") -> Graph:
        model, graph, depth = self.caller.model, self.proto, self.caller.depth + 1
        is_repeated = self.caller.is_repeated or self.builds > 0
        self.builds += 1
        if is_repeated:
            model.count_repeat(len(graph.node), depth)
        frame = replace(
            self.caller,
            builder=GraphBuilder(self.name),
            prefix=f"{self.name}{tag}/",
            results=None,
            depth=depth,
            is_repeated=is_repeated,
            outer={},
            tensors={},
            declared={},
        )
        self._declare_edges(frame, inputs)
        frame.note_declared((*graph.value_info, *graph.output))
        frame.add_nodes(graph.node)
        names = (value.name for value in graph.output)
        outputs = frame.outputs(names, f"subgraph {self.name!r}")
        return frame.builder.build(*outputs, outer=frame.outer)

    def declared_inputs(self) -> dict[str, Declared]:
        weights = {tensor.name for tensor in self.proto.initializer}
        declared = {}
        for value in (value for value in self.proto.input if value.name not in weights):
            sizes = (n if isinstance(n, int) else None for n in stated_shape(value.type) or ())
            declared[text(value.name)] = Declared(read_type(value.type).dtype, tuple(sizes))
        return declared

    def _declare_edges(self, frame: Frame, inputs: Sequence[TensorType]) -> None:
        weights = dict(frame.model.initializers(self.proto))
        formal = [text(value.name) for value in self.proto.input]
        if len(formal) != len(inputs):  # Old files list weights as inputs.
            formal = [name for name in formal if name not in weights]
        if len(formal) != len(inputs):
            raise Conflict(f"its subgraph takes {len(formal)} inputs and is given {len(inputs)}")
        for name, kind in zip(formal, inputs):
            frame.declare(name, kind, Role.INPUT)
        for name, kind in weights.items():
            if name not in frame.tensors:
                frame.declare_weight(name, name, kind)
        made = {text(name) for node in self.proto.node for name in node.output}
        for name, tensor in self.captures.items():
            if name in frame.tensors or name in made:
                continue  # Another branch captures it, and this one has its own of that name.
            frame.tensors[name] = None
            if tensor is not None:
                frame.declare(name, tensor.type, Role.INPUT)
                frame.outer[frame.builder.inputs[-1]] = tensor
