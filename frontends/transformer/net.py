"""The small modules that every block is made of, as one rank holds them.

Tensor parallelism follows Megatron-LM (arXiv 1909.08053, 2205.05198): a block `enter`s with a
layer that is split by its outputs, and `leave`s with one that is split by its inputs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.recipe import Recipe
from liverange.ir import dtypes
from liverange.ir.builder import GraphBuilder
from liverange.ir.dims import Dim, ceil_divide, symbol
from liverange.ir.dtypes import DType
from liverange.ir.ops.collectives import AllGather, AllReduce, ReduceScatter, Replicated
from liverange.ir.ops.einsum import Linear
from liverange.ir.ops.elementwise import Cast, Power, Scale
from liverange.ir.ops.kernels import Dequantize, Drop, FusedNorm, Workspace
from liverange.ir.ops.layout import Reshape
from liverange.ir.ops.reduce import ReduceMean
from liverange.ir.ops.slicing import Split
from liverange.ir.ops.sources import Fill
from liverange.ir.ops.unary import Rsqrt
from liverange.ir.tensors import Tensor, TensorType

_EPSILON = 1e-6
Cut = Literal["outputs", "inputs", None]


@dataclass(frozen=True)
class Parameter:
    tensor: Tensor
    """This rank's part."""
    shape: tuple[int, ...]
    """In the whole model, without padding."""
    trainable: bool
    is_expert: bool = False
    is_adapter: bool = False

    @property
    def count(self) -> int:
        return math.prod(self.shape)


