"""The graph of each pipeline stage of a training run. Without a pipeline there is one stage."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.attention import SCORES
from liverange.frontends.transformer.builder import build_forward
from liverange.frontends.transformer.head import CHUNKS
from liverange.ir.dims import Dim, Substitution
from liverange.ir.errors import UsageError
from liverange.ir.graph import Node
from liverange.ir.progress import report_progress
from liverange.ir.tensors import Tensor
from liverange.scenarios.training_setup import TrainingSetup
from liverange.transforms.data_parallel import unit_of
from liverange.transforms.pipeline import in_flight, split_layers
from liverange.transforms.recompute import Dropped, inside_regions, never_saved
from liverange.transforms.step import Passes, TrainingStep, training_step

_USUAL_SIZE = {"batch": 1, "seq": 4096}
"""At which a stage's chunks are weighed while the dimensions have no values."""


@dataclass(frozen=True, eq=False)
class Stage:
    model: Architecture
    setup: TrainingSetup
    index: int
    layers: Sequence[range]
    """One range for each chunk."""

    @cached_property
    def chunks(self) -> list[Passes]:
        """Before any recomputation."""
        report_progress(f"Building stage {self.index + 1} of {self.setup.pp}")
        recipe = self.setup.recipe(self.model)
        # transformers asks for the embeddings' gradient when it turns checkpointing on.
        asks = bool(self.setup.lora) and self.setup.recompute == "full" and not recipe.fused
        return [Passes.of(build_forward(self.model, recipe, part), asks) for part in self.layers]

    @cached_property
    def in_flight(self) -> list[tuple[int, ...]]:
        return self._in_flight([len(part) for part in self.layers])

    def _in_flight(self, weights: Sequence[int]) -> list[tuple[int, ...]]:
        setup = self.setup
        schedule = setup.schedule if setup.pp > 1 else "1f1b"
        return in_flight(weights, self.index, setup.pp, setup.microbatches, schedule)

    @cached_property
    def step(self) -> TrainingStep:
        """Under `auto`, which chooses for given dimensions, this is the step under `full`."""
        return self._step(self._passes, _USUAL_SIZE)

    def step_at(self, dims: Mapping[str, Dim]) -> TrainingStep:
        """`step`, unless another moment of an interleaved schedule is fuller at these sizes."""
        sizes = _USUAL_SIZE | {name: size for name, size in dims.items() if isinstance(size, int)}
        is_usual = self._held(self._passes, sizes) == self._held(self._passes, _USUAL_SIZE)
        return self.step if is_usual else self._step(self._passes, sizes)

    @cached_property
    def _passes(self) -> list[Passes]:
        recompute = self.setup.recompute
        return self.passes_without({}, "full" if recompute == "auto" else recompute)

    def passes_without(self, chosen: Dropped, recompute: str = "none") -> list[Passes]:
        return [chunk.without({**_dropped(chunk, recompute), **chosen}) for chunk in self.chunks]

    def step_without(self, chosen: Dropped) -> TrainingStep:
        return self._step(self.passes_without(chosen), _USUAL_SIZE)

    def _step(self, chunks: Sequence[Passes], sizes: Mapping[str, int]) -> TrainingStep:
        held = self._held(chunks, sizes)
        return training_step(chunks, held, self.setup.data_parallel(), self.setup.stepper())

    def _held(self, chunks: Sequence[Passes], sizes: Mapping[str, int]) -> list[tuple[int, ...]]:
        """Chunks of as many layers can differ, as where dense layers come before experts."""
        if len(chunks) == 1:
            return self.in_flight
        return self._in_flight([_saved_bytes(chunk, sizes) for chunk in chunks])

    @property
    def kind(self) -> Hashable:
        """Of the stages that are alike in this, the earliest has the most in flight."""
        model = self.model
        layers = [[(model.has_experts(i), model.window(i)) for i in part] for part in self.layers]
        return self.index == 0, self.index == self.setup.pp - 1, str(layers)


def make_stages(model: Architecture, setup: TrainingSetup) -> list[Stage]:
    layers = split_layers(model.layers, setup.pp, setup.interleave)
    return [Stage(model, setup, index, parts) for index, parts in enumerate(layers)]


def parameter_counts(stages: Sequence[Stage]) -> tuple[int, int]:
    """The whole model's parameters, and those that are trained. A tied head counts once."""
    found = {p.tensor.name: p for s in stages for chunk in s.chunks for p in chunk.parameters}
    trained = sum(parameter.count for parameter in found.values() if parameter.trainable)
    if not trained:
        raise UsageError("no layer of this model is among the LoRA targets. Try q,k,v,o.")
    return sum(p.count for p in found.values() if not p.is_adapter), trained


def _saved_bytes(chunk: Passes, dims: Mapping[str, int]) -> int:
    sizes = map(Substitution(dims), (t.type.nbytes or 0 for t in chunk.saved))
    return sum(size for size in sizes if isinstance(size, int))


def _dropped(chunk: Passes, recompute: str) -> dict[Tensor, Hashable]:
    def region(node: Node) -> str | None:
        if node.scope.startswith(CHUNKS):
            return node.scope.removesuffix(".loss")
        if recompute == "selective" and node.scope.endswith(SCORES):
            return node.scope
        return unit_of(node.scope) if recompute == "full" else None

    return never_saved(chunk.graph) | inside_regions(chunk.graph, region)
