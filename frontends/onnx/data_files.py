"""Takes a model's external data along when the model is saved to another folder.

A model names its data by paths below its own folder, and loaders refuse paths and links that
lead out of it. So the files are copied, under the same names.
"""

from __future__ import annotations

import filecmp
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from liverange.frontends.onnx.external import inside_folder
from liverange.frontends.onnx.values import text
from liverange.support.errors import FileError, UsageError
from liverange.support.files import atomic_file
from liverange.support.notes import Note
from liverange.support.progress import report_progress
from liverange.support.protection import is_same_file

if TYPE_CHECKING:
    import onnx

_PIECE_BYTES = 2**22
_LONGEST_PATH = 4096


class DataFiles:
    """What must be copied for a model that moves from `source` to `destination`."""

    def __init__(self, model: onnx.ModelProto, source: Path | None, destination: Path) -> None:
        self._copies: dict[Path, Path] = {}
        absent = []
        for location in _locations(model):
            original = _find(source, location)
            target = destination.parent / location
            if is_same_file(target, destination) or (
                original and is_same_file(original, destination)
            ):
                raise UsageError(
                    f"{destination} is the name of the model's external data. Choose another path.",
                    option="save",
                )
            if original is None:
                if _find(destination, location) is None:
                    absent.append(location)
            elif not os.path.lexists(target):
                self._copies[target] = original
            elif not _has_same_bytes(original, target):
                raise FileError(
                    f"the model's external data must go to {target}, and a different file is "
                    "there. Remove it, or save to another folder."
                )
        self.warnings = [_absence(absent, destination)] if absent else []

    @contextmanager
    def copied(self) -> Iterator[None]:
        """Make the copies, and take them back if they or the enclosed work fail."""
        with ExitStack() as undo:
            for target, original in self._copies.items():
                try:
                    for folder in reversed(target.parents):
                        if not folder.exists():
                            folder.mkdir()
                            undo.callback(_remove, folder)
                    with open(original, "rb") as file, atomic_file(target) as output:
                        copy_range(file, 0, file.seek(0, os.SEEK_END), output)
                except OSError as error:
                    raise FileError(
                        f"cannot copy {original} to {target}: {error.strerror}. "
                        "Save beside the original model, which needs no copy."
                    ) from None
                undo.callback(_remove, target)
            yield
            undo.pop_all()


def copy_range(source: BinaryIO, start: int, end: int, output: BinaryIO) -> None:
    for position in range(start, end, _PIECE_BYTES):
        if position > start:
            report_progress(f"saving: {(position - start) >> 20:,} of {(end - start) >> 20:,} MiB")
        source.seek(position)
        length = min(_PIECE_BYTES, end - position)
        if output.write(source.read(length)) != length:
            raise FileError("the model was cut short while it was being copied. Load it again.")


def referred_files(model: onnx.ModelProto, path: Path) -> Iterator[str]:
    """All that a loader may take for the external data of the model at `path`."""
    compiled = (
        text(attribute.s)
        for node in model.graph.node
        if node.op_type == "EPContext"
        for attribute in node.attribute
        if attribute.name == "ep_cache_context" and len(attribute.s) <= _LONGEST_PATH
    )
    folders = {path.parent, Path(os.path.realpath(path)).parent}
    for location in (*_locations(model), *compiled):
        yield from (os.path.join(folder, location) for folder in folders)


def absent_files(model: onnx.ModelProto, path: Path | None) -> list[str]:
    return [location for location in _locations(model) if _find(path, location) is None]


def _find(model: Path | None, location: str) -> Path | None:
    try:
        return model and inside_folder(model, location)
    except (OSError, ValueError):
        return None


def _has_same_bytes(original: Path, target: Path) -> bool:
    try:
        return is_same_file(original, target) or filecmp.cmp(original, target, shallow=False)
    except OSError:
        return False


def _remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            path.rmdir()
        else:
            path.unlink()


def _absence(locations: list[str], destination: Path) -> Note:
    more = f" and {len(locations) - 1:,} more files" if len(locations) > 1 else ""
    return Note(
        "missing-external-data",
        f"the model's external data ({locations[0]!r}{more}) was not found in its folder. "
        f"Put it beside {destination} before running that.",
    )


def _locations(model: onnx.ModelProto) -> list[str]:
    found = (
        text(entry.value)
        for tensor in _model_tensors(model)
        if tensor.data_location == tensor.EXTERNAL
        for entry in tensor.external_data
        if entry.key == "location"
    )
    return list(dict.fromkeys(found))


def _model_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from _graph_tensors(model.graph)
    for training in model.training_info:
        yield from _graph_tensors(training.initialization)
        yield from _graph_tensors(training.algorithm)
    for function in model.functions:
        yield from _attribute_tensors(function.attribute_proto)
        yield from _attribute_tensors(a for node in function.node for a in node.attribute)


def _graph_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _attribute_tensors(a for node in graph.node for a in node.attribute)


def _attribute_tensors(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.TensorProto]:
    for attribute in attributes:
        yield from (attribute.t, *attribute.tensors)
        for sparse in (attribute.sparse_tensor, *attribute.sparse_tensors):
            yield from (sparse.values, sparse.indices)
        for graph in (attribute.g, *attribute.graphs):
            if graph.node or graph.initializer or graph.sparse_initializer:
                yield from _graph_tensors(graph)
