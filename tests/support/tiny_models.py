"""Transformers small enough to run in numpy, with random weights."""

import zlib

import numpy as np

from liverange.frontends.transformer.config import read_architecture
from liverange.scenarios.training.models import Transformer
from liverange.scenarios.training.setup import TrainingSetup
from liverange.scenarios.training.stages import make_stages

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
}


def config_of(family, keys=None):
    return {"model_type": family, **_USUAL, **FAMILIES[family], **(keys or {})}


def stages_of(family, keys=None, **options):
    model = Transformer(read_architecture(config_of(family, keys)))
    stages = make_stages(model, model.checked(TrainingSetup.read(**options)))
    return [stage.unabridged for stage in stages]


def random_for(name, shape):
    return np.random.default_rng(zlib.crc32(name.encode())).normal(0, 0.4, shape)


def whole_feed(parameters):
    """Tokens and the unsharded weights. A name gets the same values in every graph."""
    ids = np.random.default_rng(0).integers(_USUAL["vocab_size"], size=tuple(SIZES.values()))
    weights = {p.tensor.name: random_for(p.tensor.name, p.shape) for p in parameters}
    return {"input_ids": ids, "labels": ids, **weights}
