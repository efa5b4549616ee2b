"""Element types, down to a few bits and with the scales that quantised blocks carry."""

from dataclasses import dataclass, replace

from liverange.ir.symbolic.dims import Dim, ceil_divide
from liverange.support.errors import unknown_name


@dataclass(frozen=True, slots=True)
class DType:
    """`bits` is 0 where the width is not fixed or not known. Sub-byte values are packed."""

    name: str
    bits: int
    kind: str
    """`float`, `int`, `uint`, `bool`, `complex` or `other`."""
    block: int = 0
    """If not 0, each run of this many values also stores `scale_bits`."""
    scale_bits: int = 0

    def nbytes(self, count: Dim) -> Dim:
        if not self.block and self.bits % 8 == 0:
            return count * (self.bits // 8)
        bits = count * self.bits
        if self.block:
            bits = bits + ceil_divide(count, self.block) * self.scale_bits
        return ceil_divide(bits, 8)

    def in_blocks(self, block: int, scale_bits: int) -> "DType":
        return replace(self, block=block, scale_bits=scale_bits)

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    def __str__(self) -> str:
        return self.name


UNKNOWN = DType("unknown", 0, "other")
FLOAT32 = DType("float32", 32, "float")
FLOAT16 = DType("float16", 16, "float")
BFLOAT16 = DType("bfloat16", 16, "float")
FLOAT64 = DType("float64", 64, "float")
FLOAT8 = DType("float8e4m3fn", 8, "float")
FLOAT4 = DType("float4e2m1", 4, "float")
INT4 = DType("int4", 4, "int")
INT8 = DType("int8", 8, "int")
UINT8 = DType("uint8", 8, "uint")
INT32 = DType("int32", 32, "int")
INT64 = DType("int64", 64, "int")
BOOL = DType("bool", 8, "bool")
STRING = DType("string", 0, "other")
NF4 = DType("nf4", 4, "float")

# By their number in ONNX's TensorProto.DataType.
ONNX_DTYPES = {
    1: FLOAT32,
    2: UINT8,
    3: INT8,
    4: DType("uint16", 16, "uint"),
    5: DType("int16", 16, "int"),
    6: INT32,
    7: INT64,
    8: STRING,
    9: BOOL,
    10: FLOAT16,
    11: FLOAT64,
    12: DType("uint32", 32, "uint"),
    13: DType("uint64", 64, "uint"),
    14: DType("complex64", 64, "complex"),
    15: DType("complex128", 128, "complex"),
    16: BFLOAT16,
    17: FLOAT8,
    18: DType("float8e4m3fnuz", 8, "float"),
    19: DType("float8e5m2", 8, "float"),
    20: DType("float8e5m2fnuz", 8, "float"),
    21: DType("uint4", 4, "uint"),
    22: INT4,
    23: FLOAT4,
    24: DType("float8e8m0", 8, "float"),
    25: DType("uint2", 2, "uint"),
    26: DType("int2", 2, "int"),
    27: DType("float6e2m3", 6, "float"),
    28: DType("float6e3m2", 6, "float"),
}

_BY_NAME = {known.name: known for known in ONNX_DTYPES.values()} | {
    "fp64": FLOAT64,
    "double": FLOAT64,
    "fp32": FLOAT32,
    "float": FLOAT32,
    "fp16": FLOAT16,
    "bf16": BFLOAT16,
    "fp8": FLOAT8,
}


def dtype(spec: DType | str | int) -> DType:
    """A dtype from its name (`float32`, `bf16`) or its number in ONNX."""
    if isinstance(spec, DType):
        return spec
    if isinstance(spec, int):
        return ONNX_DTYPES.get(spec, UNKNOWN)
    if spec.lower() not in _BY_NAME:
        raise unknown_name("dtype", spec, _BY_NAME)
    return _BY_NAME[spec.lower()]
