"""A module with example inputs, and a function that makes both."""

import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from liverange.frontends.torch import source_locations
from liverange.frontends.torch.cuda_stubs import cuda_is_there
from liverange.frontends.torch.functions import Functions
from liverange.frontends.torch.request import Example, Request, Sizes
from liverange.frontends.torch.run import calling_the_model
from liverange.frontends.torch.tracer import Local
from liverange.support.errors import FileError, UsageError, unknown_name
from liverange.support.notes import Note

_WRAPPERS = {"OptimizedModule": "_orig_mod", "DistributedDataParallel": "module"}


def example_of(module: Any, inputs: Any) -> Example:
    while inner := _WRAPPERS.get(type(module).__name__):
        module = getattr(module, inner)
    if isinstance(module, torch.jit.ScriptModule):
        raise UsageError(
            "a TorchScript module cannot be traced. Give the module that it came from."
        )
    if isinstance(inputs, Mapping):
        return Example(module, kwargs=dict(inputs))
    return Example(module, tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,))


class GivenModule(Local):
    """Its one dimension is `batch`: the first axis, if all its input tensors agree on that."""

    path, is_config, context = None, False, None

    def __init__(self, module: Any, inputs: Any) -> None:
        self._example = given = example_of(module, inputs)
        self.name = type(given.module).__name__
        leaves = pytree.tree_leaves((given.args, given.kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if not tensors:
            raise UsageError(
                f"{self.name} needs example inputs with a tensor among them, as in "
                "inputs=(torch.zeros(8, 3, 224, 224),).",
                option="inputs",
            )
        firsts = {len(tensor) for tensor in tensors if tensor.dim()}
        self.sizes = {"batch": firsts.pop()} if len(firsts) == 1 and 0 not in firsts else {}
        self.defaults = self.sizes
        is_compiled = type(module).__name__ == "OptimizedModule"
        note = Note("not-compiled", "the model is planned as it runs without torch.compile.")
        self.notes = (note,) if is_compiled else ()

    def example(self, sizes: Sizes, request: Request) -> Example:
        if sizes == self.sizes:
            return self._example

        def repeated(tensor: Any) -> Any:
            if not tensor.dim():
                return tensor
            rows = torch.arange(sizes["batch"], device=tensor.device) % len(tensor)
            return tensor.detach().index_select(0, rows).requires_grad_(tensor.requires_grad)

        given = self._example
        return Example(
            given.module, *pytree.tree_map_only(torch.Tensor, repeated, (given.args, given.kwargs))
        )


@dataclass(frozen=True)
class GivenFunction(Local):
    function: Callable[..., Any]
    name: str
    path: Path | None = None
    folder: str | None = None
    """The working directory that each call starts in."""
    notes, is_config, context = (), False, None

    @property
    def defaults(self) -> Sizes:
        return self.sizes

    @property
    def sizes(self) -> Sizes:
        """Its integer parameters."""
        parameters = inspect.signature(self.function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        if parameter := next((p for p in named if p.default is p.empty), None):
            raise UsageError(
                f"{self.name} has no default for {parameter.name!r}. Give each parameter a value "
                f"at which the model works, as in {parameter.name}=2."
            )
        return {p.name: p.default for p in named if type(p.default) is int and p.default > 0}

    def example(self, sizes: Sizes, request: Request) -> Example:
        if self.folder:
            os.chdir(self.folder)
        made = self.function(**sizes)
        if not (
            isinstance(made, tuple | list)
            and len(made) == 2
            and isinstance(made[0], torch.nn.Module)
        ):
            raise UsageError(
                f"{self.name} returns a {type(made).__name__}. It must return (module, inputs), "
                "with the inputs as a tuple or a dict."
            )
        return example_of(*made)


def function_in(path: Path, name: str) -> GivenFunction:
    """Runs the file as Python would import it. Only the worker process calls this."""
    file = path.absolute()
    spec = importlib.util.spec_from_file_location(f"liverange_model_{path.stem}", file)
    assert spec is not None and spec.loader is not None, "the name ends in .py"
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.insert(0, folder)
    try:
        with cuda_is_there(), Functions():
            calling_the_model(exec, compile(file.read_bytes(), str(file), "exec"), vars(module))
    except (Exception, SystemExit) as error:
        at = (
            ""
            if isinstance(error, SyntaxError | OSError)
            else f", at {source_locations.raised_at(error)}"
        )
        raise FileError(f"{path} cannot be run. {type(error).__name__}: {error}{at}.") from error
    function = getattr(module, name, None)
    if not callable(function) or isinstance(function, type | torch.nn.Module):
        own = [
            n
            for n, f in vars(module).items()
            if inspect.isfunction(f) and f.__module__ == spec.name
        ]
        if function is not None:
            raise UsageError(f"{name} is no function. Write one that returns (module, inputs).")
        raise unknown_name(f"function in {path}:", name, own)
    return GivenFunction(function, f"{path.name}:{name}", path, os.getcwd())
