"""Any model that liverange reads, as a graph."""

import os
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from liverange.frontends.torch.loading import config_subject, is_pytorch, subject_of, traced
from liverange.frontends.torch.request import Request, Subject, read_backend
from liverange.ir.graph import Graph
from liverange.ir.program import Program
from liverange.support.errors import UsageError
from liverange.support.protection import keeping_inputs

if TYPE_CHECKING:
    from liverange.frontends.transformer.architecture import Architecture

Model = Any
"""A `Graph`, a path, an `onnx.ModelProto`, a transformer's preset, hub id or config, or for PyTorch
a module, an exported program, `(module, inputs)`, or a function that returns that pair."""
Inputs = Any
"""A shape for each name, or a module's example inputs."""
Overrides = Mapping[str, Any]

# ONNX has a JSON form too. Its models start with one of these keys, and configs with none.
_ONNX_JSON_KEYS = ("ir_version", "irVersion", "opset_import", "opsetImport", "graph")
_SNIFFED_BYTES = 4096


@keeping_inputs
def load(
    model: Model,
    *,
    inputs: Inputs | None = None,
    set: Overrides | None = None,
    backend: str | None = None,
) -> Graph:
    """The graph of an ONNX model, an einsum file, or a transformer's or a module's forward pass.

    `inputs` gives whole shapes for inputs of an ONNX model, or a module's example inputs. `set`
    overrides keys of a config. `backend` says whose kernels a traced model runs: cuda or cpu.
    """
    if is_pytorch(model) or _is_config(model):
        return _program(read_model(model, inputs, set, backend), backend).graph
    if backend is not None:
        raise UsageError("--backend is for a PyTorch model. Leave it out, or name a --target.")
    if set:
        raise UsageError("--set overrides a transformer's config, and this model is a graph.")
    if isinstance(model, str | os.PathLike) and str(model).lower().endswith(".einsum"):
        from liverange.frontends.einsum.text import load_einsum

        model = load_einsum(model)
    _check_inputs({} if inputs is None else inputs)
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
    if is_pytorch(model) or (_is_config(model) and not inputs):
        return _program(read_model(model, inputs, set), None)
    return Program.of(load(model, inputs=inputs, set=set))


def read_model(
    model: Model,
    inputs: Inputs | None = None,
    overrides: Overrides | None = None,
    backend: str | None = None,
    trace: bool = False,
) -> "Architecture | Subject":
    """A transformer of a built-in family, unless `trace` says otherwise. All else is traced."""
    if is_pytorch(model):
        if overrides:
            raise UsageError("--set overrides a transformer's config. Bind dimensions with --dim.")
        return subject_of(model, inputs)
    from liverange.frontends.transformer.config import UnknownFamily, read_architecture, read_keys

    if inputs is not None:
        _check_inputs(inputs)
        if inputs:
            raise UsageError(
                "input shapes can be given for ONNX models only. Bind dimensions instead."
            )
    if trace:
        source, changes = read_keys(model, overrides)
        return config_subject(source.name, source.values, changes, "--trace")
    try:
        architecture = read_architecture(model, overrides)
    except UnknownFamily as unknown:
        source = unknown.source
        return config_subject(source.name, source.values, unknown.changes, f"{unknown} Tracing it")
    if read_backend(backend) != "cuda":
        raise UsageError("a built-in family is planned on CUDA. For --backend cpu, add --trace.")
    return architecture


def model_name(graph: Graph) -> str:
    path = graph.origin and not graph.traced and graph.origin.path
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


def _program(model: "Architecture | Subject", backend: str | None) -> Program:
    """A config's is one forward pass in bf16, with no cache, and logits for every token."""
    from liverange.frontends.transformer.architecture import Architecture
    from liverange.frontends.transformer.builder import build_forward
    from liverange.frontends.transformer.recipe import Recipe

    if not isinstance(model, Architecture):
        return traced(model, Request(read_backend(backend))).general.program
    return build_forward(model, Recipe(weights=model.frozen_format(None)))
