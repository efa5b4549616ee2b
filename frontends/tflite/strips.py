"""Writes the regions of a `Solution` as strips, one after another, in TFLite's own operators.

Each strip takes its rows with SLICE, runs a copy of each operator on just the rows that later ones
need, and leaves a piece of each output for a CONCATENATION. A window that reached into implicit
padding gets a PAD of the same values, so every element is computed from the same numbers as before.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple, cast

import numpy as np

import liverange.frontends.tflite.axis_rules  # noqa: F401  It registers the rules.
from liverange.frontends.tflite.importer import TfliteOrigin
from liverange.frontends.tflite.model import MAX_CONCATENATED, Model, Operator, Options, TensorDef
from liverange.frontends.tflite.ops import RESHAPES, operator_of
from liverange.frontends.tflite.windows import CONVOLUTIONS, POOLS, VALID, window
from liverange.ir import dtypes
from liverange.ir.graph import Graph, Node
from liverange.ir.ops.axes import Along, dependence
from liverange.ir.regions import Region, Solution
from liverange.ir.tensors import Role
from liverange.support.errors import GraphError

_SLICED_DTYPES = ("float32", "int8", "int16", "int32")
# The version of an operator that first took each dtype, which LiteRT checks.
_VERSIONS = {
    "SLICE": {"int8": 2, "int16": 4},
    **{name: {"int8": 2, "int16": 3} for name in ("PAD", "PADV2", "CONCATENATION")},
}


class Unwritable(GraphError):
    def __init__(self) -> None:
        super().__init__("these strips cannot be written with TFLite's operators.")


class Piece(NamedTuple):
    """A tensor that holds the elements of another from `start` up to `stop`, along one axis."""

    tensor: TensorDef
    start: int
    stop: int


def can_cut(node: Node) -> bool:
    tensors = [*node.reads, *node.writes]
    activations = [tensor for tensor in tensors if tensor.role is not Role.WEIGHT]
    return all(
        tensor.dtype.name in _SLICED_DTYPES and tensor.type.rank <= 4 and tensor.role != Role.STATE
        for tensor in activations
    )


def in_strips(graph: Graph, solution: Solution) -> Model:
    """The model with each region in the place of its last operator, and with no offline plan."""
    order, emitter, origin = list(graph.nodes), _Emitter(), cast(TfliteOrigin, graph.origin)
    for region in solution.regions:
        order = _gathered(order, region)
    region_of = {name: region for region in solution.regions for name in region.nodes}
    done: set[str] = set()
    for node in order:
        if node.name not in region_of:
            emitter.operators.append(operator_of(node))
        elif node.name not in done:
            _RegionWriter(graph, origin, region_of[node.name], emitter).write()
            done.update(region_of[node.name].nodes)
    main, *others = origin.model.subgraphs
    used = dict.fromkeys(t for op in emitter.operators for t in (*op.reads, *op.outputs))
    gone = {t for op in main.operators for t in (*op.reads, *op.outputs) if t not in used}
    gone.difference_update(main.inputs, main.outputs)
    tensors = dict.fromkeys(tensor for tensor in main.tensors if tensor not in gone) | used
    main = replace(main, tensors=tuple(tensors), operators=tuple(emitter.operators))
    return replace(origin.model, subgraphs=(main, *others), offsets=None)


def _gathered(order: list[Node], region: Region) -> list[Node]:
    """With the region's nodes adjacent. What waits for one of them moves behind them all."""
    members = set(region.nodes)
    end = 1 + max(index for index, node in enumerate(order) if node.name in members)
    before, inside, behind = [], [], []
    made: set[str] = set()
    delayed: set[str] = set()
    for node in order[:end]:
        needs = {tensor.name for tensor in node.reads} | {f"after {name}" for name in node.after}
        gives = {tensor.name for tensor in node.writes} | {f"after {node.name}"}
        if node.name in members:
            if needs & delayed:
                raise Unwritable
            inside.append(node)
            made |= gives
        elif needs & made or needs & delayed:
            behind.append(node)
            delayed |= gives
        else:
            before.append(node)
    return [*before, *inside, *behind, *order[end:]]


