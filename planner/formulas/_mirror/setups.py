"""How a model is run, in plain numbers. The fields are the options of `train` and `serve`."""

from dataclasses import dataclass

from liverange.formulas.arguments import part
from liverange.formulas.textbook import PARAMETER_BYTES


@dataclass(frozen=True)
class Format:
    """How the matrices of linear layers are stored."""

    name: str
    bits: int
    scale_bits: int = 0
    """0 for a plain float."""
    group: int = 0
    """How many values share `scale_bits`. 0 stands for a row."""
    experts_only: bool = False

    def size(self, count: int, row: int) -> int:
        return part(count * self.bits + part(count, self.group or row) * self.scale_bits, 8)


FORMATS = {
    "fp32": Format("fp32", 32),
    "bf16": Format("bf16", 16),
    "fp16": Format("fp16", 16),
    "fp8": Format("fp8", 8, scale_bits=32),
    "int8": Format("int8", 8, scale_bits=32),
    "int4": Format("int4", 4, scale_bits=16, group=128),
    # A byte for each 64 values, and an fp32 for each 256 of those bytes (arXiv 2305.14314).
    "nf4": Format("nf4", 4, scale_bits=8 * 256 + 32, group=64 * 256),
}


@dataclass(frozen=True, kw_only=True)
class Setup:
    batch: int
    seq: int
    precision: str
    kernels: str = "transformers"
    attention: str = "flash"
    weights: Format | None = None
    tp: int = 1
    pp: int = 1

    @property
    def stored(self) -> Format:
        """The format of what `weights` does not apply to, and of the residual stream."""
        return FORMATS[self.precision]

    @property
    def computed(self) -> Format:
        """The format of matrix products."""
        return self.stored

    @property
    def fused(self) -> bool:
        return self.kernels != "transformers"

    @property
    def is_paged(self) -> bool:
        """Whether these are the kernels of an engine with a paged cache, as vLLM is."""
        return self.kernels not in ("transformers", "megatron")

    def format_of(self, kind: str) -> Format:
        """`kind` is `matrix`, `expert`, `table` (embeddings and the head) or `small`."""
        weights = self.weights
        if weights is None or kind == "small" or (weights.experts_only and kind != "expert"):
            return self.stored
        if kind == "expert" and not self.fused and self.passes_experts_over(weights):
            return self.stored
        return self.stored if kind == "table" and weights.scale_bits else weights

    def passes_experts_over(self, weights: Format) -> bool:
        """Whether transformers loads routed experts unquantised from such a checkpoint."""
        return weights.name == "nf4"

    def cast_bytes(self, kind: str) -> int:
        """For each value of a weight, the bytes of the copy that a product needs, if it does."""
        own = self.format_of(kind)
        return 0 if own.scale_bits or own == self.computed else self.computed.bits // 8

    def own_vocab(self, vocab: int) -> int:
        """Megatron-LM pads a rank's part to a multiple of 128, and vLLM the whole to one of 64."""
        if self.kernels == "megatron" and self.tp > 1:
            return 128 * part(vocab, 128 * self.tp)
        return part(64 * part(vocab, 64) if self.is_paged else vocab, self.tp)


@dataclass(frozen=True, kw_only=True)
class Training(Setup):
    recompute: str = "none"
    loss_chunks: int = 1
    optimizer: str = "adamw"
    optimizer_impl: str = "foreach"
    fp32_gradients: bool = False
    microbatches: int = 1
    sequence_parallel: bool = False
    interleave: int = 1
    schedule: str = "1f1b"
    dp: int = 1
    zero: int = 0
    ep: int = 1
    imbalance: float = 1.0
    lora: int = 0
    lora_targets: tuple[str, ...] = ()

    @property
    def stored(self) -> Format:
        return FORMATS["fp32" if PARAMETER_BYTES[self.precision] == 4 else "bf16"]

    @property
    def computed(self) -> Format:
        return FORMATS["fp32" if self.precision == "fp32" else "bf16"]

    def passes_experts_over(self, weights: Format) -> bool:
        return weights.name in ("nf4", "mxfp4") or (weights.name == "int8" and not weights.group)


@dataclass(frozen=True, kw_only=True)
class Serving(Setup):
    kv_dtype: str
    logits: str = "last"
    chunk: int | None = None
    max_seqs: int | None = None
    """The most sequences in a step of vLLM, for all of which it samples when it sizes its pool."""
    block_size: int = 1
    pool_room: int | None = None
    """With a pool, the bytes that all tensors may take."""
