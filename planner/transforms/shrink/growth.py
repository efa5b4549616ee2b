"""Grows a region backwards from one axis of one node's result.

A node joins if all that read it within the region want the same axis of it, and its rule carries
that axis to its inputs. Any other node that the region needs runs before it, as the keys and values
do before a loop over queries. Its own inputs are then needed whole, so no path leaves the region
and enters it again.
"""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

from liverange.ir.graph import Node
from liverange.ir.ops.axes import Along, shape_operand, squeezes_by_size
from liverange.ir.ops.layout import Reshaping
from liverange.ir.ops.resampling import Pad
from liverange.ir.ops.windows import Spatial
from liverange.ir.regions import Cut, Region
from liverange.ir.symbolic.dims import Dim, exact_quotient, product
from liverange.ir.tensors import Tensor
from liverange.transforms.shrink.timeline import Timeline

Rate = int | Fraction


class Demand(NamedTuple):
    """The part of a tensor that one piece of the region needs."""

    axis: int
    rate: Rate = 1
    """Its elements for each of those of the result that the region grew from."""
    before: int = 0
    after: int = 0
    """The elements that are needed beyond each end of the piece."""
    fold: tuple[Dim, Dim] | None = None
    """Where the axis is merged with others: their sizes outside and inside it."""


class Footprint(NamedTuple):
    """What a region holds and does, in bytes and FLOPs at its full length."""

    length: int
    halo: int
    has_windows: bool
    nodes: int
    held: int
    """The whole tensors that are live while it runs."""
    outputs: int
    own: int
    """Its inputs and outputs together."""
    inside: int
    """The peak of the tensors that it cuts."""
    floor: int
    """The peak of the steps among its own that stay outside it."""
    after: int
    """The whole tensors that are live once its pieces are joined."""
    flops: int
    time: float
    halo_flops: float
    """The work on one piece's halo, if each node makes only what is needed."""
    copied: int
    reread: int


