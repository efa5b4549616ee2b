"""Gemma 2, 3 and 4."""

from dataclasses import replace
from typing import Any

from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.blocks.attention import Attention
from liverange.frontends.transformer.blocks.feed_forward import Dense
from liverange.frontends.transformer.blocks.gemma4 import (
    Gemma4Layer,
    LayerInputs,
    NormedExperts,
    SharingAttention,
)
from liverange.frontends.transformer.families.base import (
    attention_as,
    biased,
    decoder,
    experts,
    family,
    own_local_tables,
    windowed,
)
from liverange.frontends.transformer.keys import Keys
from liverange.frontends.transformer.stacks.base import Rotary
from liverange.support.errors import UsageError


def _gemma(keys: Keys, context: int, vocab: int, period: int, window: int = 4096) -> Architecture:
    model = decoder(
        keys,
        context,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        vocab_size=vocab,
        tied=True,
        activation=("hidden_activation", "gelu_pytorch_tanh"),
    )
    span = keys.optional_size("sliding_window", absent=window)
    model = windowed(biased(model, keys), keys, span, lambda layer: (layer + 1) % period != 0)
    return replace(model.with_layers(norms="sandwich"), norm="rms_offset", scales_embeddings=True)


@family("gemma2")
def _gemma2(keys: Keys) -> Architecture:
    model = _gemma(keys, 8192, 256000, period=2)
    model = model.with_mixers(caps_scores=bool(keys.number("attn_logit_softcapping", 50)))
    return replace(model, caps_logits=bool(keys.number("final_logit_softcapping", 30)))


@family("gemma3_text", "gemma3")
def _gemma3(keys: Keys) -> Architecture:
    model = _gemma(keys, 131072, 262208, keys.size("sliding_window_pattern", default=6))
    rotary = Rotary(model.blocks_of(Attention)[0].head_dim, stretch=_linear_scaling(keys))
    model = own_local_tables(model.with_mixers(qk_norm=True, rotary=rotary))
    return replace(model, caps_logits=bool(keys.number("final_logit_softcapping", 0)))


def _linear_scaling(keys: Keys) -> int:
    """Of the full layers' positions."""
    given = keys.raw("rope_scaling") or keys.raw("rope_parameters")
    scaling = given.get("full_attention", given) if isinstance(given, dict) else None
    if not isinstance(scaling, dict) or scaling.get("rope_type") != "linear":
        return 1
    return Keys(scaling, {}, keys.source).size("factor", default=1)


@family("gemma4_text", "gemma4")
def _gemma4(keys: Keys) -> Architecture:
    model = _gemma(keys, 131072, 262144, period=6, window=512)
    last = len(model.layers) - 1
    model = model.with_mixers(lambda i: i == last, window=None)  # It is always full.
    model = _sharing(
        _wide_full_layers(attention_as(model, SharingAttention, qk_norm=True), keys), keys
    )
    if keys.raw("use_bidirectional_attention") == "all":
        raise UsageError(f"{keys.source} is an encoder. Export the model to ONNX to plan it.")
    routed, inputs = _experts(model, keys), _layer_inputs(model, keys)
    layers = (
        Gemma4Layer(**vars(layer), experts=routed, inputs=inputs, index=index if inputs else 0)
        for index, layer in enumerate(model.layers)
    )
    return replace(
        model,
        layers=tuple(layers),
        caps_logits=bool(keys.number("final_logit_softcapping", 0)),
        expert_count=routed.count if routed else 0,
    )


def _wide_full_layers(model: Architecture, keys: Keys) -> Architecture:
    """Their heads are wider, and may be fewer. A config that transformers saved lists them."""
    usual, as_one = model.blocks_of(Attention)[0], keys.flag("attention_k_eq_v", False)
    width = keys.size("global_head_dim", default=512)
    heads = keys.optional_size("num_global_key_value_heads")
    full = {"head_dim": width, "num_key_value_heads": heads if as_one else None}
    listed = keys.raw("per_layer_config")
    if listed is not None and not (
        isinstance(listed, dict) and all(isinstance(own, dict) for own in listed.values())
    ):
        raise keys.wrong(
            "per_layer_config", listed, "an object of keys for each layer that it names"
        )
    by_layer = {str(name).lstrip("0") or "0": own for name, own in (listed or {}).items()}
    layers = []
    for index, (layer, window) in enumerate(zip(model.layers, model.windows)):
        given = by_layer.get(str(index), {}) if listed is not None else {} if window else full
        own = Keys(given, {}, f"layer {index} of {keys.source}")
        width = own.size("head_dim", default=usual.head_dim)
        heads = own.size("num_key_value_heads", default=usual.kv_heads)
        if usual.heads % heads or given.keys() - own.asked:
            raise own.wrong(
                "per_layer_config", given, "head_dim and KV heads that divide the heads"
            )
        changes: dict[str, Any] = {
            "head_dim": width,
            "kv_heads": heads,
            "keys_are_values": as_one and not window,
        }
        changes["rotary"] = Rotary(width, table="local" if window else None)
        layers.append(replace(layer, mixer=SharingAttention(**vars(layer.mixer) | changes)))
    return replace(model, layers=tuple(layers))


def _sharing(model: Architecture, keys: Keys) -> Architecture:
    """The last layers read the keys and values of the last before them that has their window."""
    windows, count = model.windows, keys.size("num_kv_shared_layers", default=0, least=0)
    first, is_wide = max(len(windows) - count, 0), keys.flag("use_double_wide_mlp", False)
    writers = {window: index for index, window in enumerate(windows[:first])}
    if not writers.keys() >= {*windows}:
        raise keys.wrong(
            "num_kv_shared_layers", count, "less, to leave a layer of each kind its own"
        )
    model = model.with_mixers(lambda i: i in writers.values(), sharing="writes")
    model = model.with_mixers(lambda i: i >= first, sharing="reads")
    dense = model.blocks_of(Dense)[0]
    wide = replace(dense, width=dense.width * (1 + is_wide))
    return model.with_layers(lambda i: i >= first, feed_forward=wide)


def _experts(model: Architecture, keys: Keys) -> NormedExperts | None:
    if not keys.flag("enable_moe_block", False):
        keys.passes_over(
            "num_experts", "top_k_experts", "moe_intermediate_size", "expert_intermediate_size"
        )
        return None
    width = keys.size("moe_intermediate_size", "expert_intermediate_size")
    return NormedExperts(**vars(experts(model, keys, keys.size("num_experts"), 8, width)))


def _layer_inputs(model: Architecture, keys: Keys) -> LayerInputs | None:
    width = keys.family_size("hidden_size_per_layer_input", default=256, least=0)
    vocab = keys.size("vocab_size_per_layer_input", default=262144, least=0)
    kind = model.blocks_of(Dense)[0].activation
    return LayerInputs(vocab, width, len(model.layers), kind) if width else None
