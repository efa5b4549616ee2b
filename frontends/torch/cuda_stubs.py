"""Lets code that was written for a GPU run where there is none, and leaves a real one alone."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._device import DeviceContext

from liverange.frontends.torch.functions import planned_device

_NO_EFFECT = "synchronize empty_cache set_device reset_peak_memory_stats"


@contextmanager
def cuda_is_there() -> Iterator[None]:
    """The GPU's housekeeping does nothing, and a default device means the one that is planned."""
    start = DeviceContext.__init__

    def start_on_planned(self: Any, device: Any) -> None:
        start(self, planned_device(device))

    stubs = [
        *((torch.cuda, name, _no_op()) for name in _NO_EFFECT.split()),
        *((torch.cuda.nvtx, name, _no_op()) for name in ("range_push", "range_pop", "mark")),
        (torch.accelerator, "synchronize", _no_op()),
        (torch, "set_default_device", _no_op()),
        (DeviceContext, "__init__", start_on_planned),
        (torch.cuda, "current_device", lambda: 0),
        # Autocast for "cuda" turns itself off if it finds no GPU.
        (torch.cuda.amp.common, "amp_definitely_not_available", lambda: False),
        (torch.cuda, "is_bf16_supported", lambda *_, **__: True),
    ]
    with ExitStack() as stack:
        for owner, name, stub in stubs:
            stack.enter_context(patch.object(owner, name, stub))
        yield


def _no_op() -> Callable[..., None]:
    """A new function each time: `torch._dynamo` refuses one object under several of its names."""
    return lambda *_, **__: None
