"""Checks on the calculator's arguments, and the one piece of arithmetic that all of it uses."""

from collections.abc import Collection
from numbers import Integral


def part(size: int, ranks: int) -> int:
    """The largest of `ranks` nearly equal parts."""
    return -(-size // ranks)


def expect_counts(least: int = 1, /, **counts: object) -> None:
    for name, count in counts.items():
        if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < least:
            raise ValueError(f"{name} must be a whole number from {least}, not {count!r}.")


def expect_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}.")
