"""The options of serving, checked, and what they mean to the builder."""

from dataclasses import dataclass, replace

from liverange.devices import Device
from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.quantization import WEIGHT_FORMATS
from liverange.frontends.transformer.recipe import Cache, Recipe
from liverange.ir import dtypes
from liverange.ir.errors import UsageError
from liverange.scenarios import options
from liverange.units import parse_size

FLOATS = ("fp32", "bf16", "fp16")

VLLM_BLOCK = 16

# Memory that CUDA libraries take outside PyTorch's allocator, as vLLM 0.19 reports it on H100s.
# NCCL's buffers make the difference. docs/serving.md has the source.
OVERHEAD = {"one rank": "0.25 GiB", "tensor parallel": "2.1 GiB"}

_CHOICES = {
    "precision": FLOATS,
    "kv_dtype": (*FLOATS, "fp8"),
    "logits": ("last", "all"),
    "kernels": ("transformers", "vllm"),
    "attention": ("eager", "flash"),
}


def vllm_limits(device: Device | None) -> tuple[int, int]:
    """The max_num_batched_tokens and max_num_seqs of vLLM 0.19's server. No device is an H100."""
    is_small = device and (device.memory_bytes < 70 * 2**30 or "a100" in device.name)
    return (2048, 256) if is_small else (8192, 1024)


@dataclass(frozen=True)
class ServingSetup:
    """Each field is the option of `serve` that has its name."""

    precision: str | None = None
    weights: str | None = None
    kv_dtype: str | None = None
    kernels: str = "transformers"
    attention: str = "flash"
    logits: str = "last"
    chunk: int | None = None
    max_seqs: int | None = None
    block_size: int | None = None
    tp: int = 1
    pp: int = 1
    utilization: float | None = None
    overhead: int | str | None = None

    def checked(self, model: Architecture, device: Device | None = None) -> "ServingSetup":
        """The same setup with its defaults filled in. Raises a `UsageError` if it cannot be run."""
        is_vllm = self.kernels == "vllm"
        precision = self.precision or (self.weights if self.weights in FLOATS else "bf16")
        chunk, max_seqs = vllm_limits(device) if is_vllm else (None, None)
        setup = replace(
            self,
            precision=precision,
            kv_dtype=self.kv_dtype or precision,
            attention="flash" if self.attention == "sdpa" else self.attention,
            chunk=chunk if self.chunk is None else self.chunk,
            max_seqs=max_seqs if self.max_seqs is None else self.max_seqs,
            block_size=(VLLM_BLOCK if is_vllm else 1)
            if self.block_size is None
            else self.block_size,
        )
        for name, choices in _CHOICES.items():
            options.expect_choice(name, getattr(setup, name), choices)
        if setup.weights is not None:
            options.expect_choice("weights", setup.weights, WEIGHT_FORMATS)
        for name in ("tp", "pp", "block_size", "chunk", "max_seqs"):
            if getattr(setup, name) is not None:
                options.expect_count(name, getattr(setup, name))
        options.expect_layout(model, setup.tp, setup.pp)
        setup._check_combinations(model)
        return setup

    def _check_combinations(self, model: Architecture) -> None:
        share = self.utilization
        if share is not None and (type(share) not in (int, float) or not 0 < share <= 1):
            raise UsageError(f"--utilization is a fraction above 0 and up to 1, not {share!r}.")
        if self.kernels == "vllm" and self.attention == "eager":
            raise UsageError("vLLM has no eager attention. Leave out --attention.")
        if self.kernels != "vllm" and self.max_seqs:
            raise UsageError("--max-seqs is a limit of vLLM's. Add --kernels vllm.")
        if not model.causal and (self.chunk or share):
            raise UsageError(
                f"{model.name} is an encoder: it has no cache and reads a sequence at once. "
                "Leave out --chunk, --utilization and --kernels vllm."
            )

    @property
    def overhead_bytes(self) -> int:
        usual = OVERHEAD["tensor parallel" if self.tp > 1 else "one rank"]
        return parse_size(usual if self.overhead is None else self.overhead)

    def recipe(self, model: Architecture, pooled: bool = False) -> Recipe:
        dtype = dtypes.dtype(str(self.precision))
        return Recipe(
            kernels=self.kernels,
            flash=self.attention == "flash",
            stored=dtype,
            compute=dtype,
            weights=options.frozen_format(model, self.weights),
            cache=Cache(dtypes.dtype(str(self.kv_dtype)), self.block_size or 1, pooled),
            all_logits=self.logits == "all",
            tp=self.tp,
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
