"""A transformer in plain numbers."""

from dataclasses import dataclass

from liverange.formulas.arguments import expect_choice, expect_counts


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    per_token: int
    ffn: int
    shared_ffn: int = 0
    """The width of a dense block that every token takes as well."""
    bias: bool = False
    dense_layers: frozenset[int] = frozenset()
    """The layers that have no experts."""

    def __post_init__(self) -> None:
        expect_counts(count=self.count, per_token=self.per_token, ffn=self.ffn)
        expect_counts(0, shared_ffn=self.shared_ffn)


@dataclass(frozen=True, kw_only=True)
class Latent:
    """Multi-head latent attention (arXiv 2405.04434). `Model.head_dim` includes `rotary_dim`."""

    kv_rank: int
    rotary_dim: int
    value_dim: int
    query_rank: int = 0

    def __post_init__(self) -> None:
        expect_counts(kv_rank=self.kv_rank, rotary_dim=self.rotary_dim, value_dim=self.value_dim)
        expect_counts(0, query_rank=self.query_rank)


@dataclass(frozen=True, kw_only=True)
class Model:
    """What decides the number of parameters. The defaults describe Llama."""

    layers: int
    hidden: int
    heads: int
    ffn: int
    vocab: int
    kv_heads: int = 0
    """0 stands for `heads`."""
    head_dim: int = 0
    """0 stands for `hidden // heads`."""
    gated: bool = True
    tied: bool = False
    positions: int = 0
    """Learned positions."""
    token_types: int = 0
    masked_head: bool = False
    """BERT's head: a dense layer and a norm, and a bias on the logits."""
    block: str = "pre"
    """Where the norms stand: `pre`, `post`, `parallel`, or on both sides in a `sandwich`."""
    norm_bias: bool = False
    """LayerNorm, not RMSNorm."""
    qkv_bias: bool = False
    output_bias: bool = False
    ffn_bias: bool = False
    fused_qkv: bool = False
    fused_gate: bool = False
    qk_norm: bool = False
    sinks: bool = False
    experts: Experts | None = None
    latent: Latent | None = None

    def __post_init__(self) -> None:
        expect_counts(layers=self.layers, hidden=self.hidden, heads=self.heads)
        expect_counts(ffn=self.ffn, vocab=self.vocab)
        expect_counts(0, kv_heads=self.kv_heads, head_dim=self.head_dim)
        expect_counts(0, positions=self.positions, token_types=self.token_types)
        expect_choice("block", self.block, ("pre", "post", "parallel", "sandwich"))
        if not self.head_dim and self.hidden % self.heads:
            raise ValueError(f"{self.heads} heads do not divide {self.hidden}. Give head_dim.")
        object.__setattr__(self, "kv_heads", self.kv_heads or self.heads)
        object.__setattr__(self, "head_dim", self.head_dim or self.hidden // self.heads)


def experts_of(model: Model, layer: int) -> Experts | None:
    return model.experts if model.experts and layer not in model.experts.dense_layers else None


def value_dim(model: Model) -> int:
    return model.latent.value_dim if model.latent else model.head_dim
