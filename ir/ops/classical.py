"""The operators of `ai.onnx.ml`: encoders, linear models, support vectors and trees."""

from collections.abc import Sequence

from liverange.ir.dims import Dim, Shape
from liverange.ir.dtypes import FLOAT32, INT64, STRING, DType
from liverange.ir.ops.base import Conflict, Context, register
from liverange.ir.ops.typed import Inputs, Typed, present, ranked
from liverange.ir.tensors import TensorType

ML = "ai.onnx.ml"


def _rows(x: TensorType) -> Dim:
    """A vector is one example."""
    return x.shape[0] if len(ranked(x, 1, 2)) == 2 else 1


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
        for suffix, dtype in (("strings", STRING), ("int64s", INT64), ("floats", FLOAT32)):
            if f"values_{suffix}" in self.attrs:
                return [dtype]
        return [INT64 if present(inputs[0]).dtype == STRING else STRING]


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
        return [STRING if self.attrs.get("classlabels_strings") else INT64, FLOAT32]

    def shapes(self, ctx: Context, x: TensorType) -> list[Shape]:
        labels = [given for name, given in self.attrs.items() if name.startswith("classlabels_")]
        scores = max(map(len, labels), default=0)
        if not scores:
            raise Conflict("it has no class labels")
        if scores > 2 and self.attrs.get("vectors_per_class") and not self.attrs.get("prob_a"):
            scores = scores * (scores - 1) // 2  # One for each pair of classes.
        return [(_rows(x),), (_rows(x), scores)]
