"""The registry of frontends, and `load`, which turns any model into a graph.

A new format is a folder with a function from a path to a `Graph`, and an entry in `FRONTENDS`.
"""

import os
import pkgutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from liverange.frontends.torch.loading import config_subject, is_pytorch, subject_of, traced
from liverange.frontends.torch.request import Request, Subject, read_backend
from liverange.ir.graph import Graph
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
_NOT_TAKEN = {
    "backend": "--backend is for a PyTorch model. Leave it out, or name a --target.",
    "set": "--set overrides a transformer's config, and this model is a graph.",
    "inputs": "input shapes can be given for ONNX models only. Bind dimensions instead.",
}


@dataclass(frozen=True)
class Frontend:
    loader: str
    """`module:function` in this package, imported on first use. It takes the model and options."""
    suffixes: tuple[str, ...] = ()
    accepts: Callable[[Model], bool] = lambda model: False
    """For models that no suffix identifies, such as Python objects."""
    options: tuple[str, ...] = ()
    """The keywords of `load` that it takes."""

    def reads(self, model: Model) -> bool:
        path = os.fspath(model) if isinstance(model, str | os.PathLike) else ""
        return path.lower().endswith(self.suffixes) or self.accepts(model)


FRONTENDS = (
    Frontend("tflite.importer:load_tflite", (".tflite", ".lite"), lambda model: _is_tflite(model)),
    Frontend("einsum.text:load_einsum", suffixes=(".einsum",)),
    Frontend(
        "loading:load_forward_pass",
        accepts=lambda model: is_pytorch(model) or _is_config(model),
        options=("inputs", "set", "backend"),
    ),
    Frontend("loading:with_inputs", accepts=lambda m: isinstance(m, Graph), options=("inputs",)),
    # ONNX's reader takes whatever is left, since it can say what a file is if it is no model.
    Frontend("onnx.importer:load_onnx", accepts=lambda model: True, options=("inputs",)),
)
"""The first that reads a model loads it."""


def frontend_of(model: Model) -> Frontend:
    return next(frontend for frontend in FRONTENDS if frontend.reads(model))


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
    frontend = frontend_of(model)
    if inputs is not None and not is_pytorch(model):
        _check_inputs(inputs)
        inputs = inputs or None
    options = {"backend": backend, "set": set or None, "inputs": inputs}
    given = {name: value for name, value in options.items() if value is not None}
    for name in given:
        if name not in frontend.options:
            raise UsageError(_NOT_TAKEN[name], option=name)
    graph: Graph = pkgutil.resolve_name(f"{__package__}.{frontend.loader}")(model, **given)
    return graph


def load_forward_pass(
    model: Model,
    inputs: Inputs | None = None,
    set: Overrides | None = None,
    backend: str | None = None,
) -> Graph:
    """A config's forward pass is in bf16, with no cache, and has logits for every token."""
    from liverange.frontends.transformer.architecture import Architecture
    from liverange.frontends.transformer.builder import build_forward
    from liverange.frontends.transformer.recipe import Recipe

    read = read_model(model, inputs, set, backend)
    if isinstance(read, Architecture):
        return build_forward(read, Recipe(weights=read.frozen_format(None))).graph
    return traced(read, Request(read_backend(backend))).general.program.graph


def with_inputs(graph: Graph, inputs: Inputs | None = None) -> Graph:
    if not inputs:
        return graph
    if graph.origin is None:
        raise UsageError(_NOT_TAKEN["inputs"], option="inputs")
    return graph.origin.reload({}, inputs)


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
            raise UsageError(
                "--set overrides a transformer's config. Bind dimensions with --dim.", option="set"
            )
        return subject_of(model, inputs)
    from liverange.frontends.transformer.config import UnknownFamily, read_architecture, read_keys

    if inputs is not None:
        _check_inputs(inputs)
        if inputs:
            raise UsageError(_NOT_TAKEN["inputs"], option="inputs")
    if trace:
        source, changes = read_keys(model, overrides)
        return config_subject(source.name, source.values, changes, "--trace")
    try:
        architecture = read_architecture(model, overrides)
    except UnknownFamily as unknown:
        source = unknown.source
        return config_subject(source.name, source.values, unknown.changes, f"{unknown} Tracing it")
    if read_backend(backend) != "cuda":
        raise UsageError(
            "a built-in family is planned on CUDA. For --backend cpu, add --trace.",
            option="backend",
        )
    return architecture


def model_name(graph: Graph) -> str:
    path = graph.origin and not graph.traced and graph.origin.path
    return os.path.basename(path) if path else graph.name


def _check_inputs(inputs: object) -> None:
    if not isinstance(inputs, Mapping) or not all(
        isinstance(shape, Collection) and getattr(shape, "ndim", 1) == 1
        for shape in inputs.values()
    ):
        raise UsageError(
            'inputs takes a shape for each name, as in inputs={"x": [2, 3]}.', option="inputs"
        )


def _is_tflite(model: Model) -> bool:
    """The converter returns a model as bytes."""
    return isinstance(model, bytes | bytearray | memoryview) and bytes(model[4:8]) == b"TFL3"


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
