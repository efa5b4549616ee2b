"""gpt-oss."""

from dataclasses import replace

from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.blocks.attention import Attention
from liverange.frontends.transformer.families.base import (
    biased,
    decoder,
    experts,
    family,
    routed,
    windowed,
)
from liverange.frontends.transformer.keys import Keys
from liverange.frontends.transformer.stacks.base import Rotary


@family("gpt_oss")
def _gpt_oss(keys: Keys) -> Architecture:
    model = biased(decoder(keys, 131072, num_key_value_heads=8, head_dim=64), keys, default=True)
    window = keys.optional_size("sliding_window", absent=128)
    model = windowed(model, keys, window, lambda layer: layer % 2 == 0)
    rotary = Rotary(model.blocks_of(Attention)[0].head_dim, "paired", repeats_angles=False)
    model = model.with_mixers(rotary=rotary, sinks=True, softmax_fp32=False)
    keys.passes_over("experts_per_token")  # It repeats num_experts_per_tok.
    count = keys.family_size("num_local_experts", "num_experts", default=128)
    block = experts(model, keys, count, 4, router="top_then_softmax", bias=True)
    model = routed(model, replace(block, activation="clamped_swiglu"))
    return replace(model, norm="rms_fp32")
