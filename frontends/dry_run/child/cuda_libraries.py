"""Stands in for what the mock lacks: cuDNN, cuFFT, cuSOLVER, Triton and CUDA graphs."""

import os
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch

from liverange.frontends.dry_run.child import findings, source_lines, values
from liverange.frontends.dry_run.child.patching import (
    after_import,
    do_nothing,
    hide_from_compiler,
    replace_kernel,
    wrap,
)
from liverange.frontends.dry_run.child.values import Worth, tensors_in
from liverange.frontends.dry_run.recording import Effect

_UNKNOWN_WORKSPACE = {
    "cuFFT": ("_fft_c2c", "_fft_r2c", "_fft_c2r"),
    "cuSOLVER": (
        *("linalg_qr", "_linalg_svd", "_linalg_eigh", "linalg_cholesky_ex", "linalg_inv_ex"),
        *("linalg_lu_factor_ex", "_linalg_solve_ex", "_linalg_det", "_linalg_slogdet"),
    ),
}
_RECURRENT = ("_thnn_fused_lstm_cell", "_thnn_fused_gru_cell")
_TUNING = ("max_autotune", "coordinate_descent_tuning", "shape_padding")
"""Inductor's options that time kernels in order to choose among them."""


def install() -> set[str]:
    """Gives the operators whose kernels it replaced."""
    _turn_cudnn_off()
    kernels: dict[str, Callable[..., Any]] = {
        "convolution": _convolution,
        "convolution_backward": _convolution_backward,
    }
    kernels.update(dict.fromkeys(_RECURRENT, _recurrent_cell))
    for library, names in _UNKNOWN_WORKSPACE.items():
        kernels.update({name: _results_only(name, library) for name in names})
    for name, kernel in kernels.items():
        replace_kernel(name, "CUDA", kernel)
    for method in ("capture_begin", "capture_end", "replay"):
        setattr(torch.cuda.CUDAGraph, method, lambda *_, **__: _note_cuda_graphs())
    wrap(torch._TorchCompileInductorWrapper, "apply_options", _compile_options)
    os.environ.update(
        TORCHINDUCTOR_FORCE_DISABLE_CACHES="1",
        TORCHINDUCTOR_COMPILE_THREADS="1",
        TORCHINDUCTOR_SHAPE_PADDING="0",
    )
    after_import("triton", _skip_triton_launches)
    after_import("triton.backends.nvidia.driver", _skip_triton_driver)
    after_import("torch._inductor.async_compile", _skip_inductor_kernels)
    after_import("torch.utils._triton", lambda m: setattr(m, "triton_hash_with_backend", str))
    return set(kernels)


def _turn_cudnn_off() -> None:
    """Batch norms and attention then take PyTorch's own kernels, which save the same tensors."""
    torch._C._set_cudnn_enabled(False)
    torch._C._set_sdp_use_cudnn(False)
    torch._C._set_cudnn_enabled = torch._C._set_sdp_use_cudnn = do_nothing
    type(torch.backends.cudnn).enabled = True


def _on_meta(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")


def _results_only(name: str, library: str) -> Callable[..., Any]:
    def run(_: Any, *args: Any, **kwargs: Any) -> Any:
        _note_missing(f"{library}'s workspace")
        made = getattr(torch.ops.aten, name)(*map(_on_meta, args), **kwargs)
        results = [
            args[0].new_empty_strided(t.shape, t.stride(), dtype=t.dtype) for t in tensors_in(made)
        ]
        return results[0] if isinstance(made, torch.Tensor) else tuple(results)

    return run


def _recurrent_cell(kernel: Callable[..., Any], *args: Any) -> Any:
    _note_missing("What cuDNN reserves for a recurrent layer")
    return kernel(*args)


def _note_missing(what: str) -> None:
    text = f"{what} is not counted, at {source_lines.here()}."
    findings.add("unknown-workspace", text, Effect.MAY_BE_LOW)


def _note_cuda_graphs() -> None:
    text = "The script asks for CUDA graphs, and ran without. Their own memory pool is not counted."
    findings.add("cuda-graphs", text, Effect.MAY_BE_LOW)


def _layout(*tensors: Any) -> Any:
    """cuDNN works with channels last if the input or the weight has them so."""
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensors[0].dim())
    is_last = last and any(
        t.is_contiguous(memory_format=last) and not t.is_contiguous() for t in tensors
    )
    return last if is_last else torch.contiguous_format


