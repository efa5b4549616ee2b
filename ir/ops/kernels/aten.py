"""PyTorch's own operators, as a trace saw them. Their sizes came from its kernels."""

from functools import cache

from liverange.ir.graph import Node
from liverange.ir.ops.base import Op, View, variant
from liverange.ir.ops.kernels.fused import Kernel
from liverange.ir.strides import Strides, contiguous
from liverange.ir.symbolic.dims import Dim, product

_FLAT_VIEWS = ("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")
_LEFT_FACTOR = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "addmm": 1, "baddbmm": 1}


class Aten(Kernel):
    domain = "aten"

    def flops(self, node: Node) -> Dim:
        shapes, name = [tensor.shape for tensor in node.reads], self.name
        if name in _LEFT_FACTOR:
            left, right = shapes[_LEFT_FACTOR[name] :][:2]
            # A weight stands for its transpose, so its axes may be either way round.
            return 2 * product(left) * node.writes[0].shape[-1] if right else 0
        if name == "convolution":
            return 2 * node.writes[0].type.size * product(shapes[1][1:])
        if name == "convolution_backward":
            return 4 * product(shapes[0]) * product(shapes[2][1:])
        if name.startswith("_scaled_dot_product"):
            q, k = shapes[1:3] if name.endswith("backward") else shapes[:2]
            return (10 if name.endswith("backward") else 4) * product(q) * k[-2]
        return super().flops(node)


class AtenView(Aten):
    """PyTorch has decided already that it needs no copy."""

    view = View.STRIDED

    def strides(self, node: Node, given: Strides) -> Strides:
        shape = node.writes[0].shape
        is_dense = self.view is View.FLAT and given == contiguous(node.reads[0].shape)
        return contiguous(shape) if is_dense else (None,) * len(shape)


class AtenReshape(AtenView):
    view = View.FLAT


@cache
def aten_operator(name: str, is_view: bool) -> type[Op]:
    base = (AtenReshape if name in _FLAT_VIEWS else AtenView) if is_view else Aten
    return variant(name, (base,))
