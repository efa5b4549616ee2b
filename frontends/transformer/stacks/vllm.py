"""vLLM: all sequences' tokens in one row, a paged cache, and a sampler."""

from collections.abc import Sequence

from liverange.frontends.transformer.stacks.base import Kernels, Rotary
from liverange.ir import dtypes
from liverange.ir.dtypes import DType
from liverange.ir.ops.base import make_op
from liverange.ir.ops.elementwise import Cast
from liverange.ir.ops.kernels.fused import Embedding, Rotate
from liverange.ir.symbolic.dims import Dim, symbol
from liverange.ir.tensors import Tensor

_INDEXED_SEQUENCES, _INDEX_SCORES, _EXPANDED_TOKENS = 40, 512 * 2**20, 64 * 1024


class Vllm(Kernels):
    merges_gate = True
    gates_in_one_kernel = True
    sorts_in_workspace = True
    pages_cache = True
    spreads_whole_experts = True
    towers_on_every_stage = True

    def step_shape(self, is_causal: bool) -> tuple[Dim, Dim]:
        return 1, symbol("step_tokens")

    def visible_tokens(self, new: Dim, window: int | None) -> Dim:
        """Its kernels walk the pages themselves."""
        return new

    def state_layout(self, conv_width: int, asked: DType | None) -> tuple[int, DType]:
        drafts = self.recipe.cache.draft_tokens if self.recipe.cache else 0
        return conv_width - 1 + drafts, asked or self.recipe.compute

    def index_dtype(self, width: int) -> DType:
        return dtypes.FLOAT8.in_blocks(width, 32)

    def index_bytes(self, scores: Sequence[Dim], width: int, context: int) -> Dim:
        """It gathers the keys of many sequences of the longest length, and caps the scores."""
        return self.index_dtype(width).nbytes(_INDEXED_SEQUENCES * context * width) + _INDEX_SCORES

    def expanded_context(self, context: int) -> int:
        return min(8 * context, _EXPANDED_TOKENS)

    def expert_sizes(self, dtype: DType, hidden: int, width: int) -> tuple[int, int]:
        """For MXFP4, as the Marlin and TensorRT kernels pad. The H100's pad a little less."""
        if (dtype.name, dtype.block) != (dtypes.FLOAT4.name, 32):
            return hidden, width
        return -(-hidden // 256) * 256, -(-width // 128) * 128

    def vocab_multiple(self) -> int:
        return 64

    def rotary_tables(self, rotary: Rotary, tokens: Dim, context: int) -> tuple[Tensor, ...]:
        """One table for every position, kept with the weights."""
        name = f"{self.net.scope}.table_{len(self.net.resident)}"
        return (
            self.net.weight(name, [context * rotary.stretch, rotary.width], self.recipe.stored),
        )

    def rotated(self, rotary: Rotary, x: Tensor, tables: tuple[Tensor, ...]) -> Tensor:
        return self.net.apply(Rotate(), x, *tables, overwrites=0)

    def last_tokens(self, x: Tensor, tokens: Dim) -> Tensor:
        places = self.net.filled("positions", dtypes.INT64, 1, symbol("sampled"))
        return self.net.apply(Embedding(), self.net.reshape(x, *x.shape[1:]), places)

    def answer(self, logits: Tensor) -> Tensor:
        """The older sampler takes the largest fp32 probability divided by exponential noise."""
        net = self.net
        wide = net.apply(Cast(to=dtypes.FLOAT32), logits)
        if self.recipe.cache and self.recipe.cache.samples_in_place:
            tokens = net.apply(make_op("ArgMax", axis=-1, keepdims=0), wide)
            net.hold(logits)
            return tokens
        probabilities = net.apply("Softmax", wide)
        noise = net.workspace(dtypes.FLOAT32, probabilities.shape, probabilities)
        raced = net.apply("Div", probabilities, noise, overwrites=0)
        tokens = net.apply(make_op("ArgMax", axis=-1, keepdims=0), raced)
        net.hold(logits, wide, noise)
        return tokens
