"""The small modules that every block is made of, as one rank holds them.

Tensor parallelism follows Megatron-LM (arXiv 1909.08053, 2205.05198): a block `enter`s with a
layer that is split by its outputs, and `leave`s with one that is split by its inputs.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

from liverange.frontends.transformer.emitter import Emitter
from liverange.frontends.transformer.recipe import Recipe
from liverange.frontends.transformer.stacks import STACKS
from liverange.frontends.transformer.stacks.base import Norm
from liverange.ir.dtypes import DType
from liverange.ir.ops.einsum import Einsum, Linear
from liverange.ir.ops.kernels.collectives import AllGather, AllReduce, ReduceScatter, Replicated
from liverange.ir.ops.kernels.fused import Dequantize, FusedDropout
from liverange.ir.program import Parameter
from liverange.ir.symbolic.dims import Dim, ceil_divide
from liverange.ir.tensors import Tensor

Cut = Literal["outputs", "inputs", None]
_REFERENCE = "reference"


@dataclass(frozen=True, kw_only=True)
class Trunk:
    """What all of a model's blocks have in common."""

    name: str = ""
    hidden: int
    context: int
    """The longest sequence that the model is made for."""
    norm: Norm = "rms"
    causal: bool = True
    """A model that is not causal is a masked language model, with BERT's head."""