class Net(GraphBuilder):
    """A builder that knows the model and the recipe. Activations are batch by tokens by width."""

    def __init__(self, model: Architecture, recipe: Recipe) -> None:
        super().__init__(model.name)
        self.model, self.recipe = model, recipe
        self.parameters: dict[str, Parameter] = {}
        self.phase = "forward"
        self.batch, self.seq = symbol("batch"), symbol("seq")
        self.rows, self.tokens = self.batch, self.seq
        """The first two sizes of this step's activations."""
        if recipe.kernels == "vllm":
            self.rows, self.tokens = 1, symbol("step_tokens")
        elif recipe.cache and model.causal:
            self.tokens = symbol("new_tokens")
        self.autocast_cache: list[Tensor] = []
        self.until_layer_ends: list[Tensor] = []
        """What the layer's own variables keep."""
        self.outliving: list[Tensor] = []
        """What stays until the run ends."""

    @property
    def own_tokens(self) -> Dim:
        """The tokens that this rank has between blocks."""
        split = self.recipe.sequence_parallel
        return ceil_divide(self.tokens, self.recipe.tp) if split else self.tokens

    def part(self, size: int) -> int:
        """This rank's part of a width. Fewer heads than ranks are repeated."""
        return max(size // self.recipe.tp, 1)

    def variables(self, *tensors: Tensor | None) -> None:
        """Python variables in transformers' code keep these tensors until here."""
        if not self.recipe.fused:
            self.hold(*tensors)

    def parameter(
        self,
        name: str,
        whole: Sequence[int],
        own: Sequence[int] | None = None,
        dtype: DType | None = None,
        is_expert: bool = False,
        is_adapter: bool = False,
    ) -> Tensor:
        name = f"{self.scope}.{name}"
        tensor = self.weight(name, own or whole, dtype or self.recipe.stored)
        trainable = is_adapter or not self.recipe.lora_rank
        self.parameters[name] = Parameter(tensor, tuple(whole), trainable, is_expert, is_adapter)
        return tensor

    def matrix_dtype(self, columns: int, is_expert: bool = False) -> DType:
        weights = self.recipe.weights
        if weights is None or (weights.experts_only and not is_expert):
            return self.recipe.stored
        return weights.of_matrix(columns)

    @property
    def table_dtype(self) -> DType:
        """Embeddings and the head are never quantised."""
        weights = self.recipe.weights
        return self.recipe.stored if weights is None or weights.scales else weights.dtype

    def operand(self, weight: Tensor) -> Tensor:
        """A weight as a matrix product reads it."""
        if weight.dtype.block:
            # bitsandbytes expands a whole matrix for each product. Serving kernels read it packed.
            expands = self.recipe.training or (weight.dtype.name == "nf4" and not self.recipe.fused)
            return self.apply(Dequantize(to=self.recipe.compute), weight) if expands else weight
        result = self.cast(weight, self.recipe.compute)
        if result is not weight and self.recipe.training and not self.recipe.lora_rank:
            self.autocast_cache.append(result)
        return result

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        return x if x.dtype == dtype else self.apply(Cast(to=dtype), x)

    def reshape(self, x: Tensor, *shape: Dim) -> Tensor:
        return self.apply(Reshape(shape=shape), x)

    def split(self, x: Tensor, axis: int, *sizes: Dim) -> list[Tensor]:
        return self.add(Split(axis=axis, split=sizes), [x]).writes

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return self.apply(Scale(factor=factor), x)

    def filled(self, pattern: str, dtype: DType, *shape: Dim, **details: object) -> Tensor:
        return self.apply(Fill(type=TensorType(dtype, shape), value=pattern, **details))

    def workspace(
        self, dtype: DType, shape: Sequence[Dim], *inputs: Tensor, name: str = ""
    ) -> Tensor:
        return self.apply(Workspace(types=(TensorType(dtype, tuple(shape)),)), *inputs, name=name)

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        if not (self.recipe.training and rate):
            return x
        return self.apply(Drop(rate=rate, seed=self.scope), x)

    def capped(self, x: Tensor) -> Tensor:
        """Gemma's soft cap. Its height changes no size."""
        return self.scale(self.apply("Tanh", self.scale(x, 1 / 30)), 30.0)

    def replicated(self, x: Tensor, ranks_differ: bool = True) -> Tensor:
        """Mark what all ranks hold alike and are about to use differently."""
        return self.apply(Replicated(), x) if ranks_differ and self.recipe.tp > 1 else x

    def between_blocks(self, weight: Tensor) -> Tensor:
        """A weight that is applied to `own_tokens`."""
        return self.replicated(weight, self.recipe.sequence_parallel)

    def enter(self, x: Tensor) -> Tensor:
        if self.recipe.sequence_parallel:
            return self.apply(AllGather(axis=1, ranks=self.recipe.tp, size=self.tokens), x)
        return self.replicated(x)

    def leave(self, partial: Tensor) -> Tensor:
        if self.recipe.sequence_parallel:
            return self.apply(ReduceScatter(axis=1, ranks=self.recipe.tp), partial)
        return self.apply(AllReduce(), partial) if self.recipe.tp > 1 else partial

    def linear(
        self,
        name: str,
        x: Tensor,
        whole: tuple[int, int],
        own_outputs: int | None = None,
        *,
        cut: Cut = "outputs",
        bias: bool = False,
        kinds: Sequence[str] = (),
    ) -> Tensor:
        """A layer of `whole` outputs by inputs, inside a block. One cut by its inputs ends it.

        `kinds` are the LoRA targets that it stands for, if not its name.
        """
        outputs = own_outputs or (self.part(whole[0]) if cut == "outputs" else whole[0])
        own = (outputs, self.part(whole[1]) if cut == "inputs" else whole[1])
        ends_block = cut == "inputs" and self.recipe.tp > 1
        with self.inside(name):
            weight = self.parameter("weight", whole, own, self.matrix_dtype(own[1]))
            offset = self.parameter("bias", whole[:1], own[:1]) if bias else None
            operands = [weight] if offset is None or ends_block else [weight, offset]
            y = self.product(x, *(self.replicated(operand, cut is None) for operand in operands))
            if not self.recipe.lora_targets.isdisjoint(kinds or [name]):
                y = self.apply("Add", y, self._adapter(x, whole, own, cut))
            if ends_block:
                y = self.leave(y)
            if ends_block and offset is not None:
                y = self.apply("Add", y, self.between_blocks(self.operand(offset)))
            return y

    def product(self, x: Tensor, *weights: Tensor) -> Tensor:
        return self.apply(Linear(), self.cast(x, self.recipe.compute), *map(self.operand, weights))

    def _adapter(self, x: Tensor, whole: tuple[int, int], own: tuple[int, int], cut: Cut) -> Tensor:
        rank = self.recipe.lora_rank
        down = self.parameter("lora_a", (rank, whole[1]), (rank, own[1]), is_adapter=True)
        up = self.parameter("lora_b", (whole[0], rank), (own[0], rank), is_adapter=True)
        if not self.recipe.fused:  # peft casts to the adapter's dtype, and autocast back again.
            x = self.cast(x, down.dtype)
        narrow = self.product(x, self.replicated(down, cut != "inputs"))
        return self.scale(self.product(narrow, self.replicated(up, cut != "outputs")), 2.0)

    def norm(self, name: str, x: Tensor, inside_block: bool = False) -> Tensor:
        width = x.shape[-1]
        assert isinstance(width, int)
        with self.inside(name):
            names = ("weight", "bias") if self.model.norm == "layer" else ("weight",)
            differ = inside_block or self.recipe.sequence_parallel
            weights = [self.replicated(self.parameter(n, [width]), differ) for n in names]
            if self.model.norm != "layer" and not self.recipe.fused:
                return self._unfused_rms(x, weights[0])
            return self.apply(FusedNorm(), self.cast(x, self.recipe.stored), *weights)

    def _unfused_rms(self, x: Tensor, weight: Tensor) -> Tensor:
        wide = self.cast(x, dtypes.FLOAT32)
        variance = self.apply(ReduceMean(axes=(-1,)), self.apply(Power(exponent=2), wide))
        factor = self.apply(Rsqrt(), self.apply(Scale(offset=_EPSILON), variance))
        normed = self.apply("Mul", wide, factor)
        if self.model.norm == "rms":
            result = self.apply("Mul", weight, self.cast(normed, x.dtype))
        else:
            if self.model.norm == "rms_offset":
                weight = self.apply(Scale(offset=1.0), self.cast(weight, dtypes.FLOAT32))
            result = self.cast(self.apply("Mul", normed, weight), x.dtype)
        self.variables(x, normed if self.model.norm != "rms_offset" else None)
        return result
