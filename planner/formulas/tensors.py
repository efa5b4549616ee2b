"""A model's weights one by one, since padding, scales and shards are rounded for each."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from liverange.formulas.arguments import part
from liverange.formulas.model import Experts, Model, experts_of, value_dim

LORA_TARGETS = ("q", "k", "v", "o", "gate", "up", "down")
REPLICATED = "norms, biases and small matrices, whole on every tensor-parallel rank"
REPEATED_HEADS = "KV heads repeated over the tensor-parallel ranks"
PADDING = "vocabulary padding"


@dataclass(frozen=True)
class Weight:
    count: int
    own: int
    """On one tensor-parallel rank."""
    kind: str = "small"
    row: int = 1
    why_more: str = REPLICATED
    """Why `own` is more than an even part, if it is."""
    in_experts: bool = False
    is_adapter: bool = False
    is_tied_copy: bool = False
    is_used: bool = True


@dataclass(frozen=True)
class Matrix:
    """A linear layer, whole and on one tensor-parallel rank."""

    targets: tuple[str, ...]
    outputs: int
    inputs: int
    own_outputs: int
    own_inputs: int
    bias: bool
    why_more: str = REPLICATED

    @property
    def own(self) -> int:
        return self.own_outputs * self.own_inputs

    def is_among(self, targets: Collection[str]) -> bool:
        return any(target in targets for target in self.targets)


def layer_matrices(model: Model, layer: int, tp: int) -> dict[str, Matrix]:
    """All but the router and the routed experts."""
    experts, hidden = experts_of(model, layer), model.hidden
    mixed = model.heads * value_dim(model)
    found = _projections(model, tp)
    found["o"] = Matrix(("o",), hidden, mixed, hidden, mixed // tp, model.output_bias)
    if width := experts.shared_ffn if experts else model.ffn:
        ups = ("gate", "up") if model.gated else ("up",)
        for targets in [ups] if model.fused_gate else [(name,) for name in ups]:
            outputs = len(targets) * width
            matrix = Matrix(targets, outputs, hidden, outputs // tp, hidden, model.ffn_bias)
            found["_".join(targets)] = matrix
        found["down"] = Matrix(("down",), hidden, width, hidden, width // tp, model.ffn_bias)
    return found


def _projections(model: Model, tp: int) -> dict[str, Matrix]:
    hidden, bias = model.hidden, model.qkv_bias
    if latent := model.latent:
        queries, source = model.heads * model.head_dim, latent.query_rank or hidden
        packed, rank = latent.kv_rank + latent.rotary_dim, latent.kv_rank
        both = model.heads * (model.head_dim - latent.rotary_dim + latent.value_dim)
        down = {"q_down": Matrix(("q",), source, hidden, source, hidden, bias)}
        return (down if latent.query_rank else {}) | {
            "q": Matrix(("q",), queries, source, queries // tp, source, False),
            "kv_down": Matrix(("k", "v"), packed, hidden, packed, hidden, bias),
            "kv": Matrix(("k", "v"), both, rank, both // tp, rank, False),
        }
    heads = {"q": model.heads, "k": model.kv_heads, "v": model.kv_heads}

    def projection(name: str) -> Matrix:
        whole, own = (sum(part(heads[n], t) for n in name) * model.head_dim for t in (1, tp))
        return Matrix(tuple(name), whole, hidden, own, hidden, bias, REPEATED_HEADS)

    return {name: projection(name) for name in (["qkv"] if model.fused_qkv else heads)}


def layer_weights(
    model: Model, layer: int, tp: int, lora: int = 0, targets: Collection[str] = ()
) -> Iterator[Weight]:
    for m in layer_matrices(model, layer, tp).values():
        yield Weight(m.outputs * m.inputs, m.own, "matrix", m.own_inputs, m.why_more)
        if m.bias:
            yield Weight(m.outputs, m.own_outputs, why_more=m.why_more)
        if lora and m.is_among(targets):
            yield Weight(lora * m.inputs, lora * m.own_inputs, is_adapter=True)
            yield Weight(lora * m.outputs, lora * m.own_outputs, is_adapter=True)
    widths = [model.hidden] * (4 if model.block == "sandwich" else 2)
    widths += [model.head_dim] * 2 if model.qk_norm else []
    widths += [model.latent.query_rank, model.latent.kv_rank] if model.latent else []
    yield from _norms(model, *filter(None, widths))
    if model.sinks:
        yield Weight(model.heads, model.heads // tp)
    if experts := experts_of(model, layer):
        yield from _expert_weights(experts, model.hidden, tp)


def _norms(model: Model, *widths: int) -> list[Weight]:
    return [Weight(width, width) for width in widths] * (1 + model.norm_bias)


def _expert_weights(experts: Experts, hidden: int, tp: int) -> Iterator[Weight]:
    count, widths = experts.count, experts.count * experts.ffn
    yield Weight(count * hidden, count * hidden)
    yield Weight(2 * widths * hidden, 2 * widths * hidden // tp, "expert", hidden, in_experts=True)
    row = experts.ffn // tp
    yield Weight(widths * hidden, widths * hidden // tp, "expert", row, in_experts=True)
    if experts.bias:
        yield Weight(count, count)
        yield Weight(2 * widths, 2 * widths // tp, in_experts=True)
        yield Weight(count * hidden, count * hidden, in_experts=True)


def outer_weights(model: Model, own_vocab: int, embeds: bool, ends: bool) -> Iterator[Weight]:
    """Those of a stage that has the embedding, the head, or both."""
    hidden = model.hidden
    table = Weight(model.vocab * hidden, own_vocab * hidden, "table", why_more=PADDING)
    if embeds:
        yield table
        for rows in filter(None, (model.positions, model.token_types)):
            yield Weight(rows * hidden, rows * hidden, "table")
    if embeds if model.block == "post" else ends:
        yield from _norms(model, hidden)
    if ends and not (model.tied and embeds):
        yield replace(table, is_tied_copy=model.tied)
    if ends and model.masked_head:
        bias = Weight(model.vocab, own_vocab, why_more=PADDING)
        yield from (Weight(hidden**2, hidden**2), Weight(hidden, hidden), bias)
        yield from _norms(model, hidden)
        yield from () if model.tied else [replace(bias, is_used=False)]
