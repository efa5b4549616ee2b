"""How many parameters a model has."""

from collections.abc import Collection

from liverange.formulas.arguments import expect_choice, expect_counts
from liverange.formulas.model import Model, experts_of, value_dim
from liverange.formulas.tensors import LORA_TARGETS, layer_matrices


def parameters(model: Model) -> int:
    """The whole model's count. For GPT it is `h*(v + positions) + L*(12h² + 13h) + 2h`."""
    hidden, norm = model.hidden, model.hidden * (1 + model.norm_bias)
    tables = model.vocab * (1 if model.tied else 2) + model.positions + model.token_types
    outside = hidden * tables + norm
    if model.masked_head:  # Untied, the head and its decoder have a bias each.
        outside += hidden * hidden + hidden + norm + model.vocab * (1 if model.tied else 2)
    norms = norm * (4 if model.block == "sandwich" else 2)
    blocks = sum(_feed_forward(model, layer) for layer in range(model.layers))
    return outside + model.layers * (norms + _attention(model)) + blocks + expert_parameters(model)


def expert_parameters(model: Model) -> int:
    """Those of the routed experts, which expert parallelism spreads."""
    experts, hidden = model.experts, model.hidden
    if experts is None:
        return 0
    each = 3 * hidden * experts.ffn + experts.bias * (2 * experts.ffn + hidden)
    return each * experts.count * sum(bool(experts_of(model, i)) for i in range(model.layers))


def lora_parameters(
    model: Model, rank: int, targets: Collection[str] = ("q", "k", "v", "o")
) -> int:
    """`rank * (inputs + outputs)` for each matrix among the targets. Routed experts get none."""
    expect_counts(0, rank=rank)
    for target in targets:
        expect_choice("a target", target, LORA_TARGETS)
    matrices = (m for i in range(model.layers) for m in layer_matrices(model, i, 1).values())
    return sum(rank * (m.inputs + m.outputs) for m in matrices if m.is_among(targets))


def _attention(model: Model) -> int:
    hidden, queries = model.hidden, model.heads * model.head_dim
    output = hidden * (model.heads * value_dim(model) + model.output_bias)
    if latent := model.latent:
        down = latent.query_rank + latent.kv_rank + latent.rotary_dim
        per_head = model.head_dim - latent.rotary_dim + latent.value_dim
        up = (latent.query_rank or hidden) * queries + latent.kv_rank * model.heads * per_head
        return (hidden + model.qkv_bias) * down + latent.query_rank + latent.kv_rank + up + output
    projections = (hidden + model.qkv_bias) * (queries + 2 * model.kv_heads * model.head_dim)
    return projections + output + model.qk_norm * 2 * model.head_dim + model.sinks * model.heads


def _feed_forward(model: Model, layer: int) -> int:
    """All of the block but its routed experts."""
    experts, hidden, ups = experts_of(model, layer), model.hidden, 1 + model.gated
    width = experts.shared_ffn if experts else model.ffn
    dense = (ups + 1) * hidden * width + model.ffn_bias * (ups * width + hidden) if width else 0
    return dense + (experts.count * (hidden + experts.bias) if experts else 0)
