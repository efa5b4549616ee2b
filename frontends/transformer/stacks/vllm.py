"""vLLM: all sequences' tokens in one row, a paged cache, and a sampler."""

from liverange.frontends.transformer.stacks.base import Kernels, Rotary
from liverange.ir import dtypes
from liverange.ir.dims import Dim, symbol
from liverange.ir.ops.base import make_op
from liverange.ir.ops.elementwise import Cast
from liverange.ir.ops.kernels.fused import Embedding, Rotate
from liverange.ir.tensors import Tensor


class Vllm(Kernels):
    merges_gate = True
    gates_in_one_kernel = True
    sorts_in_workspace = True

    def step_shape(self, is_causal: bool) -> tuple[Dim, Dim]:
        return 1, symbol("step_tokens")

    def visible_tokens(self, new: Dim, window: int | None) -> Dim:
        """Its kernels walk the pages themselves."""
        return new

    def after_caching(self, name: str, new: Tensor, visible: Dim, window: int) -> None:
        if self.recipe.cache and window <= self.recipe.cache.block:
            self.net.input(f"{name}_lengths", (self.net.seq, 0))  # No other size has `seq`.

    def vocab_multiple(self) -> int:
        return 64

    def rotary_tables(self, rotary: Rotary, tokens: Dim, context: int) -> tuple[Tensor, ...]:
        """One table for every position, kept with the weights."""
        name = f"{self.net.scope}.table_{len(self.net.resident)}"
        return (self.net.weight(name, [context, rotary.width], self.recipe.stored),)

    def rotated(self, rotary: Rotary, x: Tensor, tables: tuple[Tensor, ...]) -> Tensor:
        return self.net.apply(Rotate(), x, *tables, overwrites=0)

    def last_tokens(self, x: Tensor, tokens: Dim) -> Tensor:
        places = self.net.filled("positions", dtypes.INT64, 1, symbol("sampled"))
        return self.net.apply(Embedding(), self.net.reshape(x, *x.shape[1:]), places)

    def answer(self, logits: Tensor) -> Tensor:
        """Its sampler takes the largest of fp32 probabilities divided by exponential noise."""
        net = self.net
        wide = net.apply(Cast(to=dtypes.FLOAT32), logits)
        probabilities = net.apply("Softmax", wide)
        noise = net.workspace(dtypes.FLOAT32, probabilities.shape, probabilities)
        raced = net.apply("Div", probabilities, noise, overwrites=0)
        tokens = net.apply(make_op("ArgMax", axis=-1, keepdims=0), raced)
        net.hold(logits, wide, noise)
        return tokens
