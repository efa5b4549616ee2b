"""Parameters and state of single blocks, for models whose layers are not all alike.

Each function gives the values that one of `tp` ranks holds. With `tp=1` that is the whole block.
"""

from liverange.formulas.arguments import part


def attention(
    hidden: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    tp: int,
    *,
    qkv_bias: bool,
    output_bias: bool,
    query_matrices: int = 1,
    kv_matrices: int = 2,
) -> int:
    """Without its norms. A gate makes two matrices of the query's."""
    queries, keys = heads // tp * head_dim, part(kv_heads, tp) * head_dim
    projections = (hidden + qkv_bias) * (query_matrices * queries + kv_matrices * keys)
    return projections + hidden * (queries + output_bias)


def latent_attention(
    hidden: int,
    heads: int,
    tp: int,
    *,
    query_rank: int,
    kv_rank: int,
    plain_dim: int,
    rotary_dim: int,
    value_dim: int,
    bias: bool,
) -> int:
    down = (hidden + bias) * (query_rank + kv_rank + rotary_dim) + query_rank + kv_rank
    per_head = (query_rank or hidden) * (plain_dim + rotary_dim) + kv_rank * (plain_dim + value_dim)
    return down + heads // tp * (per_head + hidden * value_dim) + hidden * bias


def sparse_index(hidden: int, query_rank: int, heads: int, width: int) -> int:
    """It is whole on every rank."""
    return heads * ((query_rank or hidden) * width + hidden) + (hidden + 2) * width


def feed_forward(hidden: int, width: int, tp: int, *, gated: bool, bias: bool) -> int:
    ups = 1 + gated
    return width // tp * ((ups + 1) * hidden + ups * bias) + hidden * bias


def delta_net(hidden: int, keys: int, heads: int, value_dim: int, conv_width: int, tp: int) -> int:
    """`keys` is the width of all key heads."""
    values = heads * value_dim
    channels = 2 * keys + values
    split = hidden * (channels + 2 * values + 2 * heads) + channels * conv_width + 2 * heads
    return split // tp + value_dim


def mamba2(
    hidden: int,
    heads: int,
    head_dim: int,
    selectors: int,
    conv_width: int,
    tp: int,
    *,
    bias: bool,
    conv_bias: bool,
) -> int:
    """`selectors` is the width of B, and of C, over all groups."""
    width = heads * head_dim
    channels = width + 2 * selectors
    projections = (hidden + bias) * (width + channels + heads) + hidden * width
    return (
        projections + channels * (conv_width + conv_bias) + 3 * heads + width
    ) // tp + hidden * bias


def recurrent_state(
    channels: int, conv_tokens: int, conv_bytes: int, values: int, value_bytes: int, tp: int
) -> int:
    """Bytes for one sequence, whatever its length."""
    return (channels * conv_tokens * conv_bytes + values * value_bytes) // tp
