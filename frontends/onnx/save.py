"""Writes a model again with its nodes in another order, and nothing else changed.

The nodes are moved as the bytes that they are, and all else is copied through in pieces, so
weights are never held in memory and fields that this version of ONNX does not know survive.
"""

from __future__ import annotations

import copy
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from liverange.frontends.onnx import foreign
from liverange.frontends.onnx.data_files import DataFiles, copy_range
from liverange.frontends.onnx.importer import OnnxOrigin
from liverange.frontends.onnx.order import entries
from liverange.frontends.onnx.reader import SUFFIXES, is_text_form, model_from_bytes, read_model
from liverange.frontends.onnx.wire import DELIMITED, Field, Walk, encode_varint
from liverange.support.errors import FileError, LimitError, UsageError
from liverange.support.files import PathLike, atomic_file, expect_writable
from liverange.support.notes import Note

if TYPE_CHECKING:
    import onnx

_MODEL_GRAPH, _GRAPH_NODE = 7, 1
_TEXT_SUFFIXES = (SUFFIXES | {".json"}) - {".onnx", ".pb"}


def check_destination(origin: OnnxOrigin, path: PathLike) -> DataFiles:
    """Refuse a path that the model cannot be saved to, before any work is spent on it."""
    path = Path(path)
    expect_writable(path)
    if path.suffix.lower() in _TEXT_SUFFIXES:
        raise UsageError(
            f"{path} names a text form, and models are saved as binary. Use .onnx.", option="save"
        )
    if path.suffix.lower() in (".csv", ".h", ".html"):
        raise UsageError(
            f"{path} would hold an ONNX model. Use .onnx, or --csv for the table.", option="save"
        )
    return DataFiles(origin.model, origin.path, path)


@contextmanager
def saving(origin: OnnxOrigin, path: PathLike) -> Iterator[tuple[BinaryIO, list[Note]]]:
    """The file to write a version of the model to, with its external data beside it, and notes.

    If the block fails, nothing is left behind.
    """
    data = check_destination(origin, path)
    with data.copied(), atomic_file(path) as output:
        yield output, data.warnings


def save_reordered(origin: OnnxOrigin, steps: Mapping[str, int], path: PathLike) -> list[Note]:
    """Save the model so that its tensors are made at these steps. Returns the warnings."""
    with saving(origin, path) as (output, notes):
        write_reordered(origin, steps, output)
    return notes


def write_reordered(origin: OnnxOrigin, steps: Mapping[str, int], output: BinaryIO) -> None:
    order = node_order(origin.model.graph, steps) if steps else range(len(origin.model.graph.node))
    with _serialised(origin) as source:
        _write(source, order, output)


def with_weights(origin: OnnxOrigin) -> onnx.ModelProto:
    """A copy of the model with all that its file holds. External data stays where it is."""
    with _serialised(origin) as source:
        source.seek(0)
        return model_from_bytes(source.read())


def reordered_origin(origin: OnnxOrigin, steps: Mapping[str, int]) -> OnnxOrigin:
    """What the saved model loads as."""
    model = copy.deepcopy(origin.model)
    put_in_order(model.graph, node_order(model.graph, steps))
    return replace(origin, model=model)


def put_in_order(graph: onnx.GraphProto, order: list[int]) -> None:
    if order != sorted(order):
        nodes = [graph.node[index] for index in order]
        del graph.node[:]
        graph.node.extend(nodes)


def node_order(graph: onnx.GraphProto, steps: Mapping[str, int]) -> list[int]:
    """The indices of the graph's nodes, each placed by the step that makes its last output.

    A plan has no step for a node that was folded or dropped. The first kind goes just before
    its first consumer, and the second just after its last operand, where they hold least.
    """
    nodes = list(entries(graph.node))
    producers = {name: node.index for node in nodes for name in node.outputs if name}
    needs = [
        [producers[n] for n in (*node.inputs, *node.captures) if n in producers] for node in nodes
    ]
    planned: dict[int, int] = {}
    for name, index in producers.items():
        if name in steps:
            planned[index] = max(steps[name], planned.get(index, 0))

    places: dict[int, int] = {}
    for index in sorted(planned, key=planned.__getitem__):
        _place(index, needs, places)
    # Filled so that every node comes after those it needs, which the stable sort preserves.
    ranks = dict(places)
    for index in range(len(nodes)):
        for dropped in _place(index, needs, places):
            ranks[dropped] = max((ranks[needed] for needed in needs[dropped]), default=-1)
    return sorted(ranks, key=ranks.__getitem__)


def _place(root: int, needs: list[list[int]], places: dict[int, int]) -> list[int]:
    """Give the next places to a node and first to all that it needs. Returns those nodes."""
    placed = []
    stack = [] if root in places else [(root, iter(needs[root]))]
    while stack:
        index, remaining = stack[-1]
        needed = next((other for other in remaining if other not in places), None)
        if needed is None:
            stack.pop()
            places[index] = len(places)
            placed.append(index)
        else:
            stack.append((needed, iter(needs[needed])))
    return placed


@contextmanager
def _serialised(origin: OnnxOrigin) -> Iterator[BinaryIO]:
    """The whole model in binary form: the file itself where it has that form."""
    if origin.path:
        if read_model(origin.path).SerializeToString() != origin.model.SerializeToString():
            raise FileError(f"{origin.path} has changed since it was loaded. Load it again.")
        with open(origin.path, "rb") as file:
            if not is_text_form(file.read(foreign.HEAD_BYTES)):
                yield file
                return

    from google.protobuf.message import EncodeError

    try:
        data = origin.model.SerializeToString()
    except (EncodeError, ValueError):
        raise LimitError(
            "the model is larger than protobuf's 2 GiB. Save it with external data and load that."
        ) from None
    yield io.BytesIO(data)


def _write(source: BinaryIO, order: Sequence[int], output: BinaryIO) -> None:
    walk = Walk(source, short=0)

    def find(number: int, start: int, end: int) -> list[Field]:
        fields = walk.fields(start, end, longer_than=-1)
        return [f for f in fields if f.number == number and f.wire_type == DELIMITED]

    # Protobuf merges a message that is given twice, so a graph may come in several parts.
    parts = find(_MODEL_GRAPH, 0, walk.size)
    slots = [find(_GRAPH_NODE, part.body, part.end) for part in parts]
    nodes = [node for row in slots for node in row]
    arrivals = (nodes[index] for index in order)
    position = 0
    for part, row in zip(parts, slots):
        moved = list(islice(arrivals, len(row)))
        length = part.end - part.body + _length(moved) - _length(row)
        copy_range(source, position, part.start, output)
        output.write(encode_varint(_MODEL_GRAPH << 3 | DELIMITED) + encode_varint(length))
        position = part.body
        for slot, node in zip(row, moved):
            copy_range(source, position, slot.start, output)
            copy_range(source, node.start, node.end, output)
            position = slot.end
    copy_range(source, position, walk.size, output)


def _length(fields: list[Field]) -> int:
    return sum(field.end - field.start for field in fields)
