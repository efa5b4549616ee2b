"""An ONNX model under `shrink`: steered by its file's order, and with its regions as Loops."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import cast

import onnx

from liverange.analysis.analyzer import Analyzer
from liverange.analysis.orders import reordered
from liverange.analysis.usage import Usage
from liverange.commands.compare.steering import running_order, steer
from liverange.commands.shrink.formats import PlanOf
from liverange.commands.shrink.onnx_proof import prove
from liverange.frontends.onnx import save
from liverange.frontends.onnx.importer import OnnxOrigin
from liverange.frontends.onnx.writer.prepare import prepare
from liverange.frontends.onnx.writer.rewrite import can_cut, rewritten
from liverange.ir.graph import Graph
from liverange.ir.regions import Solution
from liverange.ir.rewriter import Rewritten
from liverange.ir.symbolic.polynomial import lone_atom
from liverange.results.plan import Plan
from liverange.results.shrink import Proof, Rewrite
from liverange.support.errors import GraphError, LimitError, UsageError
from liverange.support.notes import Note
from liverange.support.progress import report_progress
from liverange.transforms.shrink.problem import Problem

_LEAST_GAIN_OF_ORDER = 0.01
_MOST_FILE_BYTES = 2**31 - 1


class OnnxModel:
    target = "onnxruntime"

    def __init__(self, graph: Graph, plan_of: PlanOf) -> None:
        self._origin, self._plan_of = cast(OnnxOrigin, graph.origin), plan_of
        self._steps: Mapping[str, int] = {}
        self._before: Plan

    def check_destination(self, path: Path) -> None:
        save.check_destination(self._origin, path)
        if (path.exists() and not path.is_file()) or path.parts[:2] == ("/", "dev"):
            text = f"the saved model is read again to check it, and {path} is no file. Name one."
            raise UsageError(text, option="save")

    def reorder(self, before: Plan, seconds: float) -> Plan:
        self._before, usage = before, before.basis.usage
        if before.fits:
            return before
        wanted = Usage(reordered(usage, "best", seconds / 4), usage.binding)
        steered = steer(self._origin, before, wanted, self._plan_of, seconds)
        gain = 1 - (steered.after.required_bytes or 0) / (before.required_bytes or 1)
        if gain < _LEAST_GAIN_OF_ORDER and not steered.after.fits:
            return before
        self._steps = steered.steps
        return steered.after

    def besides_regions(self, solution: Solution) -> list[Rewrite]:
        return [Rewrite("order")] if self._steps else []

    def problem(self) -> Problem:
        graph, usage = self._usage.binding.graph, self._usage
        return Problem(
            graph,
            lambda size: usage.number(size) or 0,
            order=running_order(graph, usage),
            fused=frozenset(_fused_tensors(graph, usage)),
            in_place=False,
            separates=True,
            can_cut=can_cut,
        )

    def graph_of(self, solution: Solution) -> Graph:
        model = self._rewritten(deepcopy(self._prepared), solution)
        return replace(self._origin, model=model).reload({}, {})

    def save(self, solution: Solution, path: Path) -> tuple[Proof | None, list[Note]]:
        report_progress("Saving the model")
        is_cut = bool(solution.regions or solution.recomputations)
        with save.saving(self._origin, path) as (output, notes):
            if is_cut:
                model = self._rewritten(self._prepare(save.with_weights(self._origin)), solution)
                output.write(_bytes_of(model))
                del model
            else:
                save.write_reordered(self._origin, self._steps, output)
            output.flush()
            # Another order of the same nodes computes the same.
            proof = (
                prove(self._origin, Path(output.name), self._usage, solution) if is_cut else None
            )
        return (None, [*notes, proof]) if isinstance(proof, Note) else (proof, notes)

    def _prepare(self, model: onnx.ModelProto) -> onnx.ModelProto:
        if self._steps:
            save.put_in_order(model.graph, save.node_order(model.graph, self._steps))
        return prepare(model)

    @cached_property
    def _prepared(self) -> onnx.ModelProto:
        return self._prepare(deepcopy(self._origin.model))

    def _rewritten(self, model: onnx.ModelProto, solution: Solution) -> onnx.ModelProto:
        return rewritten(model, self._usage.binding.graph, replace(solution, order=()))

    @cached_property
    def _usage(self) -> Usage:
        """Of the prepared model with its dimensions open, so that rewrites hold at any size."""
        model, asked = deepcopy(self._prepared), self._before.basis.usage
        shapes = {
            tensor.name: [asked.number(size) or 0 for size in tensor.type.known_shape or ()]
            for tensor in self._before.graph.inputs
        }
        _open_contradicted(model, {name: shapes[name] for name in self._origin.inputs})
        graph = OnnxOrigin(model, self._origin.path).reload({}, {})
        values: dict[str, int] = {
            name: value
            for name, value in (*self._origin.dims.items(), *asked.binding.values.items())
            if name in graph.symbols and isinstance(value, int)
        }
        for tensor in graph.inputs:
            for size, value in zip(tensor.type.known_shape or (), shapes.get(tensor.name, ())):
                if (atom := lone_atom(size)) and atom.kind == "symbol":
                    values[atom.name] = value
        analyzer = Analyzer(graph, self._before.basis.target)
        if missing := analyzer.binding(values).open:
            raise GraphError(f"{missing[0]!r} has no value. Give the sizes with --dim, by name.")
        return analyzer.unchecked(values)


def _open_contradicted(model: onnx.ModelProto, shapes: Mapping[str, list[int]]) -> None:
    """Where a given shape is not what the file declares, each of its axes varies by itself."""
    named: dict[str, int] = {}
    for value in (value for value in model.graph.input if value.name in shapes):
        stated, sizes = value.type.tensor_type.shape.dim, shapes[value.name]
        while len(stated) < len(sizes):
            stated.add()
        for dim, size in zip(stated, sizes):
            declared = named.setdefault(dim.dim_param, size) if dim.dim_param else dim.dim_value
            if declared != size:
                dim.Clear()


def _fused_tensors(graph: Graph, usage: Usage) -> Iterator[str]:
    """Those that are made and read only within one of the runtime's nodes."""
    ran = usage.lifetimes.graph
    groups = ran.stands_for.values() if isinstance(ran, Rewritten) else ()
    kernel = {name: index for index, group in enumerate(groups) for name in group}
    readers: dict[str, set[int | None]] = {tensor.name: {None} for tensor in graph.outputs}
    for node in graph.nodes:
        for tensor in node.reads:
            readers.setdefault(tensor.name, set()).add(kernel.get(node.name))
    for node in graph.nodes:
        if node.name in kernel:
            yield from (t.name for t in node.writes if readers.get(t.name) == {kernel[node.name]})


def _bytes_of(model: onnx.ModelProto) -> bytes:
    from google.protobuf.message import EncodeError

    try:
        data: bytes | None = model.SerializeToString()
    except (EncodeError, ValueError):
        data = None
    if data is None or len(data) > _MOST_FILE_BYTES:
        raise LimitError(
            "the rewritten model is larger than protobuf's 2 GiB. Save the original with external "
            "data, and shrink that."
        )
    return data
