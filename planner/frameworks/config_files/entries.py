"""The keys of another tool's settings file, and which of them have been followed."""

import os
import reprlib
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

from liverange.support.errors import FileError, LimitError, UsageError
from liverange.support.files import PathLike, read_text
from liverange.support.option_kinds import Count, Switch

Settings = PathLike | Mapping[str, Any]
_MOST_BYTES, _MOST_KEYS, _DEEPEST = 2**20, 10_000, 4
_OFF: tuple[object, ...] = (None, False, "", "none", "no", "false", "null", [], {})
_SHORT = reprlib.Repr()
_SHORT.maxlevel = 2


class Entries:
    """Nested keys are joined with dots. One that is read counts as followed."""

    def __init__(self, name: str, values: Mapping[Any, Any]) -> None:
        self.name, self.values = name, dict(islice(_flat(values), _MOST_KEYS + 1))
        self.followed = set[str]()
        if len(self.values) > _MOST_KEYS:
            raise LimitError(f"{name} has more than {_MOST_KEYS:,} keys, the limit for settings.")

    def peek(self, key: str) -> Any:
        """Text is in lower case, since the tools take most of it in any."""
        value = self.values.get(key)
        return value.strip().lower() if isinstance(value, str) else value

    def get(self, key: str) -> Any:
        """None for "auto", which the script fills in."""
        self.followed.add(key)
        return None if self.peek(key) == "auto" else self.peek(key)

    def count(self, key: str, least: int = 1, most: int = 10**9) -> int | None:
        value = self.get(key)
        return None if value is None else Count(least, most).read(self._place(key), self._one(key))

    def switch(self, key: str) -> bool | None:
        return None if self.get(key) is None else Switch().read(self._place(key), self._one(key))

    def choice(self, key: str, meanings: Mapping[str, Any]) -> Any:
        """What its value means. Any other value is not followed."""
        word = str(self._one(key)).lower()
        if word in meanings:
            self.followed.add(key)
        return meanings.get(word)

    def has(self, section: str) -> bool:
        return any(key.startswith(f"{section}.") for key in self.values)

    def notes(self, harmless: str, usual: Mapping[str, Any]) -> Iterator[str]:
        """Name all that is left, but for what leaves memory alone or is as the plan takes it."""
        patterns = harmless.split()
        left = [
            f"{key:.80}={_shown(value)}"
            for key, value in self.values.items()
            if key not in self.followed
            and not any(fnmatchcase(key, pattern) for pattern in patterns)
            and (self.peek(key) != usual[key] if key in usual else self.peek(key) not in _OFF)
            and not self._is_disabled(key)
        ]
        if left:
            listed = ", ".join(left)
            yield f"in {self.name}, these can affect memory and are not followed: {listed}."

    def _is_disabled(self, key: str) -> bool:
        section = key.rpartition(".")[0]
        switches = (f"{section}.enabled", f"{section}.device", f"{key.partition('.')[0]}.enabled")
        return any(name in self.values and self.peek(name) in _OFF for name in switches)

    def _place(self, key: str) -> str:
        return f"in {self.name}, {key}"

    def _one(self, key: str) -> Any:
        value = self.peek(key)
        if isinstance(value, float) and value.is_integer():  # As 1e3 is.
            return int(value)
        return value if isinstance(value, str | int | float | None) else _shown(value)


def read_entries(source: Settings, kind: str, parse: Callable[[str], Any]) -> Entries:
    """`parse` raises a ValueError that says where the text is wrong."""
    if isinstance(source, Mapping):
        return Entries(f"the {kind} config", source)
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"a {type(source).__name__} is no {kind} config. Give a path or a dict.")
    try:
        values = parse(read_text(source, _MOST_BYTES))
    except (ValueError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise FileError(f"{source} cannot be read as {kind} reads it: {cause:.200}.") from None
    if not isinstance(values, Mapping) or not values:
        raise FileError(f"{source} holds no settings. Give {kind}'s config.")
    return Entries(os.fspath(source), values)


def _flat(values: Mapping[Any, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if value and isinstance(value, Mapping) and len(path) < _DEEPEST:
            yield from _flat(value, (*path, str(key)))
        else:
            yield ".".join((*path, str(key))), value


def _shown(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return f"{value:.0f}"
    if isinstance(value, bool) or value is None:
        return {True: "true", False: "false", None: "null"}[value]
    return f"{value:.40}" if isinstance(value, str) else _SHORT.repr(value)
