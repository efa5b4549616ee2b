"""Self-attention: grouped-query or latent, eager or flash."""

from liverange.frontends.transformer.architecture import Architecture, Latent
from liverange.frontends.transformer.cache import through_cache
from liverange.frontends.transformer.net import Net
from liverange.frontends.transformer.positions import Shared, rotated
from liverange.frontends.transformer.recipe import Recipe
from liverange.ir import dtypes
from liverange.ir.ops.einsum import Einsum
from liverange.ir.ops.kernels import FlashAttention, ScaledSoftmax
from liverange.ir.ops.kernels_experts import Choose
from liverange.ir.ops.layout import Copy, Expand
from liverange.ir.ops.slicing import Concat, Slice
from liverange.ir.tensors import Role, Tensor

SCORES = "scores"
"""The module that selective recomputation repeats."""


def attention(net: Net, x: Tensor, layer: int, shared: Shared) -> tuple[Tensor, Tensor | None]:
    """The block's output, and the probabilities that eager code hands back with it."""
    model, window = net.model, net.model.window(layer)
    with net.inside("attention"):
        entered = net.enter(x)
        if model.latent:
            q, k, v, *named = _latent_heads(net, entered, model.latent, shared.tables[window])
        else:
            q, k, v, *named = _heads(net, entered, window, shared.tables[window])
        sinks = (
            [net.parameter("sinks", [model.heads], [net.part(model.heads)])] if model.sinks else []
        )
        mixed, weights = _mix(net, (q, k, v, *sinks), window, shared.masks.get(window))
        flat = net.reshape(mixed, net.rows, net.tokens, mixed.shape[2] * mixed.shape[3])
        net.variables(q, k, v)
        whole = (
            model.hidden,
            model.heads * (model.latent.value_dim if model.latent else model.head_dim),
        )
        y = net.linear("o", flat, whole, cut="inputs", bias=model.output_bias)
        net.variables(x, *named, *((q, k, v) if model.causal else ()))  # BERT's `o` stands apart.
        return y, weights


def window_notes(model: Architecture, recipe: Recipe, seq: object) -> list[str]:
    """A caution where transformers' two fused attentions need different memory."""
    window = min(filter(None, model.windows), default=None)
    if recipe.fused or not recipe.flash or not (window and isinstance(seq, int) and seq >= window):
        return []
    return [
        f"the sliding window of {window:,} tokens is taken to be the flash kernel's own. "
        "transformers' sdpa needs more: a seq x seq mask, and keys and values for every head."
    ]


def _heads(net: Net, x: Tensor, window: int | None, tables: tuple[Tensor, ...]) -> list[Tensor]:
    """The query, key and value, and then whatever else variables keep to the block's end."""
    q, k, v = _projections(net, x)
    named = [v] if net.model.fused_qkv else []
    if tables:
        with net.inside("rotary"):
            plain, (q, k) = (q, k), (rotated(net, q, tables), rotated(net, k, tables))
            net.variables(*plain)
            if net.model.fused_qkv and net.recipe.kernels == "megatron":
                v = net.apply(Copy(), v)  # Or this view would keep the unrotated q and k too.
    k, v = through_cache(net, "key", k, window), through_cache(net, "value", v, window)
    return [q, k, v, *named]


def _projections(net: Net, x: Tensor) -> list[Tensor]:
    model = net.model
    counts = {"q": model.heads, "k": model.kv_heads, "v": model.kv_heads}

    def project(name: str, *kinds: str) -> Tensor:
        whole = sum(counts[kind] for kind in kinds) * model.head_dim
        own = sum(net.part(counts[kind]) for kind in kinds)
        shape = (whole, model.hidden)
        y = net.linear(name, x, shape, own * model.head_dim, bias=model.qkv_bias, kinds=kinds)
        y = net.reshape(y, net.rows, net.tokens, own, model.head_dim)
        return net.norm(f"{name}_norm", y, True) if model.qk_norm and name in ("q", "k") else y

    if model.fused_qkv:
        return net.split(project("qkv", *counts), 2, *map(net.part, counts.values()))
    return [project(kind, kind) for kind in counts]


def _latent_heads(net: Net, x: Tensor, latent: Latent, tables: tuple[Tensor, ...]) -> list[Tensor]:
    """The cache holds one short vector a token, from which each head's key and value are made."""
    model, heads = net.model, net.part(net.model.heads)
    source, width = x, model.hidden
    if latent.query_rank:
        width = latent.query_rank
        narrow = net.linear(
            "q_down", x, (width, model.hidden), cut=None, bias=model.qkv_bias, kinds=["q"]
        )
        source = net.norm("q_norm", narrow, True)
    flat = net.linear("q", source, (model.heads * model.head_dim, width))
    q = net.reshape(flat, net.rows, net.tokens, heads, model.head_dim)
    q_plain, q_turning = net.split(q, 3, latent.plain_dim, model.rotary_dim)
    shape = (latent.kv_rank + model.rotary_dim, model.hidden)
    packed = net.linear("kv_down", x, shape, cut=None, bias=model.qkv_bias, kinds=["k", "v"])
    packed = net.reshape(packed, net.rows, net.tokens, 1, shape[0])
    short, k_turning = net.split(packed, 3, latent.kv_rank, model.rotary_dim)
    short = through_cache(net, "latent", net.norm("kv_norm", short, True), None)
    with net.inside("rotary"):
        q_turning, k_turning = rotated(net, q_turning, tables), rotated(net, k_turning, tables)
        q = net.apply(Concat(axis=3), q_plain, q_turning)
    k_turning = through_cache(net, "rotary", k_turning, None)
    per_head = latent.plain_dim + latent.value_dim
    both = net.linear("kv", short, (model.heads * per_head, latent.kv_rank), kinds=["k", "v"])
    both = net.reshape(both, *short.shape[:2], heads, per_head)
    k_plain, v = net.split(both, 3, latent.plain_dim, latent.value_dim)
    spread = net.apply(Expand(shape=(*k_plain.shape[:3], model.rotary_dim)), k_turning)
    k = net.apply(Concat(axis=3), k_plain, net.cast(spread, k_plain.dtype))
    return [q, k, v, flat, packed, q_turning, short, k_turning]


