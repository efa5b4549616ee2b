"""How a transformer is to be run: all that shapes its graph, besides its architecture."""

from dataclasses import dataclass

from liverange.frontends.transformer.quantization import WeightFormat
from liverange.ir import dtypes
from liverange.ir.dtypes import DType


@dataclass(frozen=True)
class Profiling:
    """The run by which an engine finds how much is left for its pool."""

    tokens: int
    compiles: bool
    keeps_embeddings: bool


@dataclass(frozen=True)
class Cache:
    dtype: DType
    block: int = 1
    """Each sequence takes whole pages of this many tokens."""
    pooled: bool = False
    """All layers hold the dimension `pool` of tokens, whatever the batch."""
    steps_in_flight: int = 1
    """In a paged cache: the steps whose tokens a sliding layer holds besides its window."""
    states_kept: int = 1
    """In a paged cache: how many recurrent states a sequence has."""
    draft_tokens: int = 0
    """Speculative decoding's, for each sequence in a step."""
    samples_in_place: bool = False
    """Whether the sampler needs only the logits and their fp32 copy."""
    profiling: Profiling | None = None
    varies: bool = False
    """Whether lengths vary: prompts are padded, and a cache is copied as it grows."""


@dataclass(frozen=True)
class Evaluation:
    """The training code's own forward pass, with no dropout and no gradients."""

    batch: int = 0
    gathered: int = 0
    """The sequences whose logits are kept, which come `batch` at a time from each of `ranks`."""
    ranks: int = 1


@dataclass(frozen=True)
class Recipe:
    kernels: str = "transformers"
    """The name of a kernel stack."""
    flash: bool = True
    masks_windows: bool = False
    """Whether flash attention is sdpa, which takes a sliding window as a mask."""
    capability: float | None = None
    """The CUDA compute capability, if it is known."""
    length_multiple: int = 1
    """Batches are padded to a multiple of this many tokens."""
    stored: DType = dtypes.BFLOAT16
    """The parameters' dtype."""
    compute: DType = dtypes.BFLOAT16
    """The dtype of matrix products. It differs from `stored` under autocast."""
    amp: bool = False
    """Whether autocast is on although the two dtypes are equal. It then upcasts some operators."""
    weights: WeightFormat | None = None
    """The format of frozen matrices, if it is not `stored`."""
    training: bool = False
    evaluation: Evaluation | None = None
    task: str = "lm"
    """`lm`, `classification`, or `dpo`, where `batch` counts pairs and a reference model runs."""
    padded: bool = False
    """Whether batches have padding, and so attention a mask."""
    cache: Cache | None = None
    all_logits: bool = True
    scores: bool = False
    """Whether it ends in the tokens' log-probabilities although it does not train."""
    loss_chunks: int = 1
    loss: str = "plain"
    widens_logits: bool = False
    """Whether the model's output is converted to fp32, as Accelerate does under autocast."""
    lora_rank: int = 0
    lora_targets: frozenset[str] = frozenset()
    lora_dtype: DType | None = None
    """If it is not `stored`."""
    lora_dropout: float = 0.0
    adapts_experts: bool = False
    """Whether the feed-forward targets reach routed experts."""
    keeps_input_dtype: bool = False
    """Whether a quantised layer returns its input's dtype, as bitsandbytes' layers do."""
    tp: int = 1
    sequence_parallel: bool = False
    cp: int = 1
    """Ranks that each take a part of every sequence."""
    ep: int = 1
    whole_experts: bool = False
    """Whether tensor-parallel ranks each have whole experts, and route their own tokens."""
    imbalance: float = 1.0
    """Rows that reach the fullest expert-parallel rank, over the mean."""
    embeddings_want_gradient: bool = False
    """Whether the embeddings' output requires a gradient although their table is frozen."""

    @property
    def falls_back_on_math(self) -> bool:
        """Before Ampere, neither of sdpa's fused kernels takes bf16."""
        is_old = self.capability is not None and self.capability < 8
        return is_old and self.kernels == "transformers" and self.compute == dtypes.BFLOAT16

    @property
    def drops_out(self) -> bool:
        """DPO turns dropout off."""
        return self.training and not self.evaluation and self.task != "dpo"

    @property
    def autocasts(self) -> bool:
        return self.amp or self.stored != self.compute
