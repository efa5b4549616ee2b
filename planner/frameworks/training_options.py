"""The options of a training step, by topic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from liverange.frameworks.base import NAMES
from liverange.frameworks.layout_options import LayoutOptions
from liverange.frontends.transformer.quantization import WEIGHT_FORMATS
from liverange.support.option_kinds import Choice, Count, Names, Number, Switch
from liverange.support.options import Options, option
from liverange.transforms.training.optimizer import IMPLEMENTATIONS, OPTIMIZERS
from liverange.transforms.training.pipeline import SCHEDULES

LORA_TARGETS = ("q", "k", "v", "o", "gate", "up", "down")
OFFLOADS = ("optimizer", "parameters", "activations")
MAX_LOSS_CHUNKS = 256
MOST_VALUES = 10**15
_OPTIMIZER = Choice(
    OPTIMIZERS,
    dict.fromkeys(("adam", "adamwtorch", "adamwtorchfused"), "adamw")
    | dict.fromkeys(("adamwbnb8bit", "adam8bit"), "adamw8bit")
    | {"pagedadam8bit": "paged_adamw8bit"},
    implies={"adamwtorchfused": {"optimizer_impl": "fused"}},
)


@dataclass(frozen=True, kw_only=True)
class CodeOptions(Options):
    topic = "Framework and precision"

    framework: str | None = option(
        None,
        Choice(NAMES),
        "The code that trains, which sets the other defaults. Default: trainer, or deepspeed or "
        "megatron where the options call for it.",
    )
    task: str | None = option(
        None,
        Choice(
            ("lm", "classification", "dpo"),
            {"sft": "lm", "causallm": "lm", "seqcls": "classification"},
        ),
        "What the model is trained for. With dpo, --batch counts pairs. Default: by the config's "
        "architectures.",
    )
    precision: str = option(
        "mixed",
        Choice(("fp32", "bf16", "autocast", "mixed", "fp16")),
        "bf16 loads the weights so, autocast keeps them in fp32, and mixed adds an fp32 copy.",
    )
    kernels: str = option(
        "transformers", Choice(("transformers", "megatron")), "Whose implementation of the layers."
    )
    optimizer: str = option("adamw", _OPTIMIZER, "The optimizer.")
    optimizer_impl: str = option(
        "foreach", Choice(IMPLEMENTATIONS), "The optimizer's implementation, as in torch.optim."
    )
    fp32_gradients: bool = option(False, Switch(), "Accumulate gradients in fp32.")


@dataclass(frozen=True, kw_only=True)
class SavingOptions(Options):
    topic = "Saving memory"

    recompute: str = option(
        "none",
        Choice(("none", "selective", "full", "auto")),
        "Gradient checkpointing (activation recomputation). auto does the least that fits.",
    )
    microbatches: int = option(
        1, Count(), "Gradient accumulation steps, or a pipeline's micro-batches in a step."
    )
    sync_each_batch: bool = option(
        False,
        Switch(),
        "Under the Trainer with FSDP, reduce every micro-batch's gradients. Otherwise they stay "
        "whole until the last.",
    )
    loss: str = option(
        "plain",
        Choice(("plain", "liger", "tiled", "fused")),
        "liger is Liger's fused linear cross-entropy, tiled is TRL's fused head, and fused is "
        "Megatron's compiled loss.",
    )
    loss_chunks: int = option(
        1, Count(most=MAX_LOSS_CHUNKS), "Compute the logits and the loss in this many chunks."
    )
    offload: str | Sequence[str] = option(
        (), Names(OFFLOADS, {"none": (), "all": OFFLOADS}), "CPU offloading."
    )


@dataclass(frozen=True, kw_only=True)
class ParallelOptions(LayoutOptions):
    dp: int = option(1, Count(), "Data-parallel size.")
    zero: int = option(
        0,
        Count(0, 3, metavar="STAGE", prefix="((zero|stage)[ _-]?)*"),
        "ZeRO stage: 1 shards the optimizer, 2 the gradients too, and 3 (FSDP) the weights too.",
    )
    sequence_parallel: bool = option(
        False, Switch(), "Megatron's sequence parallelism, over the --tp ranks."
    )
    cp: int = option(1, Count(), "Context-parallel size.")
    interleave: int = option(1, Count(), "Virtual pipeline stages on each device.")
    schedule: str = option("1f1b", Choice(SCHEDULES), "The pipeline's schedule.")
    ep: int = option(1, Count(), "Expert-parallel size.")
    expert_tp: int | None = option(
        None, Count(), "Tensor-parallel size within an expert: 1, or by default --tp."
    )
    imbalance: float = option(
        1.0,
        Number("from 1 (even routing) to --ep", lambda x: x >= 1),
        "Uneven routing: the tokens on the fullest expert rank, over the mean.",
    )


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions(Options):
    topic = "Evaluation"

    eval_batch: int | None = option(
        None, Count(), "The job also evaluates, this many sequences at a time on each device."
    )
    eval_rows: int | None = option(
        None, Count(), "compute_metrics gathers the logits of this many sequences on the device."
    )


@dataclass(frozen=True)
class _Values(Count):
    """A count of values, or the Trainer's `auto`, which follows the model's width."""

    def read(self, flag: str, value: Any) -> Any:
        return "auto" if str(value).strip().lower() == "auto" else super().read(flag, value)


@dataclass(frozen=True, kw_only=True)
class EngineOptions(Options):
    topic = "DeepSpeed's zero_optimization"

    reduce_bucket_size: int | str | None = option(
        None, _Values(1, MOST_VALUES), "Its key of this name, or auto. Default: 5e8."
    )
    prefetch_bucket_size: int | str | None = option(
        None, _Values(0, MOST_VALUES), "stage3_prefetch_bucket_size, or auto. Default: 5e7."
    )
    max_reuse_distance: int | None = option(
        None, Count(0, MOST_VALUES), "stage3_max_reuse_distance. Default: 1e9."
    )
    sub_group_size: int | None = option(
        None, Count(1, MOST_VALUES), "The values that stage 3 steps at a time. Default: 1e9."
    )
    overlap_comm: bool = option(
        False, Switch(), "In stages 1 and 2, reduce while computing, which takes a second bucket."
    )


@dataclass(frozen=True, kw_only=True)
class LoraOptions(Options):
    topic = "LoRA and QLoRA"

    lora: int = option(
        0, Count(0, metavar="RANK"), "Freeze the model and train LoRA adapters of this rank."
    )
    lora_targets: str | Sequence[str] = option(
        LORA_TARGETS[:4],
        Names(LORA_TARGETS, {"all": LORA_TARGETS}, suffixes=("_proj", "-linear", "_linear")),
        "The modules that get adapters, as peft's target_modules. Default: under peft, the "
        "family's own.",
    )
    lora_dropout: float = option(
        0.0, Number("from 0 to below 1", lambda x: 0 <= x < 1, metavar="P"), "LoRA dropout."
    )
    lora_dtype: str | None = option(
        None, Choice(("fp32", "bf16")), "The adapters' dtype. Default: fp32 under peft."
    )
    weights: str | None = option(
        None, Choice(WEIGHT_FORMATS), "The format of the frozen weights. nf4 is QLoRA."
    )
    unquantised: str | None = option(
        None,
        Choice(("fp32", "bf16")),
        "Under QLoRA, the dtype of embeddings and norms: fp32 after peft's k-bit preparation.",
    )
