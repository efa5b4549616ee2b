"""The temporaries that PyTorch's CUDA kernels allocate while they run."""

import math
from collections.abc import Sequence

from liverange.ir import dtypes
from liverange.ir.graph import Node
from liverange.ir.symbolic.dims import Dim, Shape, ceil_divide, maximum, minimum, product
from liverange.ir.tensors import Tensor, TensorType

_THREADS_OF_AN_A100 = 108 * 2048


def cuda_scratch(node: Node) -> Sequence[Dim]:
    if node.op.domain == "aten":
        return [node.reads[i].type.nbytes or 0 for i in node.op.attrs["copied"]] + _aten(node)
    if node.op.name in ("Conv", "ConvTranspose"):
        return _convolution(node.reads[0], node.reads[1], node.writes[0])
    if node.op.name == "SoftmaxGrad" and node.op.attrs["of"].name == "Softmax":
        return [node.writes[0].type.nbytes or 0]  # It computes `grad * output` first.
    return _flash_backward(*node.reads[3:6]) if node.op.name == "FlashAttentionGrad" else ()


def is_fused_bf16_attention(node: Node) -> bool:
    is_fused = node.op.name == "FlashAttention" or node.op.name.startswith("_scaled_dot_product")
    return is_fused and node.reads[0].dtype == dtypes.BFLOAT16


def _aten(node: Node) -> list[Dim]:
    name, result = node.op.name, node.writes[0].type if node.writes else None
    if name.startswith("_scaled_dot_product"):
        return _attention(node)
    if name == "convolution":
        return _convolution(node.reads[0], node.reads[1], node.writes[0])
    if name == "convolution_backward":
        return _convolution(node.reads[1], node.reads[2], node.reads[0])
    if name == "_safe_softmax" and result:
        return [result.size]  # Where the scores are -inf.
    if name in ("sum", "mean") and result:
        return _column_sums(node.reads[0].shape, result.shape)
    return []


def _convolution(x: Tensor, weight: Tensor, y: Tensor) -> list[Dim]:
    """cuDNN's workspace, for the forward pass or for either gradient.

    Its fastest kernels take channels last, so it holds all three tensors in that layout too. Where
    one sample is too large for 32-bit indices, PyTorch may instead unfold the input itself.
    docs/pytorch.md has the measurements of both.
    """
    transposed = sum(tensor.type.nbytes or 0 for tensor in (x, weight, y))
    is_huge = minimum(maximum(product(x.shape[1:]), product(y.shape[1:])) // 2**31, 1)
    unfolded = x.dtype.nbytes(x.shape[1] * product(weight.shape[2:]) * product(y.shape[2:]))
    if len(x.shape) < 5 or is_huge == 0:
        return [transposed]
    return [maximum(transposed, is_huge * unfolded)]


def _attention(node: Node) -> list[Dim]:
    """Both fused attentions need much the same for their gradients. ATen has the heads first."""
    is_backward = node.op.name.endswith("backward")
    q, k, v = (
        t.type.like(t.shape[axis] for axis in (0, 2, 1, 3)) for t in node.reads[is_backward:][:3]
    )
    is_wide = isinstance(q.shape[3], int) and q.shape[3] > 128 and q.dtype.bits == 16
    spills = is_wide and "efficient" in node.op.name  # Its fp32 sums no longer fit in registers.
    if not is_backward:
        return [4 * node.writes[0].type.size] if spills else []
    return _flash_backward(q, k, v) + ([4 * k.size, 4 * v.size] if spills else [])


def _column_sums(given: Shape, result: Shape) -> list[Dim]:
    """A long sum over the first axes, as for a bias's gradient, is shared among blocks of threads.
    Their partial sums can take 100 MB. This is `setReduceConfig` of ATen's Reduce.cuh."""
    summed = next((axis for axis, size in enumerate(result) if size != 1), 0)
    rows, columns = product(given[:summed]), product(result)
    if not summed or given[summed:] != result[summed:] or not isinstance(columns, int):
        return []
    vector = math.gcd(columns, 4)
    width = min(1 << (columns // vector).bit_length() - 1, 32)
    threads, across = 512 // vector, -(-columns // (vector * width))
    if across > (wanted := _THREADS_OF_AN_A100 // threads):
        return []
    each = ceil_divide(rows, threads // width)
    blocks = maximum(minimum(-(-wanted // across), ceil_divide(each, 16)), ceil_divide(each, 256))
    return [minimum(each // 256, 1) * blocks * 4 * columns * width * vector]


def _flash_backward(
    q: Tensor | TensorType, k: Tensor | TensorType, v: Tensor | TensorType
) -> list[Dim]:
    """It sums the query's gradient in fp32, over tiles of 128 tokens. Grouped keys and values get
    a gradient for every head first."""
    rows, tokens, heads, width = q.shape
    sizes = [4 * rows * ceil_divide(tokens, 128) * 128 * heads * ceil_divide(width, 32) * 32]
    if k.shape[2] != heads:
        sizes += [x.dtype.nbytes(rows * x.shape[1] * heads * x.shape[3]) for x in (k, v)]
    return sizes
