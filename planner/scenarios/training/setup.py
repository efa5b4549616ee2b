"""The options of a training step, checked, and what they mean to the builder and transforms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.quantization import WEIGHT_FORMATS
from liverange.frontends.transformer.recipe import Recipe
from liverange.frontends.transformer.stacks import STACKS
from liverange.ir import dtypes
from liverange.ir.errors import UsageError
from liverange.scenarios.options.declaration import option
from liverange.scenarios.options.kinds import Choice, Count, Names, Number, Switch
from liverange.scenarios.transformers import LayoutOptions, divisors, expect_layout, listed
from liverange.transforms.data_parallel import DataParallel
from liverange.transforms.optimizer import IMPLEMENTATIONS, OPTIMIZERS, Optimizer
from liverange.transforms.pipeline import SCHEDULES

LORA_TARGETS = ("q", "k", "v", "o", "gate", "up", "down")
MAX_LOSS_CHUNKS = 256


@dataclass(frozen=True, kw_only=True)
class TrainingSetup(LayoutOptions):
    precision: str = option(
        "mixed", Choice(("fp32", "bf16", "autocast", "mixed")), "Of weights, products and state."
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
    optimizer: str = option("adamw", Choice(OPTIMIZERS), "The optimizer.")
    optimizer_impl: str = option("foreach", Choice(IMPLEMENTATIONS), "How it takes its step.")
    fp32_gradients: bool = option(False, Switch(), "Accumulate gradients in fp32.")
    microbatches: int = option(1, Count(), "Micro-batches in a step, pipelined or accumulated.")
    sequence_parallel: bool = option(
        False, Switch(), "Split what lies between blocks over the --tp ranks."
    )
    interleave: int = option(1, Count(), "Chunks of layers on each pipeline stage.")
    schedule: str = option("1f1b", Choice(SCHEDULES), "The pipeline's schedule.")
    dp: int = option(1, Count(), "Data-parallel ranks.")
    zero: int = option(
        0,
        Count(0, 3, metavar="STAGE"),
        "Shard over them: 1 optimizer, 2 gradients too, 3 weights too.",
    )
    ep: int = option(1, Count(), "Spread the experts over this many of them.")
    imbalance: float = option(
        1.0,
        Number("from 1 (even routing) to --ep", lambda x: x >= 1),
        "Tokens on the fullest expert rank, over the mean.",
    )
    lora: int = option(
        0, Count(0, metavar="RANK"), "Freeze the model and train adapters of this rank."
    )
    lora_targets: str | Sequence[str] = option(
        LORA_TARGETS[:4],
        Names(LORA_TARGETS, {"all": LORA_TARGETS}, suffixes=("_proj", "-linear")),  # As in peft.
        "Where the adapters go.",
    )
    weights: str | None = option(
        None, Choice(WEIGHT_FORMATS), "With --lora, the format of the frozen weights."
    )

    @classmethod
    def with_defaults(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        if "lora_targets" in given and not given.get("lora"):
            raise UsageError("--lora-targets says where the adapters go. Add --lora RANK.")
        return given

    def checked(self, model: Architecture) -> "TrainingSetup":
        """The same setup in its one spelling. Raises a `UsageError` if it cannot be run."""
        expect_layout(model, self.tp, self.pp, self.interleave)
        self._check_pipeline()
        setup = self._with_experts_placed(model)
        if setup.weights and not setup.lora:
            raise UsageError("--weights sets the format of frozen weights. Add --lora RANK.")
        if setup.optimizer == "adamw8bit":  # It exists only as one kernel.
            setup = replace(setup, optimizer_impl="fused")
        return replace(setup, sequence_parallel=setup.sequence_parallel and setup.tp > 1)

    def _check_pipeline(self) -> None:
        if self.interleave > 1 and self.pp == 1:
            raise UsageError("--interleave needs a pipeline. Add --pp 2 or more.")
        if self.interleave > 1 and self.schedule == "1f1b" and self.microbatches % self.pp:
            above = -(-self.microbatches // self.pp) * self.pp
            raise UsageError(
                f"an interleaved pipeline of {self.pp} stages needs a multiple of {self.pp} "
                f"micro-batches. --microbatches {above} would work."
            )

    def _with_experts_placed(self, model: Architecture) -> "TrainingSetup":
        """Experts are spread over data-parallel ranks, so there are at least `ep` of those."""
        count = model.expert_count or 1
        if count % self.ep:
            has = f"{count} experts" if model.expert_count else "no experts"
            valid = listed(divisors(count))
            raise UsageError(
                f"--ep {self.ep} cannot be: {model.name} has {has}. These would work: {valid}."
            )
        dp = self.ep if self.dp == 1 else self.dp
        if dp % self.ep:
            raise UsageError(
                f"--dp must be a multiple of --ep, such as {-(-dp // self.ep) * self.ep}."
            )
        if self.imbalance > self.ep:
            raise UsageError(
                f"--imbalance must be from 1 (even routing) to --ep, which is {self.ep}."
            )
        return replace(self, dp=dp)

    def recipe(self, model: Architecture) -> Recipe:
        # transformers asks for the embeddings' gradient when it turns checkpointing on.
        asks = bool(self.lora) and self.recompute == "full" and self.kernels == "transformers"
        return Recipe(
            kernels=self.kernels,
            flash=self.attention == "flash",
            stored=dtypes.FLOAT32 if self.precision in ("fp32", "autocast") else dtypes.BFLOAT16,
            compute=dtypes.FLOAT32 if self.precision == "fp32" else dtypes.BFLOAT16,
            weights=model.frozen_format(self.weights) if self.lora else None,
            training=True,
            loss_chunks=self.loss_chunks,
            lora_rank=self.lora,
            lora_targets=frozenset(self.lora_targets if self.lora else ()),
            tp=self.tp,
            sequence_parallel=self.sequence_parallel,
            ep=self.ep,
            imbalance=self.imbalance,
            embeddings_want_gradient=asks,
        )

    def data_parallel(self) -> DataParallel:
        """Megatron-LM always has a gradient buffer, and PyTorch from the second micro-batch on."""
        has_buffer = STACKS[self.kernels].keeps_gradient_buffer
        return DataParallel(
            ranks=self.dp,
            expert_ranks=self.dp // self.ep,
            zero=self.zero if self.dp > 1 else 0,
            accumulates=has_buffer or self.microbatches > 1 or self.fp32_gradients,
            fp32_gradients=self.fp32_gradients,
            has_buckets=not has_buffer and not self.zero,
        )

    def stepper(self) -> Optimizer:
        return Optimizer(self.optimizer, self.optimizer_impl, self.precision == "mixed")
