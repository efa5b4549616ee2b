"""The module that a node came from, as PyTorch's two exporters and others record it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx

_QUOTED = re.compile(r"'([^']*)'")


def scope_from_name(name: str) -> str:
    """`encoder.layer.4` for `/encoder/layer.4/Add_1`: TorchScript's, tf2onnx's and genai's way."""
    return _dotted(name[: name.rfind("/")]) if "/" in name else ""


@lru_cache(maxsize=1024)
def _dotted(path: str) -> str:
    parts: list[str] = []
    for part in filter(None, path.split("/")):
        # A Sequential's child repeats its parent's name: `/dec.0/dec.0.1` is `dec.0.1`.
        if parts and part.startswith(f"{parts[-1]}."):
            parts.pop()
        parts.append(part)
    return ".".join(parts)


def scope_from_metadata(entries: Iterable[onnx.StringStringEntryProto]) -> str:
    """The innermost module that the dynamo exporter lists. The last entry is the node itself."""
    for entry in entries:
        if entry.key == "pkg.torch.onnx.name_scopes":
            modules = _QUOTED.findall(str(entry.value))[:-1]
        elif entry.key == "namespace":
            modules = [part.partition(":")[0] for part in str(entry.value).split("/")[:-1]]
        else:
            continue
        # PyTorch puts a placeholder on the nodes that its own passes add.
        return modules[-1] if modules and not modules[-1].startswith("_empty_nn_module") else ""
    return ""
