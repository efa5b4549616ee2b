"""Nemotron-H, whose layers are one block each: Mamba-2, attention, a dense block or experts."""

from dataclasses import replace

from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.blocks.base import Block, Layer
from liverange.frontends.transformer.blocks.experts import Experts
from liverange.frontends.transformer.blocks.feed_forward import Dense
from liverange.frontends.transformer.blocks.mamba import Mamba2
from liverange.frontends.transformer.families.base import (
    decoder,
    experts,
    family,
    state_dtype,
    within_limit,
)
from liverange.frontends.transformer.keys import Keys
from liverange.support.errors import UsageError

_LETTERS = {
    **{"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*"},
    **{"mlp": "-", "moe": "E"},
}


@family("nemotron_h")
def _nemotron_h(keys: Keys) -> Architecture:
    pattern = _pattern(keys)
    width = keys.size("attention_head_dim", default=128)
    own = {"num_key_value_heads": 8, "head_dim": width, "activation": ("mlp_hidden_act", "relu2")}
    model = decoder(keys, 4096, layers=1, **own).with_mixers(rotary=None)
    if "attention_head_dim" in keys.values:
        keys.defaulted.pop("head_dim", None)
    model = model.with_feed_forwards(gated=False, bias=keys.flag("mlp_bias", False))
    keys.passes_over(
        "expand", "mamba_expand", "mamba_proj_bias", "mamba_hidden_act", "n_shared_experts"
    )
    blocks: dict[str, Block] = dict(zip("*-", model.blocks))
    blocks |= {"M": _mamba(keys)} if "M" in pattern else {}
    routed = _experts(model, keys) if "E" in pattern or keys.raw("n_routed_experts") else None
    layers = {
        letter: Layer(block, None) for letter, block in (*blocks.items(), ("E", routed)) if block
    }
    return replace(
        model,
        layers=tuple(layers[letter] for letter in pattern),
        norm="rms_fp32",
        tied=False,  # Its code never ties them, whatever the config says.
        expert_count=routed.count if routed and "E" in pattern else 0,
    )


def _pattern(keys: Keys) -> str:
    """A letter for each layer. Only `--set num_hidden_layers` cuts it short."""
    names = ("layers_block_type", "layer_types", "hybrid_override_pattern")
    given = keys.overrides.get(names[2]) or keys.raw(*names[:2]) or keys.raw(names[2])
    keys.asked.update(names)
    letters = (
        [_LETTERS.get(str(kind), str(kind)) for kind in given]
        if isinstance(given, str | list)
        else []
    )
    if not letters or not {*letters} <= {*"M*-E"}:
        raise keys.wrong(names[2], given, "M, *, - or E for each layer")
    count = keys.size("num_hidden_layers", default=len(letters))
    if "num_hidden_layers" not in keys.overrides:
        count = len(letters)
    if count > len(letters):
        raise keys.wrong(names[2], given, f"M, *, - or E for each of {count:,} layers")
    return "".join(letters[: within_limit(keys, count)])


def _mamba(keys: Keys) -> Mamba2:
    block = Mamba2(
        heads=keys.family_size("mamba_num_heads", default=128),
        head_dim=keys.family_size("mamba_head_dim", default=64),
        groups=keys.family_size("n_groups", "mamba_n_groups", "mamba_num_groups", default=8),
        state_dim=keys.family_size("ssm_state_size", "mamba_state_dim", default=128),
        conv_width=keys.family_size("conv_kernel", "mamba_d_conv", default=4),
        chunk=keys.size("chunk_size", "mamba_chunk_size", default=128),
        bias=keys.flag("use_bias", False),
        conv_bias=keys.flag("mamba_conv_bias", keys.flag("use_conv_bias", True)),
        state_dtype=state_dtype(keys, "mamba_ssm_cache_dtype", "float32"),
    )
    if block.heads % block.groups:
        raise UsageError(
            f"in {keys.source}, {block.groups} groups do not divide {block.heads} Mamba heads."
        )
    return block


def _experts(model: Architecture, keys: Keys) -> Experts:
    count = keys.family_size("n_routed_experts", "num_local_experts", default=8)
    width = keys.family_size("moe_intermediate_size", default=7688)
    common = keys.family_size("moe_shared_expert_intermediate_size", default=7688)
    shared, latent = (
        replace(model.blocks_of(Dense)[0], width=common),
        keys.optional_size("moe_latent_size"),
    )
    block = experts(model, keys, count, 2, width, router="sigmoid", shared=shared)
    return replace(block, gated=False, latent=latent, latent_bias=shared.bias)
