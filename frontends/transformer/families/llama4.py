"""Llama 4's text model."""

from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.blocks.attention import ChunkedAttention
from liverange.frontends.transformer.blocks.experts import InputWeightedExperts
from liverange.frontends.transformer.blocks.feed_forward import Dense
from liverange.frontends.transformer.families.base import (
    attention_as,
    biased,
    decoder,
    experts,
    family,
    listed_layers,
    routed,
    without_rotary,
)
from liverange.frontends.transformer.keys import Keys


@family("llama4_text", "llama4")
def _llama4(keys: Keys) -> Architecture:
    model = _chunked(biased(decoder(keys, 131072, num_key_value_heads=8, head_dim=128), keys), keys)
    count = keys.family_size("num_local_experts", "num_experts", default=16)
    shared = model.blocks_of(Dense)[0]
    block = experts(model, keys, count, 1, kind=InputWeightedExperts, shared=shared)
    model = model.with_feed_forwards(width=keys.family_size("intermediate_size_mlp", default=16384))
    listed, step = keys.items("moe_layers"), keys.size("interleave_moe_layer_step", default=1)
    if listed is None:
        return routed(model, block, lambda layer: (layer + 1) % step == 0)
    return routed(model, block, lambda layer: str(layer) in map(str, listed))


def _chunked(model: Architecture, keys: Keys) -> Architecture:
    """Layers with rotary embeddings have chunked attention, and the others full attention."""
    count, is_normed = len(model.layers), keys.flag("use_qk_norm", True)
    plain, chunk = (
        without_rotary(keys, count),
        keys.optional_size("attention_chunk_size", absent=8192),
    )
    chunked = listed_layers(keys, count, "chunked_attention", lambda i: i not in plain)
    model = attention_as(model, ChunkedAttention, softmax_fp32=False, weightless_qk_norm=is_normed)
    model = model.with_mixers(plain.__contains__, rotary=None, weightless_qk_norm=False)
    return model.with_mixers(chunked.__contains__, window=chunk)
