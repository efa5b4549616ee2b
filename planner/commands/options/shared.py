"""The options that several commands take."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from liverange.analysis.analyzer import DEFAULT_TIME_LIMIT, Analyzer
from liverange.analysis.binding import Dims
from liverange.analysis.orders import Order
from liverange.analysis.target import Target
from liverange.frontends.loading import Inputs, Model, frontend_of, load
from liverange.frontends.torch.loading import is_pytorch
from liverange.frontends.torch.request import BACKENDS
from liverange.jobs.devices import Budget, Device, find_budget
from liverange.jobs.memory_limit import MemoryLimit, memory_limit
from liverange.jobs.runtime import runtime_of
from liverange.jobs.sizes import SizeOptions
from liverange.runtimes.registry import ALLOCATORS, TARGETS, target_of
from liverange.runtimes.tflite_micro.builds import CHOICES as KERNELS
from liverange.support.errors import UsageError
from liverange.support.option_kinds import Choice, Count, Kind, Pairs, Seconds
from liverange.support.options import Option, Options, option
from liverange.support.units import parse_count

Sweep = Mapping[str, Sequence[int]]


def _counts(words: Sequence[str]) -> list[int] | None:
    counts = [count for count in map(parse_count, words) if count is not None]
    return counts if len(counts) == len(words) else None


def _shape(text: str) -> list[int] | None:
    """`2x3x224x224`, `[2, 3, 224, 224]` or `1x8,192`."""
    words = re.split(r"[xX×*]", text := text.strip("[]()"))
    if len(words) > 1 and all(word.count(",") <= 1 for word in words) and _counts(words):
        return _counts(words)
    return _values(",".join(words).removesuffix(",")) if text else []


def _values(text: str) -> list[int] | None:
    """`1,2,4` or `4k,8k`. Commas group thousands if spaces part the values, or as in `1,024`."""
    words = re.split(r"\s*;\s*|,?\s+(?!k\b)", text)
    if len(words) > 1 and _counts(words) and all(_is_round(w) for w in words if "," in w):
        return _counts(words)
    if re.search(r",0\d\d(,|$)", text):
        words = re.findall(r"\d{1,3},\d{3}(?=,|$)|[^,]+", text)
        return None if any(word.startswith("0") for word in words) else _counts(words)
    return _counts(text.split(","))


def _is_round(word: str) -> bool:
    count = parse_count(word) or 1000
    return count.bit_count() == 1 or count % 1000 < 100


def _may_be_grouped(text: str) -> str:
    numbers = re.findall(r"(?:^|,)(\d{1,3},\d{3})(?=,|$)", text)
    powers = [n for n in numbers if _is_round(n)]
    if not powers or parse_count(powers[0]) in (_values(text) or ()):
        return ""
    return f"{powers[0]} is read as two values. For one, write {powers[0].replace(',', '')}."


_DIMS = (
    Pairs("--dim", "batch=8 or total=past+seq", metavar="NAME=N"),
    "Give a dynamic dimension a value, or tie it to others (total=past+seq).",
)


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    topic = "The model and its sizes"

    model: Model = field(kw_only=False)
    dims: Dims | None = option(None, *_DIMS)
    set: Mapping[str, Any] | None = option(
        None,
        Pairs("--set", "num_hidden_layers=4", metavar="KEY=VALUE"),
        "Override a key of a transformer's config.",
    )


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions(ModelOptions):
    topic = "The runtime"

    target: Target | str | None = option(None, Kind(), f"One of: {', '.join(TARGETS)}.")
    backend: str | None = option(
        None,
        Choice(BACKENDS),
        "Plan CUDA or CPU kernels. Default: cuda, but cpu for ONNX Runtime without a --device.",
    )
    align: int | None = option(None, Count(metavar="BYTES"), "Round every buffer up to this.")
    order: Order | None = option(
        None,
        Kind(),
        "The order of operators: file, dfs, bfs, greedy, onnxruntime or best. Default: what the "
        "target runs.",
    )
    time_limit: float = option(
        DEFAULT_TIME_LIMIT,
        Seconds("0 seconds or more", lambda x: x >= 0, metavar="SECONDS"),
        "How long a search may take. Ctrl-C also ends one with the best so far.",
    )


@dataclass(frozen=True, kw_only=True)
class BudgetOptions(Options):
    topic = "What it must fit in"

    budget: int | str | None = option(
        None, Kind(metavar="SIZE"), "The memory that the process has: bytes, 24GB or 22GiB."
    )
    device: str | None = option(None, Kind(), "A device, such as h100-80gb or rtx4090.")

    @cached_property
    def found_budget(self) -> Budget | None:
        return find_budget(self.budget, self.device)

    @property
    def card(self) -> Device | None:
        return self.found_budget.device if self.found_budget else None


@dataclass(frozen=True, kw_only=True)
class LimitOptions(BudgetOptions):
    allocator: str | None = option(
        None, Choice(tuple(ALLOCATORS)), "The allocator to replay. Default: the target's."
    )
    overhead: int | str | None = option(
        None, Kind(metavar="SIZE"), "Memory outside the allocator, such as the CUDA context."
    )

    def limit(self, target: Target, ranks: int = 1) -> MemoryLimit:
        allocator = ALLOCATORS.get(self.allocator or "")
        return memory_limit(self.found_budget, target, allocator, self.overhead, ranks)


@dataclass(frozen=True, kw_only=True)
class SharedOptions(LimitOptions, RuntimeOptions):
    """Those of every command that gives a plan."""

    max: str | None = option(None, Kind(), "Find the largest value of a dimension that fits.")
    sweep: Sweep | None = option(
        None,
        Pairs("--sweep", "batch=1,2,4", _values, _may_be_grouped, metavar="NAME=1,2,4"),
        "Plan each of these values, a row for each.",
    )


@dataclass(frozen=True, kw_only=True)
class ServiceOptions(SizeOptions):
    topic = "The requests that a service gets"

    concurrency: int = option(1, Count(), "Runs at the same time on one ONNX Runtime session.")


@dataclass(frozen=True, kw_only=True)
class GraphOptions(ServiceOptions, LimitOptions, RuntimeOptions):
    """Those of every command that takes any model as a graph."""

    topic = ModelOptions.topic

    dims: Dims | None = field(
        default=None, kw_only=False, metadata={"option": Option(None, *_DIMS)}
    )
    inputs: Inputs | None = option(
        None,
        Pairs("--input", "image=2x3x224x224", _shape, metavar="NAME=2x3x224x224"),
        "Give an input's whole shape, for unnamed or frozen dimensions.",
    )
    kernels: str | None = option(
        None,
        Kind(),
        f"How TFLite Micro is built: {', '.join(KERNELS)}. Default: any, the largest of them.",
    )

    def __post_init__(self) -> None:
        if not isinstance(self.dims, Mapping | None) and is_pytorch(self.model):
            raise UsageError("the second argument binds dimensions. Give the example as inputs=...")

    def analyzer(self, order: Order | None) -> Analyzer:
        card, is_traced = self.card, "backend" in frontend_of(self.model).options
        backend = self.backend if is_traced else None
        graph = load(self.model, inputs=self.inputs, set=self.set, backend=backend)
        target = target_of(graph, self.target, self.align, card, self.backend, self.is_deployed)
        if self.backend and not is_traced and not runtime_of(target).is_usual_for(graph):
            words = "--backend is for a PyTorch model, or for ONNX Runtime. Leave it out."
            raise UsageError(words, "backend")
        if self.kernels is not None:
            target = replace(target, runtime=runtime_of(target).with_kernels(self.kernels))
        return Analyzer(graph, target, order, self.time_limit)

    @property
    def is_deployed(self) -> bool:
        """Whether the question is about a real process, and not about the graph as written."""
        is_served = self.sizes or self.concurrency > 1 or self.backend
        return bool(self.found_budget or is_served)

    def limit(self, target: Target, ranks: int = 1) -> MemoryLimit:
        limit = super().limit(target, ranks)
        if self.concurrency > 1:
            expect_service(limit, "concurrency")
        return replace(limit, sizes=self.sizes, concurrency=self.concurrency)


def expect_service(limit: MemoryLimit, name: str) -> None:
    if not limit.allocator.serves:
        able = " or ".join(each.name for each in ALLOCATORS.values() if each.serves)
        words = f"--{name} is planned only for {able}, with its own allocator. Add --target {able}."
        raise UsageError(words, name)
