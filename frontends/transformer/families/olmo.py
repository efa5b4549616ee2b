"""Those that normalise all heads of a query or a key at once: OLMo 2 and 3, and MiniMax-M2."""

from dataclasses import replace

from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.blocks.attention import Attention, WideNormAttention
from liverange.frontends.transformer.families.base import (
    attention_as,
    biased,
    decoder,
    experts,
    family,
    own_local_tables,
    partly_rotary,
    routed,
    windowed,
)
from liverange.frontends.transformer.keys import Keys


@family("olmo2")
def _olmo2(keys: Keys) -> Architecture:
    model = attention_as(biased(decoder(keys, 2048), keys), WideNormAttention)
    return replace(model.with_layers(norms="after"), norm="rms_fp32")


@family("olmo3")
def _olmo3(keys: Keys) -> Architecture:
    window = keys.optional_size("sliding_window", absent=4096)
    return own_local_tables(windowed(_olmo2(keys), keys, window, lambda i: (i + 1) % 4 != 0))


@family("minimax_m2")
def _minimax_m2(keys: Keys) -> Architecture:
    model = attention_as(
        decoder(keys, 196608, num_key_value_heads=8, head_dim=128), WideNormAttention
    )
    width = model.blocks_of(Attention)[0].head_dim
    model = partly_rotary(model, keys, min(keys.size("rotary_dim", default=width) / width, 1))
    keys.passes_over("use_qk_norm")  # It always has them.
    count = keys.family_size("num_local_experts", "num_experts", default=256)
    return routed(model, experts(model, keys, count, 8, router="sigmoid_narrow"))
