"""Closed forms for any model, block by block: its parameters and its state, and nothing else."""

from liverange.formulas import blocks
from liverange.formulas.arguments import part
from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.blocks.attention import (
    Attention,
    GatedAttention,
    WideNormAttention,
)
from liverange.frontends.transformer.blocks.base import Block, Layer
from liverange.frontends.transformer.blocks.delta import DeltaNet
from liverange.frontends.transformer.blocks.experts import Experts
from liverange.frontends.transformer.blocks.feed_forward import Dense
from liverange.frontends.transformer.blocks.gemma4 import (
    Gemma4Layer,
    NormedExperts,
    SharingAttention,
)
from liverange.frontends.transformer.blocks.latent import LatentAttention
from liverange.frontends.transformer.blocks.mamba import Mamba2
from liverange.frontends.transformer.blocks.sparse import SparseAttention


def parameters(
    model: Architecture,
    layers: range,
    tp: int = 1,
    own_vocab: int = 0,
    ep: int = 1,
    expert_tp: int = 0,
) -> int:
    """On a rank of the stage with these layers. Each of its experts is cut `expert_tp` ways."""
    hidden, embeds, ends = model.hidden, not layers.start, layers.stop == len(model.layers)
    norm = hidden * (1 + (model.norm == "layer"))
    tables = (embeds or ends) + (embeds and ends and not model.tied)
    total = hidden * (own_vocab or model.vocab) * tables + norm * ends
    total += hidden * model.context * (embeds and model.learns_positions)
    for layer in model.layers[layers.start : layers.stop]:
        total += norm * len(layer.blocks) * (1 + (layer.norms == "sandwich")) + _extras(
            layer, hidden
        )
        total += sum(_block(block, hidden, tp, ep, expert_tp or tp) for block in layer.blocks)
    first = model.layers[0]
    if embeds and isinstance(first, Gemma4Layer) and (inputs := first.inputs):
        total += inputs.width * (inputs.layers * (inputs.vocab + hidden) + 1)
    return total


def _extras(layer: Layer, hidden: int) -> int:
    inputs = layer.inputs if isinstance(layer, Gemma4Layer) else None
    return hidden * (2 * inputs.width + 1) if inputs else 0


def _block(block: Block, hidden: int, tp: int, ep: int, expert_tp: int) -> int:
    if isinstance(block, Dense):
        return blocks.feed_forward(hidden, block.width, tp, gated=block.gated, bias=block.bias)
    if isinstance(block, Experts):
        width = block.latent or hidden
        each = blocks.feed_forward(
            width, block.width, expert_tp, gated=block.gated, bias=block.bias
        )
        total = part(block.count, ep) * each + block.count * (hidden + block.bias)
        total += hidden * (block.gates_shared + 2 * (block.latent or 0))
        total += (hidden + block.latent) * block.latent_bias if block.latent else 0
        total += (2 * hidden + block.count) * isinstance(block, NormedExperts)
        return total + (_block(block.shared, hidden, tp, ep, tp) if block.shared else 0)
    if isinstance(block, DeltaNet):
        keys = block.key_heads * block.key_dim
        return blocks.delta_net(hidden, keys, block.heads, block.value_dim, block.conv_width, tp)
    if isinstance(block, Mamba2):
        sizes = (block.heads, block.head_dim, block.groups * block.state_dim, block.conv_width)
        return blocks.mamba2(hidden, *sizes, tp, bias=block.bias, conv_bias=block.conv_bias)
    assert isinstance(block, Attention), "every kind of block has a closed form"
    return (
        _latent(block, hidden, tp)
        if isinstance(block, LatentAttention)
        else _attention(block, hidden, tp)
    )


def _attention(block: Attention, hidden: int, tp: int) -> int:
    kv_matrices = 2
    if isinstance(block, SharingAttention):
        kv_matrices = 0 if block.sharing == "reads" else 2 - block.keys_are_values
    norms = block.qk_norm * (2 if kv_matrices else 1)
    if isinstance(block, WideNormAttention):
        norms = block.heads // tp + part(block.kv_heads, tp)
    matrices = blocks.attention(
        *(hidden, block.heads, block.kv_heads, block.head_dim, tp),
        qkv_bias=block.qkv_bias,
        output_bias=block.output_bias,
        query_matrices=1 + isinstance(block, GatedAttention),
        kv_matrices=kv_matrices,
    )
    return matrices + norms * block.head_dim + block.sinks * block.heads // tp


def _latent(block: LatentAttention, hidden: int, tp: int) -> int:
    rank = block.query_rank or 0
    total = blocks.latent_attention(
        *(hidden, block.heads, tp),
        query_rank=rank,
        kv_rank=block.kv_rank,
        plain_dim=block.plain_dim,
        rotary_dim=block.head_dim - block.plain_dim,
        value_dim=block.value_dim,
        bias=block.qkv_bias,
    )
    if isinstance(block, SparseAttention) and block.owns_index:
        total += blocks.sparse_index(hidden, rank, block.index_heads, block.index_dim)
    return total


def token_values(block: Block, tp: int) -> int:
    """What its cache holds of one token, on one rank."""
    if isinstance(block, LatentAttention):
        index = block.index_dim * block.owns_index if isinstance(block, SparseAttention) else 0
        return block.kv_rank + block.head_dim - block.plain_dim + index
    if not isinstance(block, Attention) or getattr(block, "sharing", None) == "reads":
        return 0
    return 2 * part(block.kv_heads, tp) * block.head_dim


def sequence_bytes(block: Block, tp: int, activation_bytes: int) -> int:
    """Its recurrent state under transformers, which keeps that in fp32."""
    if not isinstance(block, DeltaNet | Mamba2):
        return 0
    each = (
        block.key_dim * block.value_dim
        if isinstance(block, DeltaNet)
        else block.head_dim * block.state_dim
    )
    return blocks.recurrent_state(
        block.channels, block.conv_width, activation_bytes, block.heads * each, 4, tp
    )
