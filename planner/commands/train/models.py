"""A transformer of a built-in family, as `train` sees it."""

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from liverange.analysis.usage import Usage
from liverange.commands.train import notes
from liverange.commands.train.allowances import allowances
from liverange.commands.train.stages import Trainable
from liverange.commands.transformers import (
    context_of,
    divisors,
    expect_layout,
    listed,
    window_notes,
)
from liverange.frameworks import peft
from liverange.frameworks.libraries import has_liger, has_tiled_loss
from liverange.frameworks.training_setup import TrainingSetup
from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.builder import build_forward
from liverange.frontends.transformer.recipe import Evaluation, Recipe
from liverange.ir import dtypes
from liverange.ir.program import Program
from liverange.jobs.job import Allowance
from liverange.results.plan_parts import Context
from liverange.support.errors import UsageError
from liverange.transforms.training.step import Passes


@dataclass(frozen=True, eq=False)
class Transformer(Trainable):
    architecture: Architecture
    _built: dict[Hashable, Passes] = field(default_factory=dict)
    """The folded passes so far. Most changes to a setup leave them as they are."""

    @property
    def depth(self) -> int:
        return len(self.architecture.layers)

    @property
    def context(self) -> Context:
        return context_of(self.architecture)

    def checked(self, setup: TrainingSetup) -> TrainingSetup:
        model = self.architecture
        expect_layout(model, setup.tp, setup.pp, setup.interleave)
        setup = _with_experts_placed(setup.checked(), model)
        if setup.cp > 1 and not all(block.splits_context for block in model.blocks):
            raise UsageError(
                f"--cp is planned only for full or sliding attention, and {model.name} has other "
                "layers. Leave it out."
            )
        setup = _with_widths_filled(_with_targets(_with_task(setup, model), model), model)
        if setup.code.is_real_code and setup.attention == "sdpa" and not model.has_sdpa:
            return replace(setup, attention="eager").checked()
        return setup

    def recipe(self, setup: TrainingSetup) -> Recipe:
        weights = self.architecture.frozen_format(setup.weights) if setup.lora else None
        is_bitsandbytes = bool(setup.code.has_fsdp and weights and weights.is_bitsandbytes(True))
        is_transformers, (stored, compute) = setup.kernels == "transformers", setup.formats()
        is_widened = setup.unquantised == "fp32" and weights and weights.is_bitsandbytes(True)
        if is_widened and not (setup.has_fsdp and setup.code.autocasts):  # A policy casts it back.
            stored = dtypes.FLOAT32
            compute = compute if setup.autocasts or setup.held_as == "autocast" else stored
        return Recipe(
            kernels=setup.code.stack or setup.kernels,
            flash=setup.attention != "eager",
            capability=setup.capability,
            masks_windows=setup.attention == "sdpa" and is_transformers,
            stored=stored,
            compute=compute,
            amp=setup.autocasts,
            weights=weights,
            training=True,
            length_multiple=setup.code.length_multiple(setup.attention, setup.capability),
            task=setup.task or "lm",
            padded=setup.sizes == "varying" and is_transformers and setup.cp == 1,
            loss_chunks=setup.loss_chunks,
            loss=setup.loss,
            widens_logits=setup.code.autocasts,
            lora_rank=setup.lora,
            lora_targets=frozenset(setup.lora_targets if setup.lora else ()),
            lora_dtype=_adapter_dtype(setup),
            lora_dropout=setup.lora_dropout,
            adapts_experts=_follows_peft(setup) and peft.adapts_experts(self.architecture),
            keeps_input_dtype=is_bitsandbytes,
            tp=setup.tp,
            sequence_parallel=setup.sequence_parallel,
            cp=setup.cp,
            ep=setup.ep,
            whole_experts=setup.tp > 1 and setup.expert_tp == 1,
            imbalance=setup.imbalance,
            # transformers asks for the embeddings' gradient when it turns checkpointing on.
            embeddings_want_gradient=bool(setup.lora)
            and setup.recompute == "full"
            and is_transformers,
        )

    def passes(self, setup: TrainingSetup, blocks: range, folded: bool) -> Passes:
        recipe = self.recipe(setup)
        if not folded:
            return Passes.of(build_forward(self.architecture, recipe, blocks))
        passes = self._folded(recipe, blocks, None)
        if apart := _where_bucket_fills(setup, passes.program):
            return self._folded(recipe, blocks, apart)
        return passes

    def _folded(self, recipe: Recipe, blocks: range, apart: str | None) -> Passes:
        if (key := (recipe, blocks, apart)) not in self._built:
            program = build_forward(self.architecture, recipe, blocks, True, apart)
            self._built[key] = Passes.of(program)
        return self._built[key]

    can_evaluate = True

    def evaluation(
        self, setup: TrainingSetup, blocks: range, kind: Evaluation, folded: bool
    ) -> Program:
        recipe = replace(self.recipe(setup), evaluation=kind)
        return build_forward(self.architecture, recipe, blocks, folded)

    def kind(self, blocks: range) -> Hashable:
        return self.architecture.layers[blocks.start : blocks.stop]

    def allowances(self, setup: TrainingSetup, usage: Usage) -> tuple[Allowance, ...]:
        return tuple(allowances(self.architecture, setup, usage))

    def described(self, setup: TrainingSetup) -> str:
        return notes.described(setup, self.recipe(setup).weights)

    def notes(self, setup: TrainingSetup, dims: Mapping[str, object]) -> Iterator[str]:
        recipe = self.recipe(setup)
        yield from window_notes(self.architecture, recipe, dims.get("seq"))
        yield from notes.setup_notes(setup)
        yield from notes.model_notes(setup, self.architecture, recipe)


