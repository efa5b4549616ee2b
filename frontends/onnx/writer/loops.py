"""Turns a region into a Loop that runs its nodes on one piece of an axis at a time.

All lengths are worked out when the model runs, so it keeps its dynamic dimensions. Each trip reads
a window of the same length, and the last window is moved back to end where the tensors do. A window
lacks a whole number of units, so every stride meets it as it would the whole tensor. The nodes keep
their padding. What that spoils lies within the halo, which is cut off before the pieces are joined.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from liverange.frontends.onnx.writer.emitter import Emitter, Number
from liverange.frontends.onnx.writer.sizes import Sizes
from liverange.frontends.onnx.writer.weights import BodyWeights
from liverange.ir.dtypes import ONNX_DTYPES
from liverange.ir.graph import Node
from liverange.ir.ops.axes import shape_operand
from liverange.ir.regions import Cut, Region
from liverange.ir.symbolic.dims import Dim, Expr
from liverange.ir.tensors import Tensor

_TO_THE_END = 2**63 - 1
_CODES = {dtype: code for code, dtype in ONNX_DTYPES.items()}

Operands = dict[tuple[str, int], ir.Value | None]
"""By node and input, what stands for each operand within one graph."""


@dataclass(frozen=True)
class Source:
    """The model that is being rewritten."""

    nodes: Mapping[str, Node]
    written: Mapping[str, ir.Node]
    """The file's node for each of ours."""
    tensors: Mapping[str, Tensor]
    sizes: Sizes
    constants: frozenset[ir.Value]
    labels: Mapping[Dim, str]
    """The file's names for its dynamic dimensions."""


class Trips(NamedTuple):
    """A loop's figures, in units."""

    total: Number
    step: Number
    overlap: Number
    """What the last piece repeats of the one before it."""
    dropped: Number
    """What a window lacks of the whole length."""


Around = Sequence[tuple[Region, Number]]
"""The loops around a node from the outermost in, each with the units that its windows lack."""


def _equal_steps(emit: Emitter, last: Number, total: Number) -> tuple[Number, Number]:
    """The least step with which so many pieces reach unit `last`, and by how much they pass it."""
    beyond = emit.subtract(emit.add(total, -1), emit.op("Mod", last, total))
    return emit.add(emit.divide(last, total), 1), emit.op("Max", beyond, 0)


