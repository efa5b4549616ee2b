"""A forward pass with no cache and no gradients, as a reference or a reward model runs."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import pairwise

from liverange.analysis.analyzer import Analyzer
from liverange.commands.plan import order_name
from liverange.commands.train.models import Transformer
from liverange.commands.transformers import (
    ConfigOptions,
    context_of,
    expect_layout,
    window_notes,
)
from liverange.frameworks.layout_options import LayoutOptions
from liverange.frameworks.serving_options import FLOATS
from liverange.frameworks.training_options import MAX_LOSS_CHUNKS
from liverange.frameworks.training_setup import TrainingSetup
from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.builder import build_forward
from liverange.frontends.transformer.config import read_architecture
from liverange.frontends.transformer.quantization import WEIGHT_FORMATS
from liverange.frontends.transformer.recipe import Recipe
from liverange.ir import dtypes
from liverange.jobs.footprint import Footprint
from liverange.results.phases import ForwardBasis, ForwardPlan
from liverange.results.plan import Plan
from liverange.support.errors import UsageError
from liverange.support.option_kinds import Choice, Count
from liverange.support.options import option
from liverange.transforms.training.pipeline import split_layers


@dataclass(frozen=True, kw_only=True)
class ForwardSetup(LayoutOptions):
    precision: str | None = option(None, Choice(FLOATS), "Of the activations. Default: bf16.")
    weights: str | None = option(None, Choice(WEIGHT_FORMATS), "Default: as in the config.")
    output: str = option("logprobs", Choice(("logprobs", "logits", "last")), "What it computes.")
    loss_chunks: int = option(1, Count(most=MAX_LOSS_CHUNKS), "Parts of the log-probabilities.")
    dp: int = option(1, Count(), "Data-parallel ranks.")
    zero: int = option(0, Count(0, 3), "3 shards the weights over them.")

    def recipe(self, model: Architecture, trainer: TrainingSetup | None) -> Recipe:
        """On a trainer's weights it runs that trainer's code, without the adapters."""
        if self.loss_chunks > 1 and self.output != "logprobs":
            raise UsageError('--loss-chunks is for output = "logprobs". Leave it out.')
        if trainer:
            plain = replace(trainer, recompute="none", loss="plain", task="lm")
            base = Transformer(model).recipe(plain)
            base = replace(base, training=False, lora_rank=0, lora_targets=frozenset())
        else:
            dtype = dtypes.dtype(
                self.precision or (self.weights in FLOATS and self.weights) or "bf16"
            )
            weights = model.frozen_format(self.weights)
            base = Recipe(stored=dtype, compute=dtype, weights=weights, tp=self.tp)
        return replace(
            base,
            flash=self.attention != "eager",
            capability=self.part(ForwardSetup).capability,
            masks_windows=self.attention == "sdpa" and base.kernels == "transformers",
            all_logits=self.output != "last",
            scores=self.output == "logprobs",
            loss_chunks=self.loss_chunks,
        )


@dataclass(frozen=True, kw_only=True)
class ForwardOptions(ForwardSetup, ConfigOptions):
    def plan(self, trainer: TrainingSetup | None = None) -> ForwardPlan:
        """Of the fullest stage. On a trainer's weights, of the one with the most activations."""
        model, target = read_architecture(self.model, self.set), self.stateful_target()
        expect_layout(model, self.tp, self.pp)
        recipe, sizes = self.recipe(model, trainer), self.given_dims()
        stages = split_layers(len(model.layers), self.pp, 1)
        graphs = (build_forward(model, recipe, layers).graph for (layers,) in stages)
        analyzers = [Analyzer(graph, target, self.order, self.time_limit) for graph in graphs]
        limit = self.limit(target, self.tp * self.pp * (self.dp if self.zero == 3 else 1))
        bases = (
            ForwardBasis(
                graph=analyzer.graph,
                usage=(usage := analyzer.usage(sizes)),
                footprint=Footprint.of(usage, limit),
                notes=window_notes(model, recipe, sizes.get("seq")),
                context=context_of(model),
                settings=self.part(ForwardSetup).values(),
            )
            for analyzer in analyzers
        )
        plans = [ForwardPlan(basis, order_name(analyzers[0])) for basis in bases]
        return max(plans, key=lambda p: (p.activation_peak_bytes if trainer else p.peak_bytes) or 0)


def gathered_bytes(plan: Plan) -> int:
    """What FSDP has whole at one time: a layer, the next one, and all outside the layers."""
    sizes = Counter[str]()
    for tensor in plan.tensors:
        if tensor.role == "weight" and tensor.buffer == tensor.name:
            sizes[plan.basis.graph.blocks.of(tensor.module) or ""] += tensor.bytes or 0
    outside = sizes.pop("", 0)
    return outside + max(map(sum, pairwise([0, *sizes.values()])))
