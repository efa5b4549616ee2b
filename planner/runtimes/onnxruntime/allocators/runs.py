"""Runs of an ONNX Runtime session, replayed through its arena.

The first run at some shapes takes each tensor from the arena. Any later one at those shapes first
takes one block for the memory pattern, and asks the arena only for outputs and scratch. That block
seldom fits where the first run's tensors were, so the second run often needs as much again.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from liverange.runtimes.onnxruntime.allocators.bfc import ROUNDING, BfcArena
from liverange.runtimes.onnxruntime.allocators.pattern import Pattern


class Request(NamedTuple):
    slot: int
    size: int
    """0 frees the slot. What is never freed goes when the run ends."""
    in_pattern: bool = False
    is_fed_back: bool = False
    """Whether the caller keeps it as an input of the next run."""


class Call(NamedTuple):
    """One run of a branch or of a loop's body, which has a pattern of its own."""

    run: "Run"
    has_pattern: bool = True
    appends: Sequence[Request] = ()
    """The tensors that it adds to sequences, in slots of its caller."""


Run = Sequence[Request | Call]


def replay(runs: Iterable[Run], arena: BfcArena, with_pattern: bool = True) -> BfcArena:
    """Two runs have the same shapes if they are the same object.

    A cache that is fed back lives through the next run. Each step makes a slightly longer one,
    which does not fit where the last but one was, so that one is held for a further run.
    """
    replayer, caches = _Replayer(arena, with_pattern), deque[list[int]]([[], []])
    for run in runs:
        caches.append(replayer.call(Call(run)))
        for address in caches.popleft():
            arena.free(address)
    return arena


def scaled(run: Run, share: float) -> Run:
    """The run of a smaller request, with each size this share of what it was."""
    bodies: dict[int, Run] = {}

    def request(item: Request) -> Request:
        return Request(item.slot, item.size and int(item.size * share) + 1, *item[2:])

    def call(item: Call) -> Call:
        if id(item.run) not in bodies:
            bodies[id(item.run)] = scaled(item.run, share)
        return Call(bodies[id(item.run)], item.has_pattern, list(map(request, item.appends)))

    return [call(item) if isinstance(item, Call) else request(item) for item in run]


def pattern_size(run: Run) -> int:
    pattern, offsets = Pattern(), dict[int, int]()
    for item in run:
        if isinstance(item, Request) and item.in_pattern and item.size:
            offsets[item.slot] = pattern.allocate(-(-item.size // ROUNDING) * ROUNDING)
        elif isinstance(item, Request) and item.slot in offsets:
            pattern.free(offsets.pop(item.slot))
    return pattern.size


class _Replayer:
    def __init__(self, arena: BfcArena, with_pattern: bool) -> None:
        self.arena, self.with_pattern = arena, with_pattern
        self.traced: dict[int, Run] = {}
        self.blocks: dict[int, int] = {}

    def call(self, call: Call) -> list[int]:
        """Returns the addresses that outlive it: what it appends, and what is fed back."""
        arena, block = self.arena, self._block(call)
        held, kept = {-1: [arena.allocate(block)]} if block else {}, []
        for item in call.run:
            if isinstance(item, Call):
                for request, address in zip(item.appends, self.call(item)):
                    held.setdefault(request.slot, []).append(address)
            elif item.is_fed_back:
                kept.append(arena.allocate(item.size))
            elif item.size and not (item.in_pattern and block):
                held[item.slot] = [arena.allocate(item.size)]
            elif item.slot in held:
                for address in held.pop(item.slot):
                    arena.free(address)
        kept += [arena.allocate(request.size) for request in call.appends]
        for addresses in held.values():
            for address in addresses:
                arena.free(address)
        return kept

    def _block(self, call: Call) -> int:
        """The size of the pattern's block, or 0 in the run that is traced for it."""
        key = id(call.run)
        if key not in self.traced or not (self.with_pattern and call.has_pattern):
            self.traced[key] = call.run
            return 0
        if key not in self.blocks:
            self.blocks[key] = pattern_size(call.run)
        return self.blocks[key]
