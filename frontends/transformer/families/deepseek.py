"""DeepSeek-V3."""

from dataclasses import replace
from typing import Any

from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.blocks.attention import Attention
from liverange.frontends.transformer.blocks.feed_forward import Dense
from liverange.frontends.transformer.blocks.latent import LatentAttention
from liverange.frontends.transformer.families.base import (
    biased,
    decoder,
    experts,
    family,
    routed,
)
from liverange.frontends.transformer.keys import Keys
from liverange.frontends.transformer.stacks.base import Rotary


@family("deepseek_v3")
def _deepseek_v3(keys: Keys) -> Architecture:
    rotary = keys.family_size("qk_rope_head_dim", default=64)
    model = biased(decoder(keys, 4096, head_dim=rotary), keys)
    keys.defaulted.pop("head_dim", None)
    model = model.with_layers(mixer=_latent(keys, model.blocks_of(Attention)[0], rotary))
    width = keys.family_size("moe_intermediate_size", default=2048)
    dense = keys.family_size("first_k_dense_replace", default=3, least=0)
    count = keys.family_size("n_routed_experts", "num_local_experts", default=256)
    sharing = keys.family_size("n_shared_experts", default=1, least=0)
    shared = replace(model.blocks_of(Dense)[0], width=width * sharing) if sharing else None
    block = experts(model, keys, count, 8, width, router="sigmoid", shared=shared)
    predicts = keys.optional_size("num_nextn_predict_layers", least=0)
    return replace(
        routed(model, block, lambda layer: layer >= dense),
        notes=("the multi-token-prediction module is left out.",) if predicts else (),
    )


def _latent(keys: Keys, usual: Attention, rotary: int) -> LatentAttention:
    plain = keys.family_size("qk_nope_head_dim", default=128)
    own: dict[str, Any] = {
        "kv_heads": usual.heads,
        "head_dim": plain + rotary,
        "rotary": Rotary(rotary, "paired"),
    }
    return LatentAttention(
        **vars(usual) | own,
        query_rank=keys.optional_size("q_lora_rank", absent=1536),
        kv_rank=keys.family_size("kv_lora_rank", default=512),
        plain_dim=plain,
        value_dim=keys.family_size("v_head_dim", default=128),
    )
