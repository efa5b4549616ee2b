"""Serving with transformers' `generate`: a batch of rows, and a cache that grows."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from liverange.frameworks.engine import CHUNKS, Engine, Loading, Server
from liverange.frameworks.launch.snippet import Snippet
from liverange.frameworks.serving_setup import ServingSetup
from liverange.frameworks.vllm import accounting, launch
from liverange.frontends.transformer.recipe import Recipe
from liverange.jobs.memory_limit import MemoryLimit
from liverange.jobs.runtime import Overhead
from liverange.support.errors import UsageError
from liverange.support.options import flag
from liverange.transforms.training.pipeline import split_layers

_OF_VLLM = ("max_seqs", "vllm_version", "ep")


class Transformers(Engine):
    def checked(self, asked: Server) -> ServingSetup:
        setup = asked.setup
        for name in _OF_VLLM:
            if getattr(setup, name) != getattr(ServingSetup, name):
                raise UsageError(f"{flag(name)} is an option of vLLM's. Add --kernels vllm.", name)
        return setup.or_else(kv_dtype=setup.precision, block_size=1)

    def stage_layers(self, layers: int, stages: int) -> list[range]:
        return [own for (own,) in split_layers(layers, stages, 1)]

    def recipe(self, setup: ServingSetup, common: Recipe) -> Recipe:
        return replace(common, masks_windows=setup.attention == "sdpa")

    def overhead(self, server: Server, limit: MemoryLimit) -> Overhead:
        if server.setup.utilization is None:
            return limit.overhead
        return accounting.outside_pytorch(limit.device, server.setup.ranks)

    def smaller_steps(self, server: Server, fixed: Collection[str]) -> Iterator[dict[str, Any]]:
        usual = server.setup.chunk or (server.batch or 1) * (server.seq or 1)
        return ({"chunk": chunk} for chunk in CHUNKS if chunk < usual and "chunk" not in fixed)

    def launch(self, server: Server, loading: Loading) -> Snippet:
        line = launch.write(server, loading)
        note = "the plan is of transformers' kernels. Add --kernels vllm for what vLLM needs."
        return replace(line, notes=(note, *line.notes))


ENGINE = Transformers()
