"""Llama, and those that differ from it in little: Mistral, Mixtral, Phi-3, Granite and SmolLM3."""

from dataclasses import replace

from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.families.base import (
    biased,
    decoder,
    experts,
    family,
    partly_rotary,
    routed,
    windowed,
    without_rotary,
)
from liverange.frontends.transformer.keys import Keys


@family("llama")
def _llama(keys: Keys) -> Architecture:
    return biased(decoder(keys, 2048), keys).with_feed_forwards(bias=keys.flag("mlp_bias", False))


@family("granite")
def _granite(keys: Keys) -> Architecture:
    """Granite's other multipliers make only short-lived copies."""
    return replace(_llama(keys), scales_embeddings=True)


@family("granitemoe")
def _granite_moe(keys: Keys) -> Architecture:
    model = replace(biased(decoder(keys, 2048), keys), scales_embeddings=True)
    count = keys.family_size("num_local_experts", default=8)
    return routed(model, experts(model, keys, count, 2, router="top_then_softmax"))


@family("smollm3")
def _smollm3(keys: Keys) -> Architecture:
    model = biased(decoder(keys, 32768, num_key_value_heads=4, tied=True), keys)
    plain, window = without_rotary(keys, len(model.layers)), keys.optional_size("sliding_window")
    slides = keys.flag("use_sliding_window", False)
    model = windowed(model, keys, window if slides else None, plain.__contains__)
    model = model.with_mixers(plain.__contains__, rotary=None)
    return model.with_feed_forwards(bias=keys.flag("mlp_bias", False))


@family("mistral")
def _mistral(keys: Keys) -> Architecture:
    return mistral(keys, window=4096)


@family("ministral3", "mistral3")
def _ministral3(keys: Keys) -> Architecture:
    return mistral(keys, window=None, context=262144, head_dim=128)


def mistral(keys: Keys, window: int | None, context: int = 131072, **defaults: int) -> Architecture:
    model = decoder(keys, context, num_key_value_heads=8, **defaults)
    window = keys.optional_size("sliding_window", absent=window)
    return windowed(model, keys, window, lambda _: True)


@family("mixtral")
def _mixtral(keys: Keys) -> Architecture:
    model = mistral(keys, window=None)
    count = keys.family_size("num_local_experts", "num_experts", default=8)
    return routed(model, experts(model, keys, count, 2))


@family("phi3")
def _phi3(keys: Keys) -> Architecture:
    model = windowed(
        decoder(keys, 4096), keys, keys.optional_size("sliding_window"), lambda _: True
    )
    model = partly_rotary(model, keys, 1.0).with_mixers(fused_qkv=True)
    dropout = keys.fraction("resid_pdrop", 0)
    return model.with_feed_forwards(fused_gate=True).with_layers(dropout=dropout)
