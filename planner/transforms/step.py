"""One rank's training step: forward and backward passes, collectives and the optimizer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from liverange.analysis.lifetimes import Lifetimes
from liverange.analysis.storage import Storage
from liverange.analysis.target import PYTORCH
from liverange.frontends.transformer.builder import Forward
from liverange.frontends.transformer.net import Parameter
from liverange.ir.builder import GraphBuilder
from liverange.ir.graph import Graph
from liverange.ir.ops.kernels import Release, Workspace
from liverange.ir.tensors import Tensor
from liverange.transforms.autodiff import differentiate
from liverange.transforms.data_parallel import DataParallel, RankStep
from liverange.transforms.optimizer import Optimizer, add_optimizer_step
from liverange.transforms.recompute import Dropped, recompute
from liverange.transforms.saved import WAITING, forward_ends, saved_after


@dataclass(frozen=True, eq=False)
class Passes:
    """One micro-batch going forward and backward through a chunk of layers."""

    graph: Graph
    parameters: tuple[Parameter, ...]
    gradients: Mapping[Tensor, Tensor]

    @staticmethod
    def of(forward: Forward, from_embeddings: bool = False) -> "Passes":
        """With `from_embeddings` those want a gradient, although their table is frozen."""
        sources = [parameter.tensor for parameter in forward.parameters if parameter.trainable]
        sources += [forward.received] if forward.received else []
        leaves = [forward.embedded] if from_embeddings and forward.embedded else []
        graph, gradients = differentiate(forward.graph, sources + leaves)
        if leaves:
            last = replace(graph.nodes[-1], holds=(*graph.nodes[-1].holds, *leaves))
            graph = replace(graph, nodes=(*graph.nodes[:-1], last))
        return Passes(graph, forward.parameters, gradients)

    def without(self, dropped: Dropped) -> "Passes":
        return replace(self, graph=recompute(self.graph, dropped))

    @cached_property
    def saved(self) -> list[Tensor]:
        """The owner of each buffer that waits for the backward pass, under the module it is for."""
        lifetimes = Lifetimes(Storage(self.graph, PYTORCH))
        found = saved_after(lifetimes, forward_ends(lifetimes)[0])
        return [replace(buffer.tensors[0], scope=module) for buffer, module in found]


@dataclass(frozen=True, eq=False)
class TrainingStep:
    graph: Graph
    gradients: tuple[Tensor, ...]
    """What this rank keeps of each gradient."""


def training_step(
    chunks: Sequence[Passes],
    in_flight: Sequence[Sequence[int]],
    layout: DataParallel,
    optimizer: Optimizer,
) -> TrainingStep:
    """`in_flight[i]` has the micro-batches that each chunk holds when chunk `i` is at its worst.

    Only that moment of each chunk is in the graph. The other micro-batches in flight are stacks
    of their saved tensors, so the graph does not grow with their number.
    """
    first = chunks[0].graph
    builder = GraphBuilder(first.name)
    rank = RankStep(builder, layout)
    for index, (chunk, counts) in enumerate(zip(chunks, in_flight)):
        builder.inputs += chunk.graph.inputs
        builder.tensors.update((tensor.name, tensor) for tensor in chunk.graph.tensors())
        builder.constraints.update((rule.zeros, rule) for rule in chunk.graph.constraints)
        others = [count - (i == index) for i, count in enumerate(counts)]
        stacks = _add_waiting(builder, chunks, others, index)
        rank.run(chunk.graph.nodes, chunk.parameters, chunk.gradients)
        if stacks:
            builder.phase, builder.scope = "backward", "pipeline"
            builder.add(Release(), stacks)
    parameters = [parameter for chunk in chunks for parameter in chunk.parameters]
    add_optimizer_step(builder, optimizer, rank.updates(parameters))
    outputs = tuple(output for chunk in chunks for output in chunk.graph.outputs)
    graph = replace(builder.extend(first), outputs=outputs)
    return TrainingStep(graph, tuple(rank.gradients.values()))


def _add_waiting(
    builder: GraphBuilder, chunks: Sequence[Passes], counts: Sequence[int], moment: int
) -> list[Tensor]:
    waiting = [(t, count) for chunk, count in zip(chunks, counts) if count > 0 for t in chunk.saved]
    if not waiting:
        return []
    builder.phase, builder.scope = WAITING, "pipeline"
    op = Workspace(types=tuple(t.type.like((count, *t.shape)) for t, count in waiting))
    stacks = builder.add(op, [], [f"{t.name}.waiting{moment}" for t, _ in waiting]).writes
    for stack, (tensor, _) in zip(stacks, waiting):
        stack.scope = tensor.scope
    return stacks
