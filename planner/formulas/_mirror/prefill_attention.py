"""Attention's moments in a prefill step."""

from collections.abc import Mapping

from liverange.formulas._mirror.moments import Moment, Moments, Prefill, beside
from liverange.formulas.arguments import part
from liverange.formulas.model import Latent, value_dim
from liverange.formulas.tensors import Matrix

QKV = "queries, keys and values"
SCORES = "attention scores and probabilities"
PAST_WINDOW = "keys and values past the window, which transformers keeps for a step"
_MIXED = "attention's output"
_ROTATION = "the rotation's temporaries"
_LATENT = "latent attention's low-rank activations"
_CACHE_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "fp8": 1}


def cache_value_bytes(kv_dtype: str) -> int:
    return _CACHE_BYTES[kv_dtype]


def past_window(step: Prefill, window: int | None) -> int:
    """transformers trims its cache by slicing, which frees nothing."""
    if not (window and step.holds):
        return 0
    model, setup = step.model, step.setup
    token = 2 * part(model.kv_heads, setup.tp) * model.head_dim * _CACHE_BYTES[setup.kv_dtype]
    return step.rows * max(step.visible(window) - window, 0) * token


def probabilities(step: Prefill, window: int | None) -> int:
    """Eager attention hands them back, so that they stay to the end of the layer."""
    columns = step.visible(window) + step.model.sinks
    is_eager = step.setup.attention == "eager"
    return step.of_width(columns * step.model.heads // step.setup.tp) * is_eager


def attention(
    step: Prefill, matrices: Mapping[str, Matrix], window: int | None, source: Moment
) -> Moments:
    """`source` is the block's input, which transformers keeps to its end."""
    model, held = step.model, source if step.holds else {}
    if model.latent:
        yield from _latent(step, matrices, model.latent, source)
    else:
        yield from beside(source, _projections(step, matrices))
        yield from beside(held, _rotation_and_caching(step, window))
    operands = {**_operands(step), PAST_WINDOW: past_window(step, window)}
    mixed = {_MIXED: step.of_width(matrices["o"].own_inputs)}
    if step.setup.attention == "flash":
        sums = 4 * step.tokens * model.heads // step.setup.tp
        yield {**held, **operands, **mixed, "flash attention's log-sum-exp": sums}
        if model.rotation != "whole" and step.holds:  # It is copied, to lie token by token.
            yield {**held, **operands, _MIXED: 2 * mixed[_MIXED]}
    else:
        yield from beside({**held, **operands}, _eager(step, window))
    waiting = {**held, SCORES: probabilities(step, window)}
    waiting |= operands if step.holds and model.causal else {}
    yield from beside(waiting, step.closing(matrices["o"], mixed))


def _widths(step: Prefill) -> tuple[int, int]:
    """Bytes of the step's queries, and of its keys."""
    model, tp = step.model, step.setup.tp
    head = step.of_width(model.head_dim)
    return head * model.heads // tp, head * part(model.kv_heads, tp)


def _operands(step: Prefill) -> Moment:
    """What attention reads apart from the cache, and what variables keep of its making."""
    model, (q, k) = step.model, _widths(step)
    if latent := model.latent:  # Keys, and the product that they and the values come from.
        width = 2 * model.head_dim - latent.rotary_dim + latent.value_dim
        return {**_named_latents(step, latent), QKV: q + _for_all_heads(step, None, width)}
    if model.fused_qkv:  # Views keep the whole product.
        return {QKV: q + 2 * k + (q if model.rotary_dim and step.holds else 0)}
    return {QKV: q if model.causal else q + 2 * k}


def _named_latents(step: Prefill, latent: Latent) -> Moment:
    """The query before rotation, its turned part, and the product that the cache is filled from."""
    heads = step.model.heads // step.setup.tp
    width = heads * (step.model.head_dim + latent.rotary_dim) + latent.kv_rank + latent.rotary_dim
    return {_LATENT: step.of_width(width) * step.holds}


def _for_all_heads(step: Prefill, window: int | None, width: int) -> int:
    heads = step.model.heads // step.setup.tp
    return step.rows * step.visible(window) * heads * width * step.size


def _projections(step: Prefill, matrices: Mapping[str, Matrix]) -> Moments:
    model, made = step.model, 0
    for name in ["qkv"] if model.fused_qkv else ["q", "k", "v"]:
        matrix = matrices[name]
        made += step.of_width(matrix.own_outputs)
        yield {QKV: made, **step.copy(matrix.own)}
        if model.qk_norm and name != "v":
            rows = step.tokens * matrix.own_outputs // model.head_dim
            yield from beside({QKV: made}, step.norm(rows, model.head_dim))


def _rotated(step: Prefill, heads: int, width: int) -> int:
    """transformers has two products and their sum, and then joins what does not turn to that."""
    turning = step.of_width(heads * step.model.rotary_dim)
    if step.model.rotation == "paired":  # Two halves, and their concatenation.
        return 2 * turning
    return max(3 * turning, turning + step.of_width(heads * width))


def _rotation_and_caching(step: Prefill, window: int | None) -> Moments:
    model, tp, (q, k) = step.model, step.setup.tp, _widths(step)
    if not (model.rotary_dim and step.holds):  # vLLM rotates in place.
        return
    yield {QKV: q + 2 * k, _ROTATION: _rotated(step, model.heads // tp, model.head_dim)}
    yield {QKV: 2 * q + 2 * k, _ROTATION: _rotated(step, part(model.kv_heads, tp), model.head_dim)}
    values, past = q + 2 * k if model.fused_qkv else k, past_window(step, window)
    yield {QKV: q + k + values, PAST_WINDOW: past // 2}
    yield {QKV: q + values, PAST_WINDOW: past}


def _latent(
    step: Prefill, matrices: Mapping[str, Matrix], latent: Latent, source: Moment
) -> Moments:
    model, q = step.model, _widths(step)[0]
    short, packed = step.of_width(latent.query_rank), step.of_width(matrices["kv_down"].outputs)
    if latent.query_rank:
        yield {**source, _LATENT: short, **step.copy(matrices["q_down"].own)}
        yield from beside({**source, _LATENT: short}, step.norm(step.tokens, latent.query_rank))
    yield {**source, _LATENT: short, QKV: q, **step.copy(matrices["q"].own)}
    yield {**source, _LATENT: packed, QKV: q, **step.copy(matrices["kv_down"].own)}
    held = source if step.holds else {}
    both = {**held, _LATENT: packed, QKV: q}
    yield from beside(both, step.norm(step.tokens, latent.kv_rank))
    turned = step.of_width(latent.rotary_dim) * step.holds
    queries = turned * model.heads // step.setup.tp
    yield {**both, _ROTATION: max(2 * queries, queries + 2 * turned, queries + turned + q)}
    values = _for_all_heads(step, None, model.head_dim - latent.rotary_dim + latent.value_dim)
    yield {**held, **_named_latents(step, latent), QKV: q + values, **step.copy(matrices["kv"].own)}


def _eager(step: Prefill, window: int | None) -> Moments:
    model, tp, q = step.model, step.setup.tp, _widths(step)[0]
    keys, values = (_for_all_heads(step, window, w) for w in (model.head_dim, value_dim(model)))
    kv_heads = part(model.kv_heads, tp)
    is_grouped = model.heads // tp > kv_heads > 1
    is_strided = not model.causal or model.heads // tp > kv_heads == 1  # One head repeats for free.
    # A batched product copies an operand that does not lie head by head, as a cache does.
    for_scores = q * (model.rotation == "whole") + keys * is_strided
    for_mixing = values * (is_strided or bool(model.latent))
    rows = step.tokens * model.heads // tp
    count, result = rows * step.visible(window), probabilities(step, window)
    moments = [{QKV: for_scores, SCORES: count * step.size}, {SCORES: 2 * count * step.size}]
    if model.sinks:  # Scores, the same with the sinks' column, row maxima, and the difference.
        last = max(result, 8 * rows)
        moments.append({SCORES: (count + rows) * step.size + result + last})
    elif model.softmax_fp32 and step.size < 4:
        moments.append({SCORES: count * (step.size + 4 + 4)})
    mixed = rows * value_dim(model) * step.size
    moments.append({SCORES: result, _MIXED: mixed, QKV: for_mixing})
    moments.append({SCORES: result, _MIXED: 2 * mixed})
    repeated = {"keys and values repeated for each head": (keys + values) * is_grouped}
    yield from beside(repeated, moments)