class _Emitter:
    """Collects operators. Equal constants are one tensor, since each takes a record in the tail."""

    def __init__(self) -> None:
        self.operators: list[Operator] = []
        self._constants: dict[tuple[tuple[int, ...], bytes], TensorDef] = {}

    def integers(self, values: Sequence[int] | Sequence[Sequence[int]]) -> TensorDef:
        array = np.array(values, "<i4")
        key = array.shape, array.tobytes()
        if key not in self._constants:
            name = ",".join(map(str, array.ravel()))
            self._constants[key] = TensorDef(name, dtypes.INT32, array.shape, data=key[1])
        return self._constants[key]

    def add(
        self,
        name: str,
        inputs: Sequence[TensorDef],
        result: TensorDef,
        options: Options | None = None,
    ) -> None:
        version = _VERSIONS.get(name, {}).get(result.dtype.name, 1)
        options = options or Options()
        self.operators.append(Operator(name, tuple(inputs), (result,), options, version=version))

    def slice(self, piece: Piece, axis: int, start: int, stop: int) -> TensorDef:
        if (start, stop) == (piece.start, piece.stop):
            return piece.tensor
        result = _resized(piece.tensor, axis, start, stop)
        begin = [0] * len(result.shape)
        begin[axis] = start - piece.start
        self.add("SLICE", [piece.tensor, self.integers(begin), self.integers(result.shape)], result)
        return result

    def pad(self, x: TensorDef, paddings: list[list[int]], value: TensorDef | None) -> TensorDef:
        """Without a value it pads with what stands for zero."""
        if not any(map(any, paddings)):
            return x
        shape = tuple(size + sum(pair) for size, pair in zip(x.shape, paddings))
        result = TensorDef(f"{x.name}:padded", x.dtype, shape, x.quantization)
        inputs = [x, self.integers(paddings), *([value] if value else [])]
        self.add("PADV2" if value else "PAD", inputs, result)
        return result

    def join(self, pieces: list[Piece], axis: int, whole: TensorDef) -> None:
        options = Options("ConcatenationOptions", {"axis": axis})
        while len(pieces) > MAX_CONCATENATED:
            count = min(MAX_CONCATENATED, len(pieces) - MAX_CONCATENATED + 1)
            start, stop = pieces[0].start, pieces[count - 1].stop
            group = _resized(whole, axis, start, stop)
            self.add("CONCATENATION", [p.tensor for p in pieces[:count]], group, options=options)
            pieces = [Piece(group, start, stop), *pieces[count:]]
        self.add("CONCATENATION", [piece.tensor for piece in pieces], whole, options=options)


