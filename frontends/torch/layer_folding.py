"""Which blocks a trace may skip, judged from one recording of the whole model.

Equal classes and weights prove nothing: a layer may act on its index, and its caller may keep its
result. So blocks are equal only if they made the same calls, read alike, and freed alike.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import groupby, pairwise

from liverange.frontends.torch.recording import Recording
from liverange.ir.blocks import Blocks, Repeat
from liverange.ir.symbolic.dims import Shape

Place = tuple[str, object]
"""A block, or "" outside them, and something within it."""


def folded(whole: Recording, settings: Mapping[str, Mapping[Hashable, Hashable]]) -> Blocks:
    """`settings` has each block's plain attributes, which may tell at sizes not yet seen."""
    calls, names = block_calls(whole), whole.blocks.names
    # What has another value in every block is an index, and says nothing.
    counts = Counter(item for name in names for item in settings[name].items())
    shared = {key for (key, _), count in counts.items() if count > 1}
    numbers: dict[Hashable, int] = {}
    kinds = [
        numbers.setdefault(
            (calls[name], frozenset(i for i in settings[name].items() if i[0] in shared)),
            len(numbers),
        )
        for name in names
    ]
    survey = _Survey(whole)
    return keeping(
        whole.blocks, list(filter(survey.is_regular, Blocks.folded(names, kinds).repeats))
    )


def keeping(blocks: Blocks, repeats: Sequence[Repeat]) -> Blocks:
    """All the blocks, folded by these repeats."""
    left_out = absent(Blocks((), tuple(repeats)))
    return Blocks(tuple(name for name in blocks.names if name not in left_out), tuple(repeats))


def stands_for(short: Recording, whole: Recording) -> bool:
    """Whether skipping changed nothing in what is left: no call, and no moment of a free."""
    columns = {
        name: first
        for r in short.blocks.repeats
        for p in r.periods
        for name, first in zip(p, r.periods[0])
    }

    def frees(recording: Recording) -> dict[str, list[Place | None]]:
        places = [(columns.get(block, block), at) for block, at in _Survey(recording).places]
        freed = {tensor: places[call] for tensor, call in recording.freed.items()}
        return {block: list(map(freed.get, own)) for block, own in _by_block(recording).items()}

    theirs = frees(whole)
    return block_calls(short).items() <= block_calls(whole).items() and all(
        own == theirs[block] for block, own in frees(short).items()
    )


def separable(recording: Recording, blocks: Blocks) -> Blocks:
    """Those blocks that ran, in one go in each pass, and whose weights no other module read."""
    block_of, calls = blocks.of, recording.calls
    turns = Counter(
        turn for turn, _ in groupby((block_of(c.scope), c.phase == "forward") for c in calls)
    )
    homes = {t: block_of(given.scope) for t, given in recording.given.items() if given.is_parameter}
    shared = {
        homes[t] for c in calls for t in c.reads if t in homes and homes[t] != block_of(c.scope)
    }
    broken = {block for (block, _), count in turns.items() if count > 1}
    ran = (block for block, is_forward in turns if is_forward)
    return Blocks(
        tuple(block for block in ran if block not in {"", *shared, *broken}), blocks.repeats
    )


def absent(blocks: Blocks) -> dict[str, str]:
    """The blocks that are skipped, each with the one that stands for it."""
    periods = ((period, r.periods[1]) for r in blocks.repeats for period in r.periods[2:-1])
    return {name: twin for period, second in periods for name, twin in zip(period, second)}


def block_calls(recording: Recording) -> dict[str, tuple[Hashable, ...]]:
    """What each block did, in words that do not name it."""
    found: dict[str, list[Hashable]] = defaultdict(list)
    shapes, dtypes, block_of = recording.shapes, recording.dtypes, recording.blocks.of
    for index, given in recording.given.items():
        block = block_of(given.scope)
        found[block].append(
            (given.name[len(block) :], shapes[index], dtypes[index], given.trainable)
        )
    for call in recording.calls:
        block = block_of(call.scope)
        types = tuple([(shapes[t], dtypes[t]) for t in call.reads + call.writes])
        found[block].append((call.op, call.scope[len(block) :], call.phase, call.effect, types))
    return {block: tuple(calls) for block, calls in found.items()}


