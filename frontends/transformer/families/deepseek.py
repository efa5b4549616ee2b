"""DeepSeek V2, V3 and V3.2, and those that took their blocks: Kimi K2, GLM-4.5 and GLM-5."""

from dataclasses import dataclass, replace

from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.blocks.experts import Router
from liverange.frontends.transformer.blocks.feed_forward import Dense
from liverange.frontends.transformer.blocks.latent import LatentAttention
from liverange.frontends.transformer.blocks.sparse import SparseAttention
from liverange.frontends.transformer.families.base import (
    attention_as,
    biased,
    decoder,
    experts,
    family,
    partly_rotary,
    routed,
)
from liverange.frontends.transformer.keys import Keys
from liverange.frontends.transformer.stacks.base import Rotary


@dataclass(frozen=True)
class _Routing:
    """A family's defaults. The first `dense` layers have no experts."""

    count: int = 256
    per_token: int = 8
    width: int = 2048
    shared: int = 1
    dense: int = 3
    router: Router = "sigmoid"


@family("deepseek_v2")
def _deepseek_v2(keys: Keys) -> Architecture:
    model = _latent(keys, 2048).with_feed_forwards(bias=keys.flag("mlp_bias", False))
    return _routed(model, keys, _Routing(64, 6, 1407, 2, 0, "softmax_wide"))


@family("deepseek_v3", "kimi_k2", "kimi_k25")
def _deepseek_v3(keys: Keys) -> Architecture:
    return _routed(_latent(keys, 4096), keys, _Routing())


@family("deepseek_v32")
def _deepseek_v32(keys: Keys) -> Architecture:
    return _routed(_indexed(_latent(keys, 163840), keys, heads=64), keys, _Routing())


@family("glm4_moe")
def _glm4_moe(keys: Keys) -> Architecture:
    model = partly_rotary(decoder(keys, 131072, num_key_value_heads=8), keys, 0.5)
    bias, is_normed = keys.flag("attention_bias", False), keys.flag("use_qk_norm", False)
    model = model.with_mixers(qkv_bias=bias, qk_norm=is_normed)
    return _routed(model, keys, _Routing(count=128, width=1408, dense=1))


@family("glm_moe_dsa")
def _glm5(keys: Keys) -> Architecture:
    model = _indexed(_latent(keys, 202752, query_rank=2048, plain=192, value=256), keys, heads=32)
    owners = _index_owners(keys, len(model.layers))
    return _routed(model.with_mixers(lambda i: not owners[i], owns_index=False), keys, _Routing())


def _latent(
    keys: Keys, context: int, query_rank: int = 1536, plain: int = 128, value: int = 128
) -> Architecture:
    rotary = keys.family_size("qk_rope_head_dim", default=64)
    plain = keys.family_size("qk_nope_head_dim", default=plain)
    model = biased(decoder(keys, context, head_dim=rotary), keys)
    keys.defaulted.pop("head_dim", None)
    keys.passes_over("qk_head_dim")
    return attention_as(
        model,
        LatentAttention,
        kv_heads=keys.size("num_attention_heads"),
        head_dim=plain + rotary,
        rotary=Rotary(rotary, "paired"),
        query_rank=keys.optional_size("q_lora_rank", absent=query_rank),
        kv_rank=keys.family_size("kv_lora_rank", default=512),
        plain_dim=plain,
        value_dim=keys.family_size("v_head_dim", default=value),
    )


def _indexed(model: Architecture, keys: Keys, heads: int) -> Architecture:
    keys.passes_over("layer_types")  # All are alike.
    return attention_as(
        model,
        SparseAttention,
        index_heads=keys.family_size("index_n_heads", default=heads),
        index_dim=keys.family_size("index_head_dim", default=128),
        picks=keys.family_size("index_topk", default=2048),
    )


def _index_owners(keys: Keys, count: int) -> list[bool]:
    """For each layer, whether it has an index of its own."""
    kinds, pattern = (
        keys.kinds("indexer_types", count, "full", "shared"),
        keys.raw("index_topk_pattern"),
    )
    period = keys.size("index_topk_freq", default=1, least=0) or 1
    first = keys.size("index_skip_topk_offset", default=2, least=0) - 1
    if (
        not kinds
        and pattern is not None
        and not (isinstance(pattern, str | list) and len(pattern) >= count)
    ):
        raise keys.wrong("index_topk_pattern", pattern, f"F or S for each of {count:,} layers")
    if listed := kinds or pattern:
        return [kind in ("full", "F") for kind in listed]
    return [max(layer - first, 0) % period == 0 for layer in range(count)]


def _routed(model: Architecture, keys: Keys, usual: _Routing) -> Architecture:
    width = keys.family_size("moe_intermediate_size", default=usual.width)
    count = keys.family_size(
        "n_routed_experts", "num_local_experts", "num_experts", default=usual.count
    )
    if keys.values.get("moe_layer_freq") == 1:  # transformers knows no other.
        keys.passes_over("moe_layer_freq")
    sharing = keys.family_size("n_shared_experts", default=usual.shared, least=0)
    shared = replace(model.blocks_of(Dense)[0], width=width * sharing) if sharing else None
    block = experts(model, keys, count, usual.per_token, width, router=usual.router, shared=shared)
    if kinds := keys.kinds("mlp_layer_types", len(model.layers), "dense", "sparse"):
        keys.passes_over("first_k_dense_replace")
        return routed(model, block, lambda layer: kinds[layer] == "sparse")
    dense = keys.family_size("first_k_dense_replace", default=usual.dense, least=0)
    return routed(model, block, lambda layer: layer >= dense)
