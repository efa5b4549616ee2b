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
from liverange.frameworks.training_setup import TrainingSetup
from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.builder import build_forward
from liverange.frontends.transformer.recipe import Recipe
from liverange.ir import dtypes
from liverange.jobs.job import Allowance
from liverange.results.plan import Context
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
        if setup.loss == "liger" and not model.causal:
            raise UsageError(
                f"--loss liger is for causal language models, and {model.name} is not."
            )
        if setup.code.is_real_code and setup.attention == "sdpa" and not model.has_sdpa:
            return replace(setup, attention="eager").checked()
        return setup

    def recipe(self, setup: TrainingSetup) -> Recipe:
        weights = self.architecture.frozen_format(setup.weights) if setup.lora else None
        is_bitsandbytes = bool(setup.code.has_fsdp and weights and weights.is_bitsandbytes(True))
        is_transformers, (stored, compute) = setup.kernels == "transformers", setup.formats()
        if setup.unquantised == "fp32" and weights and weights.is_bitsandbytes(True):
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
            loss_chunks=setup.loss_chunks,
            loss=setup.loss,
            widens_logits=setup.code.autocasts,
            lora_rank=setup.lora,
            lora_targets=frozenset(setup.lora_targets if setup.lora else ()),
            lora_dtype=_adapter_dtype(setup),
            lora_dropout=setup.lora_dropout,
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
        key = (recipe := self.recipe(setup), blocks)
        if not folded:
            return Passes.of(build_forward(self.architecture, recipe, blocks))
        if key not in self._built:
            self._built[key] = Passes.of(build_forward(self.architecture, recipe, blocks, True))
        return self._built[key]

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
