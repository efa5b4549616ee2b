"""How the weights of linear layers are stored. Embeddings, norms and the head stay as they are."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from liverange.ir import dtypes
from liverange.ir.dtypes import DType
from liverange.ir.errors import unknown_name


@dataclass(frozen=True)
class WeightFormat:
    name: str
    dtype: DType
    scales: str = ""
    """In words. Empty for a format that is not quantised."""
    row_scale_bits: int = 0
    experts_only: bool = False

    def is_bitsandbytes(self, training: bool) -> bool:
        """8-bit integers that are trained through are its too. Served ones need not be."""
        return self.name == "nf4" or (
            training and self.name == "int8" and bool(self.row_scale_bits)
        )

    def of_matrix(self, columns: int) -> DType:
        if self.row_scale_bits:
            return self.dtype.in_blocks(columns, self.row_scale_bits)
        return self.dtype


def _grouped(name: str, dtype: DType, group: int, scale_bits: int) -> WeightFormat:
    if group <= 0:
        return WeightFormat(name, dtype, f"{scale_bits} bits of scale a row", scale_bits)
    scales = f"{scale_bits} bits of scale for each {group:,} values"
    return WeightFormat(name, dtype.in_blocks(group, scale_bits), scales)


_FORMATS = {
    "fp32": WeightFormat("fp32", dtypes.FLOAT32),
    "bf16": WeightFormat("bf16", dtypes.BFLOAT16),
    "fp16": WeightFormat("fp16", dtypes.FLOAT16),
    "fp8": _grouped("fp8", dtypes.FLOAT8, 0, 32),
    "int8": _grouped("int8", dtypes.INT8, 0, 32),
    "int4": _grouped("int4", dtypes.INT4, 128, 16),
    # QLoRA (arXiv 2305.14314): an 8-bit scale for 64 values, and an fp32 one for 256 of those.
    "nf4": WeightFormat(
        "nf4", dtypes.NF4.in_blocks(64 * 256, 256 * 8 + 32), "doubly quantised scales"
    ),
}
WEIGHT_FORMATS = tuple(_FORMATS)


def weight_format(name: str) -> WeightFormat:
    if name not in _FORMATS:
        raise unknown_name("weight format", str(name), _FORMATS)
    return _FORMATS[name]


def stored_format(config: Mapping[str, Any]) -> WeightFormat | str:
    """What a `quantization_config` describes, or its method's name if that is not understood."""
    method = str(config.get("quant_method", "bitsandbytes" if "load_in_4bit" in config else "?"))
    try:
        return _READERS[method.lower()](config)
    except (LookupError, TypeError, ValueError, AttributeError):
        return method


def _fp8(config: Mapping[str, Any]) -> WeightFormat:
    rows, columns = config.get("weight_block_size") or (0, 0)
    return _grouped("fp8", dtypes.FLOAT8, int(rows) * int(columns), 32)


def _integers(bits: int) -> DType:
    return DType(f"int{bits}", bits, "int")


def _gptq(config: Mapping[str, Any]) -> WeightFormat:
    """A group has a 16-bit scale, and a zero point as wide as a value."""
    bits = int(config.get("bits") or config["w_bit"])
    group = int(config.get("group_size") or config.get("q_group_size") or 128)
    return _grouped(f"int{bits}", _integers(bits), group, 16 + bits)


def _bitsandbytes(config: Mapping[str, Any]) -> WeightFormat:
    if not config.get("load_in_4bit"):
        return _FORMATS["int8"]
    if config.get("bnb_4bit_use_double_quant"):
        return _FORMATS["nf4"]
    return _grouped("nf4", dtypes.NF4, 64, 32)


def _compressed_tensors(config: Mapping[str, Any]) -> WeightFormat:
    (group,) = config["config_groups"].values()
    weights = group["weights"]
    bits, is_float = int(weights["num_bits"]), weights.get("type") == "float"
    dtype = {8: dtypes.FLOAT8, 4: dtypes.FLOAT4}[bits] if is_float else _integers(bits)
    name = f"{'fp' if is_float else 'int'}{bits}"
    if block := weights.get("block_structure"):
        return _grouped(name, dtype, int(block[0]) * int(block[1]), 32)
    size = int(weights.get("group_size") or 0)
    scale_bits = 32 if size <= 0 else 8 if is_float and bits == 4 else 16
    return _grouped(name, dtype, size, scale_bits + (0 if weights.get("symmetric", True) else bits))


def _mxfp4(config: Mapping[str, Any]) -> WeightFormat:
    scales = "experts only, with 8 bits of scale for each 32 values"
    return WeightFormat("mxfp4", dtypes.FLOAT4.in_blocks(32, 8), scales, experts_only=True)


_READERS = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "gptq": _gptq,
    "awq": _gptq,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": _mxfp4,
}
