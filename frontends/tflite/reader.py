"""Reads a .tflite file into a `Model`, and refuses one that is damaged or past the limits."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import tflite
from flatbuffers.table import Table

from liverange.frontends.tflite import schema
from liverange.frontends.tflite.model import (
    CALLS,
    DTYPES,
    OFFLINE_PLAN,
    Model,
    Operator,
    Options,
    Quantization,
    Record,
    Subgraph,
    TensorDef,
)
from liverange.ir import dtypes
from liverange.ir.tensors import Array
from liverange.support.errors import FileError, GraphError, LimitError
from liverange.support.files import PathLike
from liverange.support.protection import note_input

MAX_BYTES = 2**31 - 1
"""The most that a flatbuffer can hold."""
MAX_TABLES = 100_000
"""Tensors, operators, buffers and subgraphs together. MobileNetV2 has about 450."""
MAX_ELEMENTS = 32_000_000
"""Of all names and lists together. Tables may share these, so a small file can stand for many."""
MAX_RANK = 32
MAX_DEPTH = 32
"""Of subgraphs that call subgraphs."""
MAX_STEPS = 50_000
"""Operators, where those of a subgraph count once for each call of it."""

_EXTERNAL_BUFFER_SLOT = 24  # Tensor.external_buffer, which is newer than the generated code.
Item = TypeVar("Item")
Stored = TypeVar("Stored", bound=Record)


class _Damaged(Exception):
    """What is wrong with the file, as a clause."""


def read_file(path: PathLike) -> Model:
    note_input(path)
    try:
        with open(path, "rb") as file:
            if file.seekable() and file.seek(0, 2) > MAX_BYTES:
                raise LimitError(f"{path} is larger than 2 GiB, the limit for a .tflite file.")
            if file.seekable():
                file.seek(0)
            data = file.read()
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    return read_bytes(data, str(path))


def read_bytes(data: bytes, name: str = "the model") -> Model:
    if data.startswith(b"version https://git-lfs"):
        raise FileError(f"{name} is a Git LFS pointer, and not the model. Run `git lfs pull`.")
    if data[4:8] != schema.IDENTIFIER:
        found = "it is empty" if not data else "it lacks the identifier TFL3"
        raise FileError(f"{name} is not a .tflite model: {found}. Give the converter's output.")
    try:
        model = _Reader(data).model()
    except _Damaged as damage:
        raise FileError(f"{name} is damaged: {damage}. Convert or copy it again.") from None
    except (struct.error, ValueError, TypeError, IndexError, OverflowError):
        raise FileError(
            f"{name} is cut short or damaged: it refers to data past its {len(data):,} bytes. "
            "Convert or copy it again."
        ) from None
    _check_calls(model)
    return model


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.data, self.root = data, tflite.Model.GetRootAs(data)
        self.tables = self.elements = 0
        self.buffers = [self._buffer(table) for table in self._tables(self.root, "Buffers")]
        self.codes = [self._code(table) for table in self._tables(self.root, "OperatorCodes")]

    def model(self) -> Model:
        subgraphs = tuple(map(self._subgraph, self._tables(self.root, "Subgraphs")))
        if not subgraphs:
            raise _Damaged("it has no subgraph")
        entries = self._tables(self.root, "Metadata")
        metadata = {self._text(e.Name()): _at(self.buffers, e.Buffer(), "buffer") for e in entries}
        offsets = None
        if OFFLINE_PLAN in metadata:
            tensors = [tensor for subgraph in subgraphs for tensor in subgraph.tensors]
            offsets = _offsets(metadata[OFFLINE_PLAN][0], tensors)
        for signature in self._tables(self.root, "SignatureDefs"):
            subgraph = _at(subgraphs, signature.SubgraphIndex(), "subgraph")
            self._text(signature.SignatureKey())
            for entry in self._tables(signature, "Inputs") + self._tables(signature, "Outputs"):
                self._text(entry.Name())
                _at(subgraph.tensors, entry.TensorIndex(), "tensor")
        return _placed(Model(subgraphs, offsets, frozenset(metadata), self.data), self.root)

    def _buffer(self, table: Any) -> tuple[Array | None, bool]:
        """Its bytes, and whether they lie outside the flatbuffer."""
        if table.Offset() > 1 and table.Offset() + table.Size() > len(self.data):
            raise IndexError
        return table.DataAsNumpy() if table.DataLength() else None, table.Offset() > 1

    def _code(self, table: Any) -> tuple[str, bool, int]:
        code = max(table.BuiltinCode(), table.DeprecatedBuiltinCode())
        if code == schema.CUSTOM:
            return self._text(table.CustomCode()), True, table.Version()
        return schema.OPERATOR_NAMES.get(code, f"BUILTIN_{code}"), False, table.Version()

    def _subgraph(self, table: Any) -> Subgraph:
        tensors = tuple(map(self._tensor, self._tables(table, "Tensors")))
        operators = tuple(self._operator(op, tensors) for op in self._tables(table, "Operators"))
        inputs, outputs = (self._listed(table, key, tensors) for key in ("Inputs", "Outputs"))
        return Subgraph(tensors, operators, inputs, outputs, self._text(table.Name()))

    def _tensor(self, table: Any) -> TensorDef:
        name = self._text(table.Name())
        if table.ShapeLength() > MAX_RANK:
            raise LimitError(f"tensor {name!r:.80} has more than {MAX_RANK} axes, the limit.")
        shape = tuple(self._numbers(table, "Shape"))
        if any(size < 0 for size in shape):
            raise GraphError(
                f"tensor {name!r:.80} has the shape {list(shape)}, and TFLite Micro needs every "
                "size. Convert the model with fixed input shapes."
            )
        dtype = DTYPES[table.Type()] if 0 <= table.Type() < len(DTYPES) else dtypes.UNKNOWN
        data, is_external = _at(self.buffers, table.Buffer(), "buffer")
        tensor = TensorDef(
            name,
            dtype,
            shape,
            _quantization(table.Quantization()),
            data,
            table.IsVariable(),
            table.Sparsity() is not None,
            is_external or bool(table._tab.Offset(_EXTERNAL_BUFFER_SLOT)),
        )
        return _placed(tensor, table)

    def _operator(self, table: Any, tensors: Sequence[TensorDef]) -> Operator:
        name, is_custom, version = _at(self.codes, table.OpcodeIndex(), "operator code")
        numbers = self._numbers(table, "Inputs")
        operator = Operator(
            name,
            tuple(None if i == -1 else _at(tensors, i, "tensor") for i in numbers),
            self._listed(table, "Outputs", tensors),
            self._options(table.BuiltinOptionsType(), table.BuiltinOptions()),
            is_custom,
            table.CustomOptionsAsNumpy() if table.CustomOptionsLength() else None,
            self._listed(table, "Intermediates", tensors),
            version,
        )
        if not is_custom and not set(CALLS.get(name, ())) <= set(operator.options.values):
            raise _Damaged(f"a {name} operator names no subgraph")
        return _placed(operator, table)

    def _options(self, code: int, found: Table | None) -> Options:
        name = schema.OPTIONS_TABLES.get(code)
        if found is None or name is None:
            return Options()
        table = getattr(schema.table_module(name), name)()
        table.Init(found.Bytes, found.Pos)
        values = {key: self._value(table, field) for key, field in schema.fields_of(name).items()}
        return _placed(Options(name, values), table)

    def _value(self, table: Any, field: str) -> Any:
        if hasattr(table, f"{field}AsNumpy"):
            return tuple(self._numbers(table, field))
        value = getattr(table, field)()
        return self._text(value) if isinstance(value, bytes) else value

    def _tables(self, table: Any, field: str) -> list[Any]:
        count = self._length(table, field)
        self.tables += count
        if self.tables > MAX_TABLES:
            raise LimitError(
                f"the model has more than {MAX_TABLES:,} tensors, operators and buffers, the limit."
            )
        return [getattr(table, field)(index) for index in range(count)]

    def _listed(self, table: Any, field: str, known: Sequence[TensorDef]) -> tuple[TensorDef, ...]:
        return tuple(_at(known, index, "tensor") for index in self._numbers(table, field))

    def _numbers(self, table: Any, field: str) -> list[Any]:
        count = self._length(table, field)
        self._count(32 * count)  # A number takes far longer to read than a character.
        return list(getattr(table, f"{field}AsNumpy")().tolist()) if count else []

    def _length(self, table: Any, field: str) -> int:
        count: int = getattr(table, f"{field}Length")()
        if count > len(self.data):
            raise IndexError
        return count

    def _text(self, text: bytes | None) -> str:
        self._count(len(text or b""))
        return (text or b"").decode("utf-8", "replace")

    def _count(self, elements: int) -> None:
        self.elements += elements
        if self.elements > MAX_ELEMENTS:
            raise LimitError("the model's names, shapes and lists of tensors are past the limit.")


def _placed(record: Stored, table: Any) -> Stored:
    object.__setattr__(record, "position", table._tab.Pos)
    return record


def _at(items: Sequence[Item], index: int, kind: str) -> Item:
    if not 0 <= index < len(items):
        raise _Damaged(f"it refers to {kind} {index}, and has {len(items)}")
    return items[index]


def _quantization(table: Any) -> Quantization | None:
    """As in the runtime, a tensor is quantised only if it has scales and zero points."""
    if table is None or not table.ScaleLength() or not table.ZeroPointLength():
        return None
    found = Quantization(table.ScaleAsNumpy(), table.ZeroPointAsNumpy(), table.QuantizedDimension())
    return _placed(found, table)


def _offsets(data: Array | None, tensors: Sequence[TensorDef]) -> dict[TensorDef, int]:
    """The entry has a version, a subgraph, a count, and an offset or -1 for every tensor."""
    words = [] if data is None else np.frombuffer(data, "<i4", len(data) // 4).tolist()
    if words[2:3] != [len(tensors)] or len(words) < 3 + len(tensors):
        raise _Damaged(f"its offline memory plan is not for its {len(tensors):,} tensors")
    if any(offset < -1 for offset in words[3 : 3 + len(tensors)]):
        raise _Damaged("its offline memory plan has a negative offset")
    return {tensor: offset for tensor, offset in zip(tensors, words[3:]) if offset != -1}


def _check_calls(model: Model) -> None:
    """A few subgraphs that each call the next twice stand for more steps than can be planned."""
    found: dict[int, tuple[int, int]] = {}

    def steps_and_depth(index: int, callers: tuple[int, ...]) -> tuple[int, int]:
        if not 0 <= index < len(model.subgraphs):
            raise GraphError(f"an operator calls subgraph {index}, which the model lacks.")
        if index in callers:
            raise GraphError(f"subgraph {index} calls itself, so its memory has no bound.")
        if index not in found and len(callers) <= MAX_DEPTH:
            operators = model.subgraphs[index].operators
            inner = [steps_and_depth(i, (*callers, index)) for op in operators for i in op.calls]
            steps = len(operators) + sum(count for count, _ in inner)
            found[index] = steps, max((depth + 1 for _, depth in inner), default=0)
        if index not in found or found[index][1] > MAX_DEPTH:
            raise LimitError(f"subgraphs are nested more than {MAX_DEPTH} deep, the limit.")
        if found[index][0] > MAX_STEPS:
            raise LimitError(f"the model runs more than {MAX_STEPS:,} operators, the limit.")
        return found[index]

    for index in range(len(model.subgraphs)):
        steps_and_depth(index, ())
