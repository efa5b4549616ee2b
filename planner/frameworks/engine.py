"""What `serve` and `fit --serve` ask of the code that serves. docs/serving.md has the sources.

An engine is a module of this package with an `ENGINE`. Nothing outside it tests its name.
"""

from collections.abc import Collection, Iterator, Mapping
from fractions import Fraction
from importlib import import_module
from typing import Any, NamedTuple

from liverange.frameworks.launch.checkpoint import Checkpoint
from liverange.frameworks.launch.snippet import Snippet
from liverange.frameworks.serving_options import ENGINES, ServingOptions
from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.recipe import Recipe
from liverange.jobs.devices import Budget
from liverange.jobs.memory_limit import MemoryLimit
from liverange.jobs.runtime import Overhead
from liverange.support.notes import Note

CHUNKS = (8192, 4096, 2048, 1024, 512, 256)
"""The tokens in a step that a search tries."""


class Server(NamedTuple):
    """A model with its checked setup, and the requests that it is to serve."""

    model: Architecture
    setup: ServingOptions
    budget: Budget | None
    batch: int | None = None
    seq: int | None = None


class Pool(NamedTuple):
    concurrency: Fraction
    """How many sequences of the longest length it holds."""
    blocks: int
    """0 unless layers are recurrent or of several kinds."""


class Loading(NamedTuple):
    """How a process gets its model and its allocator."""

    checkpoint: Checkpoint
    overrides: Mapping[str, Any]
    allocator: str | None
    per_node: int


class Engine:
    title: str
    splits_experts = False
    quantises_cache = False
    counts_concurrency = False
    """Whether it logs how many sequences its cache holds."""

    def checked(self, asked: Server) -> ServingOptions:
        """The setup with this engine's defaults. An option that it lacks is a `UsageError`."""
        raise NotImplementedError

    def served(self, model: Architecture, setup: ServingOptions) -> Architecture:
        """The model with the parts that it loads."""
        return model

    def stage_layers(self, model: Architecture, setup: ServingOptions) -> list[range]:
        raise NotImplementedError

    def recipe(self, setup: ServingOptions, common: Recipe) -> Recipe:
        """`common` has what the options mean under any engine."""
        raise NotImplementedError

    def overhead(self, server: Server, limit: MemoryLimit) -> Overhead:
        """`limit` has that of a plain PyTorch process."""
        raise NotImplementedError

    def smaller_steps(self, server: Server, fixed: Collection[str]) -> Iterator[dict[str, Any]]:
        """Changes to the step's limits that a search may try, from the mildest on."""
        raise NotImplementedError

    def launch(self, server: Server, loading: Loading) -> Snippet:
        raise NotImplementedError

    def logs_whole_sequences(self, server: Server) -> bool:
        """Whether it gives the cache's capacity as its concurrency times the sequences' length."""
        return False

    def kept_free(self, server: Server, transient: int) -> int:
        """What a pool leaves of its share, beyond the overhead and a step's `transient` bytes."""
        return 0

    def longest(self, model: Architecture) -> int | None:
        """The length past which it refuses to run."""
        return None

    def refusals(self, server: Server, pool: Pool | None = None) -> Iterator[Note]:
        """The start-up checks that fail. Without a pool, those that need no plan."""
        return iter(())

    def doubts(self, server: Server) -> Iterator[Note]:
        return iter(())

    def notes(self, server: Server) -> Iterator[Note]:
        return iter(())


def find_engine(name: str) -> Engine:
    engine: Engine = import_module(f"liverange.frameworks.{ENGINES[name]}").ENGINE
    return engine
