"""A transformer in plain numbers: all that the builder needs, whatever family it came from."""

from dataclasses import dataclass
from typing import Literal

from liverange.frontends.transformer.quantization import WeightFormat


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    width: int
    layers: frozenset[int]
    """The layers that have experts. The others have a dense feed-forward block."""
    router: Literal["softmax", "softmax_narrow", "sigmoid", "top_then_softmax"] = "softmax"
    """`softmax_narrow` hands its weights on in the activations' dtype, not in fp32."""
    shared_width: int = 0
    bias: bool = False


@dataclass(frozen=True)
class Latent:
    """Multi-head latent attention (arXiv 2405.04434). A head has a rotary part and a plain one."""

    query_rank: int | None
    kv_rank: int
    plain_dim: int
    value_dim: int


@dataclass(frozen=True)
class Architecture:
    """The defaults describe Llama."""

    family: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vocab: int
    context: int
    """The longest sequence that the model is made for."""
    tied: bool
    activation: str
    rotary_dim: int
    """0 for a model with learned positions."""
    name: str = ""
    gated: bool = True
    norm: Literal["layer", "rms", "rms_fp32", "rms_offset"] = "rms"
    """`rms_fp32` scales before it narrows; `rms_offset` too, and by one plus its weight."""
    block: Literal["pre", "post", "sandwich", "parallel"] = "pre"
    """Where the norms stand. In a `parallel` block both branches read the block's input."""
    qkv_bias: bool = False
    output_bias: bool = False
    ffn_bias: bool = False
    fused_qkv: bool = False
    fused_gate: bool = False
    qk_norm: bool = False
    windows: tuple[int | None, ...] = ()
    """Each layer's sliding window, if any layer has one."""
    rotary_tables: int = 1
    rotation: Literal["whole", "joined", "paired"] = "whole"
    """`joined` concatenates the part that turns and the rest, and `paired` the two turned halves.
    Either leaves each head's tokens contiguous, where a projection leaves each token's heads."""
    sinks: bool = False
    softmax_fp32: bool = True
    caps_scores: bool = False
    caps_logits: bool = False
    scales_embeddings: bool = False
    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    residual_dropout: float = 0.0
    causal: bool = True
    """A model that is not causal is a masked language model, with BERT's head."""
    token_types: int = 0
    experts: Experts | None = None
    latent: Latent | None = None
    stored_as: WeightFormat | str | None = None
    """The checkpoint's quantisation, or the name of a method that is not understood."""
    notes: tuple[str, ...] = ()

    def window(self, layer: int) -> int | None:
        return self.windows[layer] if self.windows else None

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers
