"""Where a key stands in a phase file, for errors. `tomllib` keeps no positions."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from liverange.support.errors import LiverangeError

Keys = tuple[str | int, ...]

_WORD = r"""(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')"""
_DOTTED = rf"{_WORD}(?:\s*+\.\s*+{_WORD})*+"
_HEADER = re.compile(rf"\s*+(\[\[?)\s*+({_DOTTED})\s*+\]\]?\s*+(?:#|$)")
_ASSIGNMENT = re.compile(rf"\s*+({_DOTTED})\s*+=")


class Places:
    def __init__(self, source: str, text: str = "") -> None:
        self.source = source
        self._lines: dict[Keys, int] = {}
        table: Keys = ()
        repeats: Counter[Keys] = Counter()
        for number, line in enumerate(text.split("\n"), 1):
            if header := _HEADER.match(line):
                table = _split(header[2])
                if header[1] == "[[":
                    repeats[table] += 1
                    table = (*table, repeats[table] - 1)
                self._note(table, number)
            elif assignment := _ASSIGNMENT.match(line):
                self._note((*table, *_split(assignment[1])), number)

    @contextmanager
    def at(self, *keys: str | int) -> Iterator[None]:
        """Errors raised inside say that they are about this key."""
        try:
            yield
        except LiverangeError as error:
            raise self.placed(error, *keys) from None

    def placed(self, error: LiverangeError, *keys: str | int) -> LiverangeError:
        known = (self._lines.get(keys[:length]) for length in range(len(keys), 0, -1))
        line = next(filter(None, known), None)
        path = "".join(f"[{key + 1}]" if isinstance(key, int) else f".{key:.60}" for key in keys)
        where = self.source + (f", line {line}" if line else "") + (f", {path[1:]}" if path else "")
        return type(error)(f"{where}: {error}")

    def _note(self, keys: Keys, number: int) -> None:
        for length in range(1, min(len(keys), 4) + 1):
            self._lines.setdefault(keys[:length], number)


def _split(dotted: str) -> Keys:
    return tuple(word.strip("\"'") for word in re.findall(_WORD, dotted))
