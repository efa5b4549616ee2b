"""From a .tflite model to a graph."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from liverange.frontends.tflite.model import RESOURCE, Model, Operator, Subgraph, TensorDef
from liverange.frontends.tflite.ops import ELEMENTWISE, RESHAPES, op_class, operator_of
from liverange.frontends.tflite.reader import read_bytes, read_file
from liverange.ir.graph import Graph, Node
from liverange.ir.symbolic.dims import Dim
from liverange.ir.tensors import Role, Space, Tensor, TensorType
from liverange.support.errors import GraphError, UsageError
from liverange.support.files import PathLike

TARGET = "tflite-micro"


def load_tflite(source: PathLike | bytes) -> Graph:
    if isinstance(source, str | os.PathLike):
        return graph_of(read_file(source), Path(source).absolute())
    return graph_of(read_bytes(bytes(source)))


@dataclass(frozen=True, eq=False, repr=False)
class TfliteOrigin:
    """A model, and the record in it that each tensor of its graph stands for."""

    model: Model
    path: Path | None = None
    tensors: dict[str, TensorDef] = field(default_factory=dict)
    """Such a record has the tensor's scales and zero points."""
    dims: Mapping[str, Dim] = field(default_factory=dict)
    inputs: Mapping[str, Sequence[int]] = field(default_factory=dict)

    def reload(self, dims: Mapping[str, Dim], inputs: Mapping[str, Sequence[int]]) -> Graph:
        if inputs:
            raise UsageError(
                "TFLite Micro runs a model only at the shapes in its file. Convert it with others.",
                option="inputs",
            )
        return graph_of(self.model, self.path)

    def in_order(self, nodes: Sequence[Node]) -> Model:
        """The model with its operators in this order, for which no old offline plan holds."""
        operators = tuple(map(operator_of, nodes))
        main, *others = self.model.subgraphs
        if operators == main.operators:
            return self.model
        subgraphs = (replace(main, operators=operators), *others)
        return replace(self.model, subgraphs=subgraphs, offsets=None)


def graph_of(model: Model, path: Path | None = None) -> Graph:
    importer = _Importer(TfliteOrigin(model, path))
    main = importer.graph(0)
    for (_, name), value in model.resource_variables().items():
        if value:
            importer.resident.append(Tensor(importer.unique(name), _type_of(value), Role.STATE))
    name = path.stem if path else main.name
    resident = tuple(importer.resident)
    return replace(main, name=name, resident=resident, origin=importer.origin, target=TARGET)


class _Importer:
    """Builds each subgraph once. The main graph has the weights and the variables of all."""

    def __init__(self, origin: TfliteOrigin) -> None:
        self.origin, self.model = origin, origin.model
        self.resident: list[Tensor] = []
        self.graphs: dict[int, Graph] = {}
        self.names: dict[str, int] = {}

    def unique(self, stem: str) -> str:
        """A file's tensors may have equal names, or none."""
        name = stem = stem or "tensor"
        while name in self.names:
            self.names[stem] += 1
            name = f"{stem}#{self.names[stem]}"
        self.names[name] = 0
        return name

    def graph(self, index: int) -> Graph:
        if index not in self.graphs:
            self.graphs[index] = _SubgraphImporter(self, index).graph()
        return self.graphs[index]


