"""Serving with transformers' `generate`: a batch of rows, and a cache that grows."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from liverange.frameworks.engine import CHUNKS, Engine, Loading, Server
from liverange.frameworks.launch.snippet import Snippet
from liverange.frameworks.serving_options import ServingOptions
from liverange.frameworks.vllm.accounting import outside_pytorch
from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.recipe import Recipe
from liverange.ir import dtypes
from liverange.jobs.memory_limit import MemoryLimit
from liverange.jobs.runtime import Overhead
from liverange.support.errors import UsageError
from liverange.support.options import as_flag, flag
from liverange.transforms.training.pipeline import split_layers

_OF_VLLM = (
    *("max_seqs", "vllm_version", "ep"),
    *("enforce_eager", "speculative_tokens", "language_model_only"),
)


class Transformers(Engine):
    title = "transformers"

    def checked(self, asked: Server) -> ServingOptions:
        """It takes sdpa for a model that has it, and else eager attention."""
        setup = asked.setup.with_precision().or_else(attention="sdpa", sizes="varying")
        for name in _OF_VLLM:
            if getattr(setup, name) != getattr(ServingOptions, name):
                raise UsageError(f"{flag(name)} is an option of vLLM's. Add --kernels vllm.", name)
        if setup.attention == "sdpa" and not asked.model.has_sdpa:
            setup = replace(setup, attention="eager")
        return setup.or_else(kv_dtype=setup.precision, block_size=1)

    def stage_layers(self, model: Architecture, setup: ServingOptions) -> list[range]:
        return [own for (own,) in split_layers(len(model.layers), setup.pp, 1)]

    def recipe(self, setup: ServingOptions, common: Recipe) -> Recipe:
        cache = common.cache and replace(common.cache, varies=setup.sizes == "varying")
        return replace(common, masks_windows=setup.attention == "sdpa", cache=cache)

    def overhead(self, server: Server, limit: MemoryLimit) -> Overhead:
        """A pool is taken to be sized as vLLM's is."""
        return outside_pytorch(server) if server.setup.utilization else limit.overhead

    def smaller_steps(self, server: Server, fixed: Collection[str]) -> Iterator[dict[str, Any]]:
        usual = server.setup.chunk or (server.batch or 1) * (server.seq or 1)
        return ({"chunk": chunk} for chunk in CHUNKS if chunk < usual and "chunk" not in fixed)

    def launch(self, server: Server, loading: Loading) -> Snippet:
        """Only the keywords, since the class and the inputs are the user's own."""
        setup = server.setup
        attention = "flash_attention_2" if setup.attention == "flash" else setup.attention
        load = {"dtype": dtypes.dtype(str(setup.precision)).name, "attn_implementation": attention}
        load |= (
            {"tp_plan": "auto"}
            if setup.tp > 1
            else {"device_map": "auto" if setup.pp > 1 else "cuda"}
        )
        rows = max((setup.chunk or 0) // (server.batch or 1), 1)
        generate = {"prefill_chunk_size": rows} if setup.chunk else {}
        lines = [
            f"model = Model.from_pretrained(MODEL, **{load | dict(loading.overrides)!r})",
            f"output = model.generate(**inputs, **{generate | {'max_length': server.seq}!r})",
        ]
        if loading.allocator == "expandable":
            lines.insert(0, 'os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"')
        usual = {"weights": None, "kv_dtype": setup.precision, "block_size": 1, "utilization": None}
        usual |= {"pp": 1} if setup.tp > 1 else {}
        unsaid = (
            name for name in usual if getattr(setup, name) not in (usual[name], setup.precision)
        )
        notes = [f"{as_flag(name, getattr(setup, name))} is not expressed." for name in unsaid]
        notes.append("for a `vllm serve` line, add --kernels vllm.")
        return Snippet(
            "transformers, with your own Model, MODEL and inputs", "\n".join(lines), tuple(notes)
        )


ENGINE = Transformers()
