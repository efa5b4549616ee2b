"""The options of a training step, checked, and what they mean to the builder and transforms."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.quantization import WEIGHT_FORMATS
from liverange.frontends.transformer.recipe import Recipe
from liverange.ir import dtypes
from liverange.ir.errors import UsageError, unknown_name
from liverange.scenarios import options
from liverange.transforms.data_parallel import DataParallel
from liverange.transforms.optimizer import IMPLEMENTATIONS, OPTIMIZERS, Optimizer
from liverange.transforms.pipeline import SCHEDULES

LORA_TARGETS = ("q", "k", "v", "o", "gate", "up", "down")
MAX_LOSS_CHUNKS = 256
_CHOICES = {
    "precision": ("fp32", "bf16", "autocast", "mixed"),
    "kernels": ("transformers", "megatron"),
    "attention": ("eager", "flash"),
    "recompute": ("none", "selective", "full", "auto"),
    "optimizer": OPTIMIZERS,
    "optimizer_impl": IMPLEMENTATIONS,
    "schedule": SCHEDULES,
}


@dataclass(frozen=True)
class TrainingSetup:
    """Each field is the option of `train` that has its name."""

    precision: str = "mixed"
    kernels: str = "transformers"
    attention: str = "flash"
    recompute: str = "none"
    loss_chunks: int = 1
    optimizer: str = "adamw"
    optimizer_impl: str = "foreach"
    fp32_gradients: bool = False
    microbatches: int = 1
    tp: int = 1
    sequence_parallel: bool = False
    pp: int = 1
    interleave: int = 1
    schedule: str = "1f1b"
    dp: int = 1
    zero: int = 0
    ep: int = 1
    imbalance: float = 1.0
    lora: int = 0
    lora_targets: str | Sequence[str] = "q,k,v,o"
    weights: str | None = None

    def checked(self, model: Architecture) -> "TrainingSetup":
        """The same setup in its one spelling. Raises a `UsageError` if it cannot be run."""
        setup = replace(self, attention="flash" if self.attention == "sdpa" else self.attention)
        for name, choices in _CHOICES.items():
            options.expect_choice(name, getattr(setup, name), choices)
        for name in ("microbatches", "tp", "pp", "interleave", "dp", "ep"):
            options.expect_count(name, getattr(setup, name))
        for name in ("sequence_parallel", "fp32_gradients"):
            options.expect_switch(name, getattr(setup, name))
        options.expect_count("loss_chunks", setup.loss_chunks, most=MAX_LOSS_CHUNKS)
        options.expect_count("zero", setup.zero, 0, 3)
        options.expect_count("lora", setup.lora, 0)
        options.expect_layout(model, setup.tp, setup.pp, setup.interleave)
        setup._check_pipeline()
        setup = setup._with_experts_placed(model)
        if setup.weights is not None:
            options.expect_choice("weights", setup.weights, WEIGHT_FORMATS)
        if setup.weights and not setup.lora:
            raise UsageError("--weights sets the format of frozen weights. Add --lora RANK.")
        if setup.optimizer == "adamw8bit":  # It exists only as one kernel.
            setup = replace(setup, optimizer_impl="fused")
        is_split = setup.sequence_parallel and setup.tp > 1
        return replace(setup, sequence_parallel=is_split, lora_targets=setup._targets())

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
        count = model.experts.count if model.experts else 1
        if count % self.ep:
            has = f"{count} experts" if model.experts else "no experts"
            valid = options.listed(options.divisors(count))
            raise UsageError(
                f"--ep {self.ep} cannot be: {model.name} has {has}. These would work: {valid}."
            )
        dp = self.ep if self.dp == 1 else self.dp
        if dp % self.ep:
            raise UsageError(
                f"--dp must be a multiple of --ep, such as {-(-dp // self.ep) * self.ep}."
            )
        if not isinstance(self.imbalance, int | float) or not 1 <= self.imbalance <= self.ep:
            raise UsageError(
                f"--imbalance must be from 1 (even routing) to --ep, which is {self.ep}."
            )
        return replace(self, dp=dp)

    def _targets(self) -> tuple[str, ...]:
        given = self.lora_targets
        words = re.split(r"[,\s]+", given.strip()) if isinstance(given, str) else given
        if not isinstance(words, Iterable):
            raise UsageError(f"--lora-targets must be a list such as q,k,v,o, not {given!r}.")
        # peft's spellings are q_proj and all-linear.
        names = {str(word).lower().removesuffix("_proj").removesuffix("-linear") for word in words}
        for name in names - {*LORA_TARGETS, "all"}:
            raise unknown_name("LoRA target", name, (*LORA_TARGETS, "all"))
        return tuple(name for name in LORA_TARGETS if name in names or "all" in names)

    def recipe(self, model: Architecture) -> Recipe:
        return Recipe(
            kernels=self.kernels,
            flash=self.attention == "flash",
            stored=dtypes.FLOAT32 if self.precision in ("fp32", "autocast") else dtypes.BFLOAT16,
            compute=dtypes.FLOAT32 if self.precision == "fp32" else dtypes.BFLOAT16,
            weights=options.frozen_format(model, self.weights) if self.lora else None,
            training=True,
            loss_chunks=self.loss_chunks,
            lora_rank=self.lora,
            lora_targets=frozenset(self.lora_targets if self.lora else ()),
            tp=self.tp,
            sequence_parallel=self.sequence_parallel,
            ep=self.ep,
            imbalance=self.imbalance,
        )

    def data_parallel(self) -> DataParallel:
        """Megatron-LM always has a gradient buffer, and PyTorch from the second micro-batch on."""
        is_megatron = self.kernels == "megatron"
        return DataParallel(
            ranks=self.dp,
            expert_ranks=self.dp // self.ep,
            zero=self.zero if self.dp > 1 else 0,
            accumulates=is_megatron or self.microbatches > 1 or self.fp32_gradients,
            fp32_gradients=self.fp32_gradients,
            has_buckets=not is_megatron and not self.zero,
        )

    def stepper(self) -> Optimizer:
        return Optimizer(self.optimizer, self.optimizer_impl, self.precision == "mixed")
