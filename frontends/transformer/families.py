"""From a family's config keys to an `Architecture`. Defaults are those of its transformers class.

The sizes that make a model what it is (layers, width, heads, vocabulary) have no default, except
where a family's published configs rely on one.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from liverange.frontends.transformer.architecture import Architecture, Experts, Latent
from liverange.frontends.transformer.keys import Keys
from liverange.ir.errors import LimitError, UsageError

MAX_LAYERS = 2_000
ACTIVATIONS = ("silu", "swish", "relu", "gelu", "gelu_fast", "gelu_new", "gelu_pytorch_tanh")

Family = Callable[[Keys], Architecture]
FAMILIES: dict[str, Family] = {}


def family(*model_types: str) -> Callable[[Family], Family]:
    def register(reader: Family) -> Family:
        FAMILIES.update(dict.fromkeys(model_types, reader))
        return reader

    return register


def _layers(keys: Keys, *aliases: str) -> int:
    layers = keys.size(*aliases, "num_hidden_layers")
    if layers > MAX_LAYERS:
        raise LimitError(f"{keys.source} has {layers:,} layers. The limit is {MAX_LAYERS:,}.")
    return layers


def _activation(keys: Keys, name: str, default: str) -> str:
    value = str(keys.raw(name) or default).strip().lower()
    if value not in ACTIVATIONS:
        raise keys.wrong(name, value, f"one of {', '.join(ACTIVATIONS)}")
    return value


def _even_heads(keys: Keys, hidden: int, heads: int) -> int:
    if hidden % heads:
        raise UsageError(f"in {keys.source}, {heads} heads do not divide the width of {hidden}.")
    return hidden // heads


def _decoder(keys: Keys, context: int, **defaults: Any) -> Architecture:
    """What the families descended from Llama share. `defaults` are the family's own."""

    def size(name: str, otherwise: Callable[[], int]) -> int:
        if name in defaults and name not in keys.values:
            return keys.family_size(name, default=defaults[name])
        return keys.optional_size(name) or otherwise()

    hidden = keys.size("hidden_size")
    heads = size("num_attention_heads", lambda: keys.size("num_attention_heads"))
    head_dim = size("head_dim", lambda: _even_heads(keys, hidden, heads))
    kv_heads = size("num_key_value_heads", lambda: heads)
    if heads % kv_heads:
        raise UsageError(f"in {keys.source}, {kv_heads} KV heads do not divide {heads} heads.")
    return Architecture(
        family=str(keys.raw("model_type")),
        layers=_layers(keys),
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        ffn=keys.size("intermediate_size"),
        vocab=size("vocab_size", lambda: keys.size("vocab_size")),
        context=keys.size("max_position_embeddings", default=context),
        tied=keys.flag("tie_word_embeddings", defaults.get("tied", False)),
        activation=_activation(keys, *defaults.get("activation", ("hidden_act", "silu"))),
        rotary_dim=head_dim,
        attention_dropout=keys.number("attention_dropout", 0),
    )


def _biased(model: Architecture, keys: Keys, default: bool = False) -> Architecture:
    bias = keys.flag("attention_bias", default)
    return replace(model, qkv_bias=bias, output_bias=bias)


def _windowed(
    model: Architecture, keys: Keys, window: int | None, slides: Callable[[int], bool]
) -> Architecture:
    kinds = keys.items("layer_types")
    if kinds is not None:
        if len(kinds) < model.layers or not {*map(str, kinds)} <= {
            "sliding_attention",
            "full_attention",
        }:
            expected = f"sliding_attention or full_attention for each of {model.layers} layers"
            raise keys.wrong("layer_types", kinds, expected)
        sliding = [kind == "sliding_attention" for kind in kinds[: model.layers]]
    else:
        sliding = list(map(slides, range(model.layers)))
    windows = tuple(window if is_sliding else None for is_sliding in sliding)
    return replace(model, windows=windows if any(windows) else ())


