"""Runs of an ONNX Runtime session, replayed through its arena.

The first run takes each tensor from the arena. Any later one at the same shapes first takes one
block for the memory pattern, and asks the arena only for outputs and scratch. That block seldom
fits where the first run's tensors were, so the second run often needs as much again.
"""

from collections.abc import Sequence
from typing import NamedTuple

from liverange.runtimes.onnxruntime.allocators.bfc import ROUNDING, BfcArena
from liverange.runtimes.onnxruntime.allocators.pattern import Pattern

RUNS = 3


class Request(NamedTuple):
    slot: int
    size: int
    """0 frees the slot. What is never freed goes when the run ends."""
    in_pattern: bool = False


class Call(NamedTuple):
    """A branch or a loop's body, which has a pattern of its own."""

    run: "Run"
    times: int


Run = Sequence[Request | Call]


def replay(
    run: Run, kept: Sequence[int] = (), with_pattern: bool = True, times: int = RUNS
) -> BfcArena:
    """`kept` has the sizes that the session takes from the arena for good when it starts."""
    arena = BfcArena()
    for size in kept:
        arena.allocate(size)
    _repeat(Call(run, times), arena, {} if with_pattern else None)
    return arena


def pattern_size(run: Run) -> int:
    pattern, offsets = Pattern(), dict[int, int]()
    for item in run:
        if isinstance(item, Request) and item.in_pattern and item.size:
            offsets[item.slot] = pattern.allocate(-(-item.size // ROUNDING) * ROUNDING)
        elif isinstance(item, Request) and item.slot in offsets:
            pattern.free(offsets.pop(item.slot))
    return pattern.size


def _repeat(call: Call, arena: BfcArena, patterns: dict[int, int] | None) -> None:
    """`patterns` has the size of the block for each run that has been traced, by its identity."""
    for _ in range(call.times):
        block = patterns.get(id(call.run)) if patterns else None
        held = {-1: arena.allocate(block)} if block else {}
        for item in call.run:
            if isinstance(item, Call):
                _repeat(item, arena, patterns)
            elif item.size and not (item.in_pattern and block):
                held[item.slot] = arena.allocate(item.size)
            elif item.slot in held:
                arena.free(held.pop(item.slot))
        for address in held.values():
            arena.free(address)
        if patterns is not None and block is None:
            patterns[id(call.run)] = pattern_size(call.run)