def _mix(
    net: Net, inputs: tuple[Tensor, ...], window: int | None, mask: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    if net.recipe.flash:
        with net.inside("flash"):
            op = FlashAttention(causal=net.model.causal, window=window)
            mixed = net.apply(op, *(net.cast(x, net.recipe.compute) for x in inputs))
            # The result is laid out as the query is, and the next product wants whole tokens.
            return net.apply(Copy(), mixed) if _is_head_by_head(net) else mixed, None
    q, k, v, *sinks = inputs
    with net.inside(SCORES):
        keys, are_keys_ready = _for_each_head(net, k, q, _is_head_by_head(net))
        values, are_values_ready = _for_each_head(net, v, q, False)
        operands = _batched(net, q, _is_head_by_head(net)), _batched(net, keys, are_keys_ready)
        scores = net.apply(Einsum(equation="bshd,bthd->bhst"), *operands)
        if net.recipe.fused and not (sinks or net.model.caps_scores):
            softmax = ScaledSoftmax(
                factor=net.model.head_dim**-0.5, causal=net.model.causal, window=window
            )
            weights = net.apply(softmax, scores)
        else:
            weights = _probabilities(net, scores, window, mask, sinks)
        weights = net.dropout(weights, net.model.attention_dropout)
        operands = net.cast(weights, net.recipe.compute), _batched(net, values, are_values_ready)
        mixed = net.apply(Einsum(equation="bhst,bthd->bshd"), *operands)
        if not net.recipe.fused:
            mixed = net.apply(Copy(), mixed)
        net.variables(keys, values)
        return mixed, weights


def _is_head_by_head(net: Net) -> bool:
    """Whether rotation leaves each head of the query and the key contiguous."""
    return net.model.rotation != "whole" and not net.recipe.fused


def _batched(net: Net, x: Tensor, is_contiguous: bool) -> Tensor:
    """An operand of a batched product, which copies it unless each of its heads is contiguous."""
    narrow = net.cast(x, net.recipe.compute)
    is_ready = is_contiguous or narrow is not x or net.recipe.fused or x.role is Role.KV_CACHE
    return narrow if is_ready else net.apply(Copy(), x)


def _for_each_head(net: Net, x: Tensor, q: Tensor, is_contiguous: bool) -> tuple[Tensor, bool]:
    """Keys or values for as many heads as the query has, and whether each head is contiguous."""
    rows, tokens, heads, width = x.shape
    if heads == q.shape[2]:
        return x, is_contiguous
    if heads == 1 and not net.recipe.fused:  # One head is repeated by a stride of 0.
        return net.apply(Expand(shape=(rows, tokens, q.shape[2], width)), x), False
    groups = (rows, tokens, heads, q.shape[2] // heads, width)
    spread = net.apply(Expand(shape=groups), net.reshape(x, rows, tokens, heads, 1, width))
    return net.reshape(net.apply(Copy(), spread), rows, tokens, q.shape[2], width), True


def _probabilities(
    net: Net, scores: Tensor, window: int | None, mask: Tensor | None, sinks: list[Tensor]
) -> Tensor:
    model = net.model
    scores = net.scale(scores, model.head_dim**-0.5)
    if model.caps_scores:
        scores = net.capped(scores)
    if mask is None and model.causal:
        mask = net.filled("causal", scores.dtype, *scores.shape[2:], window=window)
    if mask is not None:
        scores = net.apply("Add", scores, mask)
    if sinks:
        return _with_sinks(net, scores, sinks[0])
    is_wide = model.softmax_fp32 or net.recipe.stored != net.recipe.compute
    weights = net.apply("Softmax", net.cast(scores, dtypes.FLOAT32) if is_wide else scores)
    weights = net.cast(weights, net.recipe.stored if model.softmax_fp32 else net.recipe.compute)
    net.variables(scores)
    return weights


def _with_sinks(net: Net, scores: Tensor, sinks: Tensor) -> Tensor:
    """One more column takes a share of each row's probability, and is dropped."""
    per_head = net.reshape(net.cast(sinks, scores.dtype), 1, scores.shape[1], 1, 1)
    column = net.apply(Expand(shape=(*scores.shape[:3], 1)), per_head)
    joined = net.apply(Concat(axis=3), scores, column)
    shifted = net.apply("Sub", joined, net.apply(Choose(count=1), joined))
    cut = Slice(starts=(0,), ends=(-1,), axes=(3,))
    weights = net.apply(cut, net.apply("Softmax", shifted))
    net.variables(scores, shifted)
    return weights