class _RegionWriter:
    def __init__(self, graph: Graph, origin: TfliteOrigin, region: Region, emit: _Emitter) -> None:
        self.region, self.emit = region, emit
        self.cuts = {origin.tensors[name]: cut for name, cut in region.results.items()}
        self.rules: dict[Operator, dict[int, Along]] = {}
        members = set(region.nodes)
        for node in (node for node in graph.nodes if node.name in members):
            rule = dependence(node, region.results[node.writes[0].name].axis)
            self.rules[operator_of(node)] = dict(rule or {})
        main = origin.model.main
        outside = {t for op in main.operators if op not in self.rules for t in op.reads}
        self.outputs = [tensor for tensor in self.cuts if tensor in outside.union(main.outputs)]

    def write(self) -> None:
        pieces: dict[TensorDef, list[Piece]] = {tensor: [] for tensor in self.outputs}
        for first, last in pairwise([0, *self.region.bounds(), None]):
            wanted = {tensor: self._rows(tensor, first or 0, last) for tensor in self.outputs}
            made: dict[TensorDef, Piece] = {}
            needs = self._needs(wanted)
            for operator in self.rules:
                made[operator.outputs[0]] = self._copy(operator, *needs[operator.outputs[0]], made)
            for tensor, rows in wanted.items():
                part = self.emit.slice(made[tensor], self.cuts[tensor].axis, *rows)
                pieces[tensor].append(Piece(part, *rows))
        for tensor, parts in pieces.items():
            self.emit.join(parts, self.cuts[tensor].axis, tensor)

    def _rows(self, tensor: TensorDef, first: int, last: int | None) -> tuple[int, int]:
        cut = self.cuts[tensor]
        size = tensor.shape[cut.axis]
        return _clipped(first * cut.rate, size if last is None else last * cut.rate, size)

    def _needs(self, wanted: dict[TensorDef, tuple[int, int]]) -> dict[TensorDef, tuple[int, int]]:
        """The rows of each result that this strip's pieces of the outputs depend on."""
        needs = dict(wanted)
        for operator, rule in reversed(self.rules.items()):
            if operator.outputs[0] not in needs:
                raise Unwritable
            for position, along in rule.items():
                x = operator.reads[position]
                if x in self.cuts:
                    rows = along.needs(*needs[operator.outputs[0]])
                    start, stop = _clipped(*rows, x.shape[along.axis])
                    known = needs.get(x, (start, stop))
                    needs[x] = min(start, known[0]), max(stop, known[1])
        return needs

    def _copy(self, op: Operator, start: int, stop: int, made: dict[TensorDef, Piece]) -> Piece:
        """Emit the operator for these rows of its result. It may make a few more."""
        axis, inputs, beyond = self.cuts[op.outputs[0]].axis, op.reads, [0, 0]
        for position, along in self.rules[op].items():
            x, (low, high) = inputs[position], along.needs(start, stop)
            size = x.shape[along.axis]
            source = made.get(x, Piece(x, 0, size))
            inputs[position] = self.emit.slice(source, along.axis, *_clipped(low, high, size))
            beyond = [max(-low, 0), max(high - size, 0)]
            if along.spread > 1:
                start, stop = low * along.spread, high * along.spread
        if op.name in ("PAD", "PADV2"):
            paddings = np.reshape(inputs[1].integers() or [], (-1, 2)).tolist()
            paddings[axis] = beyond
            value = inputs[2] if len(inputs) > 2 else None
            return Piece(self.emit.pad(inputs[0], paddings, value), start, stop)
        result = _resized(op.outputs[0], axis, start, stop)
        if op.name in RESHAPES:
            self.emit.add("RESHAPE", [inputs[0], self.emit.integers(result.shape)], result)
            return Piece(result, start, stop)
        if op.name == "RESIZE_NEAREST_NEIGHBOR":
            inputs[1] = self.emit.integers(result.shape[1:3])
        elif op.name in (*CONVOLUTIONS, *POOLS) and axis:
            inputs[0] = self._padded_input(op, inputs[0], axis, beyond)
            if op.options["padding"] != VALID:
                values = {**op.options.values, "padding": VALID}
                op = replace(op, options=replace(op.options, values=values))
        omitted = op.inputs[len(inputs) :]  # Such as a bias.
        self.emit.operators.append(replace(op, inputs=(*inputs, *omitted), outputs=(result,)))
        return Piece(result, start, stop)

    def _padded_input(self, op: Operator, x: TensorDef, axis: int, beyond: list[int]) -> TensorDef:
        """A strip's edges are not the image's, so its padding must be spelt out on both axes."""
        paddings = [[0, 0], *([window(op, n).before, window(op, n).after] for n in (1, 2)), [0, 0]]
        paddings[axis] = beyond
        return self.emit.pad(x, paddings, _lowest(x) if op.name == "MAX_POOL_2D" else None)


def _lowest(like: TensorDef) -> TensorDef:
    """A constant that no maximum ever picks."""
    kind = np.dtype(like.dtype.name)
    value = np.finfo(kind).min if like.dtype.kind == "float" else np.iinfo(kind).min
    return TensorDef("lowest", like.dtype, (1,), like.quantization, np.array(value, kind).tobytes())


def _clipped(start: int, stop: int, size: int) -> tuple[int, int]:
    if max(start, 0) >= min(stop, size):
        raise Unwritable  # The strip would lie wholly in padding, and tensors cannot be empty.
    return max(start, 0), min(stop, size)


def _resized(tensor: TensorDef, axis: int, start: int, stop: int) -> TensorDef:
    """Its name is short, since a file has one for each strip."""
    shape = (*tensor.shape[:axis], stop - start, *tensor.shape[axis + 1 :])
    stem = tensor.name.partition(";")[0].partition("[")[0]
    return TensorDef(f"{stem}[{start}:{stop}]", tensor.dtype, shape, tensor.quantization)
