"""The published closed forms. A part that does not come out even is rounded up."""

import math
from fractions import Fraction
from typing import NamedTuple

from liverange.formulas.arguments import expect_choice, expect_counts, part

FFN_TENSORS = {"relu": 1, "gelu": 2, "swiglu": 4}
"""How many tensors of the feed-forward width a block keeps."""
PARAMETER_BYTES = {"fp32": 4, "autocast": 4, "bf16": 2, "mixed": 2}


class ModelState(NamedTuple):
    parameters: int
    gradients: int
    optimizer: int
    """With the master copy."""


def optimizer_bytes(precision: str, optimizer: str) -> int:
    """For one parameter."""
    moment = 2 if precision == "bf16" else 4
    moments = {"adamw": 2 * moment, "adamw8bit": 2, "sgd": 0}
    expect_choice("optimizer", optimizer, moments)
    return moments[optimizer] + (4 if precision == "mixed" else 0)


def model_state(
    parameters: int,
    *,
    precision: str = "mixed",
    optimizer: str = "adamw",
    fp32_gradients: bool = False,
    tp: int = 1,
    pp: int = 1,
    dp: int = 1,
    zero: int = 0,
    ep: int = 1,
    in_experts: int = 0,
    adapters: int = 0,
    frozen_bits: int | None = None,
) -> ModelState:
    """Parameters, gradients and optimizer state on one device (ZeRO: arXiv 1910.02054).

    `in_experts` of the parameters are spread over `ep` of the `dp` ranks. With `adapters`, only
    those further parameters are trained, and the model is kept at `frozen_bits` if that is given.
    """
    expect_counts(parameters=parameters, tp=tp, pp=pp, dp=dp, ep=ep)
    expect_counts(0, in_experts=in_experts, adapters=adapters)
    expect_choice("zero", zero, range(4))
    expect_choice("precision", precision, PARAMETER_BYTES)
    if in_experts > parameters or dp % ep:
        raise ValueError("in_experts must be a part of the parameters, and ep must divide dp.")
    if frozen_bits is not None:
        expect_counts(frozen_bits=frozen_bits)
    stored = PARAMETER_BYTES[precision]
    frozen = Fraction(frozen_bits or 8 * stored, 8) if adapters else Fraction(0)

    def share(sharded_from: int, if_trained: int, if_frozen: Fraction = Fraction(0)) -> int:
        ranks = dp if zero >= sharded_from else 1
        model = Fraction(parameters - in_experts, ranks) + Fraction(in_experts, max(ranks, ep))
        trained = Fraction(adapters, ranks) if adapters else model
        return math.ceil((trained * if_trained + model * if_frozen) / (tp * pp))

    return ModelState(
        share(3, stored, frozen),
        share(2, 4 if fp32_gradients else stored),
        share(1, optimizer_bytes(precision, optimizer)),
    )


def layer_activations(
    *,
    batch: int,
    seq: int,
    hidden: int,
    heads: int,
    ffn: int | None = None,
    activation: str = "gelu",
    value_bytes: int = 2,
    tp: int = 1,
    sequence_parallel: bool = False,
    recompute: str = "none",
) -> int:
    """What one layer keeps of one micro-batch (arXiv 2205.05198, generalised):

        s*b*h*(4w + 2)/r  +  s*b*w*(4h + k*f)/t  +  (2w + 1)*a*s*s*b/t

    `r` is `t` under sequence parallelism and else 1, and `k` is 1 for `relu`, 2 for `gelu` and 4
    for `swiglu`. `selective` recomputation drops the last term, as flash attention does. `full`
    keeps `w*s*b*h/r`. `ffn` is `4 * hidden` unless given.
    """
    ffn = 4 * hidden if ffn is None else ffn
    expect_counts(batch=batch, seq=seq, hidden=hidden, heads=heads, ffn=ffn)
    expect_counts(value_bytes=value_bytes, tp=tp)
    expect_choice("activation", activation, FFN_TENSORS)
    expect_choice("recompute", recompute, ("none", "selective", "full"))
    between = batch * part(seq, tp if sequence_parallel else 1) * hidden
    if recompute == "full":
        return value_bytes * between
    widths = 4 * part(hidden, tp) + FFN_TENSORS[activation] * part(ffn, tp)
    scores = part(heads, tp) * seq * seq * batch if recompute == "none" else 0
    inside = seq * batch * value_bytes * widths + (2 * value_bytes + 1) * scores
    return (4 * value_bytes + 2) * between + inside


def other_activations(
    *,
    batch: int,
    seq: int,
    hidden: int,
    vocab: int,
    value_bytes: int = 2,
    tp: int = 1,
    sequence_parallel: bool = False,
    past_embedding: int = 1,
    past_head: int = 1,
) -> int:
    """What is kept outside the layers (arXiv 2205.05198).

    A micro-batch that is past the embedding keeps its dropout mask. One that is past the head
    keeps the inputs of the last norm and of the head, and fp32 logits.
    """
    expect_counts(batch=batch, seq=seq, hidden=hidden, vocab=vocab, value_bytes=value_bytes, tp=tp)
    expect_counts(0, past_embedding=past_embedding, past_head=past_head)
    between = batch * part(seq, tp if sequence_parallel else 1) * hidden
    logits = 4 * seq * batch * part(vocab, tp)
    return past_embedding * between + past_head * (2 * value_bytes * between + logits)


def serving_weights(parameters: int, *, bits: int = 16, tp: int = 1, pp: int = 1) -> int:
    """Parameters times bits. Real checkpoints add scales, and leave the embeddings wide."""
    expect_counts(parameters=parameters, bits=bits, tp=tp, pp=pp)
    return part(parameters * bits, 8 * tp * pp)


def kv_cache(
    *,
    tokens: int,
    layers: int,
    kv_heads: int,
    head_dim: int,
    value_bytes: int = 2,
    tp: int = 1,
    pp: int = 1,
) -> int:
    """`2 * layers * kv_heads * head_dim * w` for each token."""
    expect_counts(tokens=tokens, layers=layers, kv_heads=kv_heads, head_dim=head_dim)
    expect_counts(value_bytes=value_bytes, tp=tp, pp=pp)
    return part(2 * layers * kv_heads * head_dim * value_bytes * tokens, tp * pp)


def prefill_activations(
    *, tokens: int, hidden: int, ffn: int, value_bytes: int = 2, tp: int = 1
) -> int:
    """The rule of thumb for a chunk of `c` tokens, `c * w * max(2f/t, 4h)`."""
    expect_counts(tokens=tokens, hidden=hidden, ffn=ffn, value_bytes=value_bytes, tp=tp)
    return tokens * value_bytes * max(2 * part(ffn, tp), 4 * hidden)
