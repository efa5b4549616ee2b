"""Options that commands share. Each gives the keyword of the same name in the Python API."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])
Decorator = Callable[[Command], Command]


def together(*options: Decorator[Any]) -> Decorator[Any]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that were set, so that each default stands once: in the API."""
    return {name: value for name, value in options.items() if value is not None and value != {}}


def _pairs(read: Callable[[str], object], example: str) -> Callable[..., dict[str, object]]:
    """A callback for a repeatable NAME=VALUE option."""

    def callback(
        _: click.Context, __: click.Parameter, words: tuple[str, ...]
    ) -> dict[str, object]:
        pairs: dict[str, object] = {}
        for word in words:
            name, _sign, value = word.rpartition("=")
            try:
                pair = read(value.strip()) if name else None
            except ValueError:
                pair = None
            if pair is None:
                raise click.BadParameter(f"{word!r} is not written like {example}")
            if pairs.setdefault(name.strip(), pair) != pair:
                raise click.BadParameter(f"{name!r} is given twice, with different values")
        return pairs

    return callback


def _shape(text: str) -> list[int]:
    sizes = [int(size) for size in re.split(r"[xX×,]", text.strip("[]()")) if text.strip("[]()")]
    if any(size < 0 for size in sizes):
        raise ValueError
    return sizes


dims = click.option(
    "--dim",
    "dims",
    multiple=True,
    metavar="NAME=N",
    callback=_pairs(lambda text: text or None, "batch=8 or total=past+seq"),
    help="Bind a dimension, to a number or to others (total=past+seq). Repeatable.",
)
inputs = click.option(
    "--input",
    "inputs",
    multiple=True,
    metavar="NAME=2x3x224x224",
    callback=_pairs(_shape, "image=2x3x224x224"),
    help="Give an input's whole shape, for unnamed or frozen dimensions. Repeatable.",
)
settings = click.option(
    "--set",
    "set",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_pairs(lambda text: text or None, "num_hidden_layers=4"),
    help="Override a key of a transformer's config. Repeatable.",
)
target = together(
    click.option(
        "--target", metavar="NAME", help="Runtime assumptions: plain, static, onnxruntime, pytorch."
    ),
    click.option("--align", type=int, metavar="BYTES", help="Round every buffer up to this."),
)
order = click.option(
    "--order",
    metavar="NAME",
    help="file, dfs, bfs, greedy, onnxruntime or best. Default: what the target runs.",
)
time_limit = click.option(
    "--time-limit",
    type=float,
    metavar="SECONDS",
    help="For searches, 10 by default. Ctrl-C also ends one with the best so far.",
)
budget = together(
    click.option("--budget", metavar="SIZE", help="Memory to fit in: bytes, or 24GB, or 22GiB."),
    click.option("--device", metavar="NAME", help="A device to fit in, such as h100-80gb."),
)
searches = together(
    click.option("--max", metavar="NAME", help="Find the largest value of a dimension that fits."),
    click.option(
        "--sweep",
        multiple=True,
        metavar="NAME=1,2,4",
        callback=_pairs(lambda text: [int(value) for value in text.split(",")], "batch=1,2,4"),
        help="One row for each value. Repeatable.",
    ),
)
