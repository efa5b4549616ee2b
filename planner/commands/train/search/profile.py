"""What each part of a model holds, computes and sends, read from one micro-batch's passes.

A search meets thousands of layouts that share their passes, and differ only in how the layers are
divided among stages and the state among ranks. So the passes are analysed once, and a stage is
then a sum of parts: the front (the embedding), its layers, and the head.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

from liverange.analysis.analyzer import Analyzer
from liverange.analysis.saved_activations import forward_ends, is_saved
from liverange.analysis.target import Target
from liverange.analysis.trace import Buffer
from liverange.analysis.usage import Usage
from liverange.commands.train.stages import Trainable
from liverange.frameworks.training_setup import TrainingSetup
from liverange.ir.blocks import Blocks
from liverange.ir.graph import Node
from liverange.ir.ops.kernels import collectives
from liverange.ir.tensors import Role, Tensor
from liverange.transforms.training.pipeline import split_layers

FRONT, HEAD = "<front>", "<head>"
Names = tuple[str, ...]


class Part(NamedTuple):
    """One rank's share of some layers, for one micro-batch. All but FLOPs and values are bytes."""

    flops: float = 0
    repeated_flops: float = 0
    tensor_sent: float = 0
    context_sent: float = 0
    expert_sent: float = 0
    saved: float = 0
    weights: float = 0
    trained: float = 0
    trained_values: float = 0
    expert_weights: float = 0
    expert_trained: float = 0
    expert_trained_values: float = 0
    """The last three are the routed experts', which the three before them leave out."""


class StageSum(NamedTuple):
    number: int
    chunks: tuple[Part, ...]
    whole: Part
    last: str
    """The part at which its backward pass starts."""


def total(parts: Sequence[Part]) -> Part:
    return parts[0] if len(parts) == 1 else Part._make(map(sum, zip(*parts)))


class Profile:
    """The passes under one choice of tensor, context and expert parallelism and recomputation."""

    def __init__(self, model: Trainable, setup: TrainingSetup, target: Target) -> None:
        self.setup = setup
        self.passes = model.passes(setup, range(model.depth), True).recomputing(setup.recompute, {})
        blocks = self.passes.graph.blocks
        self.layers = tuple(_standing_for(blocks))
        """For each of the model's layers, the one like it that the passes have."""
        graph = replace(self.passes.graph, blocks=Blocks(blocks.names), unfolded=None)
        self._analyzer = Analyzer(graph, target, "file")
        self._sized: dict[tuple[int, int], Sized] = {}

    def at(self, batch: int, seq: int) -> "Sized":
        if (batch, seq) not in self._sized:
            usage = self._analyzer.usage({"batch": batch, "seq": seq})
            self._sized[batch, seq] = Sized(self, usage)
        return self._sized[batch, seq]


def _standing_for(blocks: Blocks) -> Iterator[str]:
    absent = {repeat.periods[1][-1]: repeat for repeat in blocks.repeats}
    for name in blocks.names:
        yield name
        if repeat := absent.get(name):
            yield from repeat.periods[1] * (repeat.copies - 1)


