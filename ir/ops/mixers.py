"""ONNX Runtime's fused pieces of recent decoders: routers, streams, hashed n-grams and indexers."""

from collections.abc import Sequence
from typing import Any, ClassVar

from liverange.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, DType
from liverange.ir.ops.base import Context, register, replaced
from liverange.ir.ops.typed import Inputs, Operands, Typed, divided, nth, present, ranked
from liverange.ir.symbolic import dims
from liverange.ir.symbolic.dims import Dim, Shape, product
from liverange.ir.tensors import TensorType

MICROSOFT = "com.microsoft"


@register("EngramGate", "HyperConnectionPostMix", domain=MICROSOFT)
class LikeStreams(Typed):
    operands = (0,)

    def shapes(self, ctx: Context, x: TensorType) -> list[Shape]:
        return [x.shape] * 2


@register(domain=MICROSOFT)
class HyperConnectionPreMix(Typed):
    """The streams have an axis of their own, or with `num_branches` lie side by side."""

    operands = (0,)

    def shape(self, ctx: Context, x: TensorType) -> Shape:
        if count := self.attrs.get("num_branches"):
            return replaced(x.shape, -1, divided(ctx, x.shape[-1], count, "the last axis"))
        return replaced(x.shape, -2)


@register(domain=MICROSOFT)
class HyperConnectionLowRankMix(HyperConnectionPreMix):
    required_outputs = 2

    def shapes(self, ctx: Context, x: TensorType) -> list[Shape]:
        return [self.shape(ctx, x), replaced(x.shape, -1, self.attrs["num_branches"]), x.shape]


@register(domain=MICROSOFT)
class MoEGroupRouter(Typed):
    dtypes = (0, FLOAT32)
    operands = (0, 1)

    def shapes(self, ctx: Context, logits: TensorType, bias: TensorType) -> list[Shape]:
        return [(product(logits.shape[:-1]), ranked(bias, 1)[0])] * 3


@register(domain=MICROSOFT)
class RouterGateUpProj(Typed):
    required_outputs = 2

    def shapes(self, ctx: Context, x: TensorType, weights: TensorType) -> list[Shape]:
        routes = self.attrs["router_size"]
        inner = divided(ctx, ranked(weights, 2)[1] - routes, 2, "the width of gate and up")
        return [replaced(x.shape, -1, routes), replaced(x.shape, -1, inner)]


@register(domain=MICROSOFT)
class RMSNormRotary(Typed):
    operands = (0,)

    def output_dtypes(self, inputs: Inputs) -> Sequence[DType]:
        return [FLOAT16 if self.attrs.get("output_fp16") else BFLOAT16, FLOAT32]

    def shapes(self, ctx: Context, x: TensorType) -> list[Shape]:
        batch, length, heads, stride = ranked(x, 4)
        width = self.attrs.get("input_width") or stride
        rows = (1, batch * length) if self.attrs.get("flatten_batch") else (batch, length)
        return [(*rows, heads * width), (batch, length, heads, width)]


@register(domain=MICROSOFT)
class NGramHashMapping(Typed):
    operands: ClassVar[Operands] = (0,)

    def shapes(self, ctx: Context, ids: TensorType, *_: Any) -> list[Shape]:
        earlier = self.attrs["max_ngram_size"] - 1
        return [(*ids.shape, earlier * self.attrs["n_head_per_ngram"]), (ids.shape[0], earlier)]


@register(domain=MICROSOFT)
class VarlenNGramHashMapping(NGramHashMapping):
    dtypes = (0, 0, INT32, 0)
    operands = (0, 3)

    def shapes(self, ctx: Context, ids: TensorType, *starts: TensorType) -> list[Shape]:
        hashes, (_, earlier) = super().shapes(ctx, ids)
        batch, kept = ranked(starts[0], 1)[0] - 1, self.attrs.get("state_update_capacity", 0)
        return [hashes, (batch, earlier), (batch, earlier), (batch, kept, earlier)]


