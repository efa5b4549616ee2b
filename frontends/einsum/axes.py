"""Named axes, their sizes, and tensors read through them."""

from __future__ import annotations

import operator
import re
from dataclasses import dataclass, field

from liverange.frontends.einsum.ops import Subscripts
from liverange.ir.symbolic.dims import Dim, Shape, less_equal, symbol
from liverange.ir.symbolic.parsing import parse_dim
from liverange.ir.tensors import Tensor
from liverange.support.errors import LimitError, ShapeError, UsageError, unknown_name

MAX_AXES = 100
"""Of one tensor, and of one operation."""
MAX_SIZE = 2**64
_MAX_SIZE_CHARS = 200


class Axes:
    """A dimension is a size that a plan can bind, and also the axis of that size."""

    def __init__(self) -> None:
        self.sizes: dict[str, Dim] = {}
        self.defaults: dict[str, int] = {}

    def add_dimension(self, name: str, default: int | str | None) -> None:
        self._expect_new(name)
        if default is not None:
            size = self._size(name, default)
            if not isinstance(size, int):
                raise UsageError(
                    f"the default of {name!r} must be a number. Declare it as an axis to tie it "
                    "to other dimensions."
                )
            self.defaults[name] = size
        self.sizes[name] = symbol(name)

    def add_axis(self, name: str, size: int | str) -> None:
        self._expect_new(name)
        self.sizes[name] = self._size(name, size)

    def subscripts(self, text: str) -> Subscripts:
        """From names and positions with spaces or commas between them."""
        if not isinstance(text, str):
            raise UsageError(f"write axes as one string, such as 'batch seq', not {text!r}.")
        words = text.replace(",", " ").split()
        if len(words) > MAX_AXES:
            raise LimitError(f"a tensor may have up to {MAX_AXES} axes. Merge some.")
        return tuple(int(w) if re.fullmatch("[0-9]{1,19}", w) else self._known(w) for w in words)

    def names(self, text: str) -> tuple[str, ...]:
        """The axes of a new tensor, which are distinct."""
        found = self.subscripts(text)
        for index, axis in enumerate(found):
            if isinstance(axis, int):
                raise UsageError(f"{axis} is not an axis. Declare one of that size, and name it.")
            if axis in found[:index]:
                raise ShapeError(
                    f"axis {axis!r} stands twice in a new tensor. Declare a second axis of that "
                    "size."
                )
        return tuple(map(str, found))

    def shape(self, names: tuple[str, ...]) -> Shape:
        return tuple(self.sizes[name] for name in names)

    def _known(self, name: str) -> str:
        if name not in self.sizes:
            raise unknown_name("axis", name, self.sizes)
        return name

    def _expect_new(self, name: str) -> None:
        if not name.isidentifier():
            raise UsageError(f"{name!r} cannot name an axis. Use letters, digits and '_'.")
        if name in self.sizes:
            raise UsageError(f"axis {name!r} is declared twice. Give one of them another name.")

    def _size(self, name: str, given: object) -> Dim:
        size: Dim | None = None
        if hasattr(given, "__index__") and not isinstance(given, bool):
            size = operator.index(given)
        elif isinstance(given, str) and not re.search(r"[.]|(?<!/)/(?!/)", given):
            size = parse_dim(given, self.sizes)
        if size is None:
            raise UsageError(
                f"the size of {name!r} cannot be {given!r}. Give a whole number, or an expression "
                "in earlier axes with + - * // % min max."
            )
        if less_equal(size, 0):
            raise ShapeError(f"the size of {name!r} must be at least 1.")
        if size > MAX_SIZE if isinstance(size, int) else len(str(size)) > _MAX_SIZE_CHARS:
            raise LimitError(
                f"the size of {name!r} is past the limit: 2^64, or {_MAX_SIZE_CHARS} characters "
                "when multiplied out."
            )
        return size


@dataclass(frozen=True)
class Operand:
    """A tensor as an operation reads it. `x["0 i j"]` reads it under other axes, with no copy."""

    tensor: Tensor
    subscripts: Subscripts
    axes: Axes = field(repr=False)

    def __getitem__(self, text: str) -> Operand:
        subscripts, name = self.axes.subscripts(text), self.tensor.name
        if len(subscripts) != self.tensor.type.rank:
            raise ShapeError(
                f"{name!r} has {self.tensor.type.rank} axes, but is read with {len(subscripts)}. "
                f"It is {self.tensor.type}."
            )
        for subscript, size in zip(subscripts, self.tensor.shape):
            if isinstance(subscript, int):
                if less_equal(size, subscript):
                    raise ShapeError(
                        f"{name!r} has no position {subscript} on an axis of size {size}. "
                        "Positions count from 0."
                    )
            elif self.axes.sizes[subscript] != size:
                raise ShapeError(
                    f"axis {subscript!r} has size {self.axes.sizes[subscript]}, but {name!r} has "
                    f"{size} there. It is {self.tensor.type}."
                )
        return Operand(self.tensor, subscripts, self.axes)
