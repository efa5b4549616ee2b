"""What an operator returns, asked of PyTorch's own kernels for tensors without storage.

A call is described by a *template*: its arguments with a `Layout` for each tensor. Equal layers
have equal templates, so each kernel is asked once.
"""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

from liverange.frontends.torch.fake_tensor import CPU, Layout
from liverange.support.errors import LimitError
from liverange.support.units import format_size

aten = torch.ops.aten
META = torch.device("meta")
# Their meta kernels cannot tell the result's memory format. The CPU's rule is cuDNN's too.
_NEED_A_DEVICE = (aten.convolution.default, aten.convolution_backward.default)
_MOST_REAL_BYTES = 2**26

Template = tuple[tuple[Any, ...], tuple[tuple[str, Any], ...]]


class Exactly(NamedTuple):
    """A float or a bool, which must not be taken for the integer that equals it."""

    kind: type
    value: Any


class Result(NamedTuple):
    layout: Layout
    shares: int | None = None
    """The tensor argument whose storage it has."""
    is_same: bool = False
    """Whether it is that argument itself."""


class Outcome(NamedTuple):
    returned: Any
    """What the operator returns, with a `Result` for each tensor."""
    results: tuple[Result, ...]
    changed: tuple[int, ...]
    """The tensor arguments that it writes into."""
    layouts: tuple[Layout, ...]
    """Those of the changed arguments afterwards."""


def filled(template: Any, tensors: Iterator[Any], device: Any) -> Any:
    """Arguments again, with these tensors in the place of the layouts."""
    kind = type(template)
    if kind is Layout:
        return next(tensors)
    if kind is tuple:
        return [filled(member, tensors, device) for member in template]
    if kind is torch.device:
        return device
    return template.value if kind is Exactly else template


def call(func: Any, template: Template, tensors: list[Any], device: Any) -> Any:
    remaining = iter(tensors)
    args = filled(template[0], remaining, device)
    kwargs = {name: filled(value, remaining, device) for name, value in template[1]}
    if _takes_device(func):
        kwargs["device"] = device
    kwargs.pop("pin_memory", None)
    return func(*args, **kwargs)


def layouts_in(template: Any) -> Iterator[Layout]:
    if type(template) is Layout:
        yield template
    elif type(template) is tuple:
        for member in template:
            yield from layouts_in(member)


def named(func: Any, template: Template) -> dict[str, Any]:
    """The arguments that were given, by name."""
    return {**dict(zip((a.name for a in func._schema.arguments), template[0])), **dict(template[1])}


@lru_cache(maxsize=2**16)
def outcome(func: Any, template: Template, backend: str, default_dtype: Any) -> Outcome:
    """PyTorch's meta kernels answer as CUDA's would. For the CPU, it needs fake tensors."""
    tensors = [
        layout.over(torch.UntypedStorage(layout.storage_bytes, device=META))
        for layout in layouts_in(template)
    ]
    mode: AbstractContextManager[Any] = nullcontext()
    on_cpu = func in _NEED_A_DEVICE or (backend == "cpu" and _differs_by_device(func))
    if on_cpu:
        mode = _fake_mode()
        tensors = [torch._subclasses.FakeTensor(mode, tensor, CPU) for tensor in tensors]
    with mode, _unlogged():
        returned = call(func, template, tensors, CPU if on_cpu else META)
    results: list[Result] = []
    described = _described(returned, tensors, results)
    changed = tuple(_written(func, template))
    layouts = tuple(Layout.of(tensors[index]) for index in changed)
    return Outcome(described, tuple(results), changed, layouts)


@lru_cache(maxsize=64)
def lstm_outcome(func: Any, template: Template) -> Outcome:
    """Only oneDNN's own LSTM knows the size of the workspace that it saves."""
    layouts = list(layouts_in(template))
    if sum(layout.storage_bytes for layout in layouts) > _MOST_REAL_BYTES:
        raise LimitError(
            f"an LSTM on the CPU must be run to be planned, and its inputs pass the limit of "
            f"{format_size(_MOST_REAL_BYTES)}. Choose smaller dimensions, or --backend cuda."
        )
    zeros = (torch.zeros(layout.storage_bytes, dtype=torch.uint8) for layout in layouts)
    tensors = [layout.over(z.untyped_storage()) for layout, z in zip(layouts, zeros)]
    results: list[Result] = []
    with torch.enable_grad():
        described = _described(call(func, template, tensors, CPU), tensors, results)
    return Outcome(described, tuple(results), (), ())


def _described(returned: Any, arguments: list[Any], results: list[Result]) -> Any:
    if isinstance(returned, list | tuple):
        return type(returned)([_described(member, arguments, results) for member in returned])
    if not isinstance(returned, torch.Tensor):
        return returned
    if returned.layout != torch.strided:
        raise NotImplementedError("it makes a sparse tensor")
    storage = returned.untyped_storage()._cdata
    shares = next(
        (i for i, t in enumerate(arguments) if t.untyped_storage()._cdata == storage), None
    )
    results.append(Result(Layout.of(returned), shares, any(t is returned for t in arguments)))
    return results[-1]


def _written(func: Any, template: Template) -> Iterator[int]:
    arguments = func._schema.arguments
    names = {a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write}
    count = 0
    for name, value in named(func, template).items() if names else ():
        for _ in layouts_in(value):
            if name in names:
                yield count
            count += 1


@cache
def _takes_device(func: Any) -> bool:
    return any(a.name == "device" and a.kwarg_only for a in func._schema.arguments)


@cache
def _differs_by_device(func: Any) -> bool:
    """Views and elementwise operators do not, and they are most of a model."""
    return not (func.is_view or torch.Tag.pointwise in func.tags or func._schema.is_mutable)


@contextmanager
def _unlogged() -> Iterator[None]:
    """Fake tensors log a traceback before they raise."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


@cache
def _fake_mode() -> Any:
    mode = torch._subclasses.FakeTensorMode(allow_fallback_kernels=False)
    mode.cache_enabled = False
    return mode
