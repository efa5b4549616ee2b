"""The replays of PyTorch's allocator beside the real one, on seeded random requests.

    python -m liverange.frontends.dry_run.mock benchmarks/cuda_allocators.py [--seeds 60]

Each list of requests runs on a device of no limit, and on three that are too small for all that it
would reserve. Only the dry GPU can have any size. `--record FILE` writes the figures for the tests.
"""

import argparse
import json
import os
import sys
from pathlib import Path

from cuda_runs import in_child, start, torch

from liverange.runtimes.pytorch.replay import EMPTY_CACHE
from liverange.runtimes.registry import ALLOCATORS

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.random_requests import random_requests


def real(allocator: str, seed: int, capacity: int | None) -> list[int] | None:
    """The most allocated and reserved, or None if it runs out of memory."""
    os.environ["DRY_GPU_BYTES"] = str(capacity or 2**42)
    start(allocator)
    streams, held = [torch.cuda.Stream() for _ in range(3)], {}
    for slot, size, stream in random_requests(seed):
        if slot == EMPTY_CACHE:
            torch.cuda.empty_cache()
        elif not size:
            del held[slot]
        else:
            try:
                with torch.cuda.stream(streams[stream]):
                    held[slot] = torch.empty(size, dtype=torch.uint8, device="cuda")
            except torch.OutOfMemoryError:
                return None
    return [torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()]


def cases(allocator: str, seed: int) -> list[list]:
    allocated, reserved = unlimited = in_child(real, allocator, seed, None)
    sizes = [allocated + (reserved - allocated) * share // 100 for share in (40, 75, 95)]
    limited = ([allocator, seed, size, in_child(real, allocator, seed, size)] for size in sizes)
    return [[allocator, seed, None, unlimited], *limited]


def agrees(allocator: str, seed: int, capacity: int | None, figures: list[int] | None) -> bool:
    """Within a capacity, reserved bytes are left out: a mapping that fails can count in them."""
    found = ALLOCATORS[allocator].replay([random_requests(seed)]).within(capacity or float("inf"))
    compared = 1 if capacity else 2
    return (found and list(found[:compared])) == (figures and figures[:compared])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=60)
    parser.add_argument("--record", type=Path)
    arguments = parser.parse_args()
    print("| Allocator | Runs | Out of memory | Replayed to the byte |\n|---|--:|--:|--:|")
    recorded = []
    for allocator in ("caching", "expandable"):
        found = [case for seed in range(arguments.seeds) for case in cases(allocator, seed)]
        failed, exact = sum(case[3] is None for case in found), sum(agrees(*c) for c in found)
        print(f"| {allocator} | {len(found)} | {failed} | {exact} |")
        recorded += found
    if arguments.record:
        arguments.record.write_text("[\n" + ",\n".join(map(json.dumps, recorded)) + "\n]\n")


if __name__ == "__main__":
    main()
