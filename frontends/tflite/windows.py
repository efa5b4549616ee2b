"""The window that a convolution or a pool slides along one axis of an NHWC tensor."""

from typing import NamedTuple

from liverange.frontends.tflite.model import Operator

CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")
POOLS = ("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
SAME, VALID = 0, 1
"""The schema's Padding."""


class Window(NamedTuple):
    kernel: int
    stride: int
    dilation: int
    before: int
    """The padding before the first element."""
    after: int

    @property
    def reach(self) -> int:
        """How many input elements one output element spans."""
        return (self.kernel - 1) * self.dilation + 1


def window(operator: Operator, axis: int) -> Window:
    """Along axis 1, the height, or 2, the width. SAME puts an odd element of padding last."""
    letter, word = ("h", "height") if axis == 1 else ("w", "width")
    options = operator.options
    is_pool = operator.name in POOLS
    kernel = options[f"filter_{word}"] if is_pool else operator.reads[1].shape[axis]
    stride, dilation = options[f"stride_{letter}"], options.get(f"dilation_{letter}_factor", 1)
    bare = Window(kernel, stride, dilation, 0, 0)
    spanned = (operator.outputs[0].shape[axis] - 1) * stride + bare.reach
    padding = max(spanned - operator.reads[0].shape[axis], 0)
    return bare._replace(before=padding // 2, after=padding - padding // 2)
