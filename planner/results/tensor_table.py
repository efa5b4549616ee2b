"""A plan's table of tensors."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from liverange.analysis.binding import Binding
from liverange.analysis.usage import Usage
from liverange.ir.symbolic.dims import Dim, Expr
from liverange.ir.tensors import TensorType


@dataclass(frozen=True, slots=True)
class TensorPlan:
    """One row of the tensor table. A size that is not known is None."""

    name: str
    role: str
    dtype: str | None
    shape: list[int | None] | None
    max_shape: list[int | None] | None
    symbolic_shape: list[int | str] | None
    bytes: int | None
    first_step: int
    last_step: int
    buffer: str
    """The first tensor in the storage that it lives in."""
    module: str


def tensor_table(usage: Usage) -> Iterator[TensorPlan]:
    lifetimes = usage.lifetimes.unfolded
    sizes = cache(partial(_sizes, usage.binding))
    for tensor, buffer in lifetimes.buffer_of.items():
        dtype, shape, max_shape, symbolic, nbytes = sizes(tensor.type)
        yield TensorPlan(
            tensor.name,
            lifetimes.role(tensor).value,
            dtype,
            shape,
            max_shape,
            symbolic,
            nbytes,
            *lifetimes.span(tensor),
            buffer.name,
            tensor.scope,
        )


def _sizes(binding: Binding, kind: TensorType) -> tuple[Any, ...]:
    dtype = None if kind.dtype.name == "unknown" else kind.dtype.name
    nbytes = None if kind.nbytes is None else binding.exact(kind.nbytes)
    if kind.known_shape is None:
        return dtype, None, None, None, nbytes
    views = (binding.exact, binding.bound, shown)
    return dtype, *([view(size) for size in kind.shape] for view in views), nbytes


def shown(size: Dim) -> int | str:
    return str(size) if isinstance(size, Expr) else size
