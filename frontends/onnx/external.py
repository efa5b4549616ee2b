"""Reads small tensors from a model's external data, and only from inside the model's folder."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx


def read_external(tensor: onnx.TensorProto, size: int, model: Path) -> bytes | None:
    """The `size` bytes of a tensor's values, or None where they are absent or out of reach."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    try:
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
        path = inside_folder(model, entries.get("location", ""))
        if path is None or length != size or offset < 0:
            return None
        with open(path, "rb") as file:
            file.seek(offset)
            data = file.read(size)
    except (OSError, ValueError, TypeError, OverflowError):
        return None
    return data if len(data) == size else None


def inside_folder(model: Path, location: str) -> Path | None:
    if os.path.isabs(location) or ".." in Path(location).parts:
        return None
    path = Path(os.path.realpath(model.parent / location))
    # In Hugging Face's cache the model and its data are both links into one folder of blobs.
    folders = (os.path.realpath(model.parent), os.path.dirname(os.path.realpath(model)))
    return path if any(map(path.is_relative_to, folders)) and path.is_file() else None
