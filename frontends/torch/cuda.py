"""The kernels that PyTorch would choose on CUDA, for tensors that say they are on the CPU.

A few operators choose a kernel by device before autograd sees them, and so decide what is saved.
While a model is traced, the dispatcher has these rules in their place. They follow an A100.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from liverange.frontends.torch.fake_tensor import running

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
_WIDEST_FLASH_HEAD = 256


@contextmanager
def library() -> Iterator[Any]:
    """Kernels that are registered with it hold until the block ends."""
    with torch.library._scoped_library("aten", "IMPL") as scoped:
        yield scoped


def override(scoped: Any, op: Any, key: str, kernel: Any) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That it takes the place of another.
        scoped.impl(op, kernel, key, allow_override=True)


@contextmanager
def cuda_kernels() -> Iterator[None]:
    with library() as scoped:
        for op, rule in _RULES.items():
            override(scoped, op, "AutogradCPU", partial(_choose, op, rule))
        yield


def _choose(op: Any, rule: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A rule gives None where CUDA does as the CPU does. Other threads' tensors are real."""
    result = rule(*args, **kwargs) if running.reader else None
    usual = torch._C.DispatchKey.CompositeImplicitAutograd
    return op._op_dk(usual, *args, **kwargs) if result is None else result


def _dropout(x: Any, p: float, train: bool) -> Any:
    """The mask takes a byte a value. On the CPU it has the input's dtype."""
    return aten.native_dropout(x, p, train)[0] if train and 0 < p < 1 and x.numel() else None


def _rms_norm(x: Any, shape: Any, weight: Any = None, eps: float | None = None) -> Any:
    if weight is not None and weight.dtype != x.dtype:
        return None
    return aten._fused_rms_norm(x, shape, weight, eps)[0]


def _lstm(*args: Any) -> Any:
    """oneDNN's kernel has a workspace of its own design, which says nothing of CUDA."""
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        return aten.lstm.input._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args)
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


def _softmax(kernel: Any, x: Any, dim: int, dtype: Any = None) -> Any:
    """float16, and not bfloat16, is widened within the kernel."""
    return kernel(x, dim, True) if (x.dtype, dtype) == (torch.float16, torch.float32) else None


def _attention(
    q: Any,
    k: Any,
    v: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if not (q.dtype == k.dtype == v.dtype and q.numel() and k.numel()):
        return None
    mask = attn_mask
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, torch.scalar_tensor(-math.inf, dtype=q.dtype))
    is_dense = all(t.dim() == 4 and t.stride(3) == 1 and len(t) == len(q) for t in (q, k, v))
    if is_dense and mask is None and _suits_flash(q, k, v, is_causal, enable_gqa):
        width = q.size(3)
        padded = [_padded(t, -width % 8) for t in (q, k, v)]
        out = aten._scaled_dot_product_flash_attention(*padded, dropout_p, is_causal, scale=scale)[
            0
        ]
        return out[..., :width] if width % 8 else out
    if is_dense and _suits_efficient(q, k, v, mask, enable_gqa):
        keeps = torch.is_grad_enabled() and any(t.requires_grad for t in (q, k, v))
        if mask is not None:
            mask = _aligned(mask).expand(*q.shape[:3], k.size(2))
        kernel = aten._scaled_dot_product_efficient_attention
        return kernel(q, k, v, mask, keeps, dropout_p, is_causal, scale=scale)[0]
    return aten._scaled_dot_product_attention_math(
        q, k, v, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )[0]


def _suits_flash(q: Any, k: Any, v: Any, is_causal: bool, enable_gqa: bool) -> bool:
    return bool(
        torch.backends.cuda.flash_sdp_enabled()
        and q.dtype in _HALVES
        and q.size(3) == k.size(3) == v.size(3) <= _WIDEST_FLASH_HEAD
        and (enable_gqa or q.size(1) == k.size(1))
        and not (is_causal and q.size(2) != k.size(2))
    )


def _suits_efficient(q: Any, k: Any, v: Any, mask: Any, enable_gqa: bool) -> bool:
    is_grouped = enable_gqa and torch.__version__ >= "2.14"  # Before that, only flash could.
    return bool(
        torch.backends.cuda.mem_efficient_sdp_enabled()
        and q.dtype in (*_HALVES, torch.float32)
        and all(t.size(3) * t.itemsize % 16 == 0 for t in (q, k, v))
        and (is_grouped or q.size(1) == k.size(1))
        and (mask is None or mask.stride(-1) == 1)
    )


def _padded(x: Any, count: int) -> Any:
    return torch.nn.functional.pad(x, (0, count)) if count else x


def _aligned(mask: Any) -> Any:
    """The kernel wants each row of the mask to start at a multiple of 8."""
    if not any(stride % 8 for stride in mask.stride()[:-1]):
        return mask
    width = mask.size(-1)
    return _padded(mask, 8 - width % 8)[..., :width]


_RULES: dict[Any, Callable[..., Any]] = {
    aten.dropout.default: _dropout,
    aten.lstm.input: _lstm,
    aten.rms_norm.default: _rms_norm,
    aten.softmax.int: partial(_softmax, aten._softmax),
    aten.log_softmax.int: partial(_softmax, aten._log_softmax),
    aten.scaled_dot_product_attention.default: _attention,
}
