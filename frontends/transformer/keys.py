"""Typed access to a config's keys, with errors that name the key."""

import math
from collections.abc import Mapping
from typing import Any

from liverange.support.errors import LimitError, UsageError
from liverange.support.units import parse_number

MAX_SIZE = 2**40
_REQUIRED: Any = object()


class Keys:
    """Remembers which keys were asked for, so that an override of any other can be refused."""

    def __init__(
        self, values: Mapping[str, Any], overrides: Mapping[str, Any], source: str
    ) -> None:
        self.values, self.overrides, self.source = {**values, **overrides}, overrides, source
        self.asked: set[str] = set()
        self.harmless: set[str] = set()
        self.defaulted: dict[str, int] = {}
        self.class_sizes: Mapping[str, int] = {}
        """For sizes that are otherwise required: a nested config may rely on its class's."""

    def raw(self, *names: str, default: Any = None) -> Any:
        """The value under any of these aliases. An override goes first, then a later name."""
        self.asked.update(names)
        found = (
            keys[n] for keys in (self.overrides, self.values) for n in names[::-1] if n in keys
        )
        return next(found, default)

    def size(self, *names: str, default: int = _REQUIRED, least: int = 1) -> int:
        found = self.optional_size(*names, least=least)
        if found is None and default is _REQUIRED and names[0] in self.class_sizes:
            found = self.defaulted[names[0]] = self.class_sizes[names[0]]
        if found is None and default is _REQUIRED:
            raise UsageError(
                f"{self.source} has no {names[0]!r}. Add it, or give it with --set {names[0]}=N."
            )
        return default if found is None else found

    def family_size(self, *names: str, default: int, least: int = 1) -> int:
        """A size for which the family documents a default. Using that is noted."""
        if self.raw(*names) is None:
            self.defaulted[names[0]] = default
        return self.size(*names, default=default, least=least)

    def optional_size(self, *names: str, absent: int | None = None, least: int = 1) -> int | None:
        """None where the config says null, and `absent` where it says nothing."""
        value = self.raw(*names, default=absent)
        if value is None or (isinstance(value, str) and value.strip().lower() in ("null", "none")):
            return None
        number = self._number(names[0], value)
        if not number.is_integer() or number < least:
            raise self.wrong(names[0], value, f"a whole number from {least}")
        if number > MAX_SIZE:
            raise LimitError(f"{names[0]!r} in {self.source} is past the limit of 2^40.")
        return int(number)

    def number(self, name: str, default: float) -> float:
        value = self.raw(name, default=default)
        return 0.0 if str(value).lower() in ("none", "null") else self._number(name, value)

    def fraction(self, name: str, default: float) -> float:
        if not 0 <= (value := self.number(name, default)) <= 1:
            raise self.wrong(name, self.raw(name), "a number from 0 to 1")
        return value

    def flag(self, name: str, default: bool) -> bool:
        value = self.raw(name)
        words = {"true": True, "1": True, "false": False, "0": False, "none": default}
        if str(value).strip().lower() not in words:
            raise self.wrong(name, value, "true or false")
        return words[str(value).strip().lower()]

    def items(self, name: str) -> list[Any] | None:
        value = self.raw(name)
        if value is not None and not isinstance(value, list | tuple):
            raise self.wrong(name, value, "a list")
        return None if value is None else list(value)

    def kinds(self, name: str, count: int, *known: str) -> list[str] | None:
        """One of the known words for each layer."""
        found = self.items(name)
        if found is not None and (len(found) < count or not {*map(str, found)} <= {*known}):
            raise self.wrong(name, found, f"{' or '.join(known)} for each of {count:,} layers")
        return None if found is None else list(map(str, found[:count]))

    def passes_over(self, *names: str) -> None:
        """Ignore keys that look like sizes but have no effect in this family."""
        self.harmless.update(names)

    def wrong(self, name: str, value: object, expected: str) -> UsageError:
        return UsageError(f"{name!r} in {self.source} is {value!r:.60}, but must be {expected}.")

    def _number(self, name: str, value: Any) -> float:
        try:
            if not isinstance(value, bool):
                return _typed_number(value) if isinstance(value, str) else float(value)
        except (TypeError, ValueError, OverflowError):
            pass
        raise self.wrong(name, value, "a number")


def _typed_number(text: str) -> float:
    if math.isnan(number := parse_number(text)):
        raise ValueError(text)
    return number
