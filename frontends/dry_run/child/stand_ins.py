"""Values for integer and boolean results that depend on arithmetic which was never done."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from liverange.frontends.dry_run.child.values import Worth

_CHOICES = ("argmax", "argmin", "max", "min", "multinomial")
_state = threading.local()


@contextmanager
def generating() -> Iterator[None]:
    """Tokens chosen in here count as true. None ends its sequence, which is the worst case."""
    before, _state.is_generating = getattr(_state, "is_generating", False), True
    try:
        yield
    finally:
        _state.is_generating = before


def tests_finiteness(name: str, args: tuple[Any, ...]) -> bool:
    """Numbers are taken to be finite, so the result of such a test is known whatever they are."""
    if name in ("eq", "ne"):
        return args[1] is args[0] or (isinstance(args[1], float) and math.isinf(args[1]))
    return name == "isnan"


def stand_in(name: str, args: tuple[Any, ...], out: Any) -> tuple[Any, Worth]:
    """For one result of the operator of that name."""
    source = args[0] if args and isinstance(args[0], torch.Tensor) else out
    if tests_finiteness(name, args):
        return _scalar(name != "isnan" and (args[1] is source) == (name == "eq")), Worth.TRUE
    if out.dtype is torch.int64 and source.dim() and source.dtype is not torch.int64:
        if name == "topk":
            return _round_robin(out, source, _axis(args, 2)), Worth.ROUTED
        if name == "sort":
            return _round_robin(out, source, _axis(args, 1)), Worth.GUESSED
        if name in _CHOICES:
            # The first and last tokens of a vocabulary are the special ones.
            axis = -1 if name == "multinomial" else _axis(args, 1)
            is_token = getattr(_state, "is_generating", False)
            return _scalar(source.shape[axis] // 2), Worth.TRUE if is_token else Worth.GUESSED
    return _scalar(name in ("all", "ne")), Worth.GUESSED


def _scalar(value: int) -> Any:
    return torch.scalar_tensor(value, dtype=torch.int64, device="cpu")


def _axis(args: tuple[Any, ...], index: int) -> int:
    return args[index] if len(args) > index and isinstance(args[index], int) else -1


def _round_robin(out: Any, source: Any, axis: int) -> Any:
    """Each row takes the next indices in turn, so that every expert gets its share."""
    shape = out.movedim(axis, -1).shape
    indices = torch.arange(out.numel(), device="cpu") % max(source.shape[axis], 1)
    return indices.view(shape).movedim(-1, axis)
