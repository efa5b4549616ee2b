"""Which models are PyTorch's, told without importing it."""

import os
import re
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from liverange.frontends.torch.request import Request, Subject
from liverange.support.errors import UsageError

if TYPE_CHECKING:
    from liverange.frontends.torch.model import TracedModel

INSTALL = "pip install torch transformers"
_FUNCTION = re.compile(r"(.+\.py)(?::(.*))?", re.IGNORECASE | re.DOTALL)
_PICKLES = (".pt", ".pth", ".ckpt", ".pkl")


def is_pytorch(model: Any) -> bool:
    if isinstance(model, str | os.PathLike):
        path = os.fspath(model)
        return bool(_FUNCTION.fullmatch(path)) or path.lower().endswith((".pt2", *_PICKLES))
    if isinstance(model, tuple | list) and len(model) == 2:
        return _is_a(model[0], "torch.nn", "Module")
    return callable(model) or _is_a(model, "torch.export", "ExportedProgram")


def subject_of(model: Any, inputs: Any = None) -> Subject:
    """For a model that `is_pytorch`."""
    path = os.fspath(model) if isinstance(model, str | os.PathLike) else ""
    named = _FUNCTION.fullmatch(path)
    if path.lower().endswith(_PICKLES):
        raise UsageError(
            f"{path} is a pickle, which could run any code, and mostly holds weights alone. Give "
            "FILE.py:FUNCTION, or a .pt2 file from torch.export.save.",
            option="model",
        )
    if named and not named[2]:
        raise UsageError(
            f"{named[1]} is a Python program. To run it, name its function that returns "
            f"(module, inputs): {named[1]}:FUNCTION.",
            option="model",
        )
    has_inputs = inputs is not None and not (isinstance(inputs, dict) and not inputs)
    require("torch", "a PyTorch model")
    if has_inputs and not _is_a(model, "torch.nn", "Module"):
        raise UsageError(
            "this model has its own example inputs. Bind its dimensions instead.", "inputs"
        )
    if named:
        from liverange.frontends.torch.process import FileFunction

        return FileFunction(Path(named[1]), named[2])
    from liverange.frontends.torch import subjects

    if _is_a(model, "torch.nn", "Module"):
        return subjects.GivenModule(model, inputs)
    if isinstance(model, tuple | list):
        return subjects.GivenModule(*model)
    if path or _is_a(model, "torch.export", "ExportedProgram"):
        from liverange.frontends.torch.exported import exported_subject

        return exported_subject(Path(path) if path else model)
    if isinstance(model, type):
        raise UsageError(f"{model.__name__} is a class. Give a module with its example inputs.")
    return subjects.GivenFunction(model, getattr(model, "__name__", "the model"))


def config_subject(
    name: str, values: Mapping[str, Any], changes: Mapping[str, Any], purpose: str
) -> Subject:
    """`purpose` begins the message if the extra is not installed."""
    for package in ("torch", "transformers"):
        require(package, purpose)
    from liverange.frontends.torch.configs import GivenConfig

    return GivenConfig(name, values, changes)


def traced(subject: Subject, request: Request) -> "TracedModel":
    from liverange.frontends.torch.model import TracedModel

    return TracedModel(subject, request)


def require(package: str, purpose: str) -> None:
    """A folder of the user's that has the package's name is found too, but has no origin."""
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise UsageError(f"{purpose} needs {package}, which is not installed: {INSTALL}")


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
