"""Eager PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass

from liverange.ir.dims import Dim, ceil_divide
from liverange.ir.graph import Node
from liverange.ir.ops.base import View
from liverange.targets.target import Runtime, Target


@dataclass(frozen=True)
class PyTorchOnCuda(Runtime):
    allocator = "caching"
    processor = "cuda"

    def scratch(self, node: Node) -> Sequence[Dim]:
        if node.op.name == "SoftmaxGrad" and node.op.attrs["of"].name == "Softmax":
            return [node.writes[0].type.nbytes or 0]  # It takes `grad * output` first.
        return _flash_backward(node) if node.op.name == "FlashAttentionGrad" else ()


def _flash_backward(node: Node) -> list[Dim]:
    """It sums the query's gradient in fp32, over tiles of 128 tokens. Grouped keys and values get
    a gradient for every head first."""
    q, k, v = node.reads[3:6]
    rows, tokens, heads, width = q.shape
    sizes = [4 * rows * ceil_divide(tokens, 128) * 128 * heads * ceil_divide(width, 32) * 32]
    if k.shape[2] != heads:
        sizes += [x.dtype.nbytes(rows * x.shape[1] * heads * x.shape[3]) for x in (k, v)]
    return sizes


PYTORCH = Target(
    "pytorch",
    "eager PyTorch, with its views and what autograd and variables keep",
    "the workspaces of cuDNN and of custom kernels",
    views=frozenset(View),
    overwrites=True,
    holds_inputs=True,
    holds_variables=True,
    runtime=PyTorchOnCuda(),
)
