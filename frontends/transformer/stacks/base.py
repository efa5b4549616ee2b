"""What a block may ask of a kernel stack. The defaults are those of one fused kernel a job.

A block says what is computed, and the stack says with which tensors. For RMSNorm the default is one
node, which saves its input and a statistic for each row. `Transformers` spells it out in eight
operators, and so saves an fp32 copy of the input too.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from liverange.frontends.transformer.emitter import Emitter
from liverange.frontends.transformer.quantization import WeightFormat
from liverange.ir import dtypes
from liverange.ir.dtypes import DType
from liverange.ir.ops.kernels.fused import CrossEntropy, FusedNorm, Rotate
from liverange.ir.ops.slicing import Slice
from liverange.ir.symbolic.dims import Dim, minimum, product, symbol
from liverange.ir.tensors import Tensor

Norm = Literal["layer", "rms", "rms_fp32", "rms_offset"]
"""`rms_fp32` applies its weight before casting down. `rms_offset` too, as one plus weight."""

_ONE_KERNEL = {"silu": "Swish", "swish": "Swish", "relu": "Relu"}


@dataclass(frozen=True)
class Rotary:
    """Rotary embedding of the first `width` values of each head."""

    width: int
    layout: Literal["whole", "joined", "paired"] = "whole"
    """`joined` concatenates the rotated part and the rest, and `paired` two rotated halves. Both
    leave each head's tokens contiguous, where a projection leaves each token's heads."""
    repeats_angles: bool = True
    """Whether transformers' tables have each angle twice."""
    stretch: int = 1
    """Under linear scaling vLLM's table has so many rows for each position of the context."""
    table: Hashable = None
    """Layers that differ in this have tables of their own."""


class Kernels:
    keeps_variables: ClassVar[bool] = False
    """Whether Python variables keep tensors past their last consumer."""
    needs_contiguous_heads: ClassVar[bool] = False
    """Whether attention's products copy an operand whose heads are not contiguous."""
    fuses_softmax: ClassVar[bool] = True
    """Whether one kernel scales, masks and normalises the scores, with no mask in memory."""
    merges_gate: ClassVar[bool] = False
    """Whether it loads the gate's and the up projection's weights as one matrix."""
    gates_in_one_kernel: ClassVar[bool] = False
    separates_value: ClassVar[bool] = False
    """Whether it copies the value out of a fused projection, which can then be freed."""
    follows_autocast: ClassVar[bool] = False
    """Whether it runs under `torch.autocast`, with its exceptions, and with peft's casts."""
    sorts_in_workspace: ClassVar[bool] = False
    """Whether its experts work in one buffer that all layers share."""
    saves_sorted_rows: ClassVar[bool] = False
    """Whether experts' results go back by `index_copy_`, which saves its source."""
    grows_cache: ClassVar[bool] = False
    """Whether its KV cache is reallocated for each new token."""
    runs_reference_code: ClassVar[bool] = False
    """Whether a family's scans, sparse index and the like are plain PyTorch, and no kernel."""
    pages_cache: ClassVar[bool] = False
    """Whether all layers and sequences take pages of one size from one pool."""
    spreads_whole_experts: ClassVar[bool] = False
    """Whether under expert parallelism no expert is split, and each rank sees all ranks' tokens."""
    splits_towers: ClassVar[bool] = True
    """Whether tensor parallelism divides a vision or audio tower's layers."""
    towers_on_every_stage: ClassVar[bool] = False
    keeps_gradient_buffer: ClassVar[bool] = False
    """Whether gradients are added into a buffer that is always there, and reduced in it."""

    def __init__(self, net: Emitter) -> None:
        self.net, self.recipe = net, net.recipe

    def variables(self, *tensors: Tensor | None) -> None:
        """Python variables in transformers' code keep these tensors until here."""
        if self.keeps_variables:
            self.net.hold(*tensors)

    def step_shape(self, is_causal: bool) -> tuple[Dim, Dim]:
        """The first two sizes of a step's activations."""
        has_past = self.recipe.cache and is_causal
        return self.net.batch, symbol("new_tokens") if has_past else self.net.seq

    def visible_tokens(self, new: Dim, window: int | None) -> Dim:
        """How many cached keys a step's attention is given."""
        return self.net.seq if window is None else minimum(self.net.seq, window - 1 + new)

    def after_caching(self, name: str, new: Tensor, visible: Dim, window: int) -> None:
        """Emit any further work that follows a sliding-window layer's cache write."""

    def state_layout(self, conv_width: int, asked: DType | None) -> tuple[int, DType]:
        """The tokens that it keeps for a convolution, and the dtype of a recurrent state."""
        return conv_width, dtypes.FLOAT32

    def index_dtype(self, width: int) -> DType | None:
        """Of a sparse index's cache, if it is not the other caches'."""
        return None

    def index_bytes(self, scores: Sequence[Dim], width: int, context: int) -> Dim:
        """What a sparse index's kernel works in, for scores of this shape."""
        return 4 * product(scores)

    def expanded_context(self, context: int) -> int:
        """How many cached tokens' keys and values latent attention decompresses at once."""
        return 0

    def expert_sizes(self, dtype: DType, hidden: int, width: int) -> tuple[int, int]:
        """The two sizes of an expert's matrices, as its kernels want them padded."""
        return hidden, width

    def vocab_multiple(self) -> int:
        """It pads the vocabulary to a multiple of this."""
        return 1

    def expands(self, dtype: DType) -> bool:
        """Whether a product dequantises the whole matrix first."""
        return self.recipe.training

    def norm(self, kind: Norm, x: Tensor, weights: Sequence[Tensor]) -> Tensor:
        dtype = dtypes.FLOAT32 if self.recipe.autocasts else self.recipe.stored
        return self.net.apply(FusedNorm(), self.net.cast(x, dtype), *weights)

    def activation(self, kind: str, x: Tensor) -> Tensor:
        return self.net.apply(_ONE_KERNEL.get(kind, "Gelu"), x)

    def rotary_tables(self, rotary: Rotary, tokens: Dim, context: int) -> tuple[Tensor, ...]:
        shape = (1, tokens, 1, rotary.width)
        return tuple(self.net.filled(wave, self.recipe.stored, *shape) for wave in ("cos", "sin"))

    def rotated(self, rotary: Rotary, x: Tensor, tables: tuple[Tensor, ...]) -> Tensor:
        return self.net.apply(Rotate(), x, *tables)

    def last_tokens(self, x: Tensor, tokens: Dim) -> Tensor:
        return self.net.apply(Slice(starts=(-1,), ends=(tokens,), axes=(1,)), x)

    def answer(self, logits: Tensor) -> Tensor:
        """What a step of inference returns."""
        return logits

    def shifted(self, labels: Tensor) -> Tensor:
        """Each token's label is the next token."""
        return labels

    def cross_entropy(self, logits: Tensor, labels: Tensor, is_causal: bool) -> Tensor:
        return self.net.apply(CrossEntropy(sharded=self.recipe.tp > 1), logits, labels)

    def stored_as(self, weights: WeightFormat, is_expert: bool) -> WeightFormat | None:
        """The format in which it loads a matrix of such a checkpoint, or None for unquantised."""
        return weights
