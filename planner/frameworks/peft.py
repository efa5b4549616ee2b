"""Where peft 0.22 puts LoRA adapters, and what each family's modules are called."""

from collections.abc import Iterator, Sequence

from liverange.frameworks.training_options import LORA_TARGETS
from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.blocks.experts import Experts
from liverange.frontends.transformer.blocks.latent import LatentAttention
from liverange.support.errors import UsageError

_DEFAULT_TARGETS = {"nemotron_h": ("q", "k", "v", "o")}
_NUMBERED_EXPERTS = ("mixtral", "minimax_m2")
_ADAPTED_EXPERTS = (
    *_NUMBERED_EXPERTS,
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2", "glm4_moe", "glm_moe_dsa"),
    *("qwen3_moe", "qwen3_next"),
)
"""Those whose experts were Linear layers before transformers 5. peft still takes them as such."""

_NOT_ALL_LINEAR = ("bert", "llama4", "llama4_text")
"""`all-linear` would reach BERT's head too, and it crashes on Llama 4's router."""

_USUAL_NAMES = {name: (f"{name}_proj",) for name in LORA_TARGETS}
_LATENT_NAMES = {
    "q": ("q_proj", "q_a_proj", "q_b_proj"),
    **dict.fromkeys("kv", ("kv_a_proj_with_mqa", "kv_b_proj")),
}
_OWN_NAMES: dict[str, dict[str, tuple[str, ...]]] = {
    "gpt2": {
        **dict.fromkeys("qkv", ("c_attn",)),
        **{"o": ("attn.c_proj",), "gate": (), "up": ("c_fc",), "down": ("mlp.c_proj",)},
    },
    "gpt_neox": {
        **dict.fromkeys("qkv", ("query_key_value",)),
        **{"o": ("dense",), "gate": (), "up": ("dense_h_to_4h",), "down": ("dense_4h_to_h",)},
    },
    "bert": {
        **{"q": ("query",), "k": ("key",), "v": ("value",), "o": ("attention.output.dense",)},
        **{"gate": (), "up": ("intermediate.dense",), "down": (r"\d+.output.dense",)},
    },
    "phi3": {
        **dict.fromkeys("qkv", ("qkv_proj",)),
        **dict.fromkeys(("gate", "up"), ("gate_up_proj",)),
    },
    **{name: {"gate": ("w1",), "up": ("w3",), "down": ("w2",)} for name in _NUMBERED_EXPERTS},
}


def default_targets(model: Architecture) -> tuple[str, ...]:
    """Where the projections are one matrix, `q` and `v` mean that one."""
    return _DEFAULT_TARGETS.get(model.family, ("q", "v"))


def adapts_experts(model: Architecture) -> bool:
    return model.family in _ADAPTED_EXPERTS and bool(model.blocks_of(Experts))


def expect_targets(model: Architecture, targets: Sequence[str], dropout: float) -> None:
    """Raises what peft would."""
    if not adapts_experts(model):
        return
    if ("gate" in targets) != ("up" in targets):
        raise UsageError(
            f"{model.name}'s experts have gate and up in one matrix, so peft takes both or "
            "neither. Add the other to --lora-targets.",
            "lora_targets",
        )
    if dropout and not {"up", "down"}.isdisjoint(targets):
        raise UsageError(
            "peft has no dropout for adapters on routed experts. Leave out --lora-dropout, or use "
            "--lora-targets q,k,v,o.",
            "lora_dropout",
        )


def target_modules(model: Architecture, targets: Sequence[str]) -> str | list[str]:
    """peft's argument of this name: `all-linear`, a list of names, or a pattern."""
    if set(targets) >= set(LORA_TARGETS) and model.family not in _NOT_ALL_LINEAR:
        return "all-linear"
    names = list(dict.fromkeys(_module_names(model, targets)))
    return rf".*\.({'|'.join(names)})" if any("\\" in name for name in names) else names


def _module_names(model: Architecture, targets: Sequence[str]) -> Iterator[str]:
    latent = _LATENT_NAMES if model.blocks_of(LatentAttention) else {}
    names = _USUAL_NAMES | latent | _OWN_NAMES.get(model.family, {})
    for target in targets:
        yield from names[target]
