"""The options of a training step, checked, and what they mean to the builder and transforms."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from liverange.frameworks.base import ENGINE_OPTIONS, Framework, default_framework, find_framework
from liverange.frameworks.training_options import (
    OFFLOADS,
    CodeOptions,
    EngineOptions,
    EvaluationOptions,
    LoraOptions,
    ParallelOptions,
    SavingOptions,
)
from liverange.frontends.transformer.stacks import STACKS
from liverange.ir import dtypes
from liverange.ir.dtypes import DType
from liverange.jobs.devices import Budget
from liverange.jobs.sizes import SizeOptions
from liverange.support.errors import UsageError
from liverange.support.options import flag
from liverange.transforms.training.data_parallel import DataParallel, Fsdp, ZeroEngine
from liverange.transforms.training.optimizer import Optimizer


@dataclass(frozen=True, kw_only=True)
class TrainingSetup(
    EngineOptions,
    EvaluationOptions,
    LoraOptions,
    ParallelOptions,
    SavingOptions,
    CodeOptions,
    SizeOptions,
):
    @classmethod
    def with_defaults(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        for name in ("lora_targets", "lora_dtype", "lora_dropout"):
            if given.get(name) and not given.get("lora"):
                raise UsageError(f"{flag(name)} is about the adapters. Add --lora RANK.", name)
        name = given.get("framework") or default_framework(given)
        return {**find_framework(name).defaults_for(given), **given, "framework": name}

    @cached_property
    def code(self) -> Framework:
        return find_framework(self.framework or "textbook")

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
                "frees nothing. Leave it out.",
                "offload",
            )

    def checked(self) -> "TrainingSetup":
        """The same setup in its one spelling. Raises a `UsageError` if no model can run so."""
        self._check_pipeline()
        self._check_offloading()
        self._check_task()
        self._check_engine()
        self._check_fsdp()
        if self.cp > 1 and self.attention == "eager":
            raise UsageError(
                "--cp needs fused attention. Use --attention flash, or leave it out.", "cp"
            )
        if self.weights and not self.lora:
            raise UsageError(
                "--weights sets the format of frozen weights. Add --lora RANK.", "weights"
            )
        if self.loss == "fused" and not self.code.has_fused_loss:
            raise UsageError(
                "--loss fused is Megatron's. Add --framework megatron, or use liger.", "loss"
            )
        if self.loss in ("liger", "tiled") and (self.loss_chunks > 1 or self.tp > 1):
            raise UsageError(
                f"--loss {self.loss} has its own chunks, and needs --tp 1. Leave one out.", "loss"
            )
        if self.code.kernels not in (None, self.kernels):
            raise UsageError(
                f"--framework {self.framework} has its own kernels. Leave out --kernels.", "kernels"
            )
        is_eight_bit = self.optimizer.endswith("8bit")  # It exists only as one kernel.
        implied = {"optimizer"} if self.has_fsdp and "parameters" in self.offload else set()
        return replace(
            self,
            offload=tuple(name for name in OFFLOADS if name in {*self.offload, *implied}),
            optimizer_impl="fused" if is_eight_bit else self.optimizer_impl,
            sequence_parallel=self.sequence_parallel and self.tp > 1,
            sizes=self.sizes or "fixed",
            eval_batch=self.eval_batch or (self.code.eval_batch if self.eval_rows else None),
        )

    def _check_task(self) -> None:
        if self.task == "dpo" and self.pp > 1:
            raise UsageError("DPO is not planned in a pipeline. Use --zero 3 for --pp.", "task")
        if self.eval_rows and not (self.eval_batch or self.code.eval_batch):
            raise UsageError("--eval-rows needs an evaluation. Add --eval-batch N.", "eval_rows")

    def _check_engine(self) -> None:
        for name in () if self.code.has_engine else ENGINE_OPTIONS:
            if getattr(self, name) != getattr(TrainingSetup, name):
                raise UsageError(f"{flag(name)} is DeepSpeed's. Add --framework deepspeed.", name)

    def _check_fsdp(self) -> None:
        if self.has_fsdp and self.weights == "int8":
            words = "FSDP2 cannot shard bitsandbytes' int8 weights. Use --weights nf4, or --zero 0."
            raise UsageError(words, "weights")
        if self.has_fsdp and self.optimizer.startswith("paged"):
            raise UsageError(
                "bitsandbytes' paged optimizers crash on FSDP2's shards. Use --optimizer "
                "adamw8bit, which torchao has, or --offload.",
                "optimizer",
            )

    def _check_offloading(self) -> None:
        if "parameters" in self.offload and self.zero < 3:
            raise UsageError("only sharded parameters can be offloaded. Add --zero 3.", "offload")
        if "activations" in self.offload and self.recompute == "auto":
            raise UsageError(
                "--recompute auto does not weigh offloading. Use none or full.", "recompute"
            )

    def _check_pipeline(self) -> None:
        if self.interleave > 1 and self.pp == 1:
            raise UsageError("--interleave needs a pipeline. Add --pp 2 or more.", "interleave")
        if self.interleave > 1 and self.schedule == "1f1b" and self.microbatches % self.pp:
            above = -(-self.microbatches // self.pp) * self.pp
            raise UsageError(
                f"an interleaved pipeline of {self.pp} stages needs a multiple of {self.pp} "
                f"micro-batches. --microbatches {above} would work.",
                "microbatches",
            )

    @property
    def has_fsdp(self) -> bool:
        return self.code.has_fsdp and self.shards == 3

    @property
    def loads_in_fp32(self) -> bool:
        """fp16 needs fp32 weights to step, unless only adapters are trained."""
        if self.precision == "fp16":
            return self.code.has_fsdp and (self.code.loads_fp32 or not self.lora)
        return self.precision in ("fp32", "autocast")

    @property
    def held_as(self) -> str:
        """The precision whose sizes this one has.

        Under FSDP2 a policy takes the place of autocast's casts. DeepSpeed keeps a master copy.
        """
        if self.has_fsdp and (self.precision == "mixed" or self.code.autocasts):
            return "fp32" if self.precision == "fp32" else "bf16"
        if self.precision == "fp16" and self.code.has_fsdp:
            return "autocast" if self.loads_in_fp32 else "bf16"
        has_master = self.precision == "fp16" or (self.precision == "bf16" and self.code.has_engine)
        return "mixed" if has_master else self.precision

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

    @property
    def keeps_whole_gradients(self) -> bool:
        """Whether FSDP holds unsharded gradients between micro-batches."""
        accumulates = self.has_fsdp and self.microbatches > 1
        return accumulates and self.code.defers_reduction and not self.sync_each_batch

    @cached_property
    def engine(self) -> ZeroEngine | None:
        """DeepSpeed's pipelines, and offloading without ZeRO, are planned as the textbook's."""
        if self.pp > 1 or (self.zero == 0 and "optimizer" in self.offload):
            return None
        return self.code.engine({name: getattr(self, name) for name in ENGINE_OPTIONS})

    def data_parallel(self) -> DataParallel:
        """Megatron-LM always has a gradient buffer, and PyTorch from the second micro-batch on."""
        zero = self.zero if self.engine else self.shards
        experts = self.replicas * self.tp // (self.ep * (self.expert_tp or self.tp))
        has_sums = self.keeps_gradient_buffer or self.microbatches > 1 or self.fp32_gradients
        least_offloading = 1 if self.engine else 2
        return DataParallel(
            ranks=self.replicas,
            expert_ranks=experts,
            zero=zero,
            accumulates=has_sums and not self.keeps_whole_gradients,
            fp32_gradients=self.fp32_gradients,
            has_buckets=not (self.keeps_gradient_buffer or self.zero or self.code.has_engine),
            fsdp=self._fsdp() if self.has_fsdp else None,
            defers_reduction=self.keeps_whole_gradients,
            engine=self.engine,
            offloads_weights="parameters" in self.offload,
            offloads_gradients="optimizer" in self.offload
            and ("parameters" in self.offload if self.has_fsdp else zero >= least_offloading),
        )

    def _fsdp(self) -> Fsdp:
        is_widened = self.unquantised == "fp32" and self.weights in ("nf4", "int8")
        frozen = dtypes.FLOAT32 if self.loads_in_fp32 or is_widened else None
        return replace(self.code.fsdp(self.precision), frozen_dtype=frozen)

    @property
    def keeps_gradient_buffer(self) -> bool:
        own = self.code.has_engine and self.zero == 3
        return own or STACKS[self.kernels].keeps_gradient_buffer

    def stepper(self) -> Optimizer:
        return Optimizer(
            self.optimizer,
            self.optimizer_impl,
            has_master=self.held_as == "mixed",
            on_host="optimizer" in self.offload,
            spares_embeddings=self.code.spares_embeddings,
        )
