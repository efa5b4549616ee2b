"""Tensors that have a shape and strides, but no storage.

To PyTorch a `FakeTensor` is a CPU tensor, so autograd, checkpoints and the model's code treat it
as any other. Each has a `Handle` on a `Store`, which stands for the storage. When Python drops the
last handle, the real storage would be freed, and the store notes the moment.
"""

import itertools
import sys
import threading
from collections.abc import Iterator, Sized
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import torch

from liverange.support.errors import UsageError

CPU = torch.device("cpu")
_numbers = itertools.count()


class Layout(NamedTuple):
    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    storage_bytes: int

    @staticmethod
    def of(tensor: Any) -> "Layout":
        place = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        return Layout(tensor.dtype, *place, tensor.untyped_storage().nbytes())

    @staticmethod
    def alone(tensor: Any, dtype: Any) -> "Layout":
        """As `tensor.to(device, dtype)` lays it out: dense, with its axes in the same order."""
        shape, strides = tuple(tensor.shape), tensor.stride()
        dense, count = [0] * len(shape), 1
        is_repeated = any(size > 1 and not stride for size, stride in zip(shape, strides))
        for axis in sorted(range(len(shape)), key=lambda a: (is_repeated or strides[a], -a)):
            dense[axis], count = count, count * max(shape[axis], 1)
        return Layout(dtype, shape, tuple(dense), 0, tensor.numel() * dtype.itemsize)

    def over(self, storage: Any) -> Any:
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)


class Source(IntEnum):
    """What a store's values depend on. A result has the highest of its arguments'."""

    CONSTANT = 0
    DRAW = 1
    """One random number, as LayerDrop takes."""
    INTEGERS = 2
    """Example inputs such as masks and image grids, which say how the data is arranged."""
    FLOATS = 3
    """Example inputs that are the data itself."""
    UNKNOWN = 4


class Store:
    __slots__ = ("clock", "freed_at", "handles", "number", "source", "writes")

    def __init__(self, source: Source, clock: Sized = ()) -> None:
        self.source, self.number = source, next(_numbers)
        self.clock = clock
        """The calls of the run that made it."""
        self.writes: list[Any] = []
        """How its values came about, while they can be known."""
        self.handles = 0
        self.freed_at: int | None = None


class Handle:
    """A tensor's reference to a store. `detach` gives another tensor the same one."""

    __slots__ = ("index", "layout", "log", "store")

    def __init__(self, store: Store, layout: Layout) -> None:
        self.store, self.layout = store, layout
        self.log: object = None
        self.index = 0
        """Its tensor in the recording of that log."""
        store.handles += 1

    def __del__(self) -> None:
        store = self.store
        store.handles -= 1
        if not store.handles:
            store.freed_at = len(store.clock) - 1


class Reader(Protocol):
    """Answers when the model's code asks for a tensor's values."""

    def values(self, handle: Handle) -> Any: ...

    def scalar(self, handle: Handle, wanted: type | None) -> Any: ...

    def skips_initialiser(self, handle: Handle) -> bool: ...


class _Running(threading.local):
    reader: Reader | None = None
    on_cuda = False
    inside: Any = None
    """Gives a context in which calls belong to the module of a name."""


running = _Running()


def _reader() -> Reader:
    if running.reader is None:
        raise UsageError("this tensor was made while liverange traced a model, and has no values.")
    return running.reader


class FakeTensor(torch.Tensor):
    handle: Handle
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def on(handle: Handle) -> "FakeTensor":
        if torch.is_inference_mode_enabled():  # A view must be of its base's kind.
            with torch.inference_mode(False):
                return FakeTensor.on(handle)
        dtype, shape, strides, offset, _ = handle.layout
        made: FakeTensor = torch.Tensor._make_wrapper_subclass(
            FakeTensor, shape, strides=strides, storage_offset=offset, dtype=dtype, device=CPU
        )
        made.handle = handle
        return made

    def move_to(self, handle: Handle) -> None:
        """For `t_`, `resize_` and the like, which change the tensor itself."""
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            layout = handle.layout
            with torch._C._PreserveDispatchKeyGuard():
                torch._C._set_meta_in_tls_dispatch_include(True)
                torch.ops.aten.resize_.default(self, [layout.storage_bytes // self.itemsize])
            torch.ops.aten.as_strided_.default(self, layout.shape, layout.strides, layout.offset)
        self.handle = handle

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        _reader()
        raise UsageError("a thread of the model's own uses its tensors, which cannot be traced.")

    @property
    def data(self) -> Any:
        return super().data

    @data.setter
    def data(self, other: Any) -> None:
        other = other.detach()
        torch._C.TensorBase.data.__set__(self, other)
        self.handle = other.handle

    @property
    def is_meta(self) -> bool:
        return running.reader is not None and running.reader.skips_initialiser(self.handle)

    @property
    def is_cuda(self) -> bool:
        """PyTorch's own code would go on to ask the GPU, so it is told the truth."""
        return running.on_cuda and sys._getframe(1).f_globals.get("__name__", "")[:6] != "torch."

    def item(self) -> Any:
        return _reader().scalar(self.handle, None)

    def __bool__(self) -> bool:
        return bool(_reader().scalar(self.handle, bool))

    def __float__(self) -> float:
        return float(_reader().scalar(self.handle, float))

    def __int__(self) -> int:
        return int(_reader().scalar(self.handle, int))

    def tolist(self) -> Any:
        return _reader().values(self.handle).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        values = _reader().values(self.handle)
        with torch._C._DisableTorchDispatch():
            return values.numpy()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update({**vars(self), "handle": copy.handle})
        return memo.setdefault(id(self), copy)

    def __repr__(self, **_: Any) -> str:
        return f"tensor(..., size={self.handle.layout.shape}, dtype={self.handle.layout.dtype})"

    def __format__(self, spec: str) -> str:
        return repr(self)


def tensors_in(value: Any, depth: int = 6) -> Iterator[Any]:
    """The tensors in a model's result or arguments, through containers and plain objects."""
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and not isinstance(value, torch.nn.Module) and not callable(value):
        members = value.values() if isinstance(value, dict) else value
        if not isinstance(value, dict | list | tuple):
            members = getattr(value, "__dict__", {}).values()
        for member in members:
            yield from tensors_in(member, depth - 1)
