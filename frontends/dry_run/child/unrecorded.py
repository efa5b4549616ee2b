"""Finds GPU memory that was taken where the recording does not look."""

import ctypes
import os
from contextlib import suppress

import torch

from liverange.frontends.dry_run.child import findings
from liverange.frontends.dry_run.recording import Effect
from liverange.support.units import format_size


def check() -> None:
    with suppress(FileNotFoundError), open(os.environ["DRY_GPU_USERS"]) as users:
        if set(users.read().split()) - {str(os.getpid())}:
            text = "A process that the script started used the GPU too, and is not counted."
            findings.add("other-process", text, Effect.MAY_BE_LOW)
    reserved = [torch.cuda.memory_reserved(i) for i in range(torch._C._cuda_getDeviceCount())]
    if any(reserved[1:]):
        text = "The script puts tensors on several GPUs from one process. Only GPU 0 is counted."
        findings.add("other-device", text, Effect.MAY_BE_LOW)
    if _counter("dry_gpu_used") > sum(reserved):
        text = "Native code took GPU memory outside PyTorch's allocator, and that is not counted."
        findings.add("outside-allocator", text, Effect.MAY_BE_LOW)
    if managed := _counter("dry_gpu_managed"):
        text = f"{format_size(managed)} of paged memory is not counted. It can move to the host."
        findings.add("paged-memory", text)


def _counter(name: str) -> int:
    function = getattr(ctypes.CDLL(None), name)
    function.restype = ctypes.c_size_t
    return int(function())