class Growth:
    """After each `step`, the region has what it can of the steps from `start` up to `end`."""

    def __init__(self, timeline: Timeline, end: int, axis: int) -> None:
        self._timeline, self.start, self.end = timeline, end, end
        self.members: list[Node] = []
        self.results: dict[Tensor, Demand] = {}
        self._operands: dict[tuple[Node, int], Demand] = {}
        self._outputs: list[Tensor] = []
        self._steps: set[int] = set()
        self._wanted = dict.fromkeys(timeline.nodes[end - 1].writes, Demand(axis))
        """The tensors that a step yet to be visited may make in pieces."""
        self._whole: set[Tensor] = set()
        self._edge: set[Tensor] = set()
        """The tensors that it reads and does not make."""
        self._folded_edge: set[Tensor] = set()
        self._unit, self._length, self._has_windows = 1, math.inf, False
        self._before: Rate = 0
        self._after: Rate = 0
        self._live = sum(map(timeline.size, self._wanted))
        self._inside = self._floor = self._flops = self._reread = 0
        self._edge_bytes = self._held = self._output_bytes = self._joined = self._early = 0
        self._halo_flops = self._time = 0.0

    @property
    def can_grow(self) -> bool:
        made = self._timeline.step_of
        is_useful = not self.members or self._count_units() > sum(self._halo()) + 1
        return self.start > 0 and is_useful and any(tensor in made for tensor in self._wanted)

    @property
    def is_region(self) -> bool:
        is_closed = len(self.members) > 1 and bool(self._outputs) and not self._folded_edge
        return is_closed and self._count_units() > sum(self._halo()) + 1

    def step(self) -> None:
        self.start -= 1
        timeline, node = self._timeline, self._timeline.nodes[self.start]
        demands = [self._wanted.pop(tensor) for tensor in node.writes if tensor in self._wanted]
        is_needed_whole = not self._whole.isdisjoint(node.writes)
        if demands and not is_needed_whole and self._join(node, demands):
            return
        if demands or is_needed_whole:
            for tensor in node.reads:
                self._want_whole(tensor)
        # This node runs before or after the region, when what is made in pieces is not live.
        pieces = sum(timeline.size(t) for t in self._wanted if t in timeline.step_of)
        self._floor = max(self._floor, timeline.peaks[self.start] - pieces)

    def _join(self, node: Node, demands: list[Demand]) -> bool:
        timeline, demand = self._timeline, _merged(demands)
        if demand is None or not timeline.problem.can_cut(node):
            return False
        outputs = [t for t in node.writes if not self._steps.issuperset(timeline.uses[t])]
        if outputs:
            demand = demand._replace(before=max(demand.before, 0), after=max(demand.after, 0))
        followed = self._follow(node, demand)
        if followed is None or (demand.fold and outputs) or self._cuts_weights(node, followed):
            return False
        self.members.append(node)
        self._steps.add(self.start)
        self._note_results(node, demand, outputs)
        for index, tensor in enumerate(node.inputs):
            if tensor is not None and index != shape_operand(node):
                self._note_operand(node, index, tensor, followed.get(index))
        self._inside = max(self._inside, self._live + timeline.added[self.start])
        return True

    def _follow(self, node: Node, demand: Demand) -> dict[int, Demand] | None:
        """What is needed of the inputs that are read in pieces."""
        if any(tensor.type.nbytes is None for tensor in (*node.reads, *node.writes)):
            return None
        if isinstance(node.op, Reshaping) and (found := _refolded(node, demand)):
            return {0: found}
        rule = self._timeline.dependence(node, demand.axis)
        if rule is None or (demand.fold and not _keeps_fold(node, demand.axis, rule)):
            return None
        if not isinstance(node.op, Reshaping) and not _keeps_length(node, demand.axis, rule):
            self._has_windows = True
        return {index: _through(demand, along) for index, along in rule.items()}

    def _cuts_weights(self, node: Node, followed: dict[int, Demand]) -> bool:
        """A kernel packs its weights once, and cannot if it is given a piece of them."""
        operands = (node.inputs[index] for index in followed)
        return not node.op.in_place and not self._timeline.constants.isdisjoint(operands)

    def _note_results(self, node: Node, demand: Demand, outputs: list[Tensor]) -> None:
        timeline, flops = self._timeline, self._timeline.flops[self.start]
        for tensor in node.writes:
            self.results[tensor] = demand
            size = timeline.size(tensor)
            if tensor in self._edge or len(self.members) == 1:
                self._live -= size
            if tensor in self._edge:
                self._leave_edge(tensor)
            if tensor in outputs:
                self._outputs.append(tensor)
                self._output_bytes += size
                self._joined += timeline.shared_size(tensor)
                self._early += self._if_dead_at_end(tensor)
        self._note_extent(node.writes[0], demand)
        self._flops += flops
        self._time += timeline.times[self.start]
        if demand.before or demand.after:
            length = timeline.number(node.writes[0].shape[demand.axis])
            self._halo_flops += flops * max(demand.before + demand.after, 0) / max(length, 1)

    def _note_operand(self, node: Node, index: int, tensor: Tensor, demand: Demand | None) -> None:
        size = self._timeline.size(tensor)
        if tensor not in self._edge and tensor in self._timeline.uses:
            self._edge.add(tensor)
            self._edge_bytes += size
            self._held += self._if_dead_at_end(tensor)
        if demand is None:
            self._reread += 0 if node.op.name == "Gather" else size
            self._want_whole(tensor)
            return
        self._operands[node, index] = demand
        self._note_extent(tensor, demand)
        if demand.fold:
            self._folded_edge.add(tensor)
        if tensor in self._whole:
            return
        if tensor not in self._wanted:
            self._live += size
        merged = _merged([demand, self._wanted.get(tensor, demand)])
        if merged is None:
            self._want_whole(tensor)
        else:
            self._wanted[tensor] = merged

    def _want_whole(self, tensor: Tensor) -> None:
        self._whole.add(tensor)
        self._wanted.pop(tensor, None)

    def _leave_edge(self, tensor: Tensor) -> None:
        size = self._timeline.size(tensor)
        self._edge.remove(tensor)
        self._folded_edge.discard(tensor)
        self._edge_bytes -= size
        self._held -= self._if_dead_at_end(tensor)

    def _if_dead_at_end(self, tensor: Tensor) -> int:
        """The bytes of a tensor that the timeline does not count as live after the region."""
        timeline = self._timeline
        return timeline.shared_size(tensor) if timeline.last_use(tensor) < self.end else 0

    def _note_extent(self, tensor: Tensor, demand: Demand) -> None:
        rate = demand.rate
        self._unit = math.lcm(self._unit, rate.denominator)
        if demand.before > self._before * rate:
            self._before = Fraction(demand.before) / rate
        if demand.after > self._after * rate:
            self._after = Fraction(demand.after) / rate
        if not demand.fold:
            length = self._timeline.number(tensor.shape[demand.axis])
            self._length = min(self._length, length * rate.denominator / rate.numerator)

    def _count_units(self) -> int:
        return int(self._length // self._unit)

    def _halo(self) -> tuple[int, int]:
        return -(-self._before // self._unit), -(-self._after // self._unit)

    def footprint(self) -> Footprint:
        after = self._timeline.live[self.end] + self._early
        return Footprint(
            length=self._count_units(),
            halo=sum(self._halo()),
            has_windows=self._has_windows,
            nodes=len(self.members),
            held=after - self._joined + self._held,
            outputs=self._output_bytes,
            own=self._edge_bytes + self._output_bytes,
            inside=self._inside,
            floor=self._floor,
            after=after,
            flops=self._flops,
            time=self._time,
            halo_flops=self._halo_flops,
            copied=self._edge_bytes + 3 * self._output_bytes,
            reread=self._reread,
        )

    def region(self, chunk: int) -> Region | None:
        """None if nothing that it reads says how long the axis is."""
        cuts = {key: self._cut(demand) for key, demand in self._operands.items()}
        lengths = [
            self._timeline.number(tensor.shape[cut.axis]) // cut.rate
            for (node, index), cut in cuts.items()
            if (tensor := node.inputs[index]) and tensor not in self.results
        ]
        if not lengths:
            return None
        return Region(
            nodes=tuple(node.name for node in reversed(self.members)),
            operands={(node.name, index): cut for (node, index), cut in cuts.items()},
            results={tensor.name: self._cut(demand) for tensor, demand in self.results.items()},
            outputs=tuple(tensor.name for tensor in reversed(self._outputs)),
            length=min(lengths),
            chunk=chunk,
            halo=self._halo(),
            has_windows=self._has_windows,
        )

    def _cut(self, demand: Demand) -> Cut:
        return Cut(demand.axis, int(demand.rate * self._unit), demand.fold is not None)


def _merged(demands: list[Demand]) -> Demand | None:
    """One demand that covers them all, if they are for the same axis at the same rate."""
    first = demands[0]
    if all(demand == first for demand in demands):
        return first
    if len({(demand.axis, demand.rate, demand.fold) for demand in demands}) > 1:
        return None
    return first._replace(
        before=max(demand.before for demand in demands),
        after=max(demand.after for demand in demands),
    )


def _through(demand: Demand, along: Along) -> Demand:
    if along.is_one_to_one:
        return demand if along.axis == demand.axis else demand._replace(axis=along.axis)
    # Pieces start at multiples of every stride, so one that starts and ends at 0 stands for all.
    start, stop = along.needs(-demand.before, demand.after)
    rate = Fraction(demand.rate * along.stride, along.spread)
    return Demand(along.axis, rate.numerator if rate.denominator == 1 else rate, -start, stop)


def _keeps_length(node: Node, axis: int, rule: Mapping[int, Along]) -> bool:
    """Padding at the end alone moves no element, and still makes the axis longer."""
    if not all(along.is_one_to_one for along in rule.values()):
        return False
    may_pad = isinstance(node.op, Spatial | Pad)
    return not may_pad or node.reads[0].shape[axis] == node.writes[0].shape[axis]


def _keeps_fold(node: Node, axis: int, rule: Mapping[int, Along]) -> bool:
    size = node.writes[0].shape[axis]
    is_plain = not isinstance(node.op, Reshaping) and shape_operand(node) is None
    return is_plain and all(
        along.is_one_to_one and (tensor := node.inputs[index]) and tensor.shape[along.axis] == size
        for index, along in rule.items()
    )


def _refolded(node: Node, demand: Demand) -> Demand | None:
    """The axis of a reshape's input that holds all of the cut one, perhaps among others."""
    old, new = node.reads[0].shape, node.writes[0].shape
    outer, inner = demand.fold or (1, 1)
    outer, inner = outer * product(new[: demand.axis]), inner * product(new[demand.axis + 1 :])
    if squeezes_by_size(node) or 0 in old:
        return None
    for axis, size in enumerate(old):
        outside = exact_quotient(outer, product(old[:axis]))
        inside = exact_quotient(inner, product(old[axis + 1 :]))
        if size == 1 or outside is None or inside is None:
            continue
        if outside == 1 and isinstance(inside, int):
            return _through(demand._replace(fold=None), Along(axis, inside, inside))
        return demand._replace(axis=axis, fold=(outside, inside))
    return None
