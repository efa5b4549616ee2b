"""Any model that liverange reads, as a graph."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from liverange.ir.errors import UsageError
from liverange.ir.graph import Graph
from liverange.ir.program import Program
from liverange.ir.protection import keeping_inputs

Model = Any
"""A `Graph`, a path, an `onnx.ModelProto`, or a transformer's preset, hub id or config."""
Inputs = Mapping[str, Sequence[int]]
Overrides = Mapping[str, Any]

# ONNX has a JSON form too. Its models start with one of these keys, and configs with none.
_ONNX_JSON_KEYS = ("ir_version", "irVersion", "opset_import", "opsetImport", "graph")
_SNIFFED_BYTES = 4096


@keeping_inputs
def load(model: Model, *, inputs: Inputs | None = None, set: Overrides | None = None) -> Graph:
    """The graph of an ONNX model, an einsum file, or a transformer's forward pass.

    `inputs` gives whole shapes for inputs of an ONNX model. `set` overrides keys of a config.
    """
    _check_inputs({} if inputs is None else inputs)
    if _is_config(model):
        model = _transformer(model, set).graph
    elif set:
        raise UsageError("--set overrides a transformer's config, and this model is a graph.")
    elif isinstance(model, str | os.PathLike) and str(model).lower().endswith(".einsum"):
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


def load_program(
    model: Model, *, inputs: Inputs | None = None, set: Overrides | None = None
) -> Program:
    """As `load`, with what the frontend knows of the graph's parameters, state and blocks."""
    if _is_config(model) and not inputs:
        return _transformer(model, set)
    return Program.of(load(model, inputs=inputs, set=set))


def model_name(graph: Graph) -> str:
    path = graph.origin and graph.origin.path
    return os.path.basename(path) if path else graph.name


def _check_inputs(inputs: object) -> None:
    if not isinstance(inputs, Mapping) or not all(
        isinstance(shape, Collection) and getattr(shape, "ndim", 1) == 1
        for shape in inputs.values()
    ):
        raise UsageError('inputs takes a shape for each name, as in inputs={"x": [2, 3]}.')


def _is_config(model: Model) -> bool:
    if not isinstance(model, str | os.PathLike):
        return isinstance(model, Mapping) or hasattr(model, "model_type")
    path = os.fspath(model)
    if not os.path.isfile(path):
        from liverange.frontends.transformer.config import names_a_config

        return names_a_config(path)
    try:
        with open(path, "rb") as file:
            start = file.read(_SNIFFED_BYTES).replace(b"\0", b"")
    except OSError:
        return False
    if start.startswith(b"GGUF") or path.lower().endswith(".safetensors"):
        return True  # The reader of configs says what to give in its place.
    is_json = path.lower().endswith(".json")
    return is_json and not any(f'"{key}"'.encode() in start for key in _ONNX_JSON_KEYS)


def _transformer(config: Model, overrides: Overrides | None) -> Program:
    """One forward pass in bf16 with flash attention, no cache, and logits for every token."""
    from liverange.frontends.transformer.builder import build_forward
    from liverange.frontends.transformer.config import read_architecture
    from liverange.frontends.transformer.recipe import Recipe

    model = read_architecture(config, overrides)
    return build_forward(model, Recipe(weights=model.frozen_format(None)))
