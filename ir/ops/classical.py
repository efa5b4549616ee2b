"""The operators of `ai.onnx.ml`: encoders, linear models, support vectors and trees."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from liverange.ir.dtypes import FLOAT32, INT64, STRING, UINT8, DType
from liverange.ir.ops.base import Conflict, Context, Op, register
from liverange.ir.ops.typed import Inputs, Typed, present, ranked
from liverange.ir.symbolic.dims import Dim, Shape
from liverange.ir.tensors import TensorType

ML = "ai.onnx.ml"

# ONNX leaves the layout of strings and maps open. These are libstdc++'s, as in ONNX Runtime.
STRING_BYTES, _INLINE_CHARS = 32, 15
_MAP_BYTES, _ENTRY_BYTES = 48, 40
"""A map by itself, and an entry's links and float beside its key."""


def _rows(x: TensorType) -> Dim:
    """A vector is one example."""
    return x.shape[0] if len(ranked(x, 1, 2)) == 2 else 1


def _one_of(texts: Sequence[str]) -> DType:
    """Strings have no fixed size, but these are never longer than the longest of a known list."""
    longest = max(len(text.encode()) for text in texts)
    beyond = 0 if longest <= _INLINE_CHARS else longest + 1
    return replace(STRING, bits=8 * (STRING_BYTES + beyond))


def _label_dtype(attrs: Mapping[str, Any]) -> DType:
    return _one_of(attrs["classlabels_strings"]) if attrs.get("classlabels_strings") else INT64


@register("Binarizer", "Imputer", domain=ML)
class Cleaned(Typed):
    in_place = True


@register("Normalizer", "Scaler", domain=ML)
class Rescaled(Typed):
    dtypes = (FLOAT32,)


@register("CategoryMapper", "LabelEncoder", domain=ML)
class Mapped(Typed):
    def output_dtypes(self, inputs: Inputs) -> Sequence[DType]:
        if "values_tensor" in self.attrs:
            return [self.attrs["values_tensor"].dtype]
        for suffix, dtype in (("int64s", INT64), ("floats", FLOAT32)):
            if f"values_{suffix}" in self.attrs:
                return [dtype]
        if "values_strings" not in self.attrs and present(inputs[0]).dtype.name == "string":
            return [INT64]
        lists = (self.attrs.get(f"{name}_strings", ()) for name in ("values", "cats", "classes"))
        return [_one_of([*next(filter(None, lists), ()), self.attrs.get("default_string", "")])]


@register(domain=ML)
class OneHotEncoder(Typed):
    dtypes = (FLOAT32,)

    def shape(self, ctx: Context, x: TensorType) -> Shape:
        return *x.shape, len(self.attrs.get("cats_int64s") or self.attrs["cats_strings"])


@register(domain=ML)
class ArrayFeatureExtractor(Typed):
    def shape(self, ctx: Context, x: TensorType, indices: TensorType) -> Shape:
        return *(x.shape[:-1] or (1,)), indices.size


@register(domain=ML)
class FeatureVectorizer(Typed):
    dtypes = (FLOAT32,)

    def shape(self, ctx: Context, x: TensorType, *others: TensorType) -> Shape:
        return x.shape[0] if x.rank > 1 else 1, sum(self.attrs["inputdimensions"])


@register("LinearRegressor", "SVMRegressor", "TreeEnsemble", "TreeEnsembleRegressor", domain=ML)
class Regressor(Typed):
    def output_dtypes(self, inputs: Inputs) -> Sequence[DType]:
        return [present(inputs[0]).dtype if self.name == "TreeEnsemble" else FLOAT32]

    def shape(self, ctx: Context, x: TensorType) -> Shape:
        return _rows(x), self.attrs.get("n_targets") or self.attrs.get("targets", 1)


@register("LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier", domain=ML)
class Classifier(Typed):
    """Gives a label and a row of scores for each example."""

    required_outputs = 2

    def output_dtypes(self, inputs: Inputs) -> Sequence[DType]:
        return [_label_dtype(self.attrs), FLOAT32]

    def shapes(self, ctx: Context, x: TensorType) -> list[Shape]:
        labels = [given for name, given in self.attrs.items() if name.startswith("classlabels_")]
        scores = max(map(len, labels), default=0)
        if not scores:
            raise Conflict("it has no class labels")
        if scores > 2 and self.attrs.get("vectors_per_class") and not self.attrs.get("prob_a"):
            scores = scores * (scores - 1) // 2  # One for each pair of classes.
        return [(_rows(x),), (_rows(x), scores)]


@register(domain=ML)
class ZipMap(Op):
    """A map from each label to its score, for each example. It counts as a sequence of bytes."""

    def infer(self, ctx: Context, x: TensorType) -> TensorType:
        labels = self.attrs.get("classlabels_strings") or self.attrs["classlabels_int64s"]
        rows = _rows(x)
        ctx.same(x.shape[-1], len(labels), f"it has {len(labels)} labels")
        entry = _ENTRY_BYTES + _label_dtype(self.attrs).bits // 8
        one_map = TensorType(UINT8, (_MAP_BYTES + len(labels) * entry,))
        return TensorType(x.dtype, None, members=((one_map, rows),))


@register(domain=ML)
class DictVectorizer(Typed):
    def shape(self, ctx: Context, given: TensorType) -> Shape:
        return 1, len(self.attrs.get("string_vocabulary") or self.attrs["int64_vocabulary"])


@register(domain=ML)
class CastMap(Typed):
    def output_dtypes(self, inputs: Inputs) -> Sequence[DType]:
        wanted = {"TO_FLOAT": FLOAT32, "TO_STRING": STRING, "TO_INT64": INT64}
        return [wanted[self.attrs.get("cast_to", "TO_FLOAT")]]

    def shape(self, ctx: Context, given: TensorType) -> Shape:
        is_padded = self.attrs.get("map_form") == "SPARSE"
        return 1, self.attrs.get("max_map", 1) if is_padded else ctx.unknown()
