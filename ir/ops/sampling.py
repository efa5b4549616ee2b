"""Random operators, which are never folded, and EyeLike, which is typed as they are."""

from collections.abc import Sequence

from liverange.ir import dtypes
from liverange.ir.dtypes import BOOL, FLOAT32, INT32, DType
from liverange.ir.ops.base import Context, register
from liverange.ir.ops.typed import Inputs, Typed, present, ranked
from liverange.ir.symbolic.dims import Shape, ceil_divide
from liverange.ir.tensors import TensorType


@register("EyeLike")
class Like(Typed):
    """The input's shape, and its dtype unless another is stated."""

    def output_dtypes(self, inputs: Inputs) -> Sequence[DType]:
        return [dtypes.dtype(self.attrs.get("dtype") or present(inputs[0]).dtype)]


@register("Bernoulli", "RandomNormalLike", "RandomUniformLike")
class RandomLike(Like):
    random = True


@register("RandomNormal", "RandomUniform")
class Random(Typed):
    random = True

    def output_dtypes(self, inputs: Inputs) -> Sequence[DType]:
        return [dtypes.dtype(self.attrs.get("dtype", FLOAT32))]

    def shape(self, ctx: Context) -> Shape:
        return tuple(self.attrs["shape"])


@register()
class Multinomial(Typed):
    random = True

    def output_dtypes(self, inputs: Inputs) -> Sequence[DType]:
        return [dtypes.dtype(self.attrs.get("dtype", INT32))]

    def shape(self, ctx: Context, x: TensorType) -> Shape:
        return ranked(x, 2)[0], self.attrs.get("sample_size", 1)


@register("BiasDropout", domain="com.microsoft")
@register()
class Dropout(Typed):
    """The second output is the mask."""

    random = True
    in_place = True
    operands = (0,)

    def output_dtypes(self, inputs: Inputs) -> Sequence[DType]:
        dtype = present(inputs[0]).dtype
        return [dtype, dtype if self.opset < 10 and not self.domain else BOOL]

    def shapes(self, ctx: Context, x: TensorType) -> list[Shape]:
        return [x.shape] * 2


@register("BitmaskBiasDropout", "BitmaskDropout", domain="com.microsoft")
class BitmaskDropout(Dropout):
    """Its mask has a bit for each element."""

    def output_dtypes(self, inputs: Inputs) -> Sequence[DType]:
        return [present(inputs[0]).dtype, dtypes.dtype("uint32")]

    def shapes(self, ctx: Context, x: TensorType) -> list[Shape]:
        return [x.shape, (ceil_divide(x.size, 32),)]
