"""The options of serving, checked, and what they mean to the builder."""

from dataclasses import dataclass, replace

from liverange.commands.serve import vllm
from liverange.commands.transformers import expect_layout
from liverange.frameworks.layout_options import LayoutOptions
from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.quantization import WEIGHT_FORMATS
from liverange.frontends.transformer.recipe import Cache, Recipe
from liverange.ir import dtypes
from liverange.jobs.devices import Device
from liverange.support.errors import UsageError
from liverange.support.option_kinds import Choice, Count, Kind, Number
from liverange.support.options import option
from liverange.transforms.training.pipeline import split_layers

FLOATS = ("fp32", "bf16", "fp16")


@dataclass(frozen=True, kw_only=True)
class ServingSetup(LayoutOptions):
    topic = "The engine, its precision and its cache"

    precision: str | None = option(None, Choice(FLOATS), "Of the activations. Default: bf16.")
    weights: str | None = option(
        None, Choice(WEIGHT_FORMATS), "The format of the weights. Default: as in the config."
    )
    kv_dtype: str | None = option(
        None, Choice((*FLOATS, "fp8")), "Of the cache. Default: the precision."
    )
    kernels: str = option("transformers", Choice(("transformers", "vllm")), "Whose code runs.")
    vllm_version: str | None = option(
        None,
        Kind(metavar="X"),
        f"Whose accounting vllm follows: 0.19, or {vllm.CURRENT.version} (the default).",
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
        "Make the cache a pool of what is left of this fraction.",
    )
    overhead: int | str | None = option(
        None, Kind(metavar="SIZE"), "Memory outside the allocator, such as the CUDA context."
    )

    def checked(self, model: Architecture, device: Device | None = None) -> "ServingSetup":
        """The same setup with its defaults filled in. Raises a `UsageError` if it cannot be run."""
        is_vllm = self.kernels == "vllm"
        precision = self.precision or (self.weights if self.weights in FLOATS else "bf16")
        chunk, max_seqs = self.accounting.limits(device) if is_vllm else (None, None)
        setup = replace(
            self,
            precision=precision,
            vllm_version=self.accounting.version if is_vllm else self.vllm_version,
            kv_dtype=self.kv_dtype or (is_vllm and model.cache_dtype) or precision,
            chunk=chunk if self.chunk is None else self.chunk,
            max_seqs=max_seqs if self.max_seqs is None else self.max_seqs,
            block_size=(vllm.BLOCK if is_vllm else 1)
            if self.block_size is None
            else self.block_size,
        )
        expect_layout(model, setup.tp, setup.pp)
        setup._check_combinations(model)
        return setup

    def _check_combinations(self, model: Architecture) -> None:
        share = self.utilization
        if self.kernels == "vllm" and self.attention == "eager":
            raise UsageError("vLLM has no eager attention. Leave out --attention.")
        if self.kernels != "vllm" and self.max_seqs:
            raise UsageError("--max-seqs is a limit of vLLM's. Add --kernels vllm.")
        if self.kernels != "vllm" and (self.vllm_version or self.ep > 1):
            name = "--vllm-version" if self.vllm_version else "--ep"
            raise UsageError(f"{name} is an option of vLLM's. Add --kernels vllm.")
        if self.ep > max(model.expert_count, 1):
            has = f"only {model.expert_count} experts" if model.expert_count else "no experts"
            raise UsageError(f"--ep {self.ep} cannot be: {model.name} has {has}.")
        if self.ep > 1 and self.ep % self.tp:
            raise UsageError(
                "vLLM spreads the experts over all tensor- and data-parallel ranks, so --ep must "
                f"be a multiple of --tp, such as {-(-self.ep // self.tp) * self.tp}."
            )
        if not model.causal and (self.chunk or share):
            raise UsageError(
                f"{model.name} is an encoder: it has no cache and reads a sequence at once. "
                "Leave out --chunk, --utilization and --kernels vllm."
            )

    @property
    def accounting(self) -> vllm.Accounting:
        return vllm.accounting(self.vllm_version)

    @property
    def ranks(self) -> int:
        """Of one pipeline stage."""
        return max(self.tp, self.ep)

    def stage_layers(self, model: Architecture) -> list[range]:
        if self.kernels == "vllm":
            return vllm.stage_layers(len(model.layers), self.pp)
        return [layers for (layers,) in split_layers(len(model.layers), self.pp, 1)]

    def recipe(self, model: Architecture, pooled: bool = False) -> Recipe:
        dtype = dtypes.dtype(str(self.precision))
        return Recipe(
            kernels=self.kernels,
            flash=self.attention != "eager",
            capability=self.capability,
            masks_windows=self.attention == "sdpa" and self.kernels == "transformers",
            stored=dtype,
            compute=dtype,
            weights=model.frozen_format(self.weights),
            cache=Cache(
                dtypes.dtype(str(self.kv_dtype)),
                self.block_size or 1,
                pooled,
                self.accounting.steps_in_flight(self.pp),
                self.accounting.states_kept,
            ),
            all_logits=self.logits == "all",
            tp=self.tp,
            ep=self.ep,
        )

    def step_sizes(self, chunk: int | None) -> dict[str, int | str]:
        """A prefill step's own dimensions, in terms of `batch` and `seq`.

        vLLM sizes its pool from a run at its limits, whatever the requests will be.
        """
        if chunk is None:
            sampled = f"min(batch, {self.max_seqs})" if self.max_seqs else "batch"
            return {"new_tokens": "seq", "step_tokens": "batch*seq", "sampled": sampled}
        sequences = min(self.max_seqs or chunk, chunk)
        return {
            "new_tokens": f"min(seq, max(1, {chunk}//batch))",
            "step_tokens": chunk if self.utilization else f"min(batch*seq, {chunk})",
            "sampled": sequences if self.utilization else f"min(batch, {sequences})",
        }

    def decode_sizes(self) -> dict[str, int | str]:
        """The same for a step that adds one token to each sequence that it has room for."""
        most = f"min(batch, {min(self.max_seqs, self.chunk or 1)})" if self.max_seqs else "batch"
        return {"new_tokens": 1, "step_tokens": most, "sampled": most}
