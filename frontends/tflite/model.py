"""A .tflite model as plain, immutable records, named as in TensorFlow Lite's schema.

Records refer to each other directly, where the file uses indices. A rewrite makes new records with
`dataclasses.replace`, and the writer numbers them again.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from liverange.ir import dtypes
from liverange.ir.dtypes import DType
from liverange.ir.tensors import Array

OFFLINE_PLAN = "OfflineMemoryAllocation"
"""The metadata entry in which TFLite Micro looks for offsets."""

MAX_CONCATENATED = 10
"""The most inputs that TFLite Micro's CONCATENATION takes."""

RESOURCE = DType("resource", 32, "other")
"""The handle of a resource variable."""

# By their number in the schema's TensorType.
DTYPES = (
    *map(dtypes.dtype, ["float32", "float16", "int32", "uint8", "int64", "string", "bool"]),
    *map(dtypes.dtype, ["int16", "complex64", "int8", "float64", "complex128", "uint64"]),
    RESOURCE,
    DType("variant", 0, "other"),
    *map(dtypes.dtype, ["uint32", "uint16", "int4", "bfloat16", "int2", "uint4"]),
    *map(dtypes.dtype, ["float8e4m3fn", "float8e5m2"]),
)

# The options that name the subgraphs of an operator, in the order that the runtime plans them.
CALLS = {
    "IF": ("then_subgraph_index", "else_subgraph_index"),
    "WHILE": ("cond_subgraph_index", "body_subgraph_index"),
    "CALL_ONCE": ("init_subgraph_index",),
}


@dataclass(frozen=True, eq=False)
class Record:
    position: int | None = field(default=None, init=False, repr=False)
    """Where its table is in the file that it was read from. `replace` resets this."""


@dataclass(frozen=True, eq=False)
class Quantization(Record):
    """A real value is `scale * (stored - zero_point)`, with one pair, or one for each channel."""

    scales: Array
    zero_points: Array
    axis: int = 0

    @property
    def channels(self) -> int:
        return len(self.scales)


@dataclass(frozen=True, eq=False)
class TensorDef(Record):
    name: str
    dtype: DType
    shape: tuple[int, ...]
    quantization: Quantization | None = None
    data: bytes | Array | None = field(default=None, repr=False)
    """The bytes of a constant."""
    is_variable: bool = False
    """Whether it keeps its values from one invocation to the next."""
    is_sparse: bool = False
    is_external: bool = False
    """Whether it is a constant whose bytes lie outside the flatbuffer."""

    @property
    def is_constant(self) -> bool:
        return self.data is not None or self.is_external

    @cached_property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """In memory, where TFLite Micro gives a value of under 8 bits a whole byte."""
        return self.size * math.ceil(self.dtype.bits / 8)

    def integers(self) -> list[int] | None:
        """The values of a constant such as a shape or a list of paddings."""
        is_plain = self.dtype.is_integer and self.dtype.bits >= 8 and not self.is_sparse
        if self.data is None or not is_plain or len(self.data) < self.nbytes:
            return None
        return list(np.frombuffer(self.data, self.dtype.name, self.size).tolist())


@dataclass(frozen=True, eq=False)
class Options(Record):
    """One of the schema's tables of builtin options."""

    table: str = ""
    """Such as `Conv2DOptions`."""
    values: Mapping[str, Any] = field(default_factory=dict)

    def __getitem__(self, key: str) -> Any:
        return self.values[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)


@dataclass(frozen=True, eq=False, repr=False)
class Operator(Record):
    name: str
    """A builtin's, such as `CONV_2D`, or a custom operator's, such as `SignalRfft`."""
    inputs: tuple[TensorDef | None, ...]
    """None stands for an optional input that is left out."""
    outputs: tuple[TensorDef, ...]
    options: Options = field(default_factory=Options)
    is_custom: bool = False
    custom_options: bytes | Array | None = None
    intermediates: tuple[TensorDef, ...] = ()
    version: int = 1

    def __repr__(self) -> str:
        return f"{self.name}{dict(self.options.values)}"

    @property
    def reads(self) -> list[TensorDef]:
        return [tensor for tensor in self.inputs if tensor is not None]

    @property
    def calls(self) -> list[int]:
        """The indices of the subgraphs that it runs."""
        return [] if self.is_custom else [self.options[key] for key in CALLS.get(self.name, ())]

    @property
    def variable(self) -> tuple[str, str]:
        """For VAR_HANDLE: the container and the name of its resource variable."""
        return self.options.get("container") or "", self.options.get("shared_name") or ""


@dataclass(frozen=True, eq=False)
class Subgraph:
    tensors: tuple[TensorDef, ...]
    """In the file's order, which breaks ties in the runtime's planner."""
    operators: tuple[Operator, ...]
    inputs: tuple[TensorDef, ...]
    outputs: tuple[TensorDef, ...]
    name: str = ""


@dataclass(frozen=True, eq=False)
class Model(Record):
    subgraphs: tuple[Subgraph, ...]
    """An invocation runs the first."""
    offsets: Mapping[TensorDef, int] | None = None
    """The offline plan. The runtime places the tensors that it leaves out."""
    metadata: frozenset[str] = frozenset()
    """The names of the file's metadata entries."""
    source: bytes = field(default=b"", repr=False)
    """The file that it was read from, or that the model that it was made from was."""

    @property
    def main(self) -> Subgraph:
        return self.subgraphs[0]

    def tensors(self) -> Iterator[TensorDef]:
        return (tensor for subgraph in self.subgraphs for tensor in subgraph.tensors)

    def operators(self) -> Iterator[Operator]:
        return (operator for subgraph in self.subgraphs for operator in subgraph.operators)

    def resource_variables(self) -> dict[tuple[str, str], TensorDef | None]:
        """Each resource variable, with the first value that is assigned to it."""
        found: dict[tuple[str, str], TensorDef | None] = {}
        handles: dict[TensorDef | None, tuple[str, str]] = {}
        for operator in self.operators():
            if operator.name == "VAR_HANDLE":
                handles.update(dict.fromkeys(operator.outputs, operator.variable))
                found.setdefault(operator.variable, None)
            elif operator.name == "ASSIGN_VARIABLE" and len(operator.inputs) == 2:
                name = handles.get(operator.inputs[0])
                if name and found[name] is None:
                    found[name] = operator.inputs[1]
        return found
