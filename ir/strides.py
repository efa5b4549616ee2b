"""Strides, as far as they decide whether a reshape is a view or a copy.

A stride is how many elements apart two neighbours along an axis lie. Transposing `[2, 3]`, whose
strides are `(3, 1)`, gives `[3, 2]` with `(1, 3)`. That cannot be flattened in place, since no one
stride visits its elements in order. Transposed back, it can.
"""

from liverange.ir.symbolic.dims import Dim, Shape

Strides = tuple[Dim | None, ...]
"""None stands for a stride that is not known. Such an axis merges with no other."""


def contiguous(shape: Shape) -> Strides:
    strides: list[Dim] = [1]
    for size in reversed(shape[1:]):
        strides.append(strides[-1] * size)
    return tuple(reversed(strides)) if shape else ()


def is_contiguous(shape: Shape, strides: Strides) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, contiguous(shape)))


def reshaped(shape: Shape, strides: Strides, new_shape: Shape) -> Strides | None:
    """The strides of the same storage under a new shape, or None if that takes a copy.

    As in PyTorch, neighbouring axes that one stride can walk form a run, and the new axes must
    divide each run among themselves. Sizes that are equal only at some dimensions count as unequal.
    """
    runs, result = _runs(shape, strides), list[Dim | None]()
    covered: Dim = 1
    for size in reversed(new_shape):
        if size == 1:
            result.append(0)
            continue
        if not runs:
            return None
        count, stride = runs[-1]
        result.append(None if stride is None else stride * covered)
        covered = covered * size
        if covered == count:
            runs.pop()
            covered = 1
    return None if runs else tuple(reversed(result))


def _runs(shape: Shape, strides: Strides) -> list[tuple[Dim, Dim | None]]:
    """The count of elements and the innermost stride of each run, the outermost first."""
    runs: list[tuple[Dim, Dim | None]] = []
    for size, stride in zip(shape, strides):
        if runs and size != 1 and stride is not None and runs[-1][1] == stride * size:
            runs[-1] = (runs[-1][0] * size, stride)
        elif size != 1:
            runs.append((size, stride))
    return runs
