"""The kinds of value that an option takes. Each reads Python's values and typed text alike."""

import math
import numbers
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from liverange.support.errors import UsageError, unknown_name
from liverange.support.spellings import bare, spelt
from liverange.support.units import parse_count, parse_number

_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Kind:
    """Text that whoever uses the option checks, such as a target's name."""

    metavar: str = field(default="NAME", kw_only=True)
    repeats = False
    """Whether its flag may be given several times, which makes a list."""

    def read(self, flag: str, value: Any) -> Any:
        """The value in its one spelling. Raises a `UsageError` that names the flag."""
        return value

    def implied(self, value: Any) -> Mapping[str, Any]:
        """What this spelling says of other options."""
        return {}


@dataclass(frozen=True)
class Choice(Kind):
    choices: tuple[str, ...]
    spellings: Mapping[str, str] = field(default_factory=dict)
    """Beside those that every option has."""
    implies: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def read(self, flag: str, value: Any) -> str:
        is_word = isinstance(value, str | float | int)
        if is_word and (choice := spelt(str(value), self.choices, self.spellings)):
            return choice
        raise unknown_name(flag, str(value), self.choices)

    def implied(self, value: Any) -> Mapping[str, Any]:
        return self.implies.get(bare(str(value)), {})


@dataclass(frozen=True)
class Count(Kind):
    least: int = 1
    most: int = 10**9
    metavar: str = field(default="N", kw_only=True)
    prefix: str = field(default="", kw_only=True)
    """A pattern for words that may stand before it, as in `stage3`."""

    def read(self, flag: str, value: Any) -> int:
        count = value
        if isinstance(value, str):
            count = parse_count(re.sub(f"(?i)^(?:{self.prefix})", "", value.strip()))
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
            number = self.parse(value)
        if not self.allows(number):
            hint = f" For a percentage, write {number:g}%." if self.allows(number / 100) else ""
            raise UsageError(f"{flag} must be {self.meaning}, not {value!r}.{hint}")
        return number

    def parse(self, text: str) -> float:
        return parse_number(text)


@dataclass(frozen=True)
class Seconds(Number):
    def parse(self, text: str) -> float:
        found = re.fullmatch(rf"([\d.]+)\s*({'|'.join(_SECONDS)})", text.strip().lower())
        return parse_number(found[1]) * _SECONDS[found[2]] if found else parse_number(text)


@dataclass(frozen=True)
class Switch(Kind):
    def read(self, flag: str, value: Any) -> bool:
        truth = _TRUTHS.get(value.strip().lower()) if isinstance(value, str) else value
        if not isinstance(truth, bool):
            raise UsageError(f"{flag} must be true or false, not {value!r}.")
        return truth


@dataclass(frozen=True)
class Names(Kind):
    """Some of `choices`, as a list or with commas. A group stands for several, or for none."""

    choices: tuple[str, ...]
    groups: Mapping[str, tuple[str, ...]]
    suffixes: tuple[str, ...] = ()
    metavar: str = field(default="LIST", kw_only=True)

    def read(self, flag: str, value: Any) -> tuple[str, ...]:
        words = value
        if isinstance(value, str):  # Also as a list is written in Python.
            words = re.findall(r"""[^,\s\[\]"']+""", value) or [value]
        if not isinstance(words, Iterable):
            example = ",".join(self.choices[:4])
            raise UsageError(f"{flag} must be a list such as {example}, not {value!r}.")
        found = set[str]()
        for name in (str(word).lower() for word in words):
            name = next((name.removesuffix(s) for s in self.suffixes if name.endswith(s)), name)
            if (known := spelt(name, (*self.choices, *self.groups))) is None:
                raise unknown_name(f"name in {flag}:", name, (*self.choices, *self.groups))
            found.update(self.groups.get(known, [known]))
        return tuple(name for name in self.choices if name in found)


@dataclass(frozen=True)
class Patterns(Kind):
    """Names of a model's own modules, as a list or with commas."""

    metavar: str = field(default="LIST", kw_only=True)

    def read(self, flag: str, value: Any) -> tuple[str, ...]:
        words = re.split(r"[,\s]+", value) if isinstance(value, str) else value
        words = list(words) if isinstance(words, Iterable) else [words]
        if not any(words) or not all(isinstance(word, str) for word in words):
            raise UsageError(f"{flag} must be a list such as encoder,layers.*.mlp, not {value!r}.")
        return tuple(filter(None, words))


@dataclass(frozen=True)
class Pairs(Kind):
    """A dict in Python, and a repeatable NAME=VALUE on the command line."""

    flag: str
    example: str
    parse: Callable[[str], object] = lambda text: text or None
    """From what is typed after the sign. None refuses it."""
    doubt: Callable[[str], str] = lambda text: ""
    """A remark on text that could have been meant otherwise."""
