"""Keeps weights out of the host's memory: they are not read, initialised, converted or saved.

A CPU tensor takes RAM only once it is written to. So a weight is marked as junk, and the large
copies that would move it about are skipped. Its size and its way to the GPU stay the same.
"""

import json
import os
import struct
import sys
import traceback
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch

from liverange.frontends.dry_run.child import values
from liverange.frontends.dry_run.child.patching import after_import, replace_kernel, wrap
from liverange.frontends.dry_run.child.values import Worth

_LARGE = 2**16
"""From so many elements on, work on a weight is skipped."""
_MUCH_JUNK = 2**26
"""From so many bytes of junk on, a checkpoint is saved with holes in place of its data."""
_INITIALISES = ("reset_parameters", "_init_weights", "init_weights", "_initialize_weights")


def install() -> None:
    replace_kernel("copy_", "CPU", _copy)
    replace_kernel("cat", "CPU", _concatenate)
    for name in ("normal_", "uniform_"):
        replace_kernel(name, "CPU", _initialise)
    wrap(torch, "load", _load)
    wrap(torch, "save", _save)
    after_import("safetensors", lambda module: wrap(module, "safe_open", _open))
    after_import("safetensors.torch", lambda module: wrap(module, "save_file", _save_file))


def _is_junk(tensor: Any) -> bool:
    return tensor.layout is torch.strided and values.worth(tensor) is Worth.JUNK


def _copy(kernel: Callable[..., Any], target: Any, source: Any, *rest: Any) -> Any:
    if not isinstance(source, torch.Tensor):
        return target.fill_(source)
    if not (source.is_cpu and _is_junk(source)):
        return kernel(target, source, *rest)
    if target.numel() < _LARGE or values.is_discrete(target):
        kernel(target, source, *rest)
    values.mark(target, Worth.JUNK)
    return target


def _concatenate(kernel: Callable[..., Any], parts: list[Any], *rest: Any) -> Any:
    """Loaders join the weights of experts, or of queries, keys and values."""
    if not all(part.numel() >= _LARGE and _is_junk(part) for part in parts):
        return kernel(parts, *rest)
    shape = list(parts[0].shape)
    axis = rest[0] if rest else 0
    shape[axis] = sum(part.shape[axis] for part in parts)
    return _as_weight(parts[0].new_empty(shape))


def _initialise(kernel: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if tensor.numel() >= _LARGE and (isinstance(tensor, torch.nn.Parameter) or _is_initialising()):
        return _as_weight(tensor)
    return kernel(tensor, *args, **kwargs)


def _is_initialising() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_name in _INITIALISES for frame, _ in frames)


def _as_weight(tensor: Any) -> Any:
    """Integers are kept, but for the large tensors of bytes that quantised weights are."""
    if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided:
        return tensor
    is_quantised = tensor.dtype in (torch.uint8, torch.int8) and tensor.numel() >= _LARGE
    if is_quantised or not values.is_discrete(tensor):
        values.mark(tensor, Worth.JUNK)
    return tensor


def _named_tensors(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, torch.nn.Module):
        yield from value.named_parameters()
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _named_tensors(item, str(key))
    elif isinstance(value, list | tuple) and value and not isinstance(value[0], int | float | str):
        for item in value:
            yield from _named_tensors(item, name)


def _load(load: Callable[..., Any], f: Any, *args: Any, **kwargs: Any) -> Any:
    """The file is mapped. Weights are told from data by their names, such as `fc.weight`."""
    if isinstance(f, str | os.PathLike) and zipfile.is_zipfile(f):
        kwargs["mmap"] = True
    loaded = load(f, *args, **kwargs)
    for name, tensor in _named_tensors(loaded):
        if "." in name or name.startswith(("weight", "bias", "exp_avg")):
            _as_weight(tensor)
    return loaded


def _has_much_junk(value: Any) -> bool:
    tensors = (tensor for _, tensor in _named_tensors(value) if type(tensor.data) is torch.Tensor)
    return sum(tensor.nbytes for tensor in tensors if _is_junk(tensor)) >= _MUCH_JUNK


def _save(save: Callable[..., None], obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    if not isinstance(f, str | os.PathLike):
        return save(_without_junk(obj), f, *args, **kwargs)
    if os.path.isfile(f):  # It may be mapped, and must not be cut short under its tensors.
        os.unlink(os.path.realpath(f))
    with torch.serialization.skip_data() if _has_much_junk(obj) else nullcontext():
        save(obj, f, *args, **kwargs)


def _without_junk(value: Any) -> Any:
    """A buffer in memory cannot have holes, so a large weight goes there as one repeated value."""
    if type(value) in (dict, OrderedDict):
        return type(value)((key, _without_junk(item)) for key, item in value.items())
    if type(value) in (list, tuple):
        return type(value)(map(_without_junk, value))
    if type(value) is torch.Tensor and value.numel() >= _LARGE and _is_junk(value):
        return torch.zeros((), dtype=value.dtype, device="cpu").expand(value.shape)
    return value


def _save_file(
    save: Callable[..., None], tensors: dict[str, Any], filename: Any, metadata: Any = None
) -> None:
    if not _has_much_junk(tensors):
        return save(tensors, filename, metadata)
    codes = {dtype: code for code, dtype in sys.modules["safetensors.torch"]._TYPES.items()}
    header, end = dict[str, Any](__metadata__=metadata or {}), 0
    for name, tensor in tensors.items():
        span = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": codes[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(filename, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)


def _open(safe_open: Any, filename: Any, framework: str, device: Any = "cpu", **_: Any) -> Any:
    return _OpenFile(safe_open(filename, framework), device or "cpu")


class _OpenFile:
    """A safetensors file. It is mapped, so nothing is read until a tensor's bytes are used."""

    def __init__(self, file: Any, device: Any) -> None:
        self._file, self._device = file, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> "_OpenFile":
        return self

    def __exit__(self, *error: object) -> None:
        self._file.__exit__(*error)

    def get_tensor(self, name: str, index: Any = ...) -> Any:
        tensor = _as_weight(self._file.get_tensor(name))
        tensor = tensor if index is ... else tensor[index]
        return tensor if self._device == "cpu" else tensor.to(self._device)

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._file.offset_keys()}

    def get_slice(self, name: str) -> "_Slice":
        return _Slice(self, name, self._file.get_slice(name))


class _Slice:
    def __init__(self, file: _OpenFile, name: str, described: Any) -> None:
        self._file, self._name = file, name
        self.get_shape, self.get_dtype = described.get_shape, described.get_dtype

    def __getitem__(self, index: Any) -> Any:
        return self._file.get_tensor(self._name, index)
