"""Writes a `Model` as a .tflite file.

A flatbuffer is built from its end, and its tables point only towards the end. So the new file ends
with the whole file that the model was read from, and only what changed is built in front of that.
Weights keep their bytes and their alignment, copies of an operator share their options and scales,
and fields that are newer than our schema survive.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
import tflite

from liverange.frontends.tflite import schema
from liverange.frontends.tflite.model import (
    DTYPES,
    OFFLINE_PLAN,
    Model,
    Operator,
    Options,
    Quantization,
    Subgraph,
    TensorDef,
)
from liverange.frontends.tflite.reader import read_bytes
from liverange.support.errors import UsageError

_ALIGNMENT = 16
_SCHEMA_VERSION = 3
_LAST_BYTE_CODE = 127  # Operator codes from here on do not fit the schema's older field.


def serialized(model: Model) -> bytes:
    if model.position is not None:
        return model.source
    if any(tensor.is_external for tensor in model.tensors()):
        raise UsageError(
            "this model keeps its weights outside the flatbuffer, and cannot be written again. "
            "Convert it without buffer offsets."
        )
    return _Writer(model).file()


class _Writer:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.builder = flatbuffers.Builder(len(model.source) + 4096)
        self.old: Any = tflite.Model.GetRootAs(model.source) if model.source else None
        self.before = read_bytes(model.source) if model.source else Model(())
        self.end = self._bytes(model.source) - 4 if model.source else 0
        """How far the old file's first byte is from the new file's end."""
        self.buffers = self._old_tables("Buffers") or [self._table("Buffer")]
        self.buffer_of: dict[bytes, int] = {} if self.old else {b"": 0}
        self.codes = self._old_tables("OperatorCodes")
        self.code_of: dict[tuple[str, bool, int], int] = {}
        self.old_operators: dict[int | None, tuple[Operator, dict[TensorDef, int]]] = {}
        for subgraph in self.before.subgraphs:
            numbers = _numbered(subgraph)
            for operator in subgraph.operators:
                self.old_operators[operator.position] = operator, numbers
                self.code_of[_code_key(operator)] = self._old_operator(operator).OpcodeIndex()

    def file(self) -> bytes:
        subgraphs = [self._subgraph(subgraph) for subgraph in self.model.subgraphs]
        metadata = self._metadata()
        signatures = [self._signature(table) for table in _listed(self.old, "SignatureDefs")]
        has_list = self.old and self.old.MetadataBufferLength()
        root = self._table(
            "Model",
            version=self.old.Version() if self.old else _SCHEMA_VERSION,
            operator_codes=self._vector(self.codes),
            subgraphs=self._vector(subgraphs),
            description=self._text(self.old and self.old.Description()),
            buffers=self._vector(self.buffers),
            metadata_buffer=self._ints(self.old.MetadataBufferAsNumpy()) if has_list else None,
            metadata=self._vector(metadata) if metadata else None,
            signature_defs=self._vector(signatures) if signatures else None,
        )
        self.builder.Finish(root, schema.IDENTIFIER)
        return bytes(self.builder.Output())

    def _subgraph(self, subgraph: Subgraph) -> int:
        numbers = _numbered(subgraph)
        return self._table(
            "SubGraph",
            tensors=self._vector([self._tensor(tensor) for tensor in subgraph.tensors]),
            inputs=self._ints(_indices(subgraph.inputs, numbers)),
            outputs=self._ints(_indices(subgraph.outputs, numbers)),
            operators=self._vector([self._operator(op, numbers) for op in subgraph.operators]),
            name=self._text(subgraph.name),
        )

    def _tensor(self, tensor: TensorDef) -> int:
        if tensor.position is not None:
            return self.end - tensor.position
        return self._table(
            "Tensor",
            shape=self._ints(tensor.shape),
            type=DTYPES.index(tensor.dtype),
            buffer=self._buffer(b"" if tensor.data is None else bytes(tensor.data)),
            name=self._text(tensor.name),
            quantization=tensor.quantization and self._quantization(tensor.quantization),
            is_variable=tensor.is_variable,
        )

    def _quantization(self, quantization: Quantization) -> int:
        if quantization.position is not None:
            return self.end - quantization.position
        return self._table(
            "QuantizationParameters",
            scale=self.builder.CreateNumpyVector(np.asarray(quantization.scales, "<f4")),
            zero_point=self.builder.CreateNumpyVector(np.asarray(quantization.zero_points, "<i8")),
            quantized_dimension=quantization.axis,
        )

    def _operator(self, operator: Operator, numbers: Mapping[TensorDef, int]) -> int:
        lists = _tensor_lists(operator, numbers)
        if operator.position and lists == _tensor_lists(*self.old_operators[operator.position]):
            return self.end - operator.position
        custom = operator.custom_options
        fields = {
            "builtin_options_type": schema.OPTIONS_CODES.get(operator.options.table),
            "builtin_options": self._options(operator.options),
            "custom_options": None if custom is None else self._bytes(bytes(custom)),
        }
        if operator.position is not None:
            fields.update(self._old_options(self._old_operator(operator)))
        return self._table(
            "Operator",
            opcode_index=self._code(operator),
            inputs=self._ints(lists[0]),
            outputs=self._ints(lists[1]),
            intermediates=self._ints(lists[2]) if lists[2] else None,
            **fields,
        )

    def _old_options(self, table: Any) -> dict[str, int | None]:
        """Both unions of options as they were, since our schema may lack their tables."""
        first, second = table.BuiltinOptions(), table.BuiltinOptions2()
        return {
            "builtin_options_type": table.BuiltinOptionsType(),
            "builtin_options": first and self.end - first.Pos,
            "builtin_options2_type": table.BuiltinOptions2Type(),
            "builtin_options2": second and self.end - second.Pos,
        }

    def _options(self, options: Options) -> int | None:
        if options.position is not None:
            return self.end - options.position
        if not options.table:
            return None
        values = dict(options.values)
        for key, value in options.values.items():
            if isinstance(value, tuple):
                values[key] = self._ints(value)
            elif isinstance(value, str):
                values[key] = self.builder.CreateString(value)
        return self._table(options.table, **values)

    def _code(self, operator: Operator) -> int:
        key = _code_key(operator)
        if key not in self.code_of:
            code = schema.CUSTOM if operator.is_custom else schema.OPERATOR_CODES[operator.name]
            table = self._table(
                "OperatorCode",
                deprecated_builtin_code=min(code, _LAST_BYTE_CODE),
                custom_code=self._text(operator.name) if operator.is_custom else None,
                version=operator.version,
                builtin_code=code,
            )
            self.code_of[key] = len(self.codes)
            self.codes.append(table)
        return self.code_of[key]

    def _metadata(self) -> list[int]:
        others = (e for e in _listed(self.old, "Metadata") if e.Name() != OFFLINE_PLAN.encode())
        entries = [self.end - entry._tab.Pos for entry in others]
        if self.model.offsets is not None:
            offsets = [self.model.offsets.get(tensor, -1) for tensor in self.model.tensors()]
            buffer = self._buffer(np.array([1, 0, len(offsets), *offsets], "<i4").tobytes())
            entries.append(self._table("Metadata", name=self._text(OFFLINE_PLAN), buffer=buffer))
        return entries

    def _signature(self, signature: Any) -> int:
        """A signature names a subgraph's inputs and outputs by indices, which may have changed."""
        index = signature.SubgraphIndex()
        old, new = self.before.subgraphs[index], self.model.subgraphs[index]
        numbers = _numbered(new)
        kept = {tensor.position: number for tensor, number in numbers.items()}
        edges = dict(zip(old.inputs + old.outputs, _indices(new.inputs + new.outputs, numbers)))

        def entry(table: Any) -> int:
            tensor = old.tensors[table.TensorIndex()]
            number = edges.get(tensor, kept.get(tensor.position))
            return self._table("TensorMap", name=self._text(table.Name()), tensor_index=number)

        return self._table(
            "SignatureDef",
            inputs=self._vector([entry(table) for table in _listed(signature, "Inputs")]),
            outputs=self._vector([entry(table) for table in _listed(signature, "Outputs")]),
            signature_key=self._text(signature.SignatureKey()),
            subgraph_index=index,
        )

    def _buffer(self, data: bytes) -> int:
        if data not in self.buffer_of:
            self.buffer_of[data] = len(self.buffers)
            self.buffers.append(self._table("Buffer", data=self._bytes(data) if data else None))
        return self.buffer_of[data]

    def _old_tables(self, field: str) -> list[int]:
        return [self.end - table._tab.Pos for table in _listed(self.old, field)]

    def _old_operator(self, operator: Operator) -> Any:
        table = tflite.Operator()
        table.Init(self.model.source, operator.position)
        return table

    def _table(self, table: str, /, **fields: Any) -> int:
        """A field that is None is left out."""
        module, names = schema.table_module(table), schema.fields_of(table)
        getattr(module, f"{table}Start")(self.builder)
        for key, value in fields.items():
            if value is not None:
                getattr(module, f"{table}Add{names[key]}")(self.builder, value)
        return int(getattr(module, f"{table}End")(self.builder))

    def _vector(self, tables: Sequence[int]) -> int:
        self.builder.StartVector(4, len(tables), 4)
        for table in reversed(tables):
            self.builder.PrependUOffsetTRelative(table)
        return int(self.builder.EndVector())

    def _ints(self, values: Sequence[int]) -> int:
        return int(self.builder.CreateNumpyVector(np.array(values, "<i4")))

    def _bytes(self, data: bytes) -> int:
        self.builder.Prep(_ALIGNMENT, len(data))
        return int(self.builder.CreateByteVector(data))

    def _text(self, text: str | bytes | None) -> int | None:
        return int(self.builder.CreateString(text)) if text else None


def _listed(table: Any, field: str) -> list[Any]:
    count = getattr(table, f"{field}Length")() if table else 0
    return [getattr(table, field)(index) for index in range(count)]


def _code_key(operator: Operator) -> tuple[str, bool, int]:
    return operator.name, operator.is_custom, operator.version


def _numbered(subgraph: Subgraph) -> dict[TensorDef, int]:
    return {tensor: number for number, tensor in enumerate(subgraph.tensors)}


def _indices(tensors: Sequence[TensorDef | None], numbers: Mapping[TensorDef, int]) -> list[int]:
    return [-1 if tensor is None else numbers[tensor] for tensor in tensors]


def _tensor_lists(operator: Operator, numbers: Mapping[TensorDef, int]) -> list[list[int]]:
    lists = (operator.inputs, operator.outputs, operator.intermediates)
    return [_indices(tensors, numbers) for tensors in lists]
