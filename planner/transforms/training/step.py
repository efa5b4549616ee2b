"""One rank's training step: forward and backward passes, collectives and the optimizer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from liverange.analysis.aliasing import Storage
from liverange.analysis.liveness import Lifetimes
from liverange.analysis.saved_activations import WAITING, forward_ends, saved_after
from liverange.analysis.target import EAGER
from liverange.analysis.trace import Trace
from liverange.ir.blocks import Blocks
from liverange.ir.builder import GraphBuilder
from liverange.ir.graph import Graph, Node
from liverange.ir.ops.kernels.fused import Release, Workspace
from liverange.ir.program import Parameter, Program
from liverange.ir.tensors import Tensor
from liverange.transforms.training.autodiff import differentiate
from liverange.transforms.training.data_parallel import DataParallel, RankStep
from liverange.transforms.training.fsdp import FullyShardedStep
from liverange.transforms.training.offload import offload_activations
from liverange.transforms.training.optimizer import Optimizer
from liverange.transforms.training.recompute import Dropped, inside_regions, never_saved, recompute


@dataclass(frozen=True, eq=False)
class Passes:
    """One micro-batch going forward and backward through a program."""

    program: Program
    graph: Graph
    gradients: Mapping[Tensor, Tensor]

    @staticmethod
    def of(program: Program) -> "Passes":
        sources = [*(p.tensor for p in program.parameters if p.trainable), *program.sources]
        graph, gradients = differentiate(program.graph, sources, program.loss)
        return Passes(program, _holding_to_the_end(graph, program.kept_by_autograd), gradients)

    @property
    def kept_by_loss(self) -> frozenset[str]:
        """What the loss refers to even after the backward pass."""
        kept = self.program.kept_by_autograd
        return frozenset(t.name for t in (*kept, *filter(None, map(self.gradients.get, kept))))

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return self.program.parameters

    def recomputing(self, what: str, chosen: Dropped) -> "Passes":
        """`what` is `none`, `selective` or `full`. The `chosen` tensors are dropped besides."""
        program, blocks = self.program, self.graph.blocks

        def region(node: Node) -> str | None:
            if what == "selective" and node.scope in program.cheap:
                return node.scope
            block = blocks.of(node.scope) if what == "full" else None
            return program.checkpoints.get(node.scope, block)

        dropped = {**never_saved(self.graph), **inside_regions(self.graph, region), **chosen}
        if not dropped:
            return self
        graph = recompute(self.graph, dropped)
        return replace(self, graph=_holding_to_the_end(graph, program.kept_by_autograd))

    def offloading(self) -> "Passes":
        return replace(self, graph=offload_activations(self.graph, self.program.shared))

    @cached_property
    def saved(self) -> list[Tensor]:
        """The owner of each buffer that waits for the backward pass, under the module it is for."""
        lifetimes = Lifetimes(Storage(self.graph, EAGER))
        trace = Trace(lifetimes.steps, lifetimes.buffers)
        found = saved_after(trace, forward_ends(trace)[0], self.program.shared)
        return [replace(buffer.tensors[0], scope=module) for buffer, module in found]


def _holding_to_the_end(graph: Graph, tensors: Sequence[Tensor]) -> Graph:
    """These stay as the forward pass made them, and their recomputed copies do not."""
    last = graph.nodes[-1]
    if set(tensors).issubset(last.holds):
        return graph
    copies = {f"{tensor.name}.again" for tensor in tensors}
    holds = dict.fromkeys((*(t for t in last.holds if t.name not in copies), *tensors))
    return replace(graph, nodes=(*graph.nodes[:-1], replace(last, holds=tuple(holds))))


@dataclass(frozen=True, eq=False)
class TrainingStep:
    graph: Graph
    gradients: Mapping[Tensor, Tensor]
    """For each trained parameter, what this rank keeps of its gradient."""
    shared: frozenset[str]
    """As `Program.shared`."""


def training_step(
    chunks: Sequence[Passes],
    in_flight: Sequence[Sequence[int]],
    layout: DataParallel,
    optimizer: Optimizer | None,
) -> TrainingStep:
    """`in_flight[i]` has the micro-batches that each chunk holds when chunk `i` is at its worst.

    Only that moment of each chunk is in the graph. The other micro-batches in flight are stacks
    of their saved tensors, so the graph does not grow with their number.
    """
    first = chunks[0].graph
    builder = GraphBuilder(first.name)
    builder.blocks = sum((chunk.graph.blocks for chunk in chunks), Blocks())
    rank = _rank_step(builder, layout)
    for index, (chunk, counts) in enumerate(zip(chunks, in_flight)):
        builder.inputs += chunk.graph.inputs
        own = {parameter.tensor for parameter in chunk.parameters}
        builder.resident += [tensor for tensor in chunk.graph.resident if tensor not in own]
        builder.tensors.update((tensor.name, tensor) for tensor in chunk.graph.tensors())
        builder.constraints.update((rule.zeros, rule) for rule in chunk.graph.constraints)
        others = [count - (i == index) for i, count in enumerate(counts)]
        stacks = _add_waiting(builder, chunks, others, index)
        rank.run(chunk.graph.nodes, chunk.parameters, chunk.gradients)
        if stacks:
            builder.phase, builder.scope = "backward", "pipeline"
            builder.add(Release(), stacks)
    parameters = [parameter for chunk in chunks for parameter in chunk.parameters]
    if optimizer:
        rank.optimize(parameters, optimizer)
    outputs = tuple(output for chunk in chunks for output in chunk.graph.outputs)
    graph = replace(builder.extend(first), outputs=outputs, roles=rank.roles)
    shared = frozenset[str]().union(*(chunk.program.shared for chunk in chunks))
    return TrainingStep(graph, rank.gradients, shared)


def evaluation_step(program: Program, layout: DataParallel) -> Graph:
    """A forward pass alone, on the weights as this rank keeps them for training."""
    return training_step([Passes(program, program.graph, {})], [(1,)], layout, None).graph


def _rank_step(builder: GraphBuilder, layout: DataParallel) -> RankStep:
    if layout.engine:
        from liverange.transforms.training.deepspeed import DeepSpeedStep

        return DeepSpeedStep(builder, layout)
    return FullyShardedStep(builder, layout) if layout.fsdp else RankStep(builder, layout)


def _add_waiting(
    builder: GraphBuilder, chunks: Sequence[Passes], counts: Sequence[int], moment: int
) -> list[Tensor]:
    waiting = [(t, count) for chunk, count in zip(chunks, counts) if count > 0 for t in chunk.saved]
    if not waiting:
        return []
    builder.phase, builder.scope = WAITING, "pipeline"
    op = Workspace(types=tuple(t.type.like((count, *t.shape)) for t, count in waiting))
    stacks = builder.add(op, [], [f"{t.name}.waiting{moment}" for t, _ in waiting]).writes
    return builder.revise(
        {s: replace(s, scope=t.scope, space=t.space) for s, (t, _) in zip(stacks, waiting)}
    )
