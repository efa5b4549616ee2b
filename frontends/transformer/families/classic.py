"""LayerNorm, biases and an ungated feed-forward block: GPT-2, BERT and GPT-NeoX."""

from typing import Any

from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.blocks.attention import Attention
from liverange.frontends.transformer.blocks.base import Layer
from liverange.frontends.transformer.blocks.feed_forward import Dense
from liverange.frontends.transformer.families.base import (
    activation,
    biased,
    even_heads,
    family,
    layer_count,
    partly_rotary,
)
from liverange.frontends.transformer.keys import Keys
from liverange.support.errors import UsageError


def _classic(
    keys: Keys, hidden: int, heads: int, count: int, ffn: int, kind: str, **rest: Any
) -> Architecture:
    if keys.flag("add_cross_attention", False):
        raise UsageError(f"{keys.source} has cross-attention. Export the model to ONNX to plan it.")
    width = even_heads(keys, hidden, heads)
    mixer = Attention(heads=heads, kv_heads=heads, head_dim=width, qkv_bias=True, output_bias=True)
    return Architecture(
        family=str(keys.raw("model_type")),
        layers=(Layer(mixer, Dense(ffn, kind, gated=False, bias=True)),) * count,
        hidden=hidden,
        vocab=keys.size("vocab_size"),
        norm="layer",
        head_activation=kind,
        **rest,
    )


@family("gpt2")
def _gpt2(keys: Keys) -> Architecture:
    hidden = keys.size("n_embd", "hidden_size")
    model = _classic(
        keys,
        hidden,
        keys.size("n_head", "num_attention_heads"),
        layer_count(keys, "n_layer"),
        keys.size("n_inner", default=4 * hidden),
        activation(keys, "activation_function", "gelu_new"),
        context=keys.family_size("n_positions", "max_position_embeddings", default=1024),
        tied=keys.flag("tie_word_embeddings", True),
        learns_positions=True,
        embedding_dropout=keys.fraction("embd_pdrop", 0.1),
    )
    heads = model.blocks_of(Attention)[0].heads
    kv_heads = keys.size("num_key_value_heads", default=heads)  # For Megatron's models.
    if heads % kv_heads:
        raise UsageError(f"in {keys.source}, {kv_heads} KV heads do not divide {heads} heads.")
    dropout = keys.fraction("attn_pdrop", 0.1)
    model = model.with_mixers(
        fused_qkv=True, kv_heads=kv_heads, softmax_fp32=False, dropout=dropout
    )
    return model.with_layers(dropout=keys.fraction("resid_pdrop", 0.1))


def _with_usual_keys(keys: Keys, **rest: Any) -> Architecture:
    return _classic(
        keys,
        keys.size("hidden_size"),
        keys.size("num_attention_heads"),
        layer_count(keys),
        keys.size("intermediate_size"),
        activation(keys, "hidden_act", "gelu"),
        **rest,
    )


@family("bert")
def _bert(keys: Keys) -> Architecture:
    dropout = keys.fraction("hidden_dropout_prob", 0.1)
    model = _with_usual_keys(
        keys,
        context=keys.family_size("max_position_embeddings", default=512),
        tied=keys.flag("tie_word_embeddings", True),
        token_types=keys.family_size("type_vocab_size", default=2),
        causal=False,
        learns_positions=True,
        embedding_dropout=dropout,
    )
    in_scores = keys.fraction("attention_probs_dropout_prob", 0.1)
    model = model.with_mixers(softmax_fp32=False, dropout=in_scores)
    return model.with_layers(norms="post", dropout=dropout)


@family("gpt_neox")
def _gpt_neox(keys: Keys) -> Architecture:
    dropout = keys.fraction("hidden_dropout", 0)
    model = _with_usual_keys(
        keys,
        context=keys.size("max_position_embeddings", default=2048),
        tied=keys.flag("tie_word_embeddings", False),
        embedding_dropout=dropout,
    )
    model = partly_rotary(biased(model, keys, default=True), keys, 0.25, "rotary_pct")
    model = model.with_mixers(fused_qkv=True, dropout=keys.fraction("attention_dropout", 0))
    norms = "parallel" if keys.flag("use_parallel_residual", True) else "pre"
    return model.with_layers(norms=norms, dropout=dropout)
