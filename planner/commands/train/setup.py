"""The options of a training step, checked, and what they mean to the builder and transforms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from liverange.commands.options.declaration import flag, option
from liverange.commands.options.kinds import Choice, Count, Names, Number, Switch
from liverange.commands.train.frameworks import FRAMEWORKS, Framework
from liverange.commands.transformers import LayoutOptions
from liverange.frontends.transformer.quantization import WEIGHT_FORMATS
from liverange.frontends.transformer.stacks import STACKS
from liverange.ir import dtypes
from liverange.ir.dtypes import DType
from liverange.jobs.devices import Budget
from liverange.support.errors import UsageError
from liverange.transforms.training.data_parallel import DataParallel
from liverange.transforms.training.optimizer import IMPLEMENTATIONS, OPTIMIZERS, Optimizer
from liverange.transforms.training.pipeline import SCHEDULES

LORA_TARGETS = ("q", "k", "v", "o", "gate", "up", "down")
OFFLOADS = ("optimizer", "parameters", "activations")
MAX_LOSS_CHUNKS = 256
_OPTIMIZER = Choice(
    OPTIMIZERS,
    dict.fromkeys(("adam", "adamwtorch", "adamwtorchfused"), "adamw")
    | dict.fromkeys(("adamwbnb8bit", "adam8bit"), "adamw8bit")
    | {"pagedadam8bit": "paged_adamw8bit"},
    implies={"adamwtorchfused": {"optimizer_impl": "fused"}},
)


@dataclass(frozen=True, kw_only=True)
class TrainingSetup(LayoutOptions):
    framework: str | None = option(
        None, Choice(tuple(FRAMEWORKS)), "Plan what this code does with its own defaults."
    )
    precision: str = option(
        "mixed",
        Choice(("fp32", "bf16", "autocast", "mixed", "fp16")),
        "Of weights, products and state.",
    )
    kernels: str = option("transformers", Choice(("transformers", "megatron")), "Whose code runs.")
    recompute: str = option(
        "none",
        Choice(("none", "selective", "full", "auto")),
        "What the backward pass makes again. auto chooses for a budget.",
    )
    loss_chunks: int = option(
        1, Count(most=MAX_LOSS_CHUNKS), "Take the logits and the loss in this many parts."
    )
    loss: str = option(
        "plain",
        Choice(("plain", "liger", "fused")),
        "liger fuses the head with the loss. fused is Megatron's compiled loss.",
    )
    optimizer: str = option("adamw", _OPTIMIZER, "The optimizer.")
    optimizer_impl: str = option("foreach", Choice(IMPLEMENTATIONS), "How it takes its step.")
    fp32_gradients: bool = option(False, Switch(), "Accumulate gradients in fp32.")
    microbatches: int = option(1, Count(), "Micro-batches in a step, pipelined or accumulated.")
    sequence_parallel: bool = option(
        False, Switch(), "Split what lies between blocks over the --tp ranks."
    )
    cp: int = option(1, Count(), "Context-parallel ranks, which split each sequence.")
    interleave: int = option(1, Count(), "Chunks of layers on each pipeline stage.")
    schedule: str = option("1f1b", Choice(SCHEDULES), "The pipeline's schedule.")
    dp: int = option(1, Count(), "Data-parallel ranks.")
    zero: int = option(
        0,
        Count(0, 3, metavar="STAGE", prefix="((zero|stage)[ _-]?)*"),
        "Shard over them: 1 optimizer, 2 gradients too, 3 weights too.",
    )
    ep: int = option(1, Count(), "Spread the experts over this many of them.")
    expert_tp: int | None = option(
        None, Count(), "Tensor-parallel ranks of an expert: 1, or by default --tp."
    )
    imbalance: float = option(
        1.0,
        Number("from 1 (even routing) to --ep", lambda x: x >= 1),
        "Tokens on the fullest expert rank, over the mean.",
    )
    offload: str | Sequence[str] = option(
        (), Names(OFFLOADS, {"none": (), "all": OFFLOADS}), "What waits in the host's memory."
    )
    lora: int = option(
        0, Count(0, metavar="RANK"), "Freeze the model and train adapters of this rank."
    )
    lora_targets: str | Sequence[str] = option(
        LORA_TARGETS[:4],
        Names(
            LORA_TARGETS, {"all": LORA_TARGETS}, suffixes=("_proj", "-linear", "_linear")
        ),  # As in peft.
        "Where the adapters go.",
    )
    lora_dropout: float = option(
        0.0, Number("from 0 to below 1", lambda x: 0 <= x < 1, metavar="P"), "On adapters' inputs."
    )
    lora_dtype: str | None = option(
        None, Choice(("fp32", "bf16")), "Of the adapters. Default: the weights', or peft's fp32."
    )
    unquantised: str | None = option(
        None,
        Choice(("fp32", "bf16")),
        "The dtype of what bitsandbytes leaves unquantised: fp32 after peft's k-bit preparation.",
    )
    weights: str | None = option(
        None, Choice(WEIGHT_FORMATS), "With --lora, the format of the frozen weights."
    )

    @classmethod
    def with_defaults(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        for name in ("lora_targets", "lora_dtype", "lora_dropout"):
            if given.get(name) and not given.get("lora"):
                raise UsageError(f"{flag(name)} is about the adapters. Add --lora RANK.")
        return {**FRAMEWORKS.get(given.get("framework", ""), Framework()).defaults, **given}

    @property
    def code(self) -> Framework:
        return FRAMEWORKS.get(self.framework or "", Framework())

    @property
    def devices(self) -> int:
        return self.tp * self.pp * self.replicas

    @property
    def replicas(self) -> int:
        """The ranks that have the same weights, over which ZeRO shards."""
        return self.dp * self.cp

    @property
    def shards(self) -> int:
        """ZeRO's stage in force. On one device it means something only with offloading."""
        return self.zero if self.replicas > 1 or {*self.offload} - {"activations"} else 0

    @property
    def uses_host(self) -> bool:
        return bool(self.offload) or self.optimizer.startswith("paged")

    def expect_host(self, budget: Budget | None) -> None:
        if budget and budget.device and budget.device.unified and self.uses_host:
            raise UsageError(
                f"{budget.device.name} has one memory for host and device, so offloading or paging "
                "frees nothing. Leave it out."
            )

    def checked(self) -> "TrainingSetup":
        """The same setup in its one spelling. Raises a `UsageError` if no model can run so."""
        self._check_pipeline()
        self._check_offloading()
        if self.cp > 1 and self.attention == "eager":
            raise UsageError("--cp needs fused attention. Use --attention flash, or leave it out.")
        if self.weights and not self.lora:
            raise UsageError("--weights sets the format of frozen weights. Add --lora RANK.")
        if self.loss == "fused" and self.framework != "megatron":
            raise UsageError("--loss fused is Megatron's. Add --framework megatron, or use liger.")
        if self.loss == "liger" and (self.loss_chunks > 1 or self.tp > 1):
            raise UsageError("--loss liger has its own chunks, and needs --tp 1. Leave one out.")
        if self.framework and self.kernels != self.code.defaults.get("kernels", "transformers"):
            raise UsageError(
                f"--framework {self.framework} has its own kernels. Leave out --kernels."
            )
        is_eight_bit = self.optimizer.endswith("8bit")  # It exists only as one kernel.
        implied = {"optimizer"} if self.has_fsdp and "parameters" in self.offload else set()
        return replace(
            self,
            offload=tuple(name for name in OFFLOADS if name in {*self.offload, *implied}),
            optimizer_impl="fused" if is_eight_bit else self.optimizer_impl,
            sequence_parallel=self.sequence_parallel and self.tp > 1,
        )

    def _check_offloading(self) -> None:
        if "parameters" in self.offload and self.zero < 3:
            raise UsageError("only sharded parameters can be offloaded. Add --zero 3.")
        if "activations" in self.offload and self.recompute == "auto":
            raise UsageError("--recompute auto does not weigh offloading. Use none or full.")

    def _check_pipeline(self) -> None:
        if self.interleave > 1 and self.pp == 1:
            raise UsageError("--interleave needs a pipeline. Add --pp 2 or more.")
        if self.interleave > 1 and self.schedule == "1f1b" and self.microbatches % self.pp:
            above = -(-self.microbatches // self.pp) * self.pp
            raise UsageError(
                f"an interleaved pipeline of {self.pp} stages needs a multiple of {self.pp} "
                f"micro-batches. --microbatches {above} would work."
            )

    @property
    def has_fsdp(self) -> bool:
        return self.code.has_fsdp and self.shards == 3

    @property
    def held_as(self) -> str:
        """The precision whose sizes this one has.

        Under FSDP2 a policy takes the place of autocast's casts. fp16 needs fp32 weights to
        step, unless only adapters are trained.
        """
        if self.has_fsdp and (self.precision == "mixed" or self.code.autocasts):
            return "fp32" if self.precision == "fp32" else "bf16"
        if self.precision == "fp16" and self.code.has_fsdp:
            return "bf16" if self.lora else "autocast"
        return "mixed" if self.precision == "fp16" else self.precision

    def formats(self) -> tuple[DType, DType]:
        """Of the parameters, and of matrix products."""
        half = dtypes.FLOAT16 if self.precision == "fp16" else dtypes.BFLOAT16
        stored = dtypes.FLOAT32 if self.held_as in ("fp32", "autocast") else half
        return stored, dtypes.FLOAT32 if self.precision == "fp32" else half

    @property
    def autocasts(self) -> bool:
        """Whether autocast is on whatever the weights' dtype."""
        asked = self.code.autocasts or (self.precision == "fp16" and self.code.has_fsdp)
        return asked and self.precision != "fp32"

    def data_parallel(self) -> DataParallel:
        """Megatron-LM always has a gradient buffer, and PyTorch from the second micro-batch on."""
        code, zero = self.code, self.shards
        experts = self.replicas * self.tp // (self.ep * (self.expert_tp or self.tp))
        return DataParallel(
            ranks=self.replicas,
            expert_ranks=experts,
            zero=zero,
            accumulates=self.keeps_gradient_buffer or self.microbatches > 1 or self.fp32_gradients,
            fp32_gradients=self.fp32_gradients,
            has_buckets=not (self.keeps_gradient_buffer or self.zero or code.bucket),
            bucket=code.bucket if self.zero or self.replicas > 1 else 0,
            kept_whole=code.kept_whole(zero),
            fsdp=code.fsdp(self.precision) if self.has_fsdp else None,
            offloads_weights="parameters" in self.offload,
            offloads_gradients="optimizer" in self.offload
            and ("parameters" in self.offload if self.has_fsdp else zero >= 2),
        )

    @property
    def keeps_gradient_buffer(self) -> bool:
        return STACKS[self.kernels].keeps_gradient_buffer or bool(
            self.code.bucket and self.zero == 3
        )

    def stepper(self) -> Optimizer:
        is_mixed = self.held_as == "mixed"
        on_host = "optimizer" in self.offload
        widened = self.code.widened_at_once(0 if on_host else self.zero) if is_mixed else 0
        return Optimizer(self.optimizer, self.optimizer_impl, is_mixed, widened, on_host)
