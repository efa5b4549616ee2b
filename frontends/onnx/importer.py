"""From an ONNX model to a graph with every shape inferred."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from liverange.frontends.onnx.context import ModelContext, opsets_of
from liverange.frontends.onnx.data_files import referred_files
from liverange.frontends.onnx.declared import Dimensions
from liverange.frontends.onnx.evaluation import would_help
from liverange.frontends.onnx.frames import Frame
from liverange.frontends.onnx.notes import import_warnings
from liverange.frontends.onnx.reader import model_from_bytes, read_model
from liverange.frontends.onnx.values import text
from liverange.ir.graph import Graph
from liverange.ir.symbolic.dims import Dim
from liverange.ir.tensors import Role
from liverange.support.errors import FileError, UsageError
from liverange.support.files import PathLike
from liverange.support.garbage import collector_paused
from liverange.support.protection import note_input, note_inputs

if TYPE_CHECKING:
    import onnx

_FIRST_IR_WITH_OPSETS = 3


def load_onnx(
    source: PathLike | onnx.ModelProto | bytes, inputs: Mapping[str, Sequence[int]] | None = None
) -> Graph:
    """The graph of a model or of its file. `inputs` gives whole shapes for some of its inputs."""
    if isinstance(source, str | os.PathLike):
        origin = OnnxOrigin(read_model(source), Path(source).absolute())
    elif isinstance(source, bytes | bytearray | memoryview):
        origin = OnnxOrigin(model_from_bytes(bytes(source)), None)
    elif isinstance(source, io.BufferedIOBase):
        origin = OnnxOrigin(model_from_bytes(_bytes_of(source)), None)
    elif type(source).__name__ == "ModelProto":
        origin = OnnxOrigin(source, None)
    else:
        raise UsageError(
            f"cannot load a {type(source).__name__}. Give a path, bytes or a ModelProto.",
            option="model",
        )
    _expect_complete(origin.model, str(source) if origin.path else "the model")
    note_inputs(partial(referred_files, origin.model, origin.path or Path.cwd() / "in memory"))
    return origin.reload({}, inputs or {})


@dataclass(frozen=True, eq=False, repr=False)
class OnnxOrigin:
    """A model, with the sizes that were given for it so far."""

    model: onnx.ModelProto
    path: Path | None
    dims: Mapping[str, Dim] = field(default_factory=dict)
    inputs: Mapping[str, Sequence[int]] = field(default_factory=dict)

    def reload(self, dims: Mapping[str, Dim], inputs: Mapping[str, Sequence[int]]) -> Graph:
        origin = replace(self, dims={**self.dims, **dims}, inputs={**self.inputs, **inputs})
        with collector_paused():
            return _import(origin)


def _bytes_of(file: io.BufferedIOBase) -> bytes:
    if isinstance(name := getattr(file, "name", None), str):
        note_input(name)
    return file.getvalue() if isinstance(file, io.BytesIO) else file.read()


def _expect_complete(model: onnx.ModelProto, name: str) -> None:
    if not model.graph.node and not model.graph.output:
        raise FileError(f"{name} has an empty graph. Export it again.")
    # The operator sets are stored after the graph, so a file can be cut cleanly between the two.
    if not model.opset_import and model.ir_version >= _FIRST_IR_WITH_OPSETS:
        raise FileError(
            f"{name} names no operator set, so it is truncated or was put together without "
            "`opset_import`. Download or export it again."
        )


def _import(origin: OnnxOrigin, trusts_declared: bool = True, evaluates: bool = False) -> Graph:
    graph = origin.model.graph
    inputs = _true_inputs(graph, origin.inputs)
    dimensions = Dimensions(inputs, origin.dims, origin.inputs)
    model = ModelContext(origin.model, origin.path, dimensions, trusts_declared, evaluates)
    frame = Frame(model, model.builder, opsets_of(origin.model) or {"": 1})
    for value in inputs:
        frame.declare(text(value.name), dimensions.input_type(value), Role.INPUT)
    for name, kind in model.initializers(graph):
        if name not in origin.inputs:
            frame.declare(name, kind, Role.WEIGHT)
    frame.note_declared((*graph.value_info, *graph.output))
    frame.add_nodes(graph.node)
    outputs = list(frame.outputs((value.name for value in graph.output), "the model"))
    if model.used_declared and (model.stale or dimensions.overridden):
        # The declared shapes that were used may be wrong too.
        return _import(origin, False, evaluates)
    model.builder.warnings[:0] = import_warnings(model)
    extras = {"omissions": tuple(model.omissions.values()), "embedded": tuple(model.embedded)}
    built = model.builder.build(*outputs, origin=origin, **extras)
    return _import(origin, trusts_declared, True) if not evaluates and would_help(built) else built


def _true_inputs(graph: onnx.GraphProto, given: Mapping[str, object]) -> list[onnx.ValueInfoProto]:
    """An input with an initializer is a weight, unless the user gives it a shape."""
    weights = {tensor.name for tensor in graph.initializer}
    weights.update(sparse.values.name for sparse in graph.sparse_initializer)
    return [value for value in graph.input if value.name not in weights or value.name in given]