@register(domain=MICROSOFT)
class Mamba2Verify(Typed):
    dtypes = (0, 1, 2, 0, FLOAT32)
    operands = (0, 1, 2)
    required_outputs = 3

    def shapes(
        self, ctx: Context, x: TensorType, window: TensorType, state: TensorType
    ) -> list[Shape]:
        rows, inner = ranked(x, 2)[0], self.attrs["heads"] * self.attrs["head_dim"]
        return [
            (rows, inner),
            window.shape,
            state.shape,
            (rows, ranked(window, 3)[1]),
            (rows, inner),
        ]


@register("ConvStateReplay", "GatedDeltaNetStateReplay", domain=MICROSOFT)
class StateReplay(Typed):
    dtypes = (2,)
    operands = (2,)


@register(domain=MICROSOFT)
class SpeculativePrefixCommit(Typed):
    dtypes = (INT32, 3)
    operands = (0, 3, 4)
    required_outputs = 3

    def shapes(self, ctx: Context, tokens: TensorType, *states: TensorType) -> list[Shape]:
        return [(tokens.shape[0] if tokens.rank == 2 else 1,), *(state.shape for state in states)]


def _selected(attrs: dict[str, Any]) -> Dim:
    """How many entries an indexer picks for each token."""
    by_tokens = attrs["policy_mode"] == "qsa"
    count: int = (
        attrs["token_budget"] + attrs["compress_ratio"] - 1 if by_tokens else attrs["index_topk"]
    )
    return count


@register(domain=MICROSOFT)
class SparseAttentionIndexer(Typed):
    dtypes = (INT32, 0)
    operands = (0, 3, 7, 12, 13)
    required_outputs = 2

    def shapes(
        self,
        ctx: Context,
        query: TensorType,
        norm: TensorType,
        past: TensorType | None,
        filled: TensorType | None,
        pending: TensorType | None,
    ) -> list[Shape]:
        batch, new, _ = ranked(query, 3)
        size, ratio = ranked(norm, 1)[0], self.attrs["compress_ratio"]
        length = 0 if past is None else ranked(past, 3)[1]
        shapes: list[Shape] = [(batch, new, _selected(self.attrs))]
        if self.attrs["policy_mode"] == "qsa":
            return [*shapes, (batch, length if filled else length + new, size)]
        # Its buffer keeps the last whole window, and the tokens after it.
        held = 0 if pending is None else ranked(pending, 4)[2]
        windows = (held % ratio + new) // ratio
        kept = dims.select(dims.is_less(0, windows), ratio + (held + new) % ratio, held + new)
        return [
            *shapes,
            (batch, length if filled else length + windows, size),
            (2, batch, kept, 2 * size),
        ]


@register(domain=MICROSOFT)
class PackedSparseAttentionIndexer(Typed):
    """Its states have a fixed capacity, and come back as they went in."""

    operands = (0, 12, 13, 14, 15)
    required_outputs = 2

    def output_dtypes(self, inputs: Inputs) -> Sequence[DType]:
        own = present(inputs[0]).dtype
        return [INT32, INT32, present(nth(inputs, 12)).dtype, own, own, INT32, own, INT32]

    def shapes(self, ctx: Context, query: TensorType, *states: TensorType | None) -> list[Shape]:
        tokens, (batch, _, size) = ranked(query, 2)[0], ranked(present(states[0]), 3)
        width = self.attrs.get("max_output_entries") or _selected(self.attrs)
        kept = [(state or present(states[1])).shape for state in states]
        updates = (batch, self.attrs.get("state_update_capacity", 0), size)
        return [(tokens, width), (tokens,), *kept, updates, (tokens,), (batch,)]


@register(domain=MICROSOFT)
class PackedSparseAttentionIndexerMerge(Typed):
    operands = (2,)
    required_outputs = 3

    def shapes(self, ctx: Context, rows: TensorType) -> list[Shape]:
        (count,) = ranked(rows, 1)
        return [(count, self.attrs["max_output_entries"]), (count,), (count,)]
