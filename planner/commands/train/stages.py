"""What `train` asks of a model, and the graph of each pipeline stage. There may be just one."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, ClassVar, Self

from liverange.analysis.analyzer import Analyzer
from liverange.analysis.usage import Usage
from liverange.commands.train.jobs import training_jobs
from liverange.frameworks.training_setup import TrainingSetup
from liverange.frontends.transformer.recipe import Evaluation
from liverange.ir.graph import Graph
from liverange.ir.program import Program
from liverange.ir.symbolic.dims import Dim, Substitution
from liverange.jobs.job import Allowance, Job
from liverange.results.plan_parts import Context
from liverange.support.errors import UsageError
from liverange.support.progress import report_progress
from liverange.transforms.training.pipeline import in_flight, split_layers
from liverange.transforms.training.recompute import Dropped
from liverange.transforms.training.step import Passes, TrainingStep, evaluation_step, training_step

_USUAL_SIZE = {"batch": 1, "seq": 4096}
"""At which a stage's chunks are weighed while the dimensions have no values."""


class Trainable(ABC):
    """A model that is built from its config, or one that is traced."""

    @property
    @abstractmethod
    def depth(self) -> int:
        """How many blocks a pipeline has to divide."""

    @property
    @abstractmethod
    def context(self) -> Context | None: ...

    @abstractmethod
    def checked(self, setup: TrainingSetup) -> TrainingSetup:
        """The setup as this model runs it. An option that cannot apply is a `UsageError`."""

    @abstractmethod
    def passes(self, setup: TrainingSetup, blocks: range, folded: bool) -> Passes:
        """One micro-batch through these blocks, before any recomputation."""

    @abstractmethod
    def described(self, setup: TrainingSetup) -> str: ...

    @abstractmethod
    def notes(self, setup: TrainingSetup, dims: Mapping[str, object]) -> Iterator[str]: ...

    can_evaluate: ClassVar[bool] = False

    def evaluation(
        self, setup: TrainingSetup, blocks: range, kind: Evaluation, folded: bool
    ) -> Program:
        """A batch of an evaluation through these blocks, if it `can_evaluate`."""
        raise NotImplementedError

    def kind(self, blocks: range) -> Hashable:
        """Equal for ranges whose passes differ only in names."""
        return blocks

    def stages(self, setup: TrainingSetup) -> list["Stage"]:
        layers = split_layers(self.depth, setup.pp, setup.interleave)
        return [Stage(self, setup, index, parts) for index, parts in enumerate(layers)]

    def settings(self, setup: TrainingSetup) -> dict[str, Any]:
        """Every option in force."""
        return setup.values()

    def allowances(self, setup: TrainingSetup, usage: Usage) -> tuple[Allowance, ...]:
        return ()

    def text_parameters(self, setup: TrainingSetup) -> int | None:
        """Its count of parameters, where the graph has more than the text model's."""
        return None

    @property
    def checkpointable(self) -> Sequence[str]:
        """Its modules that can be checkpointed, if it can recompute only whole ones."""
        return ()

    def checkpointing(self, modules: Sequence[str]) -> Self:
        """The same model with just these of them checkpointed."""
        return self


