"""vLLM as an engine: its defaults, and what it makes of a setup."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from liverange.frameworks.engine import CHUNKS, Engine, Loading, Pool, Server
from liverange.frameworks.launch.snippet import Snippet
from liverange.frameworks.serving_options import ServingOptions
from liverange.frameworks.vllm import accounting as sizes
from liverange.frameworks.vllm import checks, launch
from liverange.frameworks.vllm.accounting import BLOCK, accounting
from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.blocks.base import Kept
from liverange.frontends.transformer.paging import layers_by_kind, padded_counts
from liverange.frontends.transformer.recipe import Profiling, Recipe
from liverange.jobs.memory_limit import MemoryLimit
from liverange.jobs.runtime import Overhead
from liverange.support.errors import UsageError
from liverange.support.notes import Note


class Vllm(Engine):
    title = "vLLM"
    splits_experts = quantises_cache = counts_concurrency = True

    def checked(self, asked: Server) -> ServingOptions:
        _expect_options(asked.model, asked.setup)
        model, rules = self.served(asked.model, asked.setup), accounting(asked.setup.vllm_version)
        chunk, sequences = rules.limits(asked.budget)
        setup = asked.setup.with_precision(checks.usual_precision(model, asked.setup.capability))
        setup = setup.or_else(chunk=max(chunk, checks.least_step(model)), attention="flash")
        return replace(setup, vllm_version=rules.version).or_else(
            kv_dtype=model.cache_dtype or setup.precision,
            max_seqs=min(sequences, setup.chunk or 1),
            block_size=BLOCK,
            utilization=rules.utilization if asked.budget else None,
        )

    def served(self, model: Architecture, setup: ServingOptions) -> Architecture:
        """A draft layer shares the embedding and the head, and has full attention."""
        unsaid = {"tower-not-run"} if setup.utilization or setup.language_model_only else set()
        if setup.language_model_only:
            model = replace(model, towers=())
        if setup.speculative_tokens:
            last = model.layers[-1]
            mixers = (layer.mixer for layer in model.layers if layer.mixer.keeps == Kept())
            draft = replace(last, mixer=next(mixers, last.mixer), variant="draft")
            model = replace(model, layers=model.layers + (draft,) * model.draft_layers)
            unsaid.add("multi-token-prediction")
        notes = (note for note in model.notes if getattr(note, "code", "") not in unsaid)
        return replace(model, notes=tuple(notes))

    def stage_layers(self, model: Architecture, setup: ServingOptions) -> list[range]:
        """The spare layers go to the stages just before the last, and draft layers to the last."""
        stages, drafts = setup.pp, model.draft_layers if setup.speculative_tokens else 0
        each, spare = divmod(len(model.layers) - drafts, stages)
        counts = [each + (stages - 1 - spare <= stage < stages - 1) for stage in range(stages)]
        counts[-1] += drafts
        return [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]

    def recipe(self, setup: ServingOptions, common: Recipe) -> Recipe:
        """Prefix caching keeps a second recurrent state, and each draft token one more."""
        assert common.cache
        is_recent, drafts = accounting(setup.vllm_version).is_recent, setup.speculative_tokens
        profiling = Profiling(setup.chunk or 1, is_recent and not setup.enforce_eager, is_recent)
        cache = replace(
            common.cache,
            steps_in_flight=setup.pp + 1 if is_recent else 1,
            states_kept=(2 if is_recent else 1) + drafts,
            draft_tokens=drafts,
            samples_in_place=is_recent,
            profiling=profiling if setup.utilization else None,
        )
        return replace(common, cache=cache)

    def overhead(self, server: Server, limit: MemoryLimit) -> Overhead:
        setup = server.setup
        size, what = sizes.outside_pytorch(server) if setup.utilization else limit.overhead
        if accounting(setup.vllm_version).is_recent:
            size, what = size + sizes.sampler_state(server), f"{what}, the sampler's counts"
        elif setup.utilization:
            return Overhead(size, what)  # The graphs come out of what the pool leaves.
        graphs = sizes.cuda_graphs(server)
        return Overhead(size + graphs, f"{what} and CUDA graphs" if graphs else what)

    def kept_free(self, server: Server, transient: int) -> int:
        is_measured = accounting(server.setup.vllm_version).measures_cache
        return sizes.kept_free(server, transient) if is_measured else 0

    def longest(self, model: Architecture) -> int:
        return checks.longest(model)

    def smaller_steps(self, server: Server, fixed: Collection[str]) -> Iterator[dict[str, Any]]:
        usual, least = server.setup.chunk or 1, checks.least_step(server.model)
        chunks = [chunk for chunk in CHUNKS if least <= chunk < usual and "chunk" not in fixed]
        if "max_seqs" in fixed:
            return ({"chunk": chunk} for chunk in chunks if chunk >= (server.setup.max_seqs or 1))
        return ({"chunk": n, "max_seqs": min(server.batch or 1, n)} for n in (usual, *chunks))

    def launch(self, server: Server, loading: Loading) -> Snippet:
        return launch.write(server, loading)

    def logs_whole_sequences(self, server: Server) -> bool:
        keeps_all = all(block.keeps in (None, Kept()) for block in server.model.blocks)
        return accounting(server.setup.vllm_version).is_recent and not keeps_all

    def refusals(self, server: Server, pool: Pool | None = None) -> Iterator[Note]:
        yield from checks.refusals(server)
        if pool:
            yield from checks.pool_refusals(server, pool)

    def doubts(self, server: Server) -> Iterator[Note]:
        return checks.doubts(server)

    def notes(self, server: Server) -> Iterator[Note]:
        model, setup, _, batch, _ = server
        if batch and setup.max_seqs and batch > setup.max_seqs:
            yield Note(
                "sequences-wait",
                f"vLLM runs only {setup.max_seqs:,} sequences at a time, and the rest wait. "
                f"To run them all, add --max-seqs {batch}.",
                "max_seqs",
            )
        kinds = layers_by_kind(model)
        padded = sum(padded_counts(kinds, range(len(model.layers))).values()) if kinds else 0
        if padded > (count := sum(map(len, kinds.values()))):
            yield Note(
                "padded-groups",
                f"vLLM pads its layer groups to one size, so {count} take the room of {padded}.",
            )


def _expect_options(model: Architecture, setup: ServingOptions) -> None:
    if setup.attention == "eager":
        raise UsageError("vLLM has no eager attention. Leave out --attention.", "attention")
    if setup.speculative_tokens and not model.draft_layers:
        raise UsageError(
            f"{model.name}'s config has no multi-token prediction to draft with. If its checkpoint "
            "has, add --set num_nextn_predict_layers=1.",
            "speculative_tokens",
        )
    if setup.ep > max(model.expert_count, 1):
        has = f"only {model.expert_count} experts" if model.expert_count else "no experts"
        raise UsageError(f"--ep {setup.ep} cannot be: {model.name} has {has}.", "ep")
    if setup.ep > 1 and setup.ep % setup.tp:
        raise UsageError(
            "vLLM spreads the experts over all tensor- and data-parallel ranks, so --ep must "
            f"be a multiple of --tp, such as {-(-setup.ep // setup.tp) * setup.tp}.",
            "ep",
        )


ENGINE = Vllm()
