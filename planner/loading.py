"""Any model that liverange reads, as a graph."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from liverange.ir.errors import UsageError
from liverange.ir.graph import Graph

Model = Any
"""A `Graph`, a path, an `onnx.ModelProto`, or whatever names a transformer's config."""
Inputs = Mapping[str, Sequence[int]]


def load(model: Model, *, inputs: Inputs | None = None) -> Graph:
    """The graph of an ONNX model. `inputs` gives whole shapes for some of its inputs."""
    if isinstance(model, str | os.PathLike) and str(model).lower().endswith(".einsum"):
        from liverange.frontends.einsum.text import load_einsum

        model = load_einsum(model)
    if not isinstance(model, Graph):
        from liverange.frontends.onnx.importer import load_onnx

        return load_onnx(model, inputs)
    if not inputs:
        return model
    if model.origin is None:
        raise UsageError("input shapes can be given for ONNX models only. Bind dimensions instead.")
    return model.origin.reload({}, inputs)


def model_name(graph: Graph) -> str:
    path = graph.origin and graph.origin.path
    return os.path.basename(path) if path else graph.name
