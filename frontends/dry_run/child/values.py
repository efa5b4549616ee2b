"""Which tensors on the mock have true values, and how the host gets at them.

The mock's memory is the host's, so a CPU tensor can lie on the same bytes. Each storage carries a
mark that says what those bytes are worth. Only small tensors ever have values.
"""

from enum import IntEnum
from typing import Any

import torch

MOST_INTEGERS = 2**22
_MOST_FLOATS = 2**18
_CPU = torch.device("cpu")


class Worth(IntEnum):
    """A result is worth as little as the least of its inputs, which is the highest here."""

    TRUE = 0
    GUESSED = 1
    """Made up, but consistent: an index is in range, and a count agrees with its mask."""
    ROUTED = 2
    """Made up from a top-k choice, which is taken to spread evenly."""
    JUNK = 3


def is_discrete(tensor: Any) -> bool:
    dtype = tensor.dtype
    return not (dtype.is_floating_point or dtype.is_complex)


def is_small(tensor: Any) -> bool:
    """Bytes are images or quantised weights, so they count as floats do."""
    is_counted = is_discrete(tensor) and tensor.dtype is not torch.uint8
    limit = MOST_INTEGERS if is_counted else _MOST_FLOATS
    if tensor.numel() > limit or tensor.layout is not torch.strided:
        return False
    return bool(tensor.untyped_storage().nbytes() <= limit * tensor.itemsize)


def worth(tensor: Any) -> Worth:
    if not tensor.is_cuda:
        return getattr(tensor.untyped_storage(), "dry_worth", Worth.TRUE)
    if not tensor.numel():
        return Worth.TRUE
    if not is_small(tensor):
        return Worth.JUNK
    return getattr(tensor.untyped_storage(), "dry_worth", Worth.JUNK)


def is_junk_float(value: Any) -> bool:
    """A quick test for the usual tensor on the device."""
    if not isinstance(value, torch.Tensor) or not value.is_cuda or not value.is_floating_point():
        return False
    if not 0 < (count := value.numel()) <= _MOST_FLOATS:
        return bool(count)
    return getattr(value.untyped_storage(), "dry_worth", Worth.JUNK) is Worth.JUNK


def mark(tensor: Any, new: Worth) -> None:
    """Says what was just written to a tensor. The rest of its storage keeps its worth."""
    storage = tensor.untyped_storage()
    if new is not Worth.JUNK and tensor.numel() * tensor.itemsize < storage.nbytes():
        # Integers without a mark come from `torch.empty`, and are being filled piece by piece.
        is_fresh = is_discrete(tensor) and not hasattr(storage, "dry_worth")
        old = Worth.TRUE if is_fresh else worth(tensor)
        new = max(new, Worth.GUESSED if old is Worth.JUNK and tensor.is_cuda else old)
    storage.dry_worth = new


def on_host(tensor: Any) -> Any:
    """A CPU tensor on the same bytes."""
    if not tensor.is_cuda:
        return tensor
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=_CPU)
    storage = tensor.untyped_storage()
    raw = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _CPU, storage.nbytes())
    view = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    return view.set_(raw, tensor.storage_offset(), tensor.shape, tensor.stride())


def readable(tensor: Any) -> Any:
    """Its values on the host. Junk reads as 0, or as 1.0, which a script can divide by."""
    if worth(tensor) is not Worth.JUNK:
        return on_host(tensor)
    value = 0 if is_discrete(tensor) else 1
    return torch.full((), value, dtype=tensor.dtype, device=_CPU).expand(tensor.shape)


def write(tensor: Any, values: Any, new: Worth) -> None:
    if tensor.numel() and is_small(tensor):
        on_host(tensor).copy_(values)
        mark(tensor, new)


def tensors_in(items: Any) -> list[Any]:
    """The tensors among an operator's arguments or results."""
    if isinstance(items, torch.Tensor):
        return [items]
    if isinstance(items, list | tuple):
        return [tensor for item in items for tensor in tensors_in(item)]
    return []
