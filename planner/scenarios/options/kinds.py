"""The kinds of value that an option takes. Each reads Python's values and typed text alike."""

import math
import numbers
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from liverange.ir.errors import UsageError, unknown_name
from liverange.ir.units import parse_count

_SPELLINGS = {
    **{"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "half": "fp16"},
    **dict.fromkeys(("float8", "fp8e4m3", "fp8e5m2", "float8e4m3fn"), "fp8"),
    **dict.fromkeys(("flashattention", "flashattention2", "flashattention3"), "flash"),
    **dict.fromkeys(("flashattn", "flash2", "fa2", "fa3"), "flash"),
}
"""Without case, dashes and underscores."""


@dataclass(frozen=True)
class Kind:
    """Text that whoever uses the option checks, such as a target's name."""

    metavar: str = field(default="NAME", kw_only=True)

    def read(self, flag: str, value: Any) -> Any:
        """The value in its one spelling. Raises a `UsageError` that names the flag."""
        return value


@dataclass(frozen=True)
class Choice(Kind):
    choices: tuple[str, ...]
    spellings: Mapping[str, str] = field(default_factory=dict)

    def read(self, flag: str, value: Any) -> str:
        word = _bare(str(value)).removeprefix("torch.")
        word = {**_SPELLINGS, **self.spellings}.get(word, word)
        for choice in self.choices if isinstance(value, str | float) else ():
            if _bare(choice) == _bare(word):
                return choice
        raise unknown_name(flag, str(value), self.choices)


def _bare(word: str) -> str:
    return re.sub(r"[\s_-]+", "", word.lower())


@dataclass(frozen=True)
class Count(Kind):
    least: int = 1
    most: int = 10**9
    metavar: str = field(default="N", kw_only=True)

    def read(self, flag: str, value: Any) -> int:
        count = parse_count(value) if isinstance(value, str) else value
        is_whole = isinstance(count, numbers.Integral) and not isinstance(count, bool)
        if not is_whole or not self.least <= int(count or 0) <= self.most:
            raise UsageError(
                f"{flag} must be a whole number from {self.least} to {self.most:,}, not {value!r}."
            )
        return int(count or 0)  # numpy's integers overflow.


@dataclass(frozen=True)
class Number(Kind):
    meaning: str
    """What it must be, as in "a fraction above 0"."""
    allows: Callable[[float], bool]
    metavar: str = field(default="X", kw_only=True)

    def read(self, flag: str, value: Any) -> float:
        number = math.nan
        if isinstance(value, numbers.Real) and not isinstance(value, bool):
            number = float(value)
        elif isinstance(value, str):
            number = _typed_number(value.strip())
        if not self.allows(number):
            raise UsageError(f"{flag} must be {self.meaning}, not {value!r}.")
        return number


def _typed_number(text: str) -> float:
    try:
        return float(f"{text[:-1].strip()}e-2" if text.endswith("%") else text)
    except ValueError:
        return math.nan


@dataclass(frozen=True)
class Switch(Kind):
    def read(self, flag: str, value: Any) -> bool:
        if not isinstance(value, bool):
            raise UsageError(f"{flag} must be true or false, not {value!r}.")
        return value


@dataclass(frozen=True)
class Names(Kind):
    """Some of `choices`, as a list or with commas. A group stands for several, or for none."""

    choices: tuple[str, ...]
    groups: Mapping[str, tuple[str, ...]]
    suffixes: tuple[str, ...] = ()
    metavar: str = field(default="LIST", kw_only=True)

    def read(self, flag: str, value: Any) -> tuple[str, ...]:
        words = re.split(r"[,\s]+", value.strip()) if isinstance(value, str) else value
        if not isinstance(words, Iterable):
            example = ",".join(self.choices[:4])
            raise UsageError(f"{flag} must be a list such as {example}, not {value!r}.")
        found = set[str]()
        for name in (str(word).lower() for word in words):
            name = next((name.removesuffix(s) for s in self.suffixes if name.endswith(s)), name)
            if name not in (*self.choices, *self.groups):
                raise unknown_name(f"name in {flag}:", name, (*self.choices, *self.groups))
            found.update(self.groups.get(name, [name]))
        return tuple(name for name in self.choices if name in found)


@dataclass(frozen=True)
class Pairs(Kind):
    """A dict in Python, and a repeatable NAME=VALUE on the command line."""

    flag: str
    example: str
    parse: Callable[[str], object] = lambda text: text or None
    """From what is typed after the sign. None refuses it."""