def _where_bucket_fills(setup: TrainingSetup, program: Program) -> str | None:
    """The layer from which on DeepSpeed reduces gradients, if folding would hide it."""
    if setup.engine is None or setup.zero < 2:
        return None
    from liverange.transforms.training.deepspeed import first_full_bucket

    blocks = program.blocks
    name = first_full_bucket(program.parameters, blocks, setup.engine.reduce_bucket)
    is_own = name in blocks.names and blocks.copies(name or "") == 1
    return None if is_own else name


def _with_task(setup: TrainingSetup, model: Architecture) -> TrainingSetup:
    task = setup.task or model.task
    if task == "dpo" and not model.causal:
        raise UsageError(f"DPO is for causal language models, and {model.name} is not.", "task")
    if setup.loss in ("liger", "tiled") and (task == "classification" or not model.causal):
        remedy = "Use --framework trainer" if "loss" in setup.code.defaults else "Leave it out"
        raise UsageError(
            f"--loss {setup.loss} is for causal language models, and {model.name} is not trained "
            f"as one. {remedy}.",
            "loss",
        )
    if (
        setup.loss == "liger"
        and setup.code.is_real_code
        and (task == "dpo" or not has_liger(model))
    ):
        subject = "DPO" if task == "dpo" else f"{model.family} models"
        raise UsageError(
            f"Liger has no fused loss for {subject}, so the logits stay. Leave out --loss liger, "
            "or use --framework trl, whose head is fused.",
            "loss",
        )
    if setup.loss == "tiled" and not has_tiled_loss(model):
        raise UsageError(
            f"TRL's fused head crashes on {model.family} models. Use --framework trainer.", "loss"
        )
    if task == "classification" and setup.loss_chunks > 1:
        raise UsageError("a classifier has no logits to take in chunks.", "loss_chunks")
    return replace(setup, task=task)


def _follows_peft(setup: TrainingSetup) -> bool:
    return bool(setup.lora) and setup.code.kernels == "transformers"


def _with_targets(setup: TrainingSetup, model: Architecture) -> TrainingSetup:
    targets = tuple(setup.lora_targets) or peft.default_targets(model)
    if _follows_peft(setup):
        peft.expect_targets(model, targets, setup.lora_dropout)
    return replace(setup, lora_targets=targets)


def _with_widths_filled(setup: TrainingSetup, model: Architecture) -> TrainingSetup:
    """As the Trainer fills in `auto` in DeepSpeed's config."""
    if setup.reduce_bucket_size == "auto":
        setup = replace(setup, reduce_bucket_size=model.hidden**2)
    if setup.prefetch_bucket_size == "auto":
        setup = replace(setup, prefetch_bucket_size=int(0.9 * model.hidden**2))
    return setup


def _adapter_dtype(setup: TrainingSetup) -> dtypes.DType | None:
    """FSDP2's policy gathers adapters, like all else, in the dtype of the passes."""
    has_policy = setup.has_fsdp and setup.code.fsdp(setup.precision).shard_dtype
    return dtypes.dtype(setup.lora_dtype) if setup.lora_dtype and not has_policy else None


def _with_experts_placed(setup: TrainingSetup, model: Architecture) -> TrainingSetup:
    """Experts are spread over the ranks that do not split them, so there are enough of those."""
    count = model.expert_count or 1
    if count % setup.ep:
        has = f"{count} experts" if model.expert_count else "no experts"
        valid = listed(divisors(count))
        raise UsageError(
            f"--ep {setup.ep} cannot be: {model.name} has {has}. These would work: {valid}."
        )
    if setup.expert_tp not in (None, 1, setup.tp):
        raise UsageError(f"--expert-tp can be 1, or --tp, which is {setup.tp}.")
    spare = setup.tp // (setup.expert_tp or setup.tp)
    if spare > 1 and not setup.sequence_parallel:
        raise UsageError(
            "with --expert-tp 1 each rank routes its own tokens. Add --sequence-parallel."
        )
    least = setup.ep // math.gcd(setup.ep, spare * setup.cp)
    dp = least if setup.dp == 1 else setup.dp
    if dp % least:
        raise UsageError(f"--dp must be a multiple of --ep, such as {-(-dp // least) * least}.")
    if setup.imbalance > setup.ep:
        raise UsageError(f"--imbalance must be from 1 (even routing) to --ep, which is {setup.ep}.")
    return replace(setup, dp=dp)
