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
from liverange.ir.symbolic.dims import Dim
from liverange.ir.tensors import Role, Tensor
from liverange.transforms.training.pipeline import split_layers

FRONT, HEAD = "<front>", "<head>"
Names = tuple[str, ...]
Term = tuple[str, str, Dim, float]
"""A part, one of its fields, and an amount with its factor."""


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
        self.trace = self._analyzer.unchecked({}).trace
        self.places = list(_places(self.trace.steps, blocks))
        """The part that each step belongs to."""
        self.terms = Counter((*self._work(), *self._saved(), *self._parameters()))

    def at(self, batch: int, seq: int) -> "Sized":
        if (batch, seq) not in self._sized:
            usage = self._analyzer.unchecked({"batch": batch, "seq": seq})
            self._sized[batch, seq] = Sized(self, usage)
        return self._sized[batch, seq]

    def _work(self) -> Iterator[Term]:
        for place, node in zip(self.places, self.trace.steps):
            field = "repeated_flops" if node.phase == "recompute" else "flops"
            yield place, field, node.op.flops(node), 1
            if isinstance(node.op, collectives.Collective) and node.reads:
                field, times = _sent(node.op, self.setup)
                yield place, field, node.reads[0].type.nbytes or 0, times

    def _saved(self) -> Iterator[Term]:
        trace, end = self.trace, forward_ends(self.trace)[0]
        for buffer in trace.buffers:
            if buffer.first <= end < buffer.last and is_saved(trace, buffer):
                is_shared = buffer.tensors[0].scope in self.passes.program.shared
                if buffer.role is not Role.OUTPUT and not is_shared:
                    yield self.places[buffer.last], "saved", buffer.size, 1

    def _parameters(self) -> Iterator[Term]:
        first_read = dict[Tensor, str]()
        for place, node in zip(self.places, self.trace.steps):
            for tensor in node.reads if node.phase == "forward" else ():
                first_read.setdefault(tensor, place)
        for parameter in self.passes.parameters:
            tensor, kind = parameter.tensor, "expert_" if parameter.is_expert else ""
            place = self.passes.graph.blocks.of(tensor.scope) or first_read.get(tensor, FRONT)
            yield place, f"{kind}weights", tensor.type.nbytes or 0, 1
            if tensor in self.passes.gradients:
                yield place, f"{kind}trained", tensor.type.nbytes or 0, 1
                yield place, f"{kind}trained_values", tensor.type.size, 1

    @cached_property
    def own_buffers(self) -> dict[str, list[Buffer]]:
        """By the part that makes them. The lifetimes of weights' gradients depend on the layout."""
        gradients, found = set(self.passes.gradients.values()), defaultdict(list)
        for buffer in self.trace.transients:
            if buffer.role is not Role.INPUT and gradients.isdisjoint(buffer.tensors):
                found[self.places[buffer.first]].append(buffer)
        return found

    @cached_property
    def steps_with_weights(self) -> dict[str, list[int]]:
        """Of each part, the backward steps up to the last that reads a weight."""
        found, so_far = dict[str, list[int]](), defaultdict[str, list[int]](list)
        for step, (place, node) in enumerate(zip(self.places, self.trace.steps)):
            if node.phase == "forward":
                so_far[place].clear()
                continue
            so_far[place].append(step)
            if place == HEAD or any(tensor.role is Role.WEIGHT for tensor in node.reads):
                found[place] = so_far[place].copy()
        return found

    @cached_property
    def handed_on(self) -> set[Dim]:
        """The sizes of what the first layer hands to the next."""
        first, steps = self.layers[0], zip(self.places, self.trace.steps)
        forward = [(place, node) for place, node in steps if node.phase == "forward"]
        made = {t for place, node in forward if place == first for t in node.writes}
        read = {t for place, node in forward if place != first for t in node.reads}
        return {tensor.type.nbytes or 0 for tensor in made & read}


def _standing_for(blocks: Blocks) -> Iterator[str]:
    absent = {repeat.periods[1][-1]: repeat for repeat in blocks.repeats}
    for name in blocks.names:
        yield name
        if repeat := absent.get(name):
            yield from repeat.periods[1] * (repeat.copies - 1)


class Sized:
    """A profile at one size of the micro-batch."""

    def __init__(self, profile: Profile, usage: Usage) -> None:
        self._profile, self._usage = profile, usage
        self._stages: dict[tuple[int, int], list[StageSum]] = {}
        self.names = (FRONT, *profile.layers, HEAD)
        self._sums: dict[Names, Part] = {}

    @cached_property
    def parts(self) -> Mapping[str, Part]:
        sums: dict[str, Counter[str]] = defaultdict(Counter)
        for (place, field, amount, times), count in self._profile.terms.items():
            sums[place][field] += count * int(times * (self._usage.number(amount) or 0))
        return {name: Part(**sums[name]) for name in set(self.names)}

    @cached_property
    def headless(self) -> "Sized":
        """The same without the head's activations, which depend on the loss."""
        other = Sized(self._profile, self._usage)
        other.parts = {**self.parts, HEAD: self.parts[HEAD]._replace(saved=0)}
        other.working = {**self.working, HEAD: 0}
        return other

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
        """The most of its own tensors that each part has alive while it needs its weights."""
        profile, most = self._profile, dict.fromkeys(self.names, 0)
        for place, steps in profile.steps_with_weights.items():
            change = [0] * (len(profile.places) + 1)
            for buffer in profile.own_buffers[place]:
                size = self._usage.number(buffer.size) or 0
                change[buffer.first] += size
                change[buffer.last + 1] -= size
            most[place] = max(map(list(accumulate(change)).__getitem__, steps))
        return most

    @cached_property
    def between_layers(self) -> int:
        """The bytes that one stage would hand to the next."""
        return max((self._usage.number(size) or 0 for size in self._profile.handed_on), default=0)

    def _sum(self, names: Names) -> Part:
        if names not in self._sums:
            self._sums[names] = total([self.parts[name] for name in names])
        return self._sums[names]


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
