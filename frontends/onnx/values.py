"""Tensors and attributes of an ONNX file as the hashable values that operator rules take."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from liverange.frontends.onnx.external import read_external
from liverange.frontends.onnx.limits import MAX_RANK
from liverange.ir import dtypes
from liverange.ir.tensors import TensorType
from liverange.support.errors import GraphError, LimitError

if TYPE_CHECKING:
    import onnx

# From AttributeProto.AttributeType and TensorProto.DataLocation.
_FLOAT, _INT, _STRING, _TENSOR, GRAPH = 1, 2, 3, 4, 5
_FLOATS, _INTS, _STRINGS, _TENSORS, GRAPHS = 6, 7, 8, 9, 10
_SPARSE, _SPARSES, _TYPE, _TYPES = 11, 12, 13, 14
_EXTERNAL = 1

_KIND_BY_FIELD = {
    **{"f": _FLOAT, "i": _INT, "s": _STRING, "t": _TENSOR, "g": GRAPH},
    **{"floats": _FLOATS, "ints": _INTS, "strings": _STRINGS, "graphs": GRAPHS},
}
_CONSTANT_DTYPES = {
    **dict.fromkeys((_FLOAT, _FLOATS), dtypes.FLOAT32),
    **dict.fromkeys((_INT, _INTS), dtypes.INT64),
    **dict.fromkeys((_STRING, _STRINGS), dtypes.STRING),
}

# The common dtypes are decoded here, which spares most runs the import of onnx.
_STRUCT_CODES = {
    **{"float16": "e", "float32": "f", "float64": "d", "bool": "?"},
    **{"int8": "b", "uint8": "B", "int32": "i", "int64": "q"},
}
_PLAIN_FIELDS = {
    **{"float32": "float_data", "float64": "double_data", "int64": "int64_data"},
    **dict.fromkeys(("int8", "uint8", "int32", "bool"), "int32_data"),
}


def text(name: str | bytes) -> str:
    """Protobuf gives bytes for a name that is not UTF-8, and runtimes accept such names."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def kind_of(attribute: onnx.AttributeProto) -> int:
    """The oldest files do not state it."""
    if attribute.type:
        return attribute.type
    filled = (field.name for field, _ in attribute.ListFields())
    return next((_KIND_BY_FIELD[name] for name in filled if name in _KIND_BY_FIELD), _INTS)


def check_rank(rank: int, what: str) -> None:
    if rank > MAX_RANK:
        raise LimitError(f"{what} has {rank:,} dimensions, and the limit is {MAX_RANK}.")


class Values:
    """Converts the tensors and attributes of one model."""

    def __init__(self, path: Path | None, read_type: Callable[[onnx.TypeProto], TensorType]):
        self.path = path
        self.read_type = read_type
        self.has_absent = False
        """Whether the values of some small tensor could not be read."""
        self._blank: dict[tuple[int, ...], TensorType] = {}

    def tensor(self, proto: onnx.TensorProto) -> TensorType:
        kind = self._without_values(proto, proto.dims[:])
        if kind.small_shape is None or kind.dtype.kind in ("other", "complex"):
            return kind
        values = self._elements(proto, kind.dtype, math.prod(kind.small_shape))
        self.has_absent |= values is None
        return kind.with_values(values)

    def sparse(self, proto: onnx.SparseTensorProto) -> TensorType:
        """Runtimes make a sparse weight dense when they load it."""
        kind = self._without_values(proto.values, proto.dims[:])
        if kind.small_shape is None:
            return kind
        values, indices = self.tensor(proto.values).value, self.tensor(proto.indices)
        if values is None or indices.value is None or indices.rank not in (1, 2):
            return kind
        strides = [math.prod(kind.small_shape[axis + 1 :]) for axis in range(kind.rank)]
        places = indices.array().tolist()
        if indices.rank == 2:
            places = [sum(i * stride for i, stride in zip(row, strides)) for row in places]
        given = dict(zip(places, values))
        return kind.with_values(given.get(at, 0) for at in range(math.prod(kind.small_shape)))

    def constant(self, attribute: onnx.AttributeProto) -> TensorType | None:
        """What a Constant node with this attribute gives, whichever of its forms it has."""
        value = self.attribute(attribute)
        dtype = _CONSTANT_DTYPES.get(kind_of(attribute))
        if dtype is None:
            return value if isinstance(value, TensorType) else None
        if isinstance(value, tuple):
            return TensorType.vector(value, dtype)
        return TensorType(dtype, ()).with_values([value])

    def attribute(self, proto: onnx.AttributeProto) -> Any:
        """A number, a string, a `TensorType` or a tuple of them. None for a graph."""
        kind = kind_of(proto)
        if kind in (_INT, _FLOAT):
            return proto.i if kind == _INT else proto.f
        if kind in (_INTS, _FLOATS):
            return tuple(proto.ints if kind == _INTS else proto.floats)
        if kind in (_STRING, _STRINGS):
            return text(proto.s) if kind == _STRING else tuple(map(text, proto.strings))
        if kind in (_TENSOR, _SPARSE):
            return self.tensor(proto.t) if kind == _TENSOR else self.sparse(proto.sparse_tensor)
        if kind in (_TENSORS, _SPARSES):
            return (*map(self.tensor, proto.tensors), *map(self.sparse, proto.sparse_tensors))
        if kind in (_TYPE, _TYPES):
            types = proto.type_protos
            return self.read_type(proto.tp) if kind == _TYPE else tuple(map(self.read_type, types))
        return None

    def _without_values(self, proto: onnx.TensorProto, shape: Sequence[int]) -> TensorType:
        key = (proto.data_type, *shape)
        if key not in self._blank:
            check_rank(len(shape), f"tensor {proto.name!r}")
            if any(size < 0 for size in shape):
                raise GraphError(
                    f"weight {proto.name!r} has the shape {shape}, with a negative size. "
                    "The file is corrupt: download or export it again."
                )
            self._blank[key] = TensorType(dtypes.dtype(proto.data_type), tuple(shape))
        return self._blank[key]

    def _elements(self, proto: onnx.TensorProto, dtype: dtypes.DType, count: int) -> Any:
        """None without values: the external data is absent, or a tool emptied the tensor."""
        if proto.data_location != _EXTERNAL:
            return _decode(proto, dtype, count)
        size = math.ceil(count * dtype.bits / 8)
        data = read_external(proto, size, self.path) if self.path else None
        if data is None:
            return None
        inline = type(proto)(data_type=proto.data_type, dims=proto.dims, raw_data=data)
        return _decode(inline, dtype, count)


def _decode(proto: onnx.TensorProto, dtype: dtypes.DType, count: int) -> Any:
    raw = proto.raw_data
    if raw and dtype.name in _STRUCT_CODES:
        layout = f"<{count}{_STRUCT_CODES[dtype.name]}"
        return struct.unpack(layout, raw) if len(raw) == struct.calcsize(layout) else None
    if not raw and dtype.name in _PLAIN_FIELDS:
        listed = getattr(proto, _PLAIN_FIELDS[dtype.name])
        return listed[:] if len(listed) == count else None

    from onnx import numpy_helper

    try:
        return numpy_helper.to_array(proto)
    except (ValueError, TypeError, LookupError):
        return None