class _SubgraphImporter:
    def __init__(self, parent: _Importer, index: int) -> None:
        self.parent, self.index = parent, index
        self.subgraph: Subgraph = parent.model.subgraphs[index]
        self.tensors: dict[TensorDef, Tensor] = {}
        self.inputs: list[Tensor] = []
        self.outer: dict[Tensor, Tensor] = {}
        self.last_stateful: tuple[str, ...] = ()
        operators = enumerate(self.subgraph.operators)
        self.last_use = {tensor: step for step, op in operators for tensor in op.reads}
        self.last_use.update(dict.fromkeys(self.subgraph.outputs, len(self.subgraph.operators)))

    def graph(self) -> Graph:
        for record in self.subgraph.inputs:
            self._read(record)
        nodes = tuple(self._node(step, op) for step, op in enumerate(self.subgraph.operators))
        outputs = tuple(map(self._read, self.subgraph.outputs))
        name = self.subgraph.name or f"subgraph{self.index}"
        return Graph(name, (*self.inputs, *self.outer), (), nodes, outputs, outer=self.outer)

    def _node(self, step: int, operator: Operator) -> Node:
        prefix = f"subgraph{self.index}." if self.index else ""
        name = f"{prefix}{operator.name}_{step}"
        # State that an operator writes is no new tensor, so it stands among the node's inputs.
        state = [record for record in operator.outputs if _is_state(record)]
        inputs = tuple(self._read(r) if r else None for r in (*operator.inputs, *state))
        outputs = tuple(self._write(r, name) for r in operator.outputs if not _is_state(r))
        after: tuple[str, ...] = ()
        if state or operator.calls or operator.is_custom or any(map(_is_state, operator.reads)):
            after, self.last_stateful = self.last_stateful, (name,)
        results = tuple(tensor.type for tensor in outputs)
        op = op_class(operator.name, operator.is_custom)(operator=operator, results=results)
        bodies = tuple(map(self.parent.graph, operator.calls))
        scope, overwrites = outputs[0].scope if outputs else "", self._overwritten(step, operator)
        return Node(name, op, inputs, outputs, scope, "", bodies, overwrites, (), after)

    def _overwritten(self, step: int, operator: Operator) -> int | None:
        """The input whose place the file's offline plan gives to the result."""
        offsets = self.parent.model.offsets or {}
        if operator.name not in ELEMENTWISE | RESHAPES or len(operator.outputs) != 1:
            return None
        result = operator.outputs[0]
        for position, x in enumerate(operator.inputs):
            if x is None or x not in offsets or self.last_use[x] != step:
                continue
            if (offsets[x], x.nbytes) == (offsets.get(result), result.nbytes):
                return position
        return None

    def _read(self, record: TensorDef) -> Tensor:
        """What nothing has written is an input, even if the subgraph does not list it."""
        if record in self.tensors:
            return self.tensors[record]
        if record.is_constant or _is_state(record):
            role = Role.STATE if _is_state(record) else Role.WEIGHT
            self.parent.resident.append(resident := self._define(record, role))
            if self.index:  # A body takes it from the main graph, as an input.
                self.tensors[record] = replace(resident, role=Role.INPUT)
                self.outer[self.tensors[record]] = resident
        else:
            self.inputs.append(self._define(record, Role.INPUT))
        return self.tensors[record]

    def _write(self, record: TensorDef, node: str) -> Tensor:
        if record in self.tensors:
            raise GraphError(
                f"operator {node!r} writes tensor {record.name!r:.80}, which is already in use. "
                "The operators are out of order, or form a cycle. Convert the model again."
            )
        is_output = self.last_use.get(record) == len(self.subgraph.operators)
        return self._define(record, Role.OUTPUT if is_output else Role.INTERMEDIATE)

    def _define(self, record: TensorDef, role: Role) -> Tensor:
        name = self.parent.unique(record.name)
        self.parent.origin.tensors[name] = record
        space = Space.FLASH if role is Role.WEIGHT else Space.DEVICE
        self.tensors[record] = Tensor(name, _type_of(record), role, _scope(record.name), space)
        return self.tensors[record]


def _is_state(record: TensorDef) -> bool:
    """The handle of a resource variable lives in its operator's record."""
    return record.is_variable or record.dtype == RESOURCE


def _type_of(record: TensorDef) -> TensorType:
    kind = TensorType(record.dtype, record.shape)
    is_index = record.dtype.name in ("int32", "int64") and not record.quantization
    return kind.with_values(record.integers()) if is_index and kind.small_shape else kind


def _scope(name: str) -> str:
    """The converter joins the names of the layers that it fuses with semicolons."""
    return ".".join(filter(None, name.partition(";")[0].split("/")[:-1]))
