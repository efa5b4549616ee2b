"""An ordering problem in plain integers."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Task:
    """One step. Buffers and tasks are named by their index."""

    reads: tuple[int, ...] = ()
    """Distinct buffers that must be alive while it runs."""
    writes: tuple[int, ...] = ()
    """Buffers that it allocates, while those it reads are still alive."""
    after: tuple[int, ...] = ()
    """Every task that must run directly before it, the writers of what it reads included."""
    scratch: int = 0
    """Bytes held only while it runs."""
    reuses: tuple[int, ...] = ()
    """Read buffers of the size of `writes[0]`, which takes the place of one that dies here."""


@dataclass(frozen=True, slots=True)
class Problem:
    """Tasks in a valid order, which is the one to beat, and the sizes of their buffers.

    A buffer lives from its writer, or from the first step if it has none, to its last consumer.
    One that nobody reads lives for that one step, and one in `kept` lives to the end.
    """

    sizes: tuple[int, ...]
    tasks: tuple[Task, ...]
    kept: frozenset[int] = frozenset()