class LoopWriter:
    def __init__(
        self, source: Source, region: Region, outer: Emitter, given: Operands, around: Around = ()
    ) -> None:
        self._source, self._region, self._outer, self._given = source, region, outer, given
        self._trips = self._count_trips(around)
        self._around = (*around, (region, self._trips.dropped))
        name = outer.names.fresh(f"{outer.prefix}/pieces")
        self._body = Emitter(ir.Graph([], [], nodes=[], name=name), outer.names, name)
        self._weights = BodyWeights(self._body, source.constants)
        self._made: dict[str, ir.Value] = {}
        self._trip = self._body_input("trip", ir.TensorType(ir.DataType.INT64), ir.Shape([]))
        offset = self._body.multiply(self._trip, self._trips.step)
        self._start = self._body.least(offset, self._trips.dropped)

    def write(self) -> dict[str, ir.Value]:
        """Add the loop to the outer graph. Returns the region's outputs, joined."""
        region, outer, body = self._region, self._outer, self._body
        going = self._body_input("going", ir.TensorType(ir.DataType.BOOL), ir.Shape([]))
        self._body_output(body.op("Identity", going), going)
        self._write_nodes()
        empty: list[ir.Value] = []
        filled: dict[str, list[ir.Value]] = {name: [] for name in region.outputs}
        for name, sequences in filled.items():
            dtype = self._dtype(name)
            for part in self._parts(name):
                pieces = self._body_input("pieces", ir.SequenceType(ir.TensorType(dtype)))
                self._body_output(body.op("SequenceInsert", pieces, part), pieces)
                empty.append(outer.op("SequenceEmpty", dtype=int(dtype)))
                sequences.append(outer.value("pieces"))
        results = [sequence for sequences in filled.values() for sequence in sequences]
        outer.node("Loop", [self._trips.total, None, *empty], results, body=body.graph)
        return {name: self._joined(name, *sequences) for name, sequences in filled.items()}

    def _count_trips(self, around: Around) -> Trips:
        """The pieces are as equal as can be, and at most `chunk` long."""
        region, emit = self._region, self._outer
        # An input that is broadcast at some sizes has a length of 1 there, and so leaves one trip.
        length = emit.least(*self._lengths(around))
        halo = sum(region.halo)
        # These are rounded up in a way that keeps the formulas of the saved model's sizes short.
        last = emit.op("Max", emit.subtract(length, halo + 1), 0)
        total = emit.add(emit.divide(last, region.chunk), 1)
        step, overlap = (1, 0) if region.chunk == 1 else _equal_steps(emit, last, total)
        dropped = emit.subtract(length, emit.least(length, emit.add(step, halo)))
        return Trips(total, step, overlap, dropped)

    def _lengths(self, around: Around) -> Iterator[Number]:
        region, emit = self._region, self._outer
        for node in map(self._source.nodes.__getitem__, region.nodes):
            cuts = [region.operands.get((node.name, i)) for i in range(len(node.inputs))]
            for index, (tensor, cut) in enumerate(zip(node.inputs, cuts)):
                whole = self._given.get((node.name, index))
                if tensor and cut and whole and tensor.name not in region.results:
                    yield emit.divide(emit.length(whole, cut.axis), cut.rate)
            if not any(cuts):  # It makes the axis, as an Expand does.
                cut = region.results[node.writes[0].name]
                yield emit.divide(self._local_size(node.writes[0], cut.axis, around), cut.rate)

    def _write_nodes(self) -> None:
        """Each inner region is written where its last node stands, and what waits for it after."""
        region, done = self._region, set[str]()
        inner = {name: each for each in region.inner for name in each.nodes}
        producers = {t.name: n for n in region.nodes for t in self._source.nodes[n].writes}
        stack = list(reversed(region.nodes))
        while stack:
            name = stack[-1]
            group = inner[name].nodes if name in inner else (name,)
            needed = (producers.get(t.name) for n in group for t in self._source.nodes[n].reads)
            waiting = [n for n in needed if n and n not in done and n not in group]
            if waiting:
                stack += waiting
            elif stack.pop() not in done:
                done.update(group)
                if name in inner:
                    self._write_inner(inner[name])
                else:
                    self._write_node(self._source.nodes[name])

    def _write_inner(self, inner: Region) -> None:
        given: Operands = {}
        for node in map(self._source.nodes.__getitem__, inner.nodes):
            for index, tensor in enumerate(node.inputs):
                if tensor and tensor.name not in inner.results and index != shape_operand(node):
                    given[node.name, index] = self._operand(node, index)
        self._made.update(LoopWriter(self._source, inner, self._body, given, self._around).write())

    def _write_node(self, node: Node) -> None:
        inputs: list[ir.Value | None] = []
        for index in range(len(node.inputs)):
            if index == shape_operand(node):
                inputs.append(self._local(self._local_shape(node.writes[0], self._around)))
            else:
                inputs.append(self._weights.local(self._operand(node, index), node))
        copied = self._body.copy(self._source.written[node.name], inputs, "_piece")
        self._made.update((t.name, value) for t, value in zip(node.outputs, copied.outputs) if t)

    def _operand(self, node: Node, index: int) -> ir.Value | None:
        tensor, cut = node.inputs[index], self._region.operands.get((node.name, index))
        if tensor is None or tensor.name in self._made:
            return self._made[tensor.name] if tensor else None
        whole = self._given[node.name, index]
        return self._window(whole, cut) if whole and cut else whole

    def _window(self, whole: ir.Value, cut: Cut) -> ir.Value:
        """A Gather, unlike a Slice, shows every tool that all trips have the same shapes."""
        outer, body = self._outer, self._body
        lacking = outer.multiply(self._trips.dropped, cut.rate)
        first = outer.op("Range", 0, outer.subtract(outer.length(whole, cut.axis), lacking), 1)
        indices = body.add(first, body.multiply(self._start, cut.rate))
        return body.op("Gather", whole, indices, axis=cut.axis)

    def _local(self, vector: ir.Value | list[int]) -> ir.Value:
        return vector if isinstance(vector, ir.Value) else self._body.constant(vector)

    def _local_shape(self, tensor: Tensor, around: Around) -> ir.Value | list[int]:
        sizes = (self._local_size(tensor, axis, around) for axis in range(len(tensor.shape)))
        return self._outer.vector(*sizes)

    def _local_size(self, tensor: Tensor, axis: int, around: Around) -> Number:
        """Only a Reshape is asked for an axis that is folded, and it works that out itself."""
        cuts = [(region.results[tensor.name], dropped) for region, dropped in around]
        cuts = [(cut, dropped) for cut, dropped in cuts if cut.axis == axis]
        if any(cut.is_folded for cut, _ in cuts):
            return -1
        size = self._source.sizes(tensor.shape[axis])
        for cut, dropped in cuts:
            size = self._outer.subtract(size, self._outer.multiply(dropped, cut.rate))
        return size

    def _parts(self, name: str) -> list[ir.Value]:
        """A window's result as its middle, and what lies before and after that.

        Only the first trip's front and the last trip's back are right. Keeping them all gives every
        trip the same shapes, so that the model's memory has a formula.
        """
        made, (axis, rate, _), outer = self._made[name], self._region.results[name], self._outer
        if not self._region.has_windows:
            return [made]
        start = self._region.halo[0] * rate
        stop = self._local(outer.vector(outer.add(outer.multiply(self._trips.step, rate), start)))
        ends = (([start], stop), ([0], [start]), (stop, [_TO_THE_END]))
        return [self._body.op("Slice", made, first, last, [axis]) for first, last in ends]

    def _joined(self, name: str, pieces: ir.Value, *edges: ir.Value) -> ir.Value:
        region, emit, trips = self._region, self._outer, self._trips
        axis, rate, _ = region.results[name]
        if region.chunk > 1:
            overlap = emit.multiply(trips.overlap, rate)
            last = emit.op("SequenceAt", pieces, -1)
            last = emit.op("Slice", last, emit.vector(overlap), [_TO_THE_END], [axis])
            pieces = emit.op("SequenceInsert", emit.op("SequenceErase", pieces), last)
        if edges:
            pieces = emit.op("SequenceInsert", pieces, emit.op("SequenceAt", edges[0], 0), 0)
            pieces = emit.op("SequenceInsert", pieces, emit.op("SequenceAt", edges[1], -1))
        joined = emit.op("ConcatFromSequence", pieces, axis=axis)
        if edges or region.chunk > 1:  # It changes nothing, but keeps later formulas short.
            tensor = self._source.tensors[name]
            joined = emit.op("Reshape", joined, self._local_shape(tensor, self._around[:-1]))
        joined.dtype, joined.shape = self._dtype(name), self._declared_shape(name)
        return joined

    def _declared_shape(self, name: str) -> ir.Shape:
        """The runtime fuses and reuses by the shapes that it knows, and a sequence hides them."""
        cut = {region.results[name].axis for region, _ in self._around[:-1]}
        sizes = [None if i in cut else n for i, n in enumerate(self._source.tensors[name].shape)]
        labels = self._source.labels
        return ir.Shape([labels.get(n) if isinstance(n, Expr) else n for n in sizes])

    def _dtype(self, name: str) -> ir.DataType:
        return ir.DataType(_CODES[self._source.tensors[name].dtype])

    def _body_input(
        self, label: str, kind: ir.TypeProtocol, shape: ir.Shape | None = None
    ) -> ir.Value:
        value = self._body.value(label, kind)
        value.shape = shape
        self._body.graph.inputs.append(value)
        return value

    def _body_output(self, value: ir.Value, like: ir.Value) -> None:
        value.type, value.shape = like.type, like.shape
        self._body.graph.outputs.append(value)
