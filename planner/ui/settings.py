"""A form's texts, as the keywords of a function and as the flags of its command.

    {"mode": "train", "model": "gpt2", "tp": "2", "set.n_layer": "4"}

is `train("gpt2", tp=2, set={"n_layer": "4"})`, and `liverange train gpt2 --set n_layer=4 --tp 2`.
A field such as `set.n_layer` or `dims.batch` is one pair of the option before its dot.
"""

import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from liverange.support.errors import LiverangeError, UsageError, unknown_name
from liverange.support.option_kinds import Pairs, Switch
from liverange.support.options import flag
from liverange.support.units import lacks_unit, parse_size
from liverange.ui.form import Mode, modes

_SUBJECT = ("mode", "model", "config", "file")
_LONGEST_VALUE = 2000
_LEAST_BARE_BYTES = 4096


class Mistakes(Exception):
    """Messages by the name of their field. The empty name stands for the one changed last."""

    def __init__(self, by_field: Mapping[str, str]) -> None:
        self.by_field = by_field


@contextmanager
def mistakes_at(field: str) -> Iterator[None]:
    try:
        yield
    except LiverangeError as error:
        raise Mistakes({field: str(error)}) from None


@dataclass(frozen=True)
class Settings:
    texts: Mapping[str, str]

    @classmethod
    def read(cls, given: Mapping[str, str]) -> "Settings":
        texts = {name: text.strip() for name, text in given.items() if text.strip()}
        if texts.get("mode") not in modes():
            raise Mistakes({"": str(unknown_name("mode", texts.get("mode", ""), modes()))})
        return cls(texts)

    @property
    def command(self) -> str:
        return self.texts["mode"]

    @property
    def mode(self) -> Mode:
        return modes()[self.command]

    def filled(self, defaults: Mapping[str, object]) -> "Settings":
        return Settings({name: str(value) for name, value in defaults.items()} | dict(self.texts))

    def without(self, *names: str) -> "Settings":
        return Settings({name: text for name, text in self.texts.items() if name not in names})

    def keywords(self) -> dict[str, Any]:
        """Raises `Mistakes` with every field that is wrong by itself."""
        found: dict[str, Any] = {}
        wrong, options = {}, self.mode.options
        for field, text in self.texts.items():
            if field in _SUBJECT:
                continue
            name = field.partition(".")[0]
            try:
                if name not in options or (name != field and not self._takes_pairs(name)):
                    raise unknown_name("option", field, options)
                if len(text) > _LONGEST_VALUE:
                    raise UsageError(f"a value may have up to {_LONGEST_VALUE:,} characters.")
                self._take(found, name, field, text)
            except LiverangeError as error:
                wrong[field] = str(error)
        if wrong:
            raise Mistakes(wrong)
        return found

    def _takes_pairs(self, name: str) -> bool:
        return isinstance(self.mode.options[name].kind, Pairs)

    def _take(self, found: dict[str, Any], name: str, field: str, text: str) -> None:
        kind = self.mode.options[name].kind
        if not isinstance(kind, Pairs):
            if kind.metavar == "SIZE":
                _expect_size(text)
            value = kind.read(flag(name), text)
            found[name] = value if isinstance(kind, Switch) or not kind.implied(text) else text
            return
        for word in _pairs(field, text):
            key, _, typed = word.rpartition("=")
            value = kind.parse(typed.strip()) if key else None
            if value is None:
                raise UsageError(f"{word!r} is not written like {kind.example}.")
            if found.setdefault(name, {}).setdefault(key.strip(), value) != value:
                raise UsageError(f"{key!r} is given twice, with different values.")

    def command_line(self, model: str, command: str = "") -> str:
        model = f"./{model}" if model.startswith("-") else model
        return shlex.join(["liverange", command or self.command, model, *self._flags()])

    def _flags(self) -> Iterator[str]:
        options = self.mode.options
        for field, text in self.texts.items():
            if (option := options.get(field.partition(".")[0])) is None:
                continue
            if isinstance(option.kind, Pairs):
                yield from (w for pair in _pairs(field, text) for w in (option.kind.flag, pair))
            elif not isinstance(option.kind, Switch):
                yield from (flag(field), text)
            elif option.kind.read(flag(field), text):
                yield flag(field)

    def blamed(self, error: LiverangeError) -> Mistakes:
        """For an error of planning: the field of its option, or the first that it names."""
        if error.option in self.texts and error.option not in ("set", "dims", *_SUBJECT):
            return Mistakes({str(error.option): str(error)})
        message, places = str(error), {}
        for field in self.texts.keys() - set(_SUBJECT):
            key = field.partition(".")[2]
            word = re.escape(key or (field if field in ("batch", "seq") else flag(field)))
            if found := re.search(rf"(?<!\w){word}(?![\w-])", message):
                places[field] = found.start()
        otherwise = "config" if "config" in self.texts and error.option in ("model", "set") else ""
        return Mistakes({min(places, key=places.__getitem__, default=otherwise): message})


def _expect_size(text: str) -> None:
    """Whoever types 24 means a card or a microcontroller, and never 24 bytes."""
    if lacks_unit(text) and parse_size(f"{text}GiB") and parse_size(text) < _LEAST_BARE_BYTES:
        raise UsageError(f"add a unit, as in {text}GiB, {text}MiB or {text}KiB.")


def _pairs(field: str, text: str) -> list[str]:
    """An option's own field has any number of pairs, with spaces between them."""
    _, dot, key = field.partition(".")
    return [f"{key}={text}"] if dot else re.split(r",?\s+(?=[^\s=]+=)", text)
