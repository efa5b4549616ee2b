"""Operators that other runtimes add: TensorRT's plugins and QONNX's quantisers."""

from collections.abc import Sequence
from typing import ClassVar

from liverange.ir import dtypes
from liverange.ir.dtypes import FLOAT4, FLOAT8, INT4, INT32, DType
from liverange.ir.ops.base import Context, register, replaced
from liverange.ir.ops.pooling import Pool
from liverange.ir.ops.products import Product
from liverange.ir.ops.quantised import DequantizeLinear, QuantizeLinear
from liverange.ir.ops.typed import Inputs, Typed, ranked
from liverange.ir.symbolic import dims
from liverange.ir.symbolic.dims import Shape
from liverange.ir.tensors import TensorType, Undetermined

TENSORRT, QONNX = "trt", "qonnx.custom_op.general"


@register("EfficientNMS_TRT", domain=TENSORRT)
class FixedDetections(Typed):
    """The count of boxes found, then boxes, scores and classes, padded to a fixed number."""

    dtypes: ClassVar[tuple[DType | int, ...]] = (INT32, 0, 0, INT32)
    operands = (0,)
    required_outputs = 4
    limit = "max_output_boxes"

    def shapes(self, ctx: Context, boxes: TensorType) -> list[Shape]:
        if self.limit not in self.attrs:
            raise Undetermined
        batch, kept = ranked(boxes, 3, 4)[0], self.attrs[self.limit]
        return [(batch, 1), (batch, kept, 4), (batch, kept), (batch, kept)]


@register("BatchedNMS_TRT", "BatchedNMSDynamic_TRT", domain=TENSORRT)
class BatchedDetections(FixedDetections):
    dtypes = (INT32, 0, 0, 0)
    limit = "keepTopK"


@register("MultilevelCropAndResize_TRT", "PyramidROIAlign_TRT", domain=TENSORRT)
class PyramidRegions(Typed):
    operands = (0, 1)

    def shape(self, ctx: Context, boxes: TensorType, level: TensorType) -> Shape:
        side = self.attrs["pooled_size"]
        return *ranked(boxes, 3)[:2], ranked(level, 4)[1], side, side


@register("TRT_FP8QuantizeLinear", "TRT_INT4QuantizeLinear", domain=TENSORRT)
@register("TRT_MXFP8QuantizeLinear", domain=TENSORRT)
class QuantizeByName(QuantizeLinear):
    def output_dtypes(self, inputs: Inputs) -> Sequence[DType]:
        return [INT4 if "INT4" in self.name else FLOAT8]


register("TRT_FP8DequantizeLinear", "TRT_INT4DequantizeLinear", domain=TENSORRT)(DequantizeLinear)


@register("TRT_MXFP8DequantizeLinear", domain=TENSORRT)
class DequantizeByPowers(DequantizeLinear):
    """Its scales are exponents, and say nothing of the result's dtype."""

    def output_dtypes(self, inputs: Inputs) -> Sequence[DType]:
        return [dtypes.dtype(self.attrs.get("output_dtype", 1))]


@register("TRT_FP4DynamicQuantize", "TRT_MXFP8DynamicQuantize", domain=TENSORRT)
class QuantizeInBlocks(Typed):
    """Gives the values, and a scale for each block of them."""

    operands = (0,)
    required_outputs = 2

    def output_dtypes(self, inputs: Inputs) -> Sequence[DType]:
        if "FP4" in self.name:
            return [FLOAT4, dtypes.dtype(self.attrs.get("scale_type") or FLOAT8)]
        return [dtypes.dtype(self.attrs.get("output_dtype") or FLOAT8), dtypes.dtype("float8e8m0")]

    def shapes(self, ctx: Context, x: TensorType) -> list[Shape]:
        axis, block = self.attrs.get("axis", 1), self.attrs["block_size"]
        return [x.shape, replaced(x.shape, axis, dims.ceil_divide(x.shape[axis], block))]


@register("DisentangledAttention_TRT", domain=TENSORRT)
@register("BipolarQuant", "DebugMarker", "FloatQuant", "IntQuant", "Quant", domain=QONNX)
@register("MultiThreshold", "Trunc", domain=QONNX)
class Rounded(Typed):
    """The result has the type of the first input: QONNX keeps quantised values in floats."""

    in_place = True


register("XnorPopcountMatMul", domain=QONNX)(Product)


@register("MaxPoolNHWC", "QuantAvgPool2d", domain=QONNX)
class LaidOutPool(Typed):
    operands = (0,)

    def shape(self, ctx: Context, x: TensorType) -> Shape:
        attrs = {**self.attrs, "channels_last": self.attrs.get("data_layout") == "NHWC"}
        if self.name == "MaxPoolNHWC":
            attrs["channels_last"] = True
        else:
            attrs |= {"kernel_shape": (attrs["kernel"],) * 2, "strides": (attrs["stride"],) * 2}
        return Pool(**attrs).shapes(ctx, x)[0]