def are_equal(short: Recording) -> bool:
    """Whether, at these sizes too, the blocks that were run do the same."""
    calls = block_calls(short)
    columns = (names for repeat in short.blocks.repeats for names in zip(*repeat.built))
    return all(
        a in calls and calls[a] == calls.get(b) for names in columns for a, b in pairwise(names)
    )


class _Survey:
    def __init__(self, whole: Recording) -> None:
        self.whole, self.producers = whole, whole.producers()
        self.by_block: dict[str, list[int]] = defaultdict(list)
        self.places: list[Place] = []
        for index, call in enumerate(whole.calls):
            block = whole.blocks.of(call.scope)
            self.places.append((block, len(self.by_block[block])))
            self.by_block[block].append(index)

    def is_regular(self, repeat: Repeat) -> bool:
        period_of = {name: i for i, period in enumerate(repeat.periods) for name in period}
        middle = {name for period in repeat.periods[1:-1] for name in period}
        following = {a: b for pair in pairwise(repeat.periods) for a, b in zip(*pair)}

        def corresponds(a: Place, b: Place, period: int) -> bool:
            if a == b:
                return a[0] not in middle
            return abs(period_of.get(a[0], -2) - period) <= 1 and b == (following.get(a[0]), a[1])

        pairs = (
            (a, b, number)
            for number, period in enumerate(repeat.periods[1:-2], 1)
            for name in period
            for a, b in zip(self._links(name), self._links(following[name]), strict=True)
        )
        others = (i for block, own in self.by_block.items() if block not in period_of for i in own)
        read = (self._origin(t)[0] for i in others for t in self.whole.calls[i].reads)
        return (
            self._is_unbroken(period_of, len(repeat.periods))
            and middle.isdisjoint(read)
            and all(corresponds(*pair) for pair in pairs)
        )

    def _is_unbroken(self, period_of: Mapping[str, int], count: int) -> bool:
        """Each pass goes through all periods, with nothing between them."""
        periods = (period_of.get(block) for block, _ in self.places)
        for is_inside, run in groupby(periods, lambda period: period is not None):
            order = [period for period, _ in groupby(run)]
            if is_inside and order not in ([*range(count)], [*reversed(range(count))]):
                return False
        return True

    def _links(self, block: str) -> Iterator[Place]:
        """Where all that it reads comes from, and where all that it makes is freed."""
        whole = self.whole
        for call in (whole.calls[index] for index in self.by_block[block]):
            yield from map(self._origin, call.reads)
            for tensor in call.writes:
                freed = whole.freed.get(whole.owners[tensor])
                yield ("", None) if freed is None else self.places[freed]

    def _origin(self, tensor: int) -> Place:
        if given := self.whole.given.get(tensor):
            block = self.whole.blocks.of(given.scope)
            return block, given.name[len(block) :]
        producer = self.producers[tensor]
        block, number = self.places[producer]
        return block, (number, self.whole.calls[producer].writes.index(tensor))


def written_out(short: Recording, shapes: Sequence[Shape], whole: Recording) -> list[Shape]:
    """Shapes for the whole model's tensors, from those of a folded recording's."""
    twins = absent(short.blocks)
    own = {block: [shapes[t] for t in tensors] for block, tensors in _by_block(short).items()}
    found = {
        tensor: shape
        for block, tensors in _by_block(whole).items()
        for tensor, shape in zip(tensors, own[twins.get(block, block)], strict=True)
    }
    return [found.get(tensor, shape) for tensor, shape in enumerate(whole.shapes)]


def _by_block(recording: Recording) -> dict[str, list[int]]:
    found = defaultdict(list)
    for tensor, given in recording.given.items():
        found[recording.blocks.of(given.scope)].append(tensor)
    for call in recording.calls:
        found[recording.blocks.of(call.scope)] += call.writes
    return found