class Sized:
    """A profile at one size of the micro-batch."""

    def __init__(self, profile: Profile, usage: Usage) -> None:
        self._profile, self._usage, self._trace = profile, usage, usage.trace
        self._places = list(_places(self._trace.steps, profile.passes.graph.blocks))
        self._stages: dict[tuple[int, int], list[StageSum]] = {}
        self.names = (FRONT, *profile.layers, HEAD)
        self._sums: dict[Names, Part] = {}

    @cached_property
    def parts(self) -> Mapping[str, Part]:
        sums: dict[str, Counter[str]] = defaultdict(Counter)
        for place, field, amount in (*self._work(), *self._saved(), *self._parameters()):
            sums[place][field] += amount
        return {name: Part(**sums[name]) for name in set(self.names)}

    @cached_property
    def whole(self) -> Part:
        return self._sum(self.names)

    def stages(self, count: int, interleave: int) -> list[StageSum]:
        """Of stages that are alike only the earliest, which has the most in flight."""
        if (count, interleave) not in self._stages:
            self._stages[count, interleave] = [
                StageSum(number, sums := tuple(map(self._sum, chunks)), total(sums), chunks[-1][-1])
                for number, chunks in _distinct_stages(self._profile.layers, count, interleave)
            ]
        return self._stages[count, interleave]

    @cached_property
    def working(self) -> Mapping[str, int]:
        """The most of its own tensors that each part has alive while it needs its weights.

        Weights' gradients are left out, since their lifetimes depend on the layout.
        """
        gradients, steps = set(self._profile.passes.gradients.values()), len(self._places)
        changes: dict[str, list[int]] = defaultdict(lambda: [0] * (steps + 1))
        for buffer in self._trace.transients:
            if buffer.role is not Role.INPUT and gradients.isdisjoint(buffer.tensors):
                change, size = changes[self._places[buffer.first]], self._bytes(buffer)
                change[buffer.first] += size
                change[buffer.last + 1] -= size
        live = {place: list(accumulate(change)) for place, change in changes.items()}
        most, so_far = dict.fromkeys(self.names, 0), dict.fromkeys(self.names, 0)
        for step, (place, node) in enumerate(zip(self._places, self._trace.steps)):
            so_far[place] = max(so_far[place], live[place][step] if place in live else 0)
            if node.phase == "forward":
                so_far[place] = 0
            elif any(tensor.role is Role.WEIGHT for tensor in node.reads) or place == HEAD:
                most[place] = so_far[place]
        return most

    @cached_property
    def between_layers(self) -> int:
        """The bytes that one stage would hand to the next."""
        first, steps = self._profile.layers[0], zip(self._places, self._trace.steps)
        forward = [(place, node) for place, node in steps if node.phase == "forward"]
        made = {t for place, node in forward if place == first for t in node.writes}
        handed = {t for place, node in forward if place != first for t in node.reads if t in made}
        return max(map(self._tensor_bytes, handed), default=0)

    def _sum(self, names: Names) -> Part:
        if names not in self._sums:
            self._sums[names] = total([self.parts[name] for name in names])
        return self._sums[names]

    def _work(self) -> Iterator[tuple[str, str, int]]:
        setup = self._profile.setup
        for place, node in zip(self._places, self._trace.steps):
            field = "repeated_flops" if node.phase == "recompute" else "flops"
            yield place, field, self._usage.number(node.op.flops(node)) or 0
            if isinstance(node.op, collectives.Collective) and node.reads:
                field, times = _sent(node.op, setup)
                yield place, field, int(times * self._tensor_bytes(node.reads[0]))

    def _saved(self) -> Iterator[tuple[str, str, int]]:
        trace, end = self._trace, forward_ends(self._trace)[0]
        for buffer in trace.buffers:
            if buffer.first <= end < buffer.last and is_saved(trace, buffer):
                is_shared = buffer.tensors[0].scope in self._profile.passes.program.shared
                if buffer.role is not Role.OUTPUT and not is_shared:
                    yield self._places[buffer.last], "saved", self._bytes(buffer)

    def _parameters(self) -> Iterator[tuple[str, str, int]]:
        steps = reversed(list(zip(self._places, self._trace.steps)))
        first_read = {tensor: place for place, node in steps for tensor in node.reads}
        blocks = self._profile.passes.graph.blocks
        for parameter in self._profile.passes.parameters:
            tensor, kind = parameter.tensor, "expert_" * parameter.is_expert
            place = blocks.of(tensor.scope) or first_read.get(tensor, FRONT)
            yield place, f"{kind}weights", self._tensor_bytes(tensor)
            if tensor in self._profile.passes.gradients:
                yield place, f"{kind}trained", self._tensor_bytes(tensor)
                yield place, f"{kind}trained_values", self._usage.number(tensor.type.size) or 0

    def _bytes(self, buffer: Buffer) -> int:
        return self._usage.number(buffer.size) or 0

    def _tensor_bytes(self, tensor: Tensor) -> int:
        return self._usage.number(tensor.type.nbytes or 0) or 0


@lru_cache(4096)
def _distinct_stages(layers: Names, count: int, chunks: int) -> list[tuple[int, tuple[Names, ...]]]:
    """Each one's number, and the parts in each of its chunks."""
    found: dict[tuple[Names, ...], int] = {}
    for number, ranges in enumerate(split_layers(len(layers), count, chunks)):
        names = [layers[part.start : part.stop] for part in ranges]
        if number == 0:
            names[0] = (FRONT, *names[0])
        if number == count - 1:
            names[-1] += (HEAD,)
        found.setdefault(tuple(names), number)
    return [(number, names) for names, number in found.items()]


def _places(nodes: Sequence[Node], blocks: Blocks) -> Iterator[str]:
    """What is outside the blocks is the head's from the last block until the way back."""
    outside = FRONT
    for node in nodes:
        if block := blocks.of(node.scope):
            outside = HEAD if node.phase == "forward" else FRONT
        yield block or outside


def _sent(op: collectives.Collective, setup: TrainingSetup) -> tuple[str, float]:
    """Among which ranks it works, and how many times its input's bytes each of them sends."""
    if isinstance(op, collectives.AllToAll):
        return "expert_sent", 1 - 1 / setup.ep
    is_context = op.attrs.get("group") == "context"
    field, ranks = ("context_sent", setup.cp) if is_context else ("tensor_sent", setup.tp)
    times = {
        collectives.AllReduce: 2 - 2 / ranks,
        collectives.AllGather: ranks - 1,
        collectives.ReduceScatter: 1 - 1 / ranks,
    }
    return field, times.get(type(op), 0)
