"""Operators on strings, and the decoding of images. Data decides most of their sizes."""

from collections.abc import Sequence

from liverange.ir import dtypes
from liverange.ir.dtypes import DType
from liverange.ir.ops.base import Context, register
from liverange.ir.ops.typed import Inputs, Typed, ranked
from liverange.ir.symbolic.dims import Shape
from liverange.ir.tensors import TensorType


@register()
class StringConcat(Typed):
    def shape(self, ctx: Context, a: TensorType, b: TensorType) -> Shape:
        return ctx.broadcast(a.shape, b.shape)


@register()
class StringNormalizer(Typed):
    def shape(self, ctx: Context, x: TensorType) -> Shape:
        *rows, words = ranked(x, 1, 2)
        # Where every word is a stop word, one empty string is left.
        return *rows, ctx.unknown(words, low=1) if self.attrs.get("stopwords") else words


@register()
class StringSplit(Typed):
    dtypes = (0, dtypes.INT64)
    required_outputs = 2

    def shapes(self, ctx: Context, x: TensorType) -> list[Shape]:
        cuts = self.attrs.get("maxsplit", -1)
        return [(*x.shape, ctx.unknown(None if cuts < 0 else cuts + 1)), x.shape]


@register()
class TfIdfVectorizer(Typed):
    dtypes = (dtypes.FLOAT32,)

    def shape(self, ctx: Context, x: TensorType) -> Shape:
        return *ranked(x, 1, 2)[:-1], max(self.attrs["ngram_indexes"]) + 1


@register()
class ImageDecoder(Typed):
    dtypes = (dtypes.UINT8,)

    def shape(self, ctx: Context, encoded: TensorType) -> Shape:
        channels = 1 if self.attrs.get("pixel_format") == "Grayscale" else 3
        return ctx.unknown(low=1), ctx.unknown(low=1), channels


@register(domain="com.microsoft")
class Tokenizer(Typed):
    def shape(self, ctx: Context, x: TensorType) -> Shape:
        return *ranked(x, 1, 2), ctx.unknown()


@register(domain="com.microsoft")
class MurmurHash3(Typed):
    def output_dtypes(self, inputs: Inputs) -> Sequence[DType]:
        return [dtypes.dtype("uint32" if self.attrs.get("positive", 1) else "int32")]


@register(domain="com.microsoft")
class WordConvEmbedding(Typed):
    dtypes = (1,)
    operands = (0, 1)

    def shape(self, ctx: Context, words: TensorType, filters: TensorType) -> Shape:
        return ranked(words, 2)[0], ranked(filters, 4)[0]
