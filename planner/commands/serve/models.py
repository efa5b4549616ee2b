"""What `serve` asks of a model, and how a transformer of a built-in family answers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Protocol

from liverange.commands.transformers import context_of, expect_layout, window_notes
from liverange.frameworks.serving_setup import ServingSetup
from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.blocks.base import Kept
from liverange.frontends.transformer.blocks.latent import LatentAttention
from liverange.frontends.transformer.builder import build_forward
from liverange.frontends.transformer.paging import layers_by_kind
from liverange.ir.program import Program
from liverange.jobs.devices import Budget
from liverange.results.plan_parts import Context
from liverange.support.notes import Note


class Servable(Protocol):
    @property
    def architecture(self) -> Architecture | None:
        """With one, it can be built again: split, in other formats, in chunks or with a pool."""

    @property
    def context(self) -> Context | None: ...

    def stand_in(self) -> Architecture | None:
        """One with the same weights and cache, if it has no architecture of its own."""

    def checked(self, setup: ServingSetup, budget: Budget | None) -> ServingSetup:
        """The setup as this model runs it. An option that cannot apply is a `UsageError`."""

    def stages(self, setup: ServingSetup, pooled: bool) -> list[Program]:
        """Each with a cache of `batch` sequences of `seq` tokens, or with a pool."""

    def parameters(self, stages: Sequence[Program]) -> int: ...

    def settings(self, setup: ServingSetup) -> dict[str, Any]: ...

    def described(self, setup: ServingSetup) -> str: ...

    def notes(self, setup: ServingSetup, dims: Mapping[str, object]) -> Iterator[str]: ...


@dataclass(frozen=True, eq=False)
class BuiltModel:
    architecture: Architecture

    @property
    def context(self) -> Context:
        return context_of(self.architecture)

    def stand_in(self) -> Architecture:
        return self.architecture

    def checked(self, setup: ServingSetup, budget: Budget | None) -> ServingSetup:
        expect_layout(self.architecture, setup.tp, setup.pp)
        return setup.checked(self.architecture, budget)

    def stages(self, setup: ServingSetup, pooled: bool) -> list[Program]:
        model = setup.engine.served(self.architecture, setup)
        recipe, sizes = setup.recipe(model, pooled), setup.step_sizes(setup.chunk)

        def build(layers: range, folded: bool) -> Program:
            program = build_forward(model, recipe, layers, folded)
            dims = {name: size for name, size in sizes.items() if name in program.graph.symbols}
            if not {"batch", "seq"} & program.graph.symbols.keys():  # A pool takes them as numbers.
                dims = {name: size for name, size in dims.items() if isinstance(size, int)}
            whole = cache(lambda: build(layers, False).graph) if program.blocks.repeats else None
            return replace(program, graph=replace(program.graph, dims=dims, unfolded=whole))

        return [build(layers, True) for layers in setup.stage_layers(model)]

    def parameters(self, stages: Sequence[Program]) -> int:
        """A tied head counts once."""
        return sum({p.tensor.name: own.count(p) for own in stages for p in own.parameters}.values())

    def settings(self, setup: ServingSetup) -> dict[str, Any]:
        weights = self.architecture.frozen_format(setup.weights)
        return setup.values() | {"weights": weights.name if weights else setup.precision}

    def described(self, setup: ServingSetup) -> str:
        return _described(setup, self.architecture)

    def notes(self, setup: ServingSetup, dims: Mapping[str, object]) -> Iterator[str]:
        model = self.architecture
        yield from window_notes(model, setup.recipe(model), dims.get("seq"))
        if not model.causal and setup.logits == "last":
            yield Note(
                "encoder-head",
                "this encoder's head is planned on one token, as for embeddings or a classifier. "
                "A masked language model makes logits for all of them: add --logits all.",
                "logits",
            )


def _described(setup: ServingSetup, model: Architecture) -> str:
    weights = setup.recipe(model).weights
    listed = ", and listed modules as listed" if weights and weights.exceptions else ""
    scales = (
        f" ({weights.scales}; embeddings and head not quantised{listed})"
        if weights and weights.scales
        else ""
    )
    parts = [
        f"{setup.precision} precision",
        f"{weights.name if weights else setup.precision} weights{scales}",
        f"{setup.kernels} kernels",
        *([f"the accounting of vLLM {setup.vllm_version}"] if setup.vllm_version else []),
        f"{setup.attention} attention",
        *(
            ["padded prompts"]
            if setup.recipe(model).masks_windows and setup.sizes == "varying"
            else []
        ),
        *(["no compilation or CUDA graphs"] if setup.enforce_eager else []),
        *([f"{setup.speculative_tokens} draft tokens"] if setup.speculative_tokens else []),
        f"prefill {setup.chunk:,} tokens a step" if setup.chunk else "whole prompts at once",
        "logits for all tokens" if setup.logits == "all" else "logits for the last token",
        f"tp {setup.tp}, pp {setup.pp}" if setup.ranks * setup.pp > 1 else "one device",
    ]
    if setup.ep > 1:
        replicas = f" ({setup.ep // setup.tp} data-parallel ranks, each with this batch)"
        parts.append(f"ep {setup.ep}{replicas if setup.ep > setup.tp else ''}")
    if setup.max_seqs:
        parts.append(f"up to {setup.max_seqs:,} sequences a step")
    if model.causal:
        pages = f" in pages of {setup.block_size} tokens" if setup.block_size != 1 else ""
        parts.append(
            f"{'latent ' if model.blocks_of(LatentAttention) else ''}{setup.kv_dtype} cache{pages}"
        )
    policies = (_policy(kept, len(layers)) for kept, layers in layers_by_kind(model).items())
    return f"{', '.join(parts)}.{''.join(policies)}"


def _policy(kept: Kept, layers: int) -> str:
    those = f"{layers} layers" if layers > 1 else "One layer"
    if kept.is_recurrent:
        verb = "keep" if layers > 1 else "keeps"
        return f" {those} {verb} a state for each sequence, whatever its length."
    span = "chunk" if kept.is_chunked else "window"
    verb = "cache only their" if layers > 1 else "caches only its"
    return f" {those} {verb} {span} of {kept.window:,} tokens." if kept.window else ""
