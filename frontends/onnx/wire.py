"""Strips the weights from a serialised ModelProto without reading them.

A protobuf message is a row of fields, each a tag followed by a number or by a length and that
many bytes. The walk follows only the long fields that can lead to a tensor, seeks past large
payloads, and copies everything else as it stands for protobuf to parse.
"""

import math
import os
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from liverange.frontends.onnx.limits import MAX_STRUCTURE_BYTES, MAX_SUBGRAPH_DEPTH
from liverange.ir.tensors import MAX_VALUES
from liverange.support.errors import LimitError

# A message up to this length is copied whole, which is quicker than parsing it.
SHORT_MESSAGE_BYTES = 8192

# Sixteen bytes hold the widest element; the rest is room for tags and for short strings.
_MAX_PAYLOAD_BYTES = 64 * MAX_VALUES
_WINDOW_BYTES = 2**14
_MAX_HEADER_BYTES = 20

_VARINT, _FIXED64, DELIMITED, _FIXED32 = 0, 1, 2, 5

# For each message of onnx.proto that can hold a tensor, the field numbers that lead to one.
_CHILDREN: dict[str, dict[int, str]] = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_STRING, _MAX_STRING_BYTES = 4, 2**20
_LENGTH_OF_STRING = b"\xa0\x01\x03\x18"
"""A longer string is a compiled model. This stands in its place: `type: STRING, i:` its length."""
_TENSOR_DIMS = 1
_TENSOR_PAYLOADS = frozenset({4, 5, 6, 7, 9, 10, 11})


class WireError(Exception):
    """The bytes are no protobuf message. `missing` counts those that a cut file lacks at least."""

    def __init__(self, missing: int = 0) -> None:
        self.missing = missing


class Field(NamedTuple):
    number: int
    wire_type: int
    start: int
    body: int
    end: int


def strip_weights(file: BinaryIO, short: int = SHORT_MESSAGE_BYTES) -> bytes:
    """The model in `file`, serialised without the values of its large tensors."""
    walk = Walk(file, short)
    slim = walk.message("model", 0, walk.size, depth=0)
    return walk.copy(0, walk.size) if slim is None else slim


def nested_too_deeply() -> LimitError:
    return LimitError(
        f"the model nests subgraphs more than {MAX_SUBGRAPH_DEPTH} deep, which is the limit. "
        "Flatten its control flow and export it again."
    )


class Walk:
    def __init__(self, file: BinaryIO, short: int) -> None:
        self.file = file
        self.short = short
        self.size = file.seek(0, os.SEEK_END)
        self.copied = 0

    def message(self, kind: str, start: int, end: int, depth: int) -> bytes | None:
        """Without its large tensors' values, or None if it has no such tensor."""
        if kind == "tensor":
            return self.tensor(start, end)
        if kind == "graph":
            if depth > MAX_SUBGRAPH_DEPTH:
                raise nested_too_deeply()
            depth += 1
        children = _CHILDREN[kind]
        parts: list[bytes] = []
        for field in self.fields(start, end, longer_than=self.short):
            length = field.end - field.body
            if (kind, field.number) == ("attribute", _STRING) and length > _MAX_STRING_BYTES:
                parts += (self.copy(start, field.start), _LENGTH_OF_STRING, encode_varint(length))
                start = field.end
            elif field.wire_type == DELIMITED and field.number in children:
                body = self.message(children[field.number], field.body, field.end, depth)
                if body is None:
                    continue
                parts += (
                    self.copy(start, field.start),
                    encode_varint(field.number << 3 | DELIMITED),
                    encode_varint(len(body)),
                    body,
                )
                start = field.end
        return b"".join([*parts, self.copy(start, end)]) if parts else None

    def tensor(self, start: int, end: int) -> bytes | None:
        dims: list[int] = []
        kept = []
        payload_bytes = 0
        for field in self.fields(start, end, longer_than=-1):
            if field.number in _TENSOR_PAYLOADS:
                payload_bytes += field.end - field.start
                continue
            kept.append(self.copy(field.start, field.end))
            if field.number == _TENSOR_DIMS and field.wire_type in (_VARINT, DELIMITED):
                dims += _decode_all(kept[-1][field.body - field.start :])
        if payload_bytes <= _MAX_PAYLOAD_BYTES and _is_small(dims):
            return None
        return b"".join(kept)

    def fields(self, position: int, end: int, longer_than: int) -> Iterator[Field]:
        """The fields between two offsets whose bodies are longer than so many bytes.

        This loop runs once for every node, so it decodes one-byte numbers in line.
        """
        window, base, refill_at = b"", 0, -1
        while position < end:
            if position > refill_at:
                window, base = self.read(position, min(end, position + _WINDOW_BYTES)), position
                refill_at = base + _WINDOW_BYTES - _MAX_HEADER_BYTES
            at = position - base
            try:
                tag = window[at]
                tag, at = (tag, at + 1) if tag < 0x80 else _decode(window, at)
                if tag & 7 == DELIMITED:
                    length = window[at]
                    length, at = (length, at + 1) if length < 0x80 else _decode(window, at)
                else:
                    length = _number_length(tag & 7, window, at)
            except IndexError:
                raise WireError from None
            body = base + at
            if tag < 8 or body + length > end:
                raise WireError(missing=max(0, body + length - self.size))
            if length > longer_than:
                yield Field(tag >> 3, tag & 7, position, body, body + length)
            position = body + length

    def copy(self, start: int, end: int) -> bytes:
        self.copied += end - start
        if self.copied > MAX_STRUCTURE_BYTES:
            raise LimitError(
                f"without its weights the model still takes over {MAX_STRUCTURE_BYTES:,} bytes, "
                "which is the limit. Export it without doc strings, or plan it in parts."
            )
        return self.read(start, end)

    def read(self, start: int, end: int) -> bytes:
        self.file.seek(start)
        return self.file.read(end - start)


def _is_small(dims: list[int]) -> bool:
    """Whether a tensor of this shape keeps its values."""
    # Leaving out the ones bounds the product's cost: more than 64 other factors are never small.
    factors = [dim for dim in dims if dim != 1]
    return 0 in factors or (len(factors) <= 64 and math.prod(factors) <= MAX_VALUES)


def _number_length(wire_type: int, data: bytes, at: int) -> int:
    if wire_type == _VARINT:
        return _decode(data, at)[1] - at
    if wire_type in (_FIXED32, _FIXED64):
        return 4 if wire_type == _FIXED32 else 8
    raise WireError


def _decode(data: bytes, at: int) -> tuple[int, int]:
    """A varint, and the offset after it."""
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise WireError


def _decode_all(data: bytes) -> Iterator[int]:
    at = 0
    while at < len(data):
        value, at = _decode(data, at)
        yield value


def encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
