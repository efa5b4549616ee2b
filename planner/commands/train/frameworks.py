"""What each training framework does unless told otherwise. docs/training.md has the sources."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from liverange.frontends.transformer.architecture import Architecture
from liverange.ir import dtypes
from liverange.transforms.training.data_parallel import Fsdp

_PEFT = {"lora_dtype": "fp32", "lora_targets": ("q", "v"), "unquantised": "fp32"}
_UNLIMITED = 2**62
_WITH_LIGER = (
    *("deepseek_v2", "deepseek_v3", "gemma", "gemma2", "gemma3", "gemma4", "gpt_oss", "granite"),
    *("llama", "llama4", "ministral", "mistral", "mixtral", "olmo2", "olmo3", "phi3", "smollm3"),
    *("qwen2", "qwen2_vl", "qwen2_5_vl", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5"),
    *("qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"),
)


def has_liger(model: Architecture) -> bool:
    """Whether Liger 0.8.7 patches this family. Any other it leaves as it is, without an error."""
    return model.family.removesuffix("_text") in _WITH_LIGER


def torch_splits_context(model: Architecture, attention: str) -> bool:
    """PyTorch's context parallelism takes the place of sdpa, and drops every mask."""
    return attention == "sdpa" and model.causal and not any(model.windows)


@dataclass(frozen=True)
class Framework:
    """The default is none in particular: the textbook's ZeRO, around the kernels that are named."""

    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Options that it sets."""
    stack: str = ""
    """Its own version of its kernels."""
    autocasts: bool = False
    """Whether every 16-bit precision runs under autocast, with outputs converted to fp32."""
    has_fsdp: bool = False
    detaches_loss: bool = False
    bucket: int = 0
    """DeepSpeed's `reduce_bucket_size`."""

    def fsdp(self, precision: str) -> Fsdp:
        """Accelerate keeps what is trained in fp32, and reduces in the dtype of the passes."""
        if self.autocasts:
            return Fsdp(dtypes.FLOAT32)
        return Fsdp(dtypes.FLOAT32, dtypes.FLOAT32) if precision == "mixed" else Fsdp()

    def widened_at_once(self, zero: int) -> int:
        """DeepSpeed steps its whole partition at once, or in stage 3 a `sub_group_size`."""
        return (10**9 if zero == 3 else _UNLIMITED) if self.bucket else 0

    def kept_whole(self, zero: int) -> int:
        """Half of `stage3_max_reuse_distance`: the way to the loss and back counts both passes."""
        return 10**9 // 2 if self.bucket and zero == 3 else 0


FRAMEWORKS = {
    "pytorch": Framework({"precision": "bf16", "attention": "sdpa", **_PEFT}, has_fsdp=True),
    "trainer": Framework(
        {"precision": "bf16", "attention": "sdpa", "optimizer_impl": "fused", **_PEFT},
        autocasts=True,
        has_fsdp=True,
        detaches_loss=True,
    ),
    "deepspeed": Framework(
        {"attention": "sdpa", "optimizer_impl": "fused", "lora_targets": ("q", "v")},
        bucket=5 * 10**8,
    ),
    "megatron": Framework(
        {"kernels": "megatron", "optimizer_impl": "fused", "fp32_gradients": True},
        stack="megatron-core",
    ),
}
