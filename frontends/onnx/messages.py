"""onnx's ModelProto class without the rest of the package.

Importing onnx takes longer than planning most models does, most of it in ml_dtypes. The
generated module needs protobuf alone, so it is run by itself. Protobuf's C implementation keeps
one class for each message, and a later `import onnx` gets the same one.
"""

from __future__ import annotations

import sys
from functools import cache
from importlib import import_module, machinery, util
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx


def new_model() -> onnx.ModelProto:
    module = sys.modules.get("onnx") or _generated_module() or import_module("onnx")
    model: onnx.ModelProto = module.ModelProto()
    return model


@cache
def _generated_module() -> ModuleType | None:
    """None with another implementation of protobuf, or another layout of the package."""
    from google.protobuf.internal import api_implementation

    package = util.find_spec("onnx")
    folders = package.submodule_search_locations if package else None
    spec = machinery.PathFinder.find_spec("onnx.onnx_ml_pb2", folders) if folders else None
    if spec is None or spec.loader is None or api_implementation.Type() != "upb":
        return None
    module = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