class Net(Emitter):
    """A builder that knows the model and its kernels. Activations are batch by tokens by width."""

    def __init__(self, model: Trunk, recipe: Recipe) -> None:
        super().__init__(model.name, recipe)
        self.model, self.kernels = model, STACKS[recipe.kernels](self)
        self.variables = self.kernels.variables
        self.rows, tokens = self.kernels.step_shape(model.causal)
        self.tokens = ceil_divide(tokens, recipe.cp) if recipe.cp > 1 else tokens
        """With `rows`, the first two sizes of this step's activations on this rank."""
        self.parameters: dict[str, Parameter] = {}
        self.shared: dict[Hashable, tuple[Tensor, ...]] = {}
        """What is made once for all layers, such as rotary tables and masks."""
        self.checkpoints: dict[str, str] = {}
        self.cheap: set[str] = set()
        self.cache_block = 0
        """These three are as in a `Program`."""
        self.autocast_cache: list[Tensor] = []
        self.until_layer_ends: list[Tensor] = []
        """Tensors that the layer's Python variables keep alive."""
        self.is_reference = False

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """DPO's frozen model. Where adapters are trained, it is the same one without them."""
        recipe, self.is_reference, self.shared = self.recipe, True, {}
        self.recipe = replace(recipe, lora_targets=frozenset())
        with self.inside(_REFERENCE):
            yield
        self.recipe, self.is_reference = recipe, False

    @property
    def trains_weights(self) -> bool:
        return self.recipe.training and not (self.recipe.lora_rank or self.is_reference)

    def share(self, key: Hashable, make: Callable[[], tuple[Tensor, ...]]) -> None:
        if key not in self.shared:
            self.shared[key] = make()

    @property
    def own_tokens(self) -> Dim:
        """The tokens that this rank has between blocks."""
        split = self.recipe.sequence_parallel
        return ceil_divide(self.tokens, self.recipe.tp) if split else self.tokens

    def part(self, size: int) -> int:
        """This rank's part of a width. Fewer heads than ranks are repeated."""
        return max(size // self.recipe.tp, 1)

    def parameter(
        self,
        name: str,
        whole: Sequence[int],
        own: Sequence[int] | None = None,
        dtype: DType | None = None,
        is_expert: bool = False,
        is_adapter: bool = False,
    ) -> Tensor:
        """A module that runs twice has its parameters once."""
        name = f"{self.scope}.{name}"
        if self.is_reference and self.recipe.lora_rank:
            name = name.removeprefix(f"{_REFERENCE}.")
        if name in self.parameters:
            return self.parameters[name].tensor
        tensor = self.weight(name, own or whole, dtype or self.recipe.stored)
        trainable = is_adapter or not (self.recipe.lora_rank or self.is_reference)
        self.parameters[name] = Parameter(
            tensor, tuple(whole), trainable, is_expert, is_adapter, not self.is_reference
        )
        return tensor

    def matrix_dtype(self, columns: int, is_expert: bool = False, name: str = "") -> DType:
        """Of the current module's matrix, or of the one with this name in it."""
        weights = self.recipe.weights and self.recipe.weights.at(self.scope, name)
        weights = weights and self.kernels.stored_as(weights, is_expert)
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
            expands = self.kernels.expands(weight.dtype)
            return self.apply(Dequantize(to=self.recipe.compute), weight) if expands else weight
        result = self.cast(weight, self.recipe.compute)
        if result is not weight and self.trains_weights:
            self.autocast_cache.append(result)
        return result

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        if not (self.recipe.drops_out and rate):
            return x
        return self.apply(FusedDropout(rate=rate, seed=self.scope), x)

    def replicated(self, x: Tensor, ranks_differ: bool = True) -> Tensor:
        """Mark a replicated tensor whose gradient must be summed over the ranks."""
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

    def whole_context(self, x: Tensor) -> Tensor:
        """Keys or values of all the context-parallel ranks (arXiv 2407.21783, section 3.3.2)."""
        if (ranks := self.recipe.cp) == 1:
            return x
        return self.apply(
            AllGather(axis=1, ranks=ranks, size=self.tokens * ranks, group="context"), x
        )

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
                y = self._with_adapter(x, y, whole, own, cut)
            if ends_block:
                y = self.leave(y)
            if ends_block and offset is not None:
                y = self.apply("Add", y, self.between_blocks(self.operand(offset)))
            return y

    def product(self, x: Tensor, *weights: Tensor) -> Tensor:
        weight, *bias = weights
        is_bitsandbytes = self.recipe.keeps_input_dtype and weight.dtype.block
        if is_bitsandbytes and weight.dtype.bits == 8:
            # MatMul8bitLt keeps its input even under checkpointing, and ignores autocast.
            self.on_contexts[x] = None
            expanded = self.apply(Dequantize(to=x.dtype), weight)
            return self.apply(Linear(), x, expanded, *(self.cast(b, x.dtype) for b in bias))
        y = self.apply(Linear(), self.cast(x, self.recipe.compute), *map(self.operand, weights))
        return self.cast(y, x.dtype) if is_bitsandbytes else y

    def _with_adapter(
        self, x: Tensor, y: Tensor, whole: tuple[int, int], own: tuple[int, int], cut: Cut
    ) -> Tensor:
        """peft casts the input to the adapters' dtype, and autocast casts that back again."""
        recipe, rank = self.recipe, self.recipe.lora_rank
        dtype = recipe.lora_dtype or recipe.stored
        down = self.parameter("lora_a", (rank, whole[1]), (rank, own[1]), dtype, is_adapter=True)
        up = self.parameter("lora_b", (whole[0], rank), (own[0], rank), dtype, is_adapter=True)
        inner = recipe.compute if recipe.autocasts else dtype
        skips_cast = not self.kernels.follows_autocast or (
            recipe.keeps_input_dtype and recipe.autocasts
        )
        wide = x if skips_cast else self.cast(x, dtype)
        z = self.dropout(wide, recipe.lora_dropout)
        for weight, ranks_differ in ((down, cut != "inputs"), (up, cut != "outputs")):
            operands = self.cast(z, inner), self.cast(self.replicated(weight, ranks_differ), inner)
            z = self.apply(Linear(), *operands)
        total = self.cast(self.apply("Add", y, self.scale(z, 2.0)), y.dtype)
        self.variables(x, wide if recipe.lora_dtype else None)
        return total

    def merged(self, weight: Tensor, rank: int) -> Tensor:
        """peft adds the adapters of a bare matrix, or of a stack of them, to a copy of it."""
        base, stack = self.parameters[weight.name], weight.shape[:-2]
        name = weight.name.rpartition(".")[2]
        own = [size for size in weight.shape if isinstance(size, int)]
        dtype = self.recipe.lora_dtype or self.recipe.stored

        def factor(part: str, shape: Callable[[Sequence[int]], Sequence[int]]) -> Tensor:
            sizes = shape(base.shape), shape(own)
            tensor = self.parameter(f"{name}.{part}", *sizes, dtype, base.is_expert, True)
            return self.cast(tensor, self.recipe.stored)

        down = factor("lora_a", lambda sizes: (*sizes[:-2], rank, sizes[-1]))
        up = factor("lora_b", lambda sizes: (*sizes[:-1], rank))
        delta = self.apply(Einsum(equation="eor,eri->eoi" if stack else "or,ri->oi"), up, down)
        if weight.dtype.block:
            weight = self.apply(Dequantize(to=delta.dtype), weight)
        return self.apply("Add", delta, self.cast(weight, delta.dtype), overwrites=0)

    def norm(self, name: str, x: Tensor, inside_block: bool = False) -> Tensor:
        width = x.shape[-1]
        assert isinstance(width, int)
        with self.inside(name):
            names = ("weight", "bias") if self.model.norm == "layer" else ("weight",)
            differ = inside_block or self.recipe.sequence_parallel
            weights = [self.replicated(self.parameter(n, [width]), differ) for n in names]
            return self.kernels.norm(self.model.norm, x, weights)
