"""The command that asks a plan's question again, for a page to offer at other dimensions."""

import os
import shlex
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from liverange.report.words import printable
from liverange.support.option_kinds import Pairs
from liverange.support.options import Call, flag

_NOT_REPEATED = ("max", "sweep")


def command_line(command: str, call: Call | None, name: str, sliders: Collection[str]) -> str:
    """It lacks the sliders' dimensions. An object that was given in Python gets a placeholder."""
    given = dict(call.given) if call else {}
    model = given.get("model")
    path = os.fspath(model) if isinstance(model, str | os.PathLike) else name or "MODEL"
    words = ["liverange", command, f"./{path}" if path.startswith("-") else path]
    given["dims"] = {n: v for n, v in (given.get("dims") or {}).items() if n not in sliders}
    for key, option in call.options.declared().items() if call else ():
        value = given.get(key)
        is_slider = key in sliders and key in ("batch", "seq")
        if value is None or value is False or is_slider or key in _NOT_REPEATED:
            continue
        if isinstance(option.kind, Pairs):
            words += _pairs(option.kind.flag, value)
        else:
            words += [flag(key)] if value is True else [flag(key), _text(value, ",", key)]
    return printable(shlex.join(words))


def _pairs(name: str, pairs: Any) -> Iterator[str]:
    for key, value in pairs.items() if isinstance(pairs, Mapping) else ():
        yield from (name, f"{key}={_text(value, 'x', 'value')}")


def _text(value: object, separator: str, name: str) -> str:
    if isinstance(value, list | tuple):
        return separator.join(map(str, value)) or "none"
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, str | int | float | os.PathLike) else name.upper()
