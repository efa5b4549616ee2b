"""What the libraries that several frameworks build on can do: peft, Liger and FSDP2."""

from liverange.frameworks.base import CHUNKED_LOSS, LIGER_LOSS, Offers
from liverange.frontends.transformer.architecture import Architecture

PEFT_DEFAULTS = {"lora_dtype": "fp32", "lora_targets": (), "unquantised": "fp32"}
"""No targets stands for the family's own."""
FSDP_OFFERS = Offers(
    splits_model=False,
    zeros=(0, 3),
    context_zeros=(3,),
    offloads={("optimizer", "parameters"): (3,)},
    losses=(LIGER_LOSS, CHUNKED_LOSS),
)
_WITH_LIGER = (
    *("deepseek_v2", "deepseek_v3", "gemma", "gemma2", "gemma3", "gemma4", "gpt_oss"),
    *("llama", "llama4", "ministral", "mistral", "mixtral", "olmo2", "olmo3", "phi3", "smollm3"),
    *("qwen2", "qwen2_vl", "qwen2_5_vl", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5"),
    *("qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"),
)


def has_liger(model: Architecture) -> bool:
    """Whether Liger 0.8.7 fuses this family's loss. Any other keeps its logits, with no error."""
    return model.family.removesuffix("_text") in _WITH_LIGER


def has_tiled_loss(model: Architecture) -> bool:
    """TRL 1.20's fused head takes Llama 4's whole model for its backbone, and crashes."""
    return not model.family.startswith("llama4")


def torch_splits_context(model: Architecture, attention: str) -> bool:
    """PyTorch's context parallelism takes the place of sdpa, and drops every mask."""
    return attention == "sdpa" and model.causal and not any(model.windows)
