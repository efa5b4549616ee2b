"""Packing problems for tests, and answers to them that owe nothing to the packers."""

import random
from functools import cache
from itertools import combinations

from liverange.solvers.arena.problem import Block


def random_blocks(rng, count, moments=8, largest=9, longest=4):
    starts = [rng.randrange(moments) for _ in range(count)]
    return [Block(s, s + rng.randint(1, longest), rng.randint(1, largest)) for s in starts]


def level_blocks(rng, moments, load, most_live):
    """Blocks that sum to `load` at every moment, which often cannot be packed that low."""
    blocks, live = [], []
    for now in range(moments):
        free = load - sum(size for _, size in live)
        born = rng.randint(1, min(free, most_live - len(live)))
        cuts = sorted(rng.sample(range(1, free), born - 1))
        live += [(now, b - a) for a, b in zip([0, *cuts], [*cuts, free])]
        rng.shuffle(live)
        for _ in range(len(live) if now == moments - 1 else min(len(live), rng.randint(1, 2))):
            start, size = live.pop()
            blocks.append(Block(start, now + 1, size))
    return blocks


def jigsaw(seed, count, height=1024):
    """The shuffled pieces of a full rectangle, so the best height is `height`."""
    rng = random.Random(seed)
    blocks, column = [], [(0, height)]
    now = 0
    while len(blocks) + len(column) < count:
        now += 1
        at = rng.randrange(len(column))
        ended = column[at : at + rng.randint(1, 3)]
        blocks += [Block(start, now, size) for start, size in ended]
        room = sum(size for _, size in ended)
        cuts = sorted(rng.sample(range(1, room), min(room - 1, rng.randint(0, 3))))
        column[at : at + len(ended)] = [(now, b - a) for a, b in zip([0, *cuts], [*cuts, room])]
    blocks += [Block(start, now + 1, size) for start, size in column]
    rng.shuffle(blocks)
    return blocks


def meet(one, other):
    return one.lower < other.upper and other.lower < one.upper


def overlaps(blocks, offsets):
    return [
        (i, j)
        for i, j in combinations(range(len(blocks)), 2)
        if meet(blocks[i], blocks[j])
        and max(offsets[i], offsets[j])
        < min(offsets[i] + blocks[i].size, offsets[j] + blocks[j].size)
    ]


def most_alive(blocks):
    return max(sum(b.size for b in blocks if b.lower <= a.lower < b.upper) for a in blocks)


def fits(blocks, capacity):
    """Whether any offsets stay within `capacity`, by trying every offset for every block."""
    blocks = sorted(blocks)

    @cache
    def completes(index, held):
        if index == len(blocks):
            return True
        lower, upper, size = blocks[index]
        held = frozenset((end, bits) for end, bits in held if end > lower)
        taken = sum(bits for _, bits in held)
        places = (((1 << size) - 1) << offset for offset in range(capacity - size + 1))
        return any(completes(index + 1, held | {(upper, at)}) for at in places if not at & taken)

    return completes(0, frozenset())


def least_height(blocks):
    height = most_alive(blocks)
    while not fits(blocks, height):
        height += 1
    return height
