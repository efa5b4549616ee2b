"""Ways to change a library: once it is imported, around a function, or in place of a kernel."""

import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

Patch = Callable[[Any], None]

_FRAMES = torch._C._dynamo.eval_frame


class _AfterImport(MetaPathFinder):
    def __init__(self) -> None:
        self.waiting: dict[str, list[Patch]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.waiting:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder != self)
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            wrap(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, execute: Patch, module: ModuleType) -> None:
        execute(module)
        for patch in self.waiting.pop(module.__name__, ()):
            patch(module)


_IMPORTS = _AfterImport()
sys.meta_path.insert(0, _IMPORTS)


def after_import(name: str, patch: Patch) -> None:
    """Nothing is imported for a patch's sake, so a script pays only for the libraries it uses."""
    if name in sys.modules:
        patch(sys.modules[name])
    else:
        _IMPORTS.waiting.setdefault(name, []).append(patch)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the original function before the arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    hide_from_compiler(wrapped, with_callees=False)
    hide_from_compiler(wrapper, with_callees=False)
    setattr(owner, name, wrapped)


def do_nothing(*_: Any, **__: Any) -> None:
    return None


def hide_from_compiler(function: Any, with_callees: bool = True) -> None:
    """`torch.compile` would otherwise trace our code, where it runs between two graphs."""
    actions = _FRAMES._FrameAction
    strategy = _FRAMES._FrameExecStrategy(
        actions.SKIP, actions.SKIP if with_callees else actions.DEFAULT
    )
    _FRAMES.set_code_exec_strategy(function.__code__, strategy)


def replace_kernel(name: str, device: str, kernel: Callable[..., Any]) -> None:
    """`kernel` gets the original kernel, with the dispatch keys bound, before the arguments."""
    space, _, name = name.rpartition("::")
    space = space or "aten"
    original = torch._C._dispatch_get_computed_kernel_for_dispatch_key(
        f"{space}::{name}", getattr(torch.DispatchKey, device)
    ).call_boxed

    def dispatched(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return kernel(functools.partial(original, keys), *args, **kwargs)

    hide_from_compiler(dispatched)
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that a kernel is replaced.
        _library(space).m.impl(name, device, dispatched, True)


@functools.cache
def _library(space: str) -> Any:
    return torch.library.Library(space, "IMPL")
