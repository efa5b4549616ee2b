"""Tensors, and what is known of one before it exists: dtype, shape and perhaps its values."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from liverange.ir.dtypes import INT64, DType
from liverange.ir.scalars import Scalar
from liverange.ir.symbolic.dims import Dim, Expr, Shape, product

if TYPE_CHECKING:
    from numpy.typing import NDArray

Array: TypeAlias = "NDArray[Any]"

MAX_VALUES = 1024
"""Values are propagated through tensors of up to this many elements."""
MAX_FLOAT_VALUES = 64
"""Longer float tensors are weights, not scales, so their values are not propagated."""


class Undetermined(Exception):
    """A rule needs a rank or a value that is not known. The node's outputs become unknown."""


class Role(StrEnum):
    INPUT = "input"
    INTERMEDIATE = "intermediate"
    OUTPUT = "output"
    WEIGHT = "weight"
    GRADIENT = "gradient"
    OPTIMIZER = "optimizer"
    KV_CACHE = "kv_cache"
    STATE = "state"
    """A variable of a model that is run again and again, such as a streaming one's last frames."""
    SCRATCH = "scratch"
    """What a kernel holds while it runs. No graph has such tensors: the analysis adds them."""


class Space(StrEnum):
    """Where a tensor's storage is."""

    DEVICE = "device"
    HOST = "host"
    FLASH = "flash"
    """A microcontroller reads its weights where they are stored, so they take no RAM."""


@dataclass(frozen=True)
class TensorType:
    """What shape rules take and give. Repeated layers have equal types, so rules run once."""

    dtype: DType
    known_shape: Shape | None
    """None if even the rank is not known, and for a sequence."""
    value: tuple[Scalar, ...] | None = None
    """The elements in row-major order, for a small tensor of which some are known."""
    members: tuple[tuple[TensorType, Dim], ...] | None = None
    """For a sequence: its tensors, as runs of a type and a count."""

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the cached hash, which differs in another process."""
        return TensorType, (self.dtype, self.known_shape, self.value, self.members)

    @cached_property
    def _hash(self) -> int:
        return hash((self.dtype, self.known_shape, self.value, self.members))

    @staticmethod
    def vector(values: Iterable[Scalar], dtype: DType = INT64) -> TensorType:
        elements = tuple(values)
        return TensorType(dtype, (len(elements),)).with_values(elements)

    @property
    def shape(self) -> Shape:
        if self.known_shape is None:
            raise Undetermined
        return self.known_shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        """The number of elements."""
        return product(self.shape)

    @cached_property
    def nbytes(self) -> Dim | None:
        """None if the rank or the width of an element is not known."""
        if self.members is not None:
            total: Dim = 0
            for member, count in self.members:
                if member.nbytes is None:
                    return None
                total = total + member.nbytes * count
            return total
        if self.known_shape is None or not self.dtype.bits:
            return None
        return self.dtype.nbytes(self.size)

    @cached_property
    def small_shape(self) -> tuple[int, ...] | None:
        """The shape, if it is concrete and small enough for values to be followed."""
        if self.known_shape is None or len(self.known_shape) > 32:
            return None
        sizes = tuple(d for d in self.known_shape if isinstance(d, int) and 0 <= d <= MAX_VALUES)
        limit = MAX_FLOAT_VALUES if self.dtype.kind == "float" else MAX_VALUES
        fits = len(sizes) == len(self.known_shape) and math.prod(d or 1 for d in sizes) <= limit
        return sizes if fits else None

    def like(self, shape: Iterable[Dim] | None = None, dtype: DType | None = None) -> TensorType:
        """This type without its values, and with another shape or dtype if given."""
        return TensorType(dtype or self.dtype, self.known_shape if shape is None else tuple(shape))

    def with_values(self, values: Iterable[Scalar] | Array | None) -> TensorType:
        """This type with these elements, which are dropped if it is too large to follow."""
        if values is None or self.small_shape is None or self.dtype.kind in ("other", "complex"):
            return self.like()
        elements = tuple(cast(Any, values).ravel().tolist() if hasattr(values, "ravel") else values)
        if all(element is None for element in elements):
            return self.like()
        elements = tuple(int(e) if isinstance(e, bool) else e for e in elements)
        return TensorType(self.dtype, self.known_shape, elements)

    def elements(self) -> tuple[Scalar, ...]:
        """The elements of a small tensor, with None for each that is not known."""
        if self.value is not None:
            return self.value
        if self.small_shape is None:
            raise Undetermined
        return (None,) * math.prod(self.small_shape)

    def array(self) -> Array:
        """`elements` as a numpy array of objects in this shape."""
        import numpy as np

        return np.array(self.elements(), dtype=object).reshape(self.small_shape or ())

    def ints(self) -> tuple[int, ...]:
        """The elements, which must all be concrete, as axes are."""
        elements = self.elements()
        if not all(isinstance(e, int | float) and math.isfinite(e) for e in elements):
            raise Undetermined
        return tuple(int(cast(int, element)) for element in elements)

    def sizes(self) -> tuple[Dim | None, ...]:
        """The elements as sizes, with None for each that is not known."""
        whole = (int(e) if isinstance(e, float) and e.is_integer() else e for e in self.elements())
        return tuple(element if isinstance(element, int | Expr) else None for element in whole)

    def __str__(self) -> str:
        if self.members is not None:
            return f"sequence({', '.join(f'{n} x {member}' for member, n in self.members)})"
        return f"{self.dtype}{shape_text(self.known_shape)}"


def shape_text(shape: Iterable[Dim | None] | None) -> str:
    if shape is None:
        return "[...]"
    return f"[{', '.join('?' if dim is None else str(dim) for dim in shape)}]"


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    """A named value, assigned once."""

    name: str
    type: TensorType
    role: Role = Role.INTERMEDIATE
    """Its role when it was created. `Graph.role` gives its role in a particular graph."""
    scope: str = ""
    """The module that it belongs to, such as `layers.3.attention`."""
    space: Space = Space.DEVICE

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    def __repr__(self) -> str:
        return f"{self.name}: {self.type}"
