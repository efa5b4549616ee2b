"""Qwen 2, 3 and 3.5, Qwen3-Next, and the text models of Qwen2.5-VL and Qwen3-VL."""

from dataclasses import replace
from typing import Any

from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.blocks.attention import Attention, GatedAttention
from liverange.frontends.transformer.blocks.delta import DeltaNet
from liverange.frontends.transformer.blocks.feed_forward import Dense
from liverange.frontends.transformer.families.base import (
    attention_as,
    biased,
    decoder,
    even_heads,
    experts,
    family,
    listed_layers,
    partly_rotary,
    routed,
    state_dtype,
    windowed,
)
from liverange.frontends.transformer.keys import Keys
from liverange.frontends.transformer.stacks.base import Rotary
from liverange.support.errors import UsageError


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
    return _sparse(model.with_mixers(qk_norm=True), keys, count=128, per_token=8, width=768)


def _sparse(
    model: Architecture,
    keys: Keys,
    count: int,
    per_token: int,
    width: int,
    has_dense: bool = True,
    **rest: Any,
) -> Architecture:
    """The three numbers are the family's defaults."""
    keys.passes_over("use_qk_norm")  # They always have them.
    step = keys.size("decoder_sparse_step", default=1) if has_dense else 1
    dense = set(map(str, keys.items("mlp_only_layers") or ())) if has_dense else set()
    count = keys.family_size("num_experts", "num_local_experts", default=count)
    width = keys.family_size("moe_intermediate_size", default=width)
    block = experts(model, keys, count, per_token, width, router="softmax_narrow", **rest)
    return routed(model, block, lambda layer: (layer + 1) % step == 0 and str(layer) not in dense)


def _with_mrope(model: Architecture) -> Architecture:
    """vLLM's table for multimodal positions has four rows for each token of the context."""
    rotary = model.blocks_of(Attention)[0].rotary
    return model.with_mixers(rotary=rotary and replace(rotary, stretch=4))


@family("qwen2_5_omni_text", "qwen2_5_omni_thinker")
def _qwen2_5_omni(keys: Keys) -> Architecture:
    model = _with_mrope(decoder(keys, 32768, num_key_value_heads=4).with_mixers(qkv_bias=True))
    return _windows(model, keys, keys.size("max_window_layers", default=28, least=0))


@family("qwen2_5_vl_text", "qwen2_5_vl")
def _qwen2_5_vl(keys: Keys) -> Architecture:
    model = decoder(keys, 32768, num_key_value_heads=8)
    width = even_heads(keys, model.hidden, model.blocks_of(Attention)[0].heads)  # Not `head_dim`.
    model = model.with_mixers(qkv_bias=True, head_dim=width, rotary=Rotary(width, stretch=4))
    return _windows(model, keys, keys.size("max_window_layers", default=80, least=0))


@family("qwen3_vl_text", "qwen3_vl")
def _qwen3_vl(keys: Keys) -> Architecture:
    model = biased(decoder(keys, 128000, num_key_value_heads=32, head_dim=128), keys)
    return _with_mrope(model).with_mixers(qk_norm=True)


@family("qwen3_vl_moe_text", "qwen3_vl_moe")
def _qwen3_vl_moe(keys: Keys) -> Architecture:
    model = _with_mrope(biased(decoder(keys, 128000, num_key_value_heads=16), keys))
    return _sparse(model.with_mixers(qk_norm=True), keys, count=60, per_token=4, width=1408)


def _hybrid(keys: Keys, kv_heads: int, fused: bool, **defaults: int) -> Architecture:
    """Linear attention in three layers of four, and gated attention in the fourth."""
    model = decoder(keys, 32768, num_key_value_heads=kv_heads, head_dim=256, **defaults)
    model = partly_rotary(biased(model, keys), keys, 0.25)
    model = replace(attention_as(model, GatedAttention, qk_norm=True), norm="rms_offset")
    block = DeltaNet(
        key_heads=keys.family_size("linear_num_key_heads", default=16),
        heads=keys.family_size("linear_num_value_heads", default=32),
        key_dim=keys.family_size("linear_key_head_dim", default=128),
        value_dim=keys.family_size("linear_value_head_dim", default=128),
        conv_width=keys.family_size("linear_conv_kernel_dim", default=4),
        fused_projections=fused,
        state_dtype=state_dtype(keys, "mamba_ssm_dtype"),
    )
    model = model if fused else _with_mrope(model)
    if block.heads % block.key_heads:
        raise UsageError(
            f"in {keys.source}, {block.key_heads} key heads of linear attention do not divide "
            f"its {block.heads} value heads."
        )
    period = keys.size("full_attention_interval", default=4)
    count = len(model.layers)
    linear = listed_layers(keys, count, "linear_attention", lambda i: (i + 1) % period != 0)
    return model.with_layers(linear.__contains__, mixer=block)


def _with_shared_expert(
    model: Architecture, keys: Keys, count: int, per_token: int, has_dense: bool = True
) -> Architecture:
    width = keys.family_size("shared_expert_intermediate_size", default=512)
    shared = replace(model.blocks_of(Dense)[0], width=width)
    return _sparse(model, keys, count, per_token, 512, has_dense, shared=shared, gates_shared=True)


@family("qwen3_next")
def _qwen3_next(keys: Keys) -> Architecture:
    return _with_shared_expert(_hybrid(keys, 2, fused=True), keys, count=512, per_token=10)


@family("qwen3_5_text", "qwen3_5")
def _qwen3_5(keys: Keys) -> Architecture:
    return _hybrid(keys, 4, fused=False)


@family("qwen3_5_moe_text", "qwen3_5_moe")
def _qwen3_5_moe(keys: Keys) -> Architecture:
    model = _hybrid(keys, 2, fused=False, intermediate_size=1)  # It has no dense layer.
    keys.defaulted.pop("intermediate_size", None)
    return _with_shared_expert(model, keys, count=256, per_token=8, has_dense=False)
