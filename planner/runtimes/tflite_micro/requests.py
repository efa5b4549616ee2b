"""What a kernel asks of the arena before the first invocation."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from liverange.frontends.tflite.model import Operator, TensorDef
from liverange.runtimes.tflite_micro.builds import Build

INT = 4
"""The bytes of an `int`, an `int32_t` or a `float`."""
MALFORMED = (LookupError, ValueError, TypeError, ArithmeticError, struct.error)
"""What a rule raises for an operator that lacks an input, an axis or an option."""


@dataclass(frozen=True)
class Requests:
    """Sizes in bytes, one for each call that the kernel makes."""

    persistent: Sequence[int] = ()
    """Buffers in the tail, from its `Prepare`."""
    scratch: Sequence[int] = ()
    """Buffers in the head, which live only while it runs."""
    initial: Sequence[int] = ()
    """Buffers in the tail, from its `Init`, besides its own record."""
    opened: Sequence[TensorDef] | None = None
    """The tensors for which `Prepare` builds a temporary record, each as often as it does.
    By default, every input and output once."""


Rule = Callable[[Operator, Build], Requests]


def operand(operator: Operator, position: int) -> TensorDef:
    """An input that the kernel cannot do without."""
    found = operator.inputs[position]
    if found is None:
        raise IndexError(position)
    return found


def operands(operator: Operator) -> list[TensorDef]:
    return [*operator.reads, *operator.outputs]


def int_array(count: int) -> int:
    """The bytes of a `TfLiteIntArray`, which starts with its length."""
    return INT * (count + 1)


def is_quantized(tensor: TensorDef) -> bool:
    return tensor.dtype.name in ("int8", "int16")


def multipliers(channels: int) -> list[int]:
    """A multiplier and a shift for each output channel."""
    return [INT * channels, INT * channels]