@dataclass(frozen=True, eq=False)
class Stage:
    model: Trainable
    setup: TrainingSetup
    index: int
    layers: Sequence[range]
    """One range for each chunk."""
    folded: bool = True

    @cached_property
    def _evaluating(self) -> dict[Evaluation, list[Analyzer]]:
        return {}

    @cached_property
    def unfolded(self) -> "Stage":
        return replace(self, folded=False) if self.folded else self

    @cached_property
    def chunks(self) -> list[Passes]:
        """Before any recomputation."""
        report_progress(f"Building stage {self.index + 1} of {self.setup.pp}")
        return [self.model.passes(self.setup, part, self.folded) for part in self.layers]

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
        return self._usual_step(_USUAL_SIZE)

    def step_at(self, dims: Mapping[str, Dim]) -> TrainingStep:
        """`step`, unless another moment of an interleaved schedule is fuller at these sizes."""
        sizes = _USUAL_SIZE | {name: size for name, size in dims.items() if isinstance(size, int)}
        is_usual = self._held(self._passes, sizes) == self._held(self._passes, _USUAL_SIZE)
        return self.step if is_usual else self._usual_step(sizes)

    def quick_step(self, sizes: Mapping[str, int]) -> TrainingStep:
        """For a search, which needs figures at these sizes and no formula."""
        return self.step_at(sizes)

    def passes_without(self, chosen: Dropped, recompute: str = "none") -> list[Passes]:
        chunks = [chunk.recomputing(recompute, chosen) for chunk in self.chunks]
        return [c.offloading() for c in chunks] if "activations" in self.setup.offload else chunks

    def step_without(self, chosen: Dropped) -> TrainingStep:
        return self._step(self.passes_without(chosen), _USUAL_SIZE)

    def jobs(self, usage: Usage, evaluations: Sequence[Usage]) -> list[Job]:
        """Each course that a rank of this stage may take, and that must fit."""
        allowances = self.model.allowances(self.setup, usage)
        kept = self.chunks[0].kept_by_loss
        return training_jobs(self.setup, self.index, usage, kept, evaluations, allowances)

    def evaluations(self, usage: Usage, batch: int | None) -> list[Usage]:
        """Of each chunk, at this batch and at the length that `usage` has."""
        if not batch:
            return []
        rows, target = self.setup.eval_rows, usage.lifetimes.storage.target
        kind = Evaluation(batch, rows, self.setup.dp) if rows else Evaluation()
        if kind not in self._evaluating:
            graphs = (self._evaluation(part, kind, self.folded) for part in self.layers)
            self._evaluating[kind] = [Analyzer(graph, target) for graph in graphs]
        dims = {n: size for n, size in usage.binding.values.items() if isinstance(size, int)}
        return [analyzer.usage(dims | {"batch": batch}) for analyzer in self._evaluating[kind]]

    def _evaluation(self, blocks: range, kind: Evaluation, folded: bool) -> Graph:
        program = self.model.evaluation(self.setup, blocks, kind, folded)
        graph = evaluation_step(program, self.setup.data_parallel())
        if not graph.blocks.repeats:
            return graph
        return replace(graph, unfolded=cache(lambda: self._evaluation(blocks, kind, False)))

    @property
    def kind(self) -> Hashable:
        """Of the stages that are alike in this, the earliest has the most in flight."""
        layers = tuple(map(self.model.kind, self.layers))
        return self.index == 0, self.index == self.setup.pp - 1, layers

    @cached_property
    def _passes(self) -> list[Passes]:
        recompute = self.setup.recompute
        return self.passes_without({}, "full" if recompute == "auto" else recompute)

    def _usual_step(self, sizes: Mapping[str, int]) -> TrainingStep:
        step = self._step(self._passes, sizes)
        if not step.graph.blocks.repeats:
            return step
        whole = cache(lambda: self.unfolded._usual_step(sizes).graph)
        return replace(step, graph=replace(step.graph, unfolded=whole))

    def _step(self, chunks: Sequence[Passes], sizes: Mapping[str, int]) -> TrainingStep:
        held = self._held(chunks, sizes)
        return training_step(chunks, held, self.setup.data_parallel(), self.setup.stepper())

    def _held(self, chunks: Sequence[Passes], sizes: Mapping[str, int]) -> list[tuple[int, ...]]:
        """Chunks of as many layers can differ, as where dense layers come before experts."""
        if len(chunks) == 1:
            return self.in_flight
        return self._in_flight([_saved_bytes(chunk, sizes) for chunk in chunks])


def parameter_counts(stages: Sequence[Stage]) -> tuple[int, int]:
    """The whole model's parameters, and those that are trained. A tied head counts once."""
    programs = [chunk.program for stage in stages for chunk in stage.chunks]
    found = {p.tensor.name: (p, own.count(p)) for own in programs for p in own.parameters}
    trained = sum(count for parameter, count in found.values() if parameter.trainable)
    if not trained:
        raise UsageError("no layer of this model is among the LoRA targets. Try q,k,v,o.")
    return sum(count for parameter, count in found.values() if not parameter.is_adapter), trained


def _saved_bytes(chunk: Passes, dims: Mapping[str, int]) -> int:
    at, copies = Substitution(dims), chunk.graph.blocks.copies
    sizes = (at(t.type.nbytes or 0) * copies(t.scope) for t in chunk.saved)
    return sum(size for size in sizes if isinstance(size, int))
