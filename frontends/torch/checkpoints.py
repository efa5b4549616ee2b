"""Loading and saving checkpoints in code that runs on fake tensors."""

import io
import os
import pkgutil
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from liverange.frontends.torch.dispatch import Building
from liverange.frontends.torch.fake_tensor import FakeTensor, running, tensors_in
from liverange.frontends.torch.private_files import PrivateFiles
from liverange.frontends.torch.values import for_real

_ADDRESS_STRIDE = 2**64
"""Made-up addresses are too large to be taken for real ones."""
_active: list[PrivateFiles | None] = []


@contextmanager
def redirected(files: PrivateFiles | None = None) -> Iterator[None]:
    """Checkpoints load as real tensors. Saves go to private copies, or without any are skipped."""
    if _active:
        yield
        return
    wrappers: dict[str, Callable[..., Any]] = {
        "torch.save": _save,
        "torch.serialization.save": _save,
        "torch.load": _load,
        "torch.serialization.load": _load,
        "torch.jit.save": _skip_save,
        "torch.jit.RecursiveScriptModule.save": _skip_save,
        "torch.export.save": _skip_save,
    }
    if find_spec("safetensors") and find_spec("numpy"):
        wrappers["safetensors.torch.save_file"] = _save_safetensors
        wrappers["safetensors.torch.load_file"] = _load_safetensors
    with ExitStack() as stack:
        for name, wrapper in wrappers.items():
            real = pkgutil.resolve_name(name)
            stack.enter_context(patch(name, _wrapping(real, wrapper)))
        stack.enter_context(patch.object(FakeTensor, "__reduce_ex__", _pickled_as_meta))
        if files:
            stack.enter_context(patch.object(FakeTensor, "untyped_storage", _storage))
            stack.enter_context(patch.object(FakeTensor, "data_ptr", _address))
        _active.append(files)
        stack.callback(_active.pop)
        yield


def _wrapping(real: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """A module that is imported meanwhile keeps the wrapper, and other threads share it."""

    @wraps(real)
    def call(*args: Any, **kwargs: Any) -> Any:
        files = _active[0] if _active else None
        if files is None and running.reader is None:
            return real(*args, **kwargs)
        return wrapper(real, files, *args, **kwargs)

    return call


def _storage(tensor: FakeTensor) -> Any:
    """safetensors and transformers compare addresses and sizes to find tied weights."""
    if not isinstance(running.reader, Building):
        return torch.Tensor.untyped_storage(tensor)
    handle = tensor.handle
    start = (handle.store.number + 1) * _ADDRESS_STRIDE
    return SimpleNamespace(data_ptr=lambda: start, nbytes=lambda: handle.layout.storage_bytes)


def _address(tensor: FakeTensor) -> Any:
    if not isinstance(running.reader, Building):
        return torch.Tensor.data_ptr(tensor)
    return _storage(tensor).data_ptr() + tensor.handle.layout.offset * tensor.itemsize


def _pickled_as_meta(tensor: FakeTensor, protocol: int) -> Any:
    if _active and _active[0]:
        _active[0].taint_open_files()
    with for_real():
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        if isinstance(tensor, torch.nn.Parameter):
            meta = torch.nn.Parameter(meta, tensor.requires_grad)
        return meta.__reduce_ex__(protocol)


def _save(real: Any, files: PrivateFiles | None, obj: Any, f: Any, *args: Any, **more: Any) -> None:
    if files or isinstance(f, io.BytesIO):
        with for_real():
            real(obj, files.for_tensors(f) if files and _is_path(f) else f, *args, **more)


def _skip_save(real: Any, files: PrivateFiles | None, module: Any, f: Any, **_: Any) -> None:
    """These writers are native code, which would read the tensors' storage."""
    if files and _is_path(f):
        open(files.for_tensors(f), "wb").close()
    elif files:
        files.taint_open_files()


def _save_safetensors(
    real: Any, files: PrivateFiles | None, tensors: Any, filename: Any, metadata: Any = None
) -> None:
    if files is None or any(type(tensor) is FakeTensor for tensor in tensors_in(tensors)):
        _skip_save(real, files, tensors, filename)
    else:
        with for_real():
            real(tensors, files.for_tensors(filename), metadata)


def _load(
    real: Any, files: PrivateFiles | None, f: Any, map_location: Any = None, *args: Any, **more: Any
) -> Any:
    """The file is mapped where its format allows, so its tensors take no memory until read."""
    f = files.for_reading(f) if files else f
    more["mmap"] = _is_path(f) and zipfile.is_zipfile(f)
    with for_real():
        return real(f, "meta" if str(map_location) == "meta" else "cpu", *args, **more)


def _load_safetensors(
    real: Any, files: PrivateFiles | None, filename: Any, *_: Any, **__: Any
) -> Any:
    if files:
        files.note_read(filename := files.for_reading(filename))
    with for_real():
        return real(filename)


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)