def _new(like: Any, shape: Any, layout: Any) -> Any:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)


def _use_workspace(image: Any, weight: Any, result: Any) -> None:
    """cuDNN's, by the rule of runtimes/pytorch/kernels.py: all three tensors in another layout,
    or the unfolded input where one sample of a 3D convolution is too large for 32-bit indices."""
    size = image.numel() + weight.numel() + result.numel()
    if image.dim() == 5 and max(image.shape[1:].numel(), result.shape[1:].numel()) >= 2**31:
        size = max(size, image.shape[1] * weight.shape[2:].numel() * result.shape[2:].numel())
    image.new_empty(size)


def _convolution(_: Any, image: Any, weight: Any, bias: Any, *settings: Any) -> Any:
    stride, padding, dilation, is_transposed, output_padding, groups = settings
    if image.dim() != weight.dim() or image.shape[1] != (
        weight.shape[0] if is_transposed else weight.shape[1] * groups
    ):
        raise RuntimeError(f"a weight of {list(weight.shape)} cannot convolve {list(image.shape)}")
    shape = [image.shape[0], weight.shape[1] * groups if is_transposed else weight.shape[0]]
    for axis, (size, kernel) in enumerate(zip(image.shape[2:], weight.shape[2:])):
        step, pad, gap, extra = (
            setting[axis % len(setting)] for setting in (stride, padding, dilation, output_padding)
        )
        reach = gap * (kernel - 1) + 1 - 2 * pad
        shape.append(
            (size - 1) * step + reach + extra if is_transposed else (size - reach) // step + 1
        )
    layout = _layout(image, weight)
    image, weight = (t.contiguous(memory_format=layout) for t in (image, weight))
    result = _new(image, shape, layout)
    _use_workspace(image, weight, result)
    return result


def _convolution_backward(_: Any, gradient: Any, image: Any, weight: Any, *settings: Any) -> Any:
    wanted = settings[-1]
    layout = _layout(image, weight)
    gradient, image, weight = (
        t.contiguous(memory_format=layout) for t in (gradient, image, weight)
    )
    results = [None, None, None]
    for index, tensor in enumerate((image, weight)):
        if wanted[index]:
            results[index] = _new(tensor, tensor.shape, layout)
            _use_workspace(image, weight, gradient)
    if wanted[2]:
        results[2] = gradient.sum([0, *range(2, gradient.dim())])
    return tuple(results)


def _compile_options(apply: Callable[..., None], wrapper: Any, options: Any) -> None:
    options = {name.replace("-", "_"): value for name, value in (options or {}).items()}
    if options.pop("triton.cudagraphs", False):
        _note_cuda_graphs()
    apply(wrapper, {name: value for name, value in options.items() if name not in _TUNING})


def _launch(*args: Any, **kwargs: Any) -> None:
    """A kernel may write to any argument but an input of integers, which has several values."""
    for tensor in tensors_in([args, list(kwargs.values())]):
        if tensor.is_cuda and tensor.numel() and values.is_small(tensor):
            has_integers = values.is_discrete(tensor) and values.worth(tensor) is not Worth.JUNK
            held = values.on_host(tensor) if has_integers else None
            if held is None or held.min() == held.max() <= 0:
                values.mark(tensor, Worth.JUNK)


def _skip_triton_launches(triton: Any) -> None:
    hide_from_compiler(_launch)
    triton.runtime.JITFunction.run = triton.runtime.Autotuner.run = _launch


def _skip_triton_driver(driver: Any) -> None:
    @cache
    def properties(_: int) -> dict[str, int]:
        device = torch.cuda.get_device_properties(0)
        return {
            "max_shared_mem": device.shared_memory_per_block_optin,
            "max_num_regs": device.regs_per_multiprocessor,
            "multiprocessor_count": device.multi_processor_count,
            "warpSize": device.warp_size,
        }

    driver.CudaUtils = lambda: SimpleNamespace(get_device_properties=properties)


def _skip_inductor_kernels(module: Any) -> None:
    """Inductor's own wrapper makes the allocations, so its Triton kernels need not be built."""
    module.AsyncCompile.triton = lambda *_, **__: SimpleNamespace(run=_launch)
