"""Attention in one node, as ONNX and ONNX Runtime define it, and rotary embeddings."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from liverange.ir.dtypes import BFLOAT16, INT32, DType
from liverange.ir.graph import Node
from liverange.ir.ops.base import Context, register, replaced
from liverange.ir.ops.typed import Inputs, Operands, Typed, divided, nth, present, ranked, size_in
from liverange.ir.symbolic import dims
from liverange.ir.symbolic.dims import Dim, Shape, product
from liverange.ir.tensors import TensorType

MICROSOFT = "com.microsoft"


class Heads(NamedTuple):
    """Queries, keys or values, split into heads. It is also their shape in a cache."""

    batch: Dim
    heads: Dim
    length: Dim
    size: Dim

    @property
    def merged(self) -> Shape:
        return self.batch, self.length, self.heads * self.size


def heads_of(ctx: Context, x: TensorType, count: int | None) -> Heads:
    """From `[batch, heads, length, size]`, or from `[batch, length, heads * size]`."""
    if x.rank == 4:
        return Heads(*x.shape)
    batch, length, width = ranked(x, 3)
    return Heads(batch, count or 0, length, divided(ctx, width, count or 0, "the hidden size"))


def _after(ctx: Context, past: TensorType | None, new: Heads) -> Heads:
    """The shape of a KV cache after new keys or values are appended."""
    if past is None:
        return new
    old = Heads(*ranked(past, 4))
    for axis in (0, 1, 3):
        ctx.same(old[axis], new[axis], f"axis {axis} of its cache does not fit the new tokens")
    return new._replace(length=old.length + new.length)


class Attending(Typed):
    """Base of attention operators. The outputs are the result, both caches and the scores."""

    def parts(self, ctx: Context, /, *inputs: Any, **_: Any) -> tuple[Heads, Heads, Heads]:
        """The queries, and all the keys and values that they attend to."""
        raise NotImplementedError

    def shapes(self, ctx: Context, /, *inputs: Any, **_: Any) -> Sequence[Shape]:
        query, key, value = self.parts(ctx, *inputs)
        result = query._replace(size=value.size)
        scores = query._replace(size=key.length)
        return [result if inputs[0].rank == 4 else result.merged, key, value, scores]

    def flops(self, node: Node) -> Dim:
        given = [tensor and tensor.type for tensor in node.inputs]
        query, key, value = self.parts(Context(node.name, self, 0), *self.pick(given))
        caches = node.outputs[1:2]
        length = caches[0].shape[-2] if caches and caches[0] else key.length
        return 2 * query.batch * query.heads * query.length * length * (query.size + value.size)

    def node_parts(self, node: Node) -> tuple[Heads, Heads, Heads]:
        given = [tensor and tensor.type for tensor in node.inputs]
        return self.parts(Context(node.name, self, 0), *self.pick(given))


@register()
class Attention(Attending):
    dtypes = (0, 0, 2, 0)
    operands: ClassVar[Operands] = (0, 1, 2, 4, 5)

    def parts(
        self, ctx: Context, q: TensorType, k: TensorType, v: TensorType, *past: TensorType | None
    ) -> tuple[Heads, Heads, Heads]:
        query = heads_of(ctx, q, self.attrs.get("q_num_heads"))
        key, value = (heads_of(ctx, x, self.attrs.get("kv_num_heads")) for x in (k, v))
        ctx.same(query.size, key.size, "queries and keys differ in head size")
        ctx.same(key.length, value.length, "keys and values differ in length")
        past_key, past_value = past or (None, None)
        return query, _after(ctx, past_key, key), _after(ctx, past_value, value)


@register(domain="ai.onnx.preview")
class FlexAttention(Attention):
    """Further inputs are what its subgraphs read. Those only change scores, in a fused kernel."""

    operands = (0, 1, 2)


@register(domain=MICROSOFT)
class MultiHeadAttention(Attending):
    operands = (0, 1, 2, 6, 7, 8)

    def parts(
        self,
        ctx: Context,
        q: TensorType,
        k: TensorType | None,
        v: TensorType | None,
        past_key: TensorType | None,
        past_value: TensorType | None,
        filled: TensorType | None,
    ) -> tuple[Heads, Heads, Heads]:
        query = self._heads(ctx, q)
        key = query if k is None else self._heads(ctx, k)
        value = key if v is None else self._heads(ctx, v)
        if past_key and past_value and self.attrs.get("past_present_share_buffer", filled):
            return query, Heads(*ranked(past_key, 4)), Heads(*ranked(past_value, 4))
        return query, _after(ctx, past_key, key), _after(ctx, past_value, value)

    def _heads(self, ctx: Context, x: TensorType) -> Heads:
        if x.rank == 5:  # Two or three of them, packed.
            return Heads(x.shape[0], x.shape[2], x.shape[1], x.shape[4])
        return heads_of(ctx, x, self.attrs["num_heads"])


@register(domain=MICROSOFT)
class DecoderMaskedMultiHeadAttention(MultiHeadAttention):
    operands = (0, 1, 2, 5, 6, 7)

    def shapes(self, ctx: Context, q: TensorType, k: TensorType | None, *rest: Any) -> list[Shape]:
        if k is None:
            q = q.like(replaced(q.shape, -1, divided(ctx, q.shape[-1], 3, "the packed width")))
        result, key, value, scores = super().shapes(ctx, q, k, *rest)
        if rest[1] is not None and rest[3] is not None and ctx.output_count > 3:
            scores = replaced(scores, -1, size_in(ctx, rest[3], scores[-1] - 1) + 1)
        return [result, key, value, scores]


@register(domain=MICROSOFT)
class GroupQueryAttention(Attending):
    operands = (0, 1, 3, 4, 6)

    def output_dtypes(self, inputs: Inputs) -> Sequence[DType]:
        query = present(inputs[0])
        return [x.dtype for x in (query, nth(inputs, 3) or query, nth(inputs, 4) or query, query)]

    def parts(
        self,
        ctx: Context,
        q: TensorType,
        k: TensorType | None,
        past_key: TensorType | None,
        past_value: TensorType | None,
        total: TensorType,
    ) -> tuple[Heads, Heads, Heads]:
        query, new = _grouped(ctx, self.attrs, q, k)
        stated = total.sizes()[0] if total.value else None
        if past_key is None or past_value is None:
            new = new if stated is None else new._replace(length=stated)
            return query, new, new
        # A cache is either grown by the new tokens, or a buffer that has room for them.
        length = ranked(past_key, 4)[2]
        ctx.same(past_key.shape[0], query.batch, "its cache has another batch size")
        if not self.attrs.get("kv_cache_bit_width"):
            ctx.same(past_key.shape[3], query.size, "its cache has another head size")
        if not self.attrs.get("sliding_window_cache"):
            grown = length + ctx.unknown(new.length) if stated is None else stated
            length = dims.maximum(length, grown)
        stored = past_key.shape[3] if self.attrs.get("kv_cache_bit_width") else query.size
        cache = new._replace(length=length, size=stored)
        return query, cache, cache

    def shapes(self, ctx: Context, *inputs: Any) -> list[Shape]:
        query, key, value = self.parts(ctx, *inputs)
        shapes: list[Shape] = [query.merged, key, value]
        if ctx.output_count > 3:
            shapes.append(query._replace(size=size_in(ctx, inputs[4], key.length)))
        return shapes


def _grouped(
    ctx: Context, attrs: dict[str, Any], q: TensorType, k: TensorType | None
) -> tuple[Heads, Heads]:
    """The queries and the new keys. Without keys of its own, all three are in the first input."""
    heads, shared = attrs["num_heads"], attrs["kv_num_heads"]
    query = heads_of(ctx, q, heads + 2 * shared if k is None else heads)._replace(heads=heads)
    length = query.length if k is None else ranked(k, 3)[1]
    return query, query._replace(heads=shared, length=length)


@register(domain=MICROSOFT)
class SparseAttention(Typed):
    operands = (0, 1, 3, 4)
    required_outputs = 3

    def shapes(
        self, ctx: Context, q: TensorType, k: TensorType | None, *caches: TensorType
    ) -> list[Shape]:
        return [_grouped(ctx, self.attrs, q, k)[0].merged, *(cache.shape for cache in caches)]


@register(domain=MICROSOFT)
class DynamicSparseAttention(SparseAttention):
    """Its caches have a fixed capacity. The last output is a status."""

    required_outputs = 1

    def output_dtypes(self, inputs: Inputs) -> Sequence[DType]:
        query = present(inputs[0])
        cache = (nth(inputs, 3) or query).dtype
        return [BFLOAT16 if self.attrs.get("output_bf16") else query.dtype, cache, cache, INT32]

    def shapes(
        self, ctx: Context, q: TensorType, k: TensorType | None, *caches: Any
    ) -> list[Shape]:
        query, new = _grouped(ctx, self.attrs, q, k)
        if caches[0] is None and ctx.output_count > 1:
            new = new._replace(length=ctx.unknown())
        return [query.merged, *(cache.shape if cache else new for cache in caches), (1,)]


@register(domain=MICROSOFT)
class DecoderAttention(Typed):
    """Sequence first. Flags among its inputs say whether its cache grows, stays or is made anew."""

    operands = (0, 1, 6, 8, 9, 10)

    def shapes(
        self,
        ctx: Context,
        q: TensorType,
        k: TensorType,
        cache: TensorType | None,
        *flags: TensorType,
    ) -> list[Shape]:
        new, batch, width = ranked(q, 3)
        heads, source = self.attrs["num_heads"], ranked(k, 3)[0]
        past = 0 if cache is None else ranked(cache, 4)[2]
        is_cross, uses_past, has_state = (flag.elements()[0] for flag in flags)
        if ctx.output_count < 2:
            return [q.shape]
        if None in (is_cross, uses_past, has_state):
            length = ctx.unknown(dims.maximum(past + new, source))
        elif uses_past and has_state:
            length = past if is_cross else past + new
        else:
            length = source if is_cross else new
        return [q.shape, *[(batch, heads, length, divided(ctx, width, heads, "the width"))] * 2]


@register("SparsePagedAttention", domain=MICROSOFT)
@register(domain=MICROSOFT)
class PagedAttention(Typed):
    dtypes = (0, 3)
    operands = (0, 1, 3, 4)

    def shapes(
        self, ctx: Context, q: TensorType, k: TensorType | None, *caches: TensorType | None
    ) -> list[Shape]:
        rows = [x and x.like((1, *ranked(x, 2))) for x in (q, k)]
        query = _grouped(ctx, self.attrs, present(rows[0]), rows[1])[0]
        result = query._replace(size=self.attrs.get("v_head_size") or query.size).merged[1:]
        return [result, *(cache.shape for cache in caches if cache is not None)]


@register("Attention", "DecoderMaskedSelfAttention", domain=MICROSOFT)
class ProjectedAttention(Typed):
    """Attention with its Q, K and V projections. One cache holds the keys, then the values."""

    operands = (0, 1, 4)

    def shapes(
        self, ctx: Context, x: TensorType, weights: TensorType, past: TensorType | None
    ) -> list[Shape]:
        batch, length, features = ranked(x, 3)
        inner, outer = ranked(weights, 2)
        ctx.same(features, inner, f"its weights take {inner} features")
        width = self.attrs.get("qkv_hidden_sizes", [outer // 3])[-1]
        heads = self.attrs["num_heads"]
        total = length if past is None else ranked(past, 5)[3] + length
        if past is not None and self.attrs.get("past_present_share_buffer"):
            total = past.shape[3]
        return [(batch, length, width), (2, batch, heads, total, width // heads)]

    def flops(self, node: Node) -> Dim:
        x, weights, *past = self.operand_shapes(node)
        total = x[1] + (past[0][3] if past else 0)
        widths = self.attrs.get("qkv_hidden_sizes") or [weights[1] // 3] * 3
        per_token: Dim = product(weights) + total * (widths[0] + widths[2])
        return 2 * x[0] * x[1] * per_token


@register(domain=MICROSOFT)
class QAttention(ProjectedAttention):
    dtypes = (2,)
    operands = (0, 1, 8)


@register(domain=MICROSOFT)
class QOrderedAttention(Typed):
    operands = (0, 7)

    def shape(self, ctx: Context, x: TensorType, value_weights: TensorType) -> Shape:
        return *ranked(x, 3)[:2], ranked(value_weights, 2)[1]


@register(domain=MICROSOFT)
class PackedAttention(Typed):
    """On the tokens of a whole batch, without their padding."""

    operands = (0, 1)

    def shape(self, ctx: Context, x: TensorType, weights: TensorType) -> Shape:
        width = self.attrs.get("qkv_hidden_sizes", [ranked(weights, 2)[1] // 3])[-1]
        return ranked(x, 2)[0], width


@register(domain=MICROSOFT)
class PackedMultiHeadAttention(Typed):
    operands = (0, 2)

    def shape(self, ctx: Context, q: TensorType, v: TensorType | None) -> Shape:
        return q.shape[0], ranked(q, 4)[1] * q.shape[3] if v is None else ranked(v, 2)[1]


@register(domain=MICROSOFT)
class RemovePadding(Typed):
    dtypes = (0, INT32)
    required_outputs = 4

    def shapes(self, ctx: Context, x: TensorType, lengths: TensorType) -> list[Shape]:
        batch, length, width = ranked(x, 3)
        return [(ctx.unknown(batch * length), width), (batch, length), (batch + 1,), (1,)]


@register(domain=MICROSOFT)
class RestorePadding(Typed):
    def shape(self, ctx: Context, x: TensorType, offsets: TensorType) -> Shape:
        return *ranked(offsets, 2), ranked(x, 2)[1]


@register(domain=MICROSOFT)
class RelativePositionBias(Typed):
    def shape(self, ctx: Context, table: TensorType, *lengths: TensorType) -> Shape:
        return 1, ranked(table, 2)[1], *(size_in(ctx, length) for length in lengths)


@register(domain=MICROSOFT)
class GatedRelativePositionBias(Typed):
    operands = (0, 6)

    def shape(self, ctx: Context, query: TensorType, offsets: TensorType | None) -> Shape:
        batch, length = ranked(query, 3)[:2] if offsets is None else ranked(offsets, 2)
        return batch, self.attrs["num_heads"], length, length


@register("LongformerAttention", "QOrderedLongformerAttention", domain=MICROSOFT)
@register("MRotaryEmbedding", "RotaryEmbedding", domain=MICROSOFT)
@register("RotaryEmbedding")
class ShapedLikeQuery(Typed):
    """The result has the shape of the first input."""


@register(domain=MICROSOFT)
class GemmaRotaryEmbedding(Typed):
    dtypes = (1,)
    operands = (1, 3)
    required_outputs = 2

    def shapes(self, ctx: Context, query: TensorType, key: TensorType) -> list[Shape]:
        return [query.shape, key.shape]
