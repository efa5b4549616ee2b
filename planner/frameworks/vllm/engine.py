"""vLLM as an engine: its defaults, and what it makes of a setup."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from liverange.frameworks.engine import CHUNKS, Engine, Loading, Server
from liverange.frameworks.launch.snippet import Snippet
from liverange.frameworks.serving_setup import ServingSetup
from liverange.frameworks.vllm import launch
from liverange.frameworks.vllm.accounting import BLOCK, accounting, cuda_graphs, outside_pytorch
from liverange.frontends.transformer.blocks.base import Kept
from liverange.frontends.transformer.paging import layers_by_kind, padded_counts
from liverange.frontends.transformer.recipe import Recipe
from liverange.jobs.memory_limit import MemoryLimit
from liverange.jobs.runtime import CUDA_CONTEXT, Overhead
from liverange.support.errors import UsageError
from liverange.support.units import format_size


class Vllm(Engine):
    splits_experts = quantises_cache = counts_concurrency = True

    def checked(self, asked: Server) -> ServingSetup:
        model, setup = asked.model, asked.setup
        if setup.attention == "eager":
            raise UsageError("vLLM has no eager attention. Leave out --attention.", "attention")
        if setup.ep > max(model.expert_count, 1):
            has = f"only {model.expert_count} experts" if model.expert_count else "no experts"
            raise UsageError(f"--ep {setup.ep} cannot be: {model.name} has {has}.", "ep")
        if setup.ep > 1 and setup.ep % setup.tp:
            raise UsageError(
                "vLLM spreads the experts over all tensor- and data-parallel ranks, so --ep must "
                f"be a multiple of --tp, such as {-(-setup.ep // setup.tp) * setup.tp}.",
                "ep",
            )
        rules = accounting(setup.vllm_version)
        chunk, max_seqs = rules.limits(asked.budget.device if asked.budget else None)
        return replace(setup, vllm_version=rules.version).or_else(
            kv_dtype=model.cache_dtype or setup.precision,
            chunk=chunk,
            max_seqs=max_seqs,
            block_size=BLOCK,
        )

    def stage_layers(self, layers: int, stages: int) -> list[range]:
        """The spare layers go to the stages just before the last."""
        each, spare = divmod(layers, stages)
        counts = (each + (stages - 1 - spare <= stage < stages - 1) for stage in range(stages))
        return [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]

    def recipe(self, setup: ServingSetup, common: Recipe) -> Recipe:
        rules = accounting(setup.vllm_version)
        steps, states = rules.steps_in_flight(setup.pp), rules.states_kept
        cache = common.cache and replace(common.cache, steps_in_flight=steps, states_kept=states)
        return replace(common, cache=cache)

    def overhead(self, server: Server, limit: MemoryLimit) -> Overhead:
        setup = server.setup
        size, what = limit.overhead
        if setup.utilization:
            size, what = outside_pytorch(limit.device, setup.ranks)
            if not accounting(setup.vllm_version).is_current:
                return Overhead(size, what)  # The graphs come out of what the pool leaves.
        return Overhead(size + cuda_graphs(server.model, setup.pp), f"{what}, and CUDA graphs")

    def smaller_steps(self, server: Server, fixed: Collection[str]) -> Iterator[dict[str, Any]]:
        usual, sequences = server.setup.chunk or 1, server.setup.max_seqs or 1
        chunks = [chunk for chunk in CHUNKS if chunk < usual and "chunk" not in fixed]
        if "max_seqs" in fixed:
            return ({"chunk": chunk} for chunk in chunks if chunk >= sequences)
        return ({"chunk": n, "max_seqs": min(server.batch or 1, n)} for n in (usual, *chunks))

    def launch(self, server: Server, loading: Loading) -> Snippet:
        return launch.write(server, loading)

    def logs_whole_sequences(self, server: Server) -> bool:
        keeps_all = all(block.keeps in (None, Kept()) for block in server.model.blocks)
        return accounting(server.setup.vllm_version).is_current and not keeps_all

    def notes(self, server: Server) -> Iterator[str]:
        model, setup, budget, batch, _ = server
        if batch and setup.max_seqs and batch > setup.max_seqs:
            yield (
                f"vLLM runs only {setup.max_seqs:,} sequences at a time, and the rest wait. "
                f"To run them all, add --max-seqs {batch}."
            )
        kinds = layers_by_kind(model)
        padded = sum(padded_counts(kinds, range(len(model.layers))).values()) if kinds else 0
        if padded > (count := sum(map(len, kinds.values()))):
            yield (
                f"vLLM pads its groups of layers to one size, so {count} take the room of {padded}."
            )
        if budget and budget.device and (share := setup.utilization):
            graphs = (
                0 if accounting(setup.vllm_version).is_current else cuda_graphs(model, setup.pp)
            )
            left, needed = int(budget.size * (1 - share)), CUDA_CONTEXT + graphs
            if left < needed:
                yield (
                    f"--utilization {share:g} leaves {format_size(left)} for the CUDA context"
                    f"{' and graphs' if graphs else ''}, which can take {format_size(needed)}. "
                    "vLLM may then fail to start."
                )


ENGINE = Vllm()
