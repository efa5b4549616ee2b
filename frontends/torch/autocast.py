"""CUDA's autocast, on top of the CPU's.

Both run products in 16 bits, and there the CPU's own kernels and cache of weights serve. For the
rest they differ: CUDA widens norms, softmax and sums to fp32, and the CPU pools and pads. The
lists are those of ATen/autocast_mode.h, and a test holds them to the dispatcher's.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch

from liverange.frontends.torch.cuda import library, override
from liverange.frontends.torch.cuda_stubs import cuda_is_there

NARROWED = """_convolution _convolution.deprecated _scaled_dot_product_flash_attention
    _thnn_fused_gru_cell _thnn_fused_lstm_cell addbmm addmm addmv addr baddbmm bmm chain_matmul
    conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input conv_transpose3d.input
    convolution einsum gru_cell linalg_multi_dot linalg_vecdot linear lstm_cell matmul mm mv prelu
    rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention"""
WIDENED = """_upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d acos asin binary_cross_entropy_with_logits
    cdist cosh cosine_embedding_loss cosine_similarity dist erfinv exp expm1 frobenius_norm.dim
    group_norm hinge_embedding_loss huber_loss kl_div l1_loss layer_norm log log10 log1p log2
    logsumexp margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss
    native_layer_norm nll_loss nll_loss2d norm.Scalar norm.ScalarOpt_dim nuclear_norm
    nuclear_norm.dim pdist poisson_nll_loss pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor
    reciprocal renorm rms_norm rsqrt sinh smooth_l1_loss soft_margin_loss softplus tan
    triplet_margin_loss upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d
    upsample_nearest2d upsample_nearest3d upsample_trilinear3d"""
WIDE_RESULT = """cumprod cumsum linalg_matrix_norm linalg_matrix_norm.str_ord linalg_vector_norm
    log_softmax.int prod prod.dim_int softmax.int sum sum.dim_IntList"""
PROMOTED = """addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot
    vdot"""
_SWITCHES = (
    "is_autocast_enabled",
    "set_autocast_enabled",
    "get_autocast_dtype",
    "set_autocast_dtype",
)


@contextmanager
def planned_autocast(backend: str) -> Iterator[None]:
    """Whatever the model's code says of autocast on "cuda" holds for its fake tensors."""
    with ExitStack() as stack:
        pending = [backend == "cuda"]

        def switch(real: Callable[..., Any], *args: Any) -> Any:
            if args[1:] == (True,) and pending[0]:  # Few models use it, and the rules take time.
                pending[0] = False
                _follow_cuda(stack.enter_context(library()))
            rest = args[1:] if args and isinstance(args[0], str) else args
            return real("cpu", *rest)

        for name in _SWITCHES:
            stack.enter_context(patch.object(torch, name, partial(switch, getattr(torch, name))))
        stack.enter_context(cuda_is_there())
        yield


def _follow_cuda(scoped: Any) -> None:
    on_cpu = names_under("AutocastCPU")
    policies = {
        **dict.fromkeys(set(NARROWED.split()) - on_cpu, _narrowed),
        **dict.fromkeys(WIDENED.split(), _widened),
        **dict.fromkeys(WIDE_RESULT.split(), _wide_result),
        **dict.fromkeys(PROMOTED.split(), _promoted),
    }
    on_cuda = names_under("AutocastCUDA")
    for name in policies.keys() & on_cuda:
        override(scoped, name, "AutocastCPU", partial(_cast, _operator(name), policies[name]))
    for name in on_cpu - on_cuda:
        override(scoped, name, "AutocastCPU", torch.library.fallthrough_kernel)


@cache
def names_under(key: str) -> frozenset[str]:
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    return frozenset(name.removeprefix("aten::") for name in names if has(name, key))


def _operator(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _cast(op: Any, policy: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch._C._DisableAutocast():
        return policy(op, args, kwargs)


def _is_eligible(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize < 8


def _to(dtype: Any, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_to(dtype, member) for member in value]
    return value.to(dtype) if _is_eligible(value) else value


def _narrowed(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return op(*_to(torch.get_autocast_dtype("cpu"), args), **kwargs)


def _widened(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return op(*_to(torch.float32, args), **kwargs)


def _wide_result(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    is_chosen = kwargs.get("dtype") or any(isinstance(arg, torch.dtype) for arg in args)
    return op(
        *args,
        **kwargs | ({"dtype": torch.float32} if _is_eligible(args[0]) and not is_chosen else {}),
    )


def _promoted(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    is_wide = any(_is_eligible(arg) and arg.dtype == torch.float32 for arg in args)
    return (_widened if is_wide else _narrowed)(op, args, kwargs)
