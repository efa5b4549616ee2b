"""The packers beside omnimalloc's, on generated problems or a folder of MiniMalloc CSV files.

    python benchmarks/packing.py [--time-limit SECONDS] [FOLDER]

Needs omnimalloc (written against 1.0.0). The quick packing stands beside its greedy portfolio,
and the search beside SuperMalloc on six threads, under the same limit of wall time. Heights are
over the most that is alive at once. Times are CPU seconds of all threads, reading not included.
"""

import argparse
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from omnimalloc import Allocation
from omnimalloc.allocators import OmniAllocator, SupermallocAllocator

from liverange.commands.pack.buffer_lists import read_buffer_file
from liverange.solvers.arena.problem import Block, Packing
from liverange.solvers.arena.solve import quick_pack, search_packing
from liverange.solvers.arena.validate import validate


def jigsaw(rng: random.Random, count: int) -> list[Block]:
    """The shuffled pieces of a full rectangle, so a packing without waste exists."""
    blocks, column, now = [], [(0, 1024)], 0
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


def irregular(rng: random.Random, count: int) -> list[Block]:
    """One buffer a step, with any size and a lifetime of about twenty steps."""
    return [
        Block(step, step + 2 + int(rng.expovariate(1 / 20)), 64 * rng.randint(1, 256))
        for step in range(count)
    ]


def inference(rng: random.Random, count: int) -> list[Block]:
    """Short lifetimes and few sizes."""
    lifetimes, sizes = (2, 2, 2, 3, 4, 12), (64, 64, 1024, 1024, 4096, 16384)
    return [Block(step, step + rng.choice(lifetimes), rng.choice(sizes)) for step in range(count)]


def training(rng: random.Random, count: int) -> list[Block]:
    """A third of the forward pass is kept until about its mirror image in the backward pass."""
    blocks = inference(rng, count)
    for step in range(0, count // 2, 3):
        blocks[step] = blocks[step]._replace(upper=count - step + rng.randrange(10))
    return blocks


def generated() -> Iterator[tuple[str, list[Block]]]:
    for family, counts in (
        (jigsaw, (100, 200, 400)),
        (irregular, (200, 2_000)),
        (inference, (100_000,)),
        (training, (20_000,)),
    ):
        for count in counts:
            yield family.__name__, family(random.Random(0), count)


def in_folder(folder: Path) -> Iterator[tuple[str, list[Block]]]:
    for path in sorted(folder.rglob("*.csv")):
        yield path.stem, [block for block in read_buffer_file(path).blocks.values() if block.size]


class Run(NamedTuple):
    height: int
    seconds: float


def ours(packer: Callable[[], Packing]) -> Run:
    start = time.process_time()
    return Run(packer().height, time.process_time() - start)


def theirs(allocator: OmniAllocator | SupermallocAllocator, blocks: list[Block]) -> Run:
    given = tuple(
        Allocation(id=index, size=size, start=lower, end=upper)
        for index, (lower, upper, size) in enumerate(blocks)
    )
    start = time.process_time()
    placed = allocator.allocate(given)
    seconds = time.process_time() - start
    offsets = tuple(each.offset for each in sorted(placed, key=lambda each: each.id))
    height = max(each.offset + each.size for each in placed)
    validate(blocks, Packing(offsets, height, 0))
    return Run(height, seconds)


def report(name: str, blocks: list[Block], time_limit: float) -> list[Run]:
    runs = [
        ours(lambda: quick_pack(blocks)),
        theirs(OmniAllocator(), blocks),
        ours(lambda: search_packing(blocks, time_limit=time_limit)),
        theirs(SupermallocAllocator(timeout=time_limit, num_threads=6), blocks),
    ]
    load = quick_pack(blocks).lower_bound
    cells = (f"{run.height / load:.3f}, {run.seconds:.2f} s" for run in runs)
    print(f"| {name} | {len(blocks):,} | {' | '.join(cells)} |", flush=True)
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare the packers with omnimalloc's.")
    parser.add_argument("folder", nargs="?", type=Path, help="CSV files; default: generated")
    parser.add_argument("--time-limit", type=float, default=10, help="seconds for each search")
    options = parser.parse_args()
    print("| Problem | Buffers | Quick | omnimalloc's greedy | Search | SuperMalloc |")
    print("|---|---:|---:|---:|---:|---:|")
    problems = in_folder(options.folder) if options.folder else generated()
    rows = [report(name, blocks, options.time_limit) for name, blocks in problems]
    if not rows:
        parser.error(f"{options.folder} holds no CSV file")
    for what, column in (("Quick", 0), ("Search", 2)):
        pairs = [row[column : column + 2] for row in rows]
        height = geometric_mean(our.height / their.height for our, their in pairs)
        seconds = geometric_mean(our.seconds / their.seconds for our, their in pairs)
        print(f"\n{what} over its peer, geometric means: height {height:.3f}, time {seconds:.2f}")


if __name__ == "__main__":
    main()