def _rotary_share(keys: Keys, model: Architecture, name: str, default: float) -> int:
    nested = keys.raw("rope_parameters")
    share = nested.get("partial_rotary_factor", default) if isinstance(nested, dict) else default
    return max(int(model.head_dim * keys.number(name, share)) // 2 * 2, 2)


def _experts(keys: Keys, count: int, per_token: int, width: int, **rest: Any) -> Experts:
    per_token = keys.family_size("num_experts_per_tok", default=per_token)
    if per_token > count:
        raise UsageError(f"in {keys.source}, a token takes {per_token} of only {count} experts.")
    return Experts(count, per_token, width, **rest)


@family("llama")
def _llama(keys: Keys) -> Architecture:
    return replace(_biased(_decoder(keys, 2048), keys), ffn_bias=keys.flag("mlp_bias", False))


@family("mistral")
def _mistral(keys: Keys) -> Architecture:
    return _mistral_like(keys, window=4096)


def _mistral_like(keys: Keys, window: int | None) -> Architecture:
    model = _decoder(keys, 131072, num_key_value_heads=8)
    return _windowed(
        model, keys, keys.optional_size("sliding_window", absent=window), lambda _: True
    )


@family("mixtral")
def _mixtral(keys: Keys) -> Architecture:
    model = _mistral_like(keys, window=None)
    count = keys.family_size("num_local_experts", "num_experts", default=8)
    experts = _experts(keys, count, 2, model.ffn, layers=frozenset(range(model.layers)))
    return replace(model, experts=experts)


def _qwen_windows(model: Architecture, keys: Keys, first: int) -> Architecture:
    window = keys.optional_size("sliding_window", absent=4096, least=0)
    is_used = keys.flag("use_sliding_window", False)
    return _windowed(model, keys, window if is_used else None, lambda layer: layer >= first)


@family("qwen2")
def _qwen2(keys: Keys) -> Architecture:
    model = replace(_decoder(keys, 32768, num_key_value_heads=32), qkv_bias=True)
    return _qwen_windows(model, keys, keys.size("max_window_layers", default=28, least=0))


@family("qwen3")
def _qwen3(keys: Keys) -> Architecture:
    model = _biased(_decoder(keys, 32768, num_key_value_heads=32, head_dim=128), keys)
    first = keys.size("max_window_layers", default=28, least=0)
    return replace(_qwen_windows(model, keys, first), qk_norm=True)


@family("qwen3_moe")
def _qwen3_moe(keys: Keys) -> Architecture:
    model = _qwen_windows(_biased(_decoder(keys, 32768, num_key_value_heads=4), keys), keys, 0)
    step, dense = keys.size("decoder_sparse_step", default=1), keys.items("mlp_only_layers") or []
    sparse = (i for i in range(step - 1, model.layers, step) if str(i) not in map(str, dense))
    experts = _experts(
        keys,
        keys.family_size("num_experts", "num_local_experts", default=128),
        8,
        keys.family_size("moe_intermediate_size", default=768),
        layers=frozenset(sparse),
        router="softmax_narrow",
    )
    return replace(model, qk_norm=True, experts=experts)


def _gemma(keys: Keys, context: int, vocab: int, period: int) -> Architecture:
    model = _decoder(
        keys,
        context,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        vocab_size=vocab,
        tied=True,
        activation=("hidden_activation", "gelu_pytorch_tanh"),
    )
    window = keys.optional_size("sliding_window", absent=4096)
    model = _windowed(_biased(model, keys), keys, window, lambda layer: (layer + 1) % period != 0)
    return replace(model, norm="rms_offset", block="sandwich", scales_embeddings=True)


@family("gemma2")
def _gemma2(keys: Keys) -> Architecture:
    return replace(
        _gemma(keys, 8192, 256000, period=2),
        caps_scores=bool(keys.number("attn_logit_softcapping", 50)),
        caps_logits=bool(keys.number("final_logit_softcapping", 30)),
    )


@family("gemma3_text", "gemma3")
def _gemma3(keys: Keys) -> Architecture:
    model = _gemma(keys, 131072, 262208, keys.size("sliding_window_pattern", default=6))
    return replace(
        model,
        qk_norm=True,
        rotary_tables=len({*model.windows}) or 1,
        caps_logits=bool(keys.number("final_logit_softcapping", 0)),
    )


@family("phi3")
def _phi3(keys: Keys) -> Architecture:
    model = _decoder(keys, 4096)
    return replace(
        _windowed(model, keys, keys.optional_size("sliding_window"), lambda _: True),
        rotary_dim=_rotary_share(keys, model, "partial_rotary_factor", 1.0),
        fused_qkv=True,
        fused_gate=True,
        rotation="joined",
        residual_dropout=keys.number("resid_pdrop", 0),
    )


@family("deepseek_v3")
def _deepseek_v3(keys: Keys) -> Architecture:
    rotary = keys.family_size("qk_rope_head_dim", default=64)
    latent = Latent(
        keys.optional_size("q_lora_rank", absent=1536),
        keys.family_size("kv_lora_rank", default=512),
        keys.family_size("qk_nope_head_dim", default=128),
        keys.family_size("v_head_dim", default=128),
    )
    model = _biased(_decoder(keys, 4096, head_dim=rotary), keys)
    keys.defaulted.pop("head_dim", None)
    width = keys.family_size("moe_intermediate_size", default=2048)
    dense = keys.family_size("first_k_dense_replace", default=3, least=0)
    experts = _experts(
        keys,
        keys.family_size("n_routed_experts", "num_local_experts", default=256),
        8,
        width,
        layers=frozenset(range(dense, model.layers)),
        router="sigmoid",
        shared_width=width * keys.family_size("n_shared_experts", default=1, least=0),
    )
    predicts = keys.optional_size("num_nextn_predict_layers", least=0)
    return replace(
        model,
        kv_heads=model.heads,
        head_dim=latent.plain_dim + rotary,
        rotary_dim=rotary,
        rotation="paired",
        latent=latent,
        experts=experts,
        notes=("the multi-token-prediction module is left out.",) if predicts else (),
    )


@family("gpt_oss")
def _gpt_oss(keys: Keys) -> Architecture:
    model = _biased(_decoder(keys, 131072, num_key_value_heads=8, head_dim=64), keys, default=True)
    window = keys.optional_size("sliding_window", absent=128)
    experts = _experts(
        keys,
        keys.family_size("num_local_experts", "num_experts", default=128),
        4,
        model.ffn,
        layers=frozenset(range(model.layers)),
        router="top_then_softmax",
        bias=True,
    )
    return replace(
        _windowed(model, keys, window, lambda layer: layer % 2 == 0),
        activation="clamped_swiglu",
        norm="rms_fp32",
        rotation="paired",
        sinks=True,
        softmax_fp32=False,
        experts=experts,
    )


def _classic(keys: Keys, hidden: int, heads: int, **rest: Any) -> Architecture:
    """LayerNorm, biases, an ungated feed-forward block and as many KV heads as heads."""
    if keys.flag("add_cross_attention", False):
        raise UsageError(f"{keys.source} has cross-attention. Export the model to ONNX to plan it.")
    return Architecture(
        family=str(keys.raw("model_type")),
        hidden=hidden,
        heads=heads,
        kv_heads=heads,
        head_dim=_even_heads(keys, hidden, heads),
        vocab=keys.size("vocab_size"),
        rotary_dim=0,
        gated=False,
        norm="layer",
        qkv_bias=True,
        output_bias=True,
        ffn_bias=True,
        **rest,
    )


@family("gpt2")
def _gpt2(keys: Keys) -> Architecture:
    hidden = keys.size("n_embd", "hidden_size")
    return _classic(
        keys,
        hidden,
        keys.size("n_head", "num_attention_heads"),
        layers=_layers(keys, "n_layer"),
        ffn=keys.size("n_inner", default=4 * hidden),
        context=keys.family_size("n_positions", "max_position_embeddings", default=1024),
        tied=keys.flag("tie_word_embeddings", True),
        activation=_activation(keys, "activation_function", "gelu_new"),
        fused_qkv=True,
        softmax_fp32=False,
        embedding_dropout=keys.number("embd_pdrop", 0.1),
        attention_dropout=keys.number("attn_pdrop", 0.1),
        residual_dropout=keys.number("resid_pdrop", 0.1),
    )


def _classic_with_usual_keys(keys: Keys, **rest: Any) -> Architecture:
    return _classic(
        keys,
        keys.size("hidden_size"),
        keys.size("num_attention_heads"),
        layers=_layers(keys),
        ffn=keys.size("intermediate_size"),
        activation=_activation(keys, "hidden_act", "gelu"),
        **rest,
    )


@family("bert")
def _bert(keys: Keys) -> Architecture:
    dropout = keys.number("hidden_dropout_prob", 0.1)
    return _classic_with_usual_keys(
        keys,
        context=keys.family_size("max_position_embeddings", default=512),
        tied=keys.flag("tie_word_embeddings", True),
        token_types=keys.family_size("type_vocab_size", default=2),
        causal=False,
        block="post",
        softmax_fp32=False,
        embedding_dropout=dropout,
        attention_dropout=keys.number("attention_probs_dropout_prob", 0.1),
        residual_dropout=dropout,
    )


@family("gpt_neox")
def _gpt_neox(keys: Keys) -> Architecture:
    dropout = keys.number("hidden_dropout", 0)
    model = _classic_with_usual_keys(
        keys,
        context=keys.size("max_position_embeddings", default=2048),
        tied=keys.flag("tie_word_embeddings", False),
        block="parallel" if keys.flag("use_parallel_residual", True) else "pre",
        fused_qkv=True,
        embedding_dropout=dropout,
        attention_dropout=keys.number("attention_dropout", 0),
        residual_dropout=dropout,
    )
    rotary_dim = _rotary_share(keys, model, "rotary_pct", 0.25)
    return replace(_biased(model, keys, default=True), rotary_dim=rotary_dim, rotation="joined")
