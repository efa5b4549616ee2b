"""Transformers small enough to run in numpy, with random weights."""

import zlib
from dataclasses import replace

import numpy as np

from liverange.commands.train.models import Transformer
from liverange.frameworks.training_setup import TrainingSetup
from liverange.frontends.transformer.blocks.delta import DeltaNet
from liverange.frontends.transformer.config import read_architecture

SIZES = {"batch": 2, "seq": 4}
_USUAL = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 12,
    "vocab_size": 256,
    "max_position_embeddings": 8,
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 4}
_ROUTED = {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 6}
_LATENT = {"q_lora_rank": 6, "kv_lora_rank": 5, "qk_nope_head_dim": 3, "qk_rope_head_dim": 4}
_INDEX = {"index_n_heads": 2, "index_head_dim": 4, "index_topk": 4}
_LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "full_attention_interval": 2}
_LINEAR |= {"linear_key_head_dim": 2, "linear_value_head_dim": 3, "partial_rotary_factor": 0.5}
_MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 2, "n_groups": 2, "ssm_state_size": 3}
_GEMMA4 = {"sliding_window": 2, "global_head_dim": 6, "attention_k_eq_v": True}
_GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
_GEMMA4 |= {"num_kv_shared_layers": 2, "enable_moe_block": True, "num_experts": 4}
_GEMMA4 |= {"hidden_size_per_layer_input": 3, "vocab_size_per_layer_input": 256}
FAMILIES = {
    "gpt2": dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0),
    "bert": dict.fromkeys(("attention_probs_dropout_prob", "hidden_dropout_prob"), 0),
    "gpt_neox": {"rotary_pct": 0.5},
    "llama": _GROUPED | {"attention_bias": True, "mlp_bias": True},
    "qwen3": _GROUPED | {"tie_word_embeddings": True},
    "gemma2": _GROUPED | {"sliding_window": 2},
    "phi3": _GROUPED,
    "mixtral": _GROUPED | _ROUTED,
    "deepseek_v3": _ROUTED | _LATENT | {"v_head_dim": 2, "first_k_dense_replace": 1},
    "gpt_oss": _GROUPED | _ROUTED | {"sliding_window": 2},
    "olmo2": _GROUPED,
    "minimax_m2": _GROUPED | _ROUTED,
    "deepseek_v2": _ROUTED | _LATENT | {"v_head_dim": 2},
    "deepseek_v32": _ROUTED | _LATENT | _INDEX | {"v_head_dim": 2, "first_k_dense_replace": 1},
    "llama4_text": _GROUPED | _ROUTED | {"no_rope_layer_interval": 2},
    "qwen3_next": _GROUPED | _ROUTED | _LINEAR | {"shared_expert_intermediate_size": 6},
    "qwen3_5_text": _GROUPED | _LINEAR,
    "nemotron_h": _GROUPED
    | _ROUTED
    | _MAMBA
    | {
        "hybrid_override_pattern": "ME*-",
        "chunk_size": 3,
        "num_hidden_layers": 4,
        "moe_latent_size": 5,
        "moe_shared_expert_intermediate_size": 6,
    },
    "gemma4_text": _GROUPED | _ROUTED | _GEMMA4,
}


def config_of(family, keys=None):
    return {"model_type": family, **_USUAL, **FAMILIES[family], **(keys or {})}


def stages_of(family, keys=None, norm=None, **options):
    model = read_architecture(config_of(family, keys))
    is_linear = [isinstance(layer.mixer, DeltaNet) for layer in model.layers]
    for block in model.blocks_of(DeltaNet):  # Four tokens then make two chunks, one of them padded.
        model = model.with_layers(is_linear.__getitem__, mixer=replace(block, chunk=3))
    model = Transformer(replace(model, norm=norm or model.norm))
    stages = model.stages(model.checked(TrainingSetup.read(**{"framework": "textbook"} | options)))
    return [stage.unfolded for stage in stages]


def random_for(name, shape):
    return np.random.default_rng(zlib.crc32(name.encode())).normal(0, 0.4, shape)


def whole_feed(parameters):
    """Tokens and the unsharded weights. A name gets the same values in every graph."""
    ids = np.random.default_rng(0).integers(_USUAL["vocab_size"], size=tuple(SIZES.values()))
    weights = {p.tensor.name: random_for(p.tensor.name, p.shape) for p in parameters}
    return {"input_ids": ids, "labels": ids, **weights}
