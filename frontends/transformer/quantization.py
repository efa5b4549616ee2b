"""How the weights of linear layers are stored. Embeddings, norms and the head stay as they are."""

from dataclasses import dataclass
from functools import cached_property

from liverange.ir import dtypes
from liverange.ir.dtypes import DType
from liverange.support.errors import unknown_name


@dataclass(frozen=True)
class WeightFormat:
    name: str
    dtype: DType
    scales: str = ""
    """In words. Empty for a format that is not quantised."""
    row_scale_bits: int = 0
    experts_only: bool = False
    columns: int = 0
    """Of a block that shares one scale, if it spans rows. No rank may hold part of one."""
    exceptions: frozenset[tuple[str, "WeightFormat | None"]] = frozenset()
    """The modules that a checkpoint stores otherwise, or with None does not quantise."""

    def at(self, module: str, matrix: str = "") -> "WeightFormat | None":
        return self._by_module.get(f"{module}.{matrix}" if matrix else module, self)

    @cached_property
    def _by_module(self) -> "dict[str, WeightFormat | None]":
        return dict(self.exceptions)

    def is_bitsandbytes(self, training: bool) -> bool:
        """int8 is bitsandbytes' in training. In serving it may be another library's."""
        return self.name == "nf4" or (
            training and self.name == "int8" and bool(self.row_scale_bits)
        )

    def of_matrix(self, columns: int) -> DType:
        if self.row_scale_bits:
            return self.dtype.in_blocks(columns, self.row_scale_bits)
        return self.dtype


def grouped(name: str, dtype: DType, group: int, scale_bits: int) -> WeightFormat:
    if group <= 0:
        return WeightFormat(name, dtype, f"{scale_bits} bits of scale a row", scale_bits)
    scales = f"{scale_bits} bits of scale for each {group:,} values"
    return WeightFormat(name, dtype.in_blocks(group, scale_bits), scales)


_FORMATS = {
    "fp32": WeightFormat("fp32", dtypes.FLOAT32),
    "bf16": WeightFormat("bf16", dtypes.BFLOAT16),
    "fp16": WeightFormat("fp16", dtypes.FLOAT16),
    "fp8": grouped("fp8", dtypes.FLOAT8, 0, 32),
    "int8": grouped("int8", dtypes.INT8, 0, 32),
    "int4": grouped("int4", dtypes.INT4, 128, 16),
    # QLoRA (arXiv 2305.14314): an 8-bit scale for 64 values, and an fp32 one for 256 of those.
    "nf4": WeightFormat(
        "nf4", dtypes.NF4.in_blocks(64 * 256, 256 * 8 + 32), "doubly quantised scales"
    ),
}
WEIGHT_FORMATS = tuple(_FORMATS)


def weight_format(name: str) -> WeightFormat:
    if name not in _FORMATS:
        raise unknown_name("weight format", str(name), _FORMATS, option="weights")
    return _FORMATS[name]
