"""Qwen 2 and 3."""

from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.families.base import (
    biased,
    decoder,
    experts,
    family,
    routed,
    windowed,
)
from liverange.frontends.transformer.keys import Keys


def _windows(model: Architecture, keys: Keys, first: int) -> Architecture:
    window = keys.optional_size("sliding_window", absent=4096, least=0)
    is_used = keys.flag("use_sliding_window", False)
    return windowed(model, keys, window if is_used else None, lambda layer: layer >= first)


@family("qwen2")
def _qwen2(keys: Keys) -> Architecture:
    model = decoder(keys, 32768, num_key_value_heads=32).with_mixers(qkv_bias=True)
    return _windows(model, keys, keys.size("max_window_layers", default=28, least=0))


@family("qwen3")
def _qwen3(keys: Keys) -> Architecture:
    model = biased(decoder(keys, 32768, num_key_value_heads=32, head_dim=128), keys)
    first = keys.size("max_window_layers", default=28, least=0)
    return _windows(model, keys, first).with_mixers(qk_norm=True)


@family("qwen3_moe")
def _qwen3_moe(keys: Keys) -> Architecture:
    model = _windows(biased(decoder(keys, 32768, num_key_value_heads=4), keys), keys, 0)
    step = keys.size("decoder_sparse_step", default=1)
    dense = set(map(str, keys.items("mlp_only_layers") or ()))
    count = keys.family_size("num_experts", "num_local_experts", default=128)
    width = keys.family_size("moe_intermediate_size", default=768)
    block = experts(model, keys, count, 8, width, router="softmax_narrow")
    model = routed(model, block, lambda layer: (layer + 1) % step == 0 and str(layer) not in dense)
    return model.with_mixers(qk_norm=True)
