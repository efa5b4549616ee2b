"""Short ways to emit the operators that blocks and kernel stacks are written in."""

from collections.abc import Sequence

from liverange.frontends.transformer.recipe import Recipe
from liverange.ir.builder import GraphBuilder
from liverange.ir.dtypes import DType
from liverange.ir.ops.elementwise import Cast, Scale
from liverange.ir.ops.kernels.fused import Workspace
from liverange.ir.ops.layout import Reshape
from liverange.ir.ops.slicing import Slice, Split
from liverange.ir.ops.sources import Fill
from liverange.ir.symbolic.dims import Dim, ceil_divide, symbol
from liverange.ir.tensors import Tensor, TensorType


class Emitter(GraphBuilder):
    def __init__(self, name: str, recipe: Recipe) -> None:
        super().__init__(name)
        self.recipe, self.phase = recipe, "forward"
        self.batch, self.seq = symbol("batch"), symbol("seq")
        if recipe.task == "dpo":
            self.batch *= 2
        if (multiple := recipe.length_multiple) > 1:
            self.seq = ceil_divide(self.seq, multiple) * multiple
        self.outliving: list[Tensor] = []
        """Tensors that stay alive until the run ends."""
        self.on_contexts: dict[Tensor, None] = {}
        """Those that a custom autograd function stores outside `save_for_backward`."""

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        return x if x.dtype == dtype else self.apply(Cast(to=dtype), x)

    def reshape(self, x: Tensor, *shape: Dim) -> Tensor:
        return self.apply(Reshape(shape=shape), x)

    def split(self, x: Tensor, axis: int, *sizes: Dim) -> list[Tensor]:
        return self.add(Split(axis=axis, split=sizes), [x]).writes

    def columns(self, x: Tensor, start: Dim, end: Dim) -> Tensor:
        return self.apply(Slice(starts=(start,), ends=(end,), axes=(-1,)), x)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return self.apply(Scale(factor=factor), x)

    def capped(self, x: Tensor) -> Tensor:
        """Gemma's soft cap. The cap's value does not affect memory."""
        return self.scale(self.apply("Tanh", self.scale(x, 1 / 30)), 30.0)

    def filled(self, pattern: str, dtype: DType, *shape: Dim, **details: object) -> Tensor:
        return self.apply(Fill(type=TensorType(dtype, shape), value=pattern, **details))

    def workspace(
        self, dtype: DType, shape: Sequence[Dim], *inputs: Tensor, name: str = ""
    ) -> Tensor:
        return self.apply(Workspace(types=(TensorType(dtype, tuple(shape)),)), *inputs, name=name)
