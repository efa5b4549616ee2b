"""What a script asked of PyTorch's allocator, in plain numbers.

The script's process writes a line of JSON or more for each optimizer step, and a last one that says
how it ended. Allocations are numbered in their order. Among a step's events, `n` makes allocation
n, `~n` frees it, and None empties the allocator's cache.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

Event = int | None


class Effect(StrEnum):
    """What a finding means for the figures."""

    NONE = "none"
    MAY_BE_LOW = "may be low"
    MAY_BE_HIGH = "may be high"


class Finding(NamedTuple):
    code: str
    text: str
    effect: Effect = Effect.NONE
    option: str | None = None


class Ending(StrEnum):
    FINISHED = "finished"
    STEPS = "steps"
    TIME_LIMIT = "time limit"
    FAILED = "failed"


class Site(NamedTuple):
    """Where and when an allocation was made."""

    line: str
    """The user's innermost line, such as `train.py:31`. A library's, if no line is the user's."""
    source: str
    """The text of that line."""
    within: str
    """The line of a library that it led to, if any."""
    phase: str


class Allocation(NamedTuple):
    size: int
    stream: int
    site: Site


class Step(NamedTuple):
    """The events up to the end of an optimizer step. The first has the setup, the last the rest."""

    events: list[Event]
    reserved: int
    """What the real allocator held at its end."""


@dataclass
class Recording:
    allocations: list[Allocation] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    kinds: dict[int, str] = field(default_factory=dict)
    """The allocations that were found to be a `weight`, a `gradient` or `optimizer` state."""
    findings: list[Finding] = field(default_factory=list)
    ending: Ending | None = None
    """None if the process died before it could say."""
    error: str = ""
    optimizer_steps: int = 0
    allocator_settings: str = ""
    """PYTORCH_CUDA_ALLOC_CONF, as the script had it."""
    saw_longest_batch: bool = False
    is_distributed: bool = False
    modules: list[str] = field(default_factory=list)
    """The user's files that it imported, which no output may replace."""
    _unfinished: list[Event] = field(default_factory=list)

    @staticmethod
    def read(lines: Iterable[bytes]) -> "Recording":
        recording, sites = Recording(), list[Site]()
        for line in lines:
            if line.endswith(b"\n"):
                recording._take(json.loads(line), sites)
        return recording

    def _take(self, record: dict[str, Any], sites: list[Site]) -> None:
        if "events" not in record:
            found = record.pop("findings")
            self.findings = [Finding(c, text, Effect(e), option) for c, text, e, option in found]
            self.ending = Ending(record.pop("ending"))
            vars(self).update(record)
            return
        sites += map(Site._make, record["sites"])
        self.allocations += [
            Allocation(size, stream, sites[site]) for size, stream, site in record["allocations"]
        ]
        self.kinds.update(record["kinds"])
        self._unfinished += record["events"]
        if record["ends_step"]:
            self.steps.append(Step(self._unfinished, record["reserved"]))
            self._unfinished = []

    def change(self, event: Event) -> int:
        """By how much it changes the live bytes."""
        if event is None:
            return 0
        return self.allocations[event].size if event >= 0 else -self.allocations[~event].size
