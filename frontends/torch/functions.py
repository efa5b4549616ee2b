"""The few calls of `torch` that must be changed before they reach the dispatcher."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from liverange.frontends.torch import sequences
from liverange.frontends.torch.fake_tensor import CPU, FakeTensor

_FROM_DATA = {torch.tensor: 0, torch.as_tensor: 0, torch.Tensor.new_tensor: 1}
_IN_ITS_PLACE = {
    torch._pack_padded_sequence: sequences.pack,
    torch._pad_packed_sequence: sequences.pad,
    torch.nn.functional.ctc_loss: sequences.ctc_loss,
}


class Functions(TorchFunctionMode):
    """Takes `.cuda()` and `device="cuda"` to mean the one device that is planned."""

    current: Any = None
    """The function that the model's code is in."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.cuda or func is torch.Tensor.pin_memory:
            return args[0]
        if func is torch.Tensor.to:
            args = [planned_device(arg) for arg in args]
        if "device" in kwargs:
            kwargs = {**kwargs, "device": planned_device(kwargs["device"])}
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        func = _IN_ITS_PLACE.get(func, func)
        at = _FROM_DATA.get(func)
        if at is not None and args[at:] and _has_fake(args[at]):
            args = [*args[:at], _stacked(args[at]).detach(), *args[at + 1 :]]
        self.current = func
        try:
            return func(*args, **kwargs)
        finally:
            self.current = None


def planned_device(device: Any) -> Any:
    is_device = isinstance(device, str | torch.device) or type(device) is int
    return CPU if is_device and str(device) != "meta" else device


def _has_fake(data: Any) -> bool:
    return isinstance(data, list | tuple) and any(
        type(m) is FakeTensor or _has_fake(m) for m in data
    )


def _stacked(data: Any) -> Any:
    """`torch.tensor([x.max(), 0])` would read its members' storage."""
    if isinstance(data, list | tuple):
        return torch.stack([_stacked(member) for member in data])
    return data.reshape(()) if isinstance(data, torch.Tensor) else torch.tensor(data)
