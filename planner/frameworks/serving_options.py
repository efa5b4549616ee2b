"""The options of serving, and the dimensions of a step that follow from them."""

from dataclasses import dataclass, replace
from typing import Any, Self

from liverange.frameworks.layout_options import LayoutOptions
from liverange.frontends.transformer.quantization import WEIGHT_FORMATS
from liverange.jobs.sizes import SizeOptions
from liverange.support.option_kinds import Choice, Count, Kind, Number, Switch
from liverange.support.options import option

ENGINES = {"transformers": "transformers", "vllm": "vllm.engine"}
"""The module of each value of `--kernels`."""
FLOATS = ("fp32", "bf16", "fp16")


@dataclass(frozen=True, kw_only=True)
class ServingOptions(SizeOptions, LayoutOptions):
    topic = "The engine, its precision and its cache"

    precision: str | None = option(
        None, Choice(FLOATS), "Of the activations. Default: bf16 if the engine can."
    )
    attention: str | None = option(  # type: ignore[assignment]
        None,
        Choice(("eager", "flash", "sdpa")),
        "The attention implementation. Default: the one that the engine picks for the model.",
    )
    weights: str | None = option(
        None, Choice(WEIGHT_FORMATS), "The format of the weights. Default: as in the config."
    )
    kv_dtype: str | None = option(
        None, Choice((*FLOATS, "fp8")), "Of the cache. Default: the precision."
    )
    kernels: str = option("transformers", Choice(tuple(ENGINES)), "The code that serves.")
    vllm_version: str | None = option(
        None,
        Kind(metavar="X"),
        "The version of vLLM, from 0.19 on. Default: the newest that is modelled.",
    )
    ep: int = option(
        1, Count(), "Spread whole experts over this many of vLLM's ranks, a multiple of --tp."
    )
    logits: str = option("last", Choice(("last", "all"), metavar="WHICH"), "For which tokens.")
    chunk: int | None = option(None, Count(), "Prefill tokens in one step, over the whole batch.")
    max_seqs: int | None = option(
        None, Count(), "vLLM's limit on the sequences in one step. Default: its own."
    )
    block_size: int | None = option(
        None, Count(), "Tokens in a page of the cache. Default: 16 for vllm, else 1."
    )
    utilization: float | None = option(
        None,
        Number("a fraction above 0 and up to 1", lambda x: 0 < x <= 1),
        "Make the cache a pool of what is left of this fraction. Default: vLLM's own, under it.",
    )
    enforce_eager: bool = option(False, Switch(), "vLLM without compilation and CUDA graphs.")
    speculative_tokens: int = option(
        0, Count(0, 64), "vLLM's draft tokens, from the model's own multi-token prediction."
    )
    language_model_only: bool = option(False, Switch(), "vLLM without vision and audio towers.")
    overhead: int | str | None = option(
        None, Kind(metavar="SIZE"), "Memory outside the allocator, such as the CUDA context."
    )

    def or_else(self, **defaults: Any) -> Self:
        """With these values for the options that were not given."""
        return replace(self, **{n: v for n, v in defaults.items() if getattr(self, n) is None})

    def with_precision(self, usual: str = "bf16") -> Self:
        return self.or_else(precision=self.weights if self.weights in FLOATS else usual)

    @property
    def ranks(self) -> int:
        """Of one pipeline stage."""
        return max(self.tp, self.ep)

    def step_sizes(self, chunk: int | None) -> dict[str, int | str]:
        """A prefill step's own dimensions, in terms of `batch` and `seq`.

        vLLM sizes its pool from a run at its limits, whatever the requests will be.
        """
        if chunk is None:
            sampled = f"min(batch, {self.max_seqs})" if self.max_seqs else "batch"
            return {"new_tokens": "seq", "step_tokens": "batch*seq", "sampled": sampled}
        sequences = min((self.max_seqs or chunk) * (1 + self.speculative_tokens), chunk)
        return {
            "new_tokens": f"min(seq, max(1, {chunk}//batch))",
            "step_tokens": chunk if self.utilization else f"min(batch*seq, {chunk})",
            "sampled": sequences if self.utilization else f"min(batch, {sequences})",
        }

    def decode_sizes(self) -> dict[str, int | str]:
        """The same for a step that adds one token to each sequence that it has room for."""
        most = f"min(batch, {min(self.max_seqs, self.chunk or 1)})" if self.max_seqs else "batch"
        return {"new_tokens": 1, "step_tokens": most, "sampled": most}
