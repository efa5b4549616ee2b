"""Llama, and those that differ from it in little: Mistral, Mixtral and Phi-3."""

from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.families.base import (
    biased,
    decoder,
    experts,
    family,
    partly_rotary,
    routed,
    windowed,
)
from liverange.frontends.transformer.keys import Keys


@family("llama")
def _llama(keys: Keys) -> Architecture:
    return biased(decoder(keys, 2048), keys).with_feed_forwards(bias=keys.flag("mlp_bias", False))


@family("mistral")
def _mistral(keys: Keys) -> Architecture:
    return mistral(keys, window=4096)


def mistral(keys: Keys, window: int | None) -> Architecture:
    model = decoder(keys, 131072, num_key_value_heads=8)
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
    model = partly_rotary(model, keys, "partial_rotary_factor", 1.0).with_mixers(fused_qkv=True)
    dropout = keys.fraction("resid_pdrop", 0)
    return model.with_feed_forwards(fused_gate=True).with_layers(dropout=dropout)
