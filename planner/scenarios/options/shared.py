"""The options that several commands take."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from liverange.analysis.analyzer import DEFAULT_TIME_LIMIT
from liverange.analysis.binding import Dims
from liverange.analysis.orders import Order
from liverange.ir.units import parse_count
from liverange.scenarios.options.declaration import Options, option
from liverange.scenarios.options.kinds import Choice, Count, Kind, Number, Pairs
from liverange.targets.room import ALLOCATORS
from liverange.targets.target import Target

Sweep = Mapping[str, Sequence[int]]


def _counts(words: Sequence[str]) -> list[int] | None:
    counts = [count for count in map(parse_count, words) if count is not None]
    return counts if len(counts) == len(words) else None


def _shape(text: str) -> list[int] | None:
    return _counts(re.split(r"[xX×,]", text.strip("[]()")) if text.strip("[]()") else [])


@dataclass(frozen=True, kw_only=True)
class SharedOptions(Options):
    dims: Dims | None = option(
        None,
        Pairs("--dim", "batch=8 or total=past+seq", metavar="NAME=N"),
        "Bind a dimension, to a number or to others (total=past+seq).",
    )
    set: Mapping[str, Any] | None = option(
        None,
        Pairs("--set", "num_hidden_layers=4", metavar="KEY=VALUE"),
        "Override a key of a transformer's config.",
    )
    target: Target | str | None = option(
        None, Kind(), "Runtime assumptions: plain, static, onnxruntime, pytorch."
    )
    align: int | None = option(None, Count(metavar="BYTES"), "Round every buffer up to this.")
    order: Order | None = option(
        None, Kind(), "file, dfs, bfs, greedy, onnxruntime or best. Default: what the target runs."
    )
    time_limit: float = option(
        DEFAULT_TIME_LIMIT,
        Number("0 seconds or more", lambda x: x >= 0, metavar="SECONDS"),
        "For searches. Ctrl-C also ends one with the best so far.",
    )
    budget: int | str | None = option(
        None, Kind(metavar="SIZE"), "Memory to fit in: bytes, or 24GB, or 22GiB."
    )
    device: str | None = option(None, Kind(), "A device to fit in, such as h100-80gb.")
    allocator: str | None = option(
        None, Choice(ALLOCATORS), "Judge by whether the job runs under it. Default: the target's."
    )
    overhead: int | str | None = option(
        None, Kind(metavar="SIZE"), "Memory outside the allocator, such as the CUDA context."
    )
    max: str | None = option(None, Kind(), "Find the largest value of a dimension that fits.")
    sweep: Sweep | None = option(
        None,
        Pairs(
            "--sweep", "batch=1,2,4", lambda text: _counts(text.split(",")), metavar="NAME=1,2,4"
        ),
        "One row for each value.",
    )


@dataclass(frozen=True, kw_only=True)
class GraphOptions(SharedOptions):
    inputs: Mapping[str, Sequence[int]] | None = option(
        None,
        Pairs("--input", "image=2x3x224x224", _shape, metavar="NAME=2x3x224x224"),
        "Give an input's whole shape, for unnamed or frozen dimensions.",
    )
