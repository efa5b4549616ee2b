"""The inputs that a CUDA kernel copies before it starts, which no dispatch mode sees."""

from collections.abc import Callable

from liverange.frontends.torch.fake_tensor import Layout
from liverange.ir.strides import is_contiguous


def copied_inputs(name: str, layouts: list[Layout]) -> tuple[int, ...]:
    rule, indices = _RULES.get(name, (_is_dense, ()))
    return tuple(i for i in indices if i < len(layouts) and not rule(layouts[i]))


def _is_dense(layout: Layout) -> bool:
    return is_contiguous(layout.shape, layout.strides)


def _in_order(layout: Layout, axes: list[int]) -> bool:
    shape, strides = (tuple(values[a] for a in axes) for values in (layout.shape, layout.strides))
    return is_contiguous(shape, strides)


def _is_image(layout: Layout) -> bool:
    """With the channels first or last."""
    rank = len(layout.shape)
    return _is_dense(layout) or (rank > 3 and _in_order(layout, [0, *range(2, rank), 1]))


def _is_matrix(layout: Layout) -> bool:
    """cuBLAS takes rows or columns with gaps between them."""
    (rows, columns), (down, across) = layout.shape[-2:], layout.strides[-2:]
    by_rows = (across == 1 or columns == 1) and (down >= columns or rows == 1)
    return by_rows or ((down == 1 or rows == 1) and (across >= rows or columns == 1))


def _has_tokens_outside_heads(layout: Layout) -> bool:
    return _in_order(layout, [0, 2, 1, 3])


_RULES: dict[str, tuple[Callable[[Layout], bool], tuple[int, ...]]] = {
    **dict.fromkeys(("mm", "bmm"), (_is_matrix, (0, 1))),
    **dict.fromkeys(("addmm", "baddbmm"), (_is_matrix, (1, 2))),
    **dict.fromkeys(("convolution", "max_pool2d_with_indices", "avg_pool2d"), (_is_image, (0,))),
    "convolution_backward": (_is_image, (0, 1)),
    **dict.fromkeys(
        ("native_layer_norm", "_fused_rms_norm", "_softmax", "_log_softmax", "_safe_softmax"),
        (_is_dense, (0,)),
    ),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), (_is_dense, (0,))),
    "embedding_dense_backward": (_is_dense, (0,)),
    **dict.fromkeys(
        ("native_layer_norm_backward", "_fused_rms_norm_backward"), (_is_dense, (0, 1))
    ),
    **dict.fromkeys(("_softmax_backward_data", "_log_softmax_backward_data"), (_is_dense, (0, 1))),
    "_scaled_dot_product_flash_attention_backward": (_has_tokens_outside_heads, (0, 4)),
    "_scaled_dot_product_efficient_attention_backward": (_has_tokens_outside_heads, (0,)),
}
