"""How every command delivers its result."""

import atexit
import functools
import gc
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import click

from liverange.cli.options import given
from liverange.ir.errors import FileError, UsageError
from liverange.ir.progress import listening

DOES_NOT_FIT = 1
_PATIENCE_SECONDS = 0.5

# Taking a large graph apart costs a tenth of the run, and the process is about to end. The list
# holds itself, and a frozen collector leaves it alone.
_kept: list[object] = []
_kept.append(_kept)
atexit.register(gc.freeze)


class Result(Protocol):
    """It also prints readably. A false `fits` or `agrees`, if it has one, makes the status 1."""

    def to_dict(self) -> dict[str, Any]: ...

    def write_csv(self, path: str) -> None: ...

    def write_html(self, path: str) -> None: ...


def delivering(run: Callable[..., Result]) -> Callable[..., int]:
    """Turn a function from the options that were set to a result into a command's body."""

    @click.option("--json", "as_json", is_flag=True, help="Print one JSON object, nothing else.")
    @click.option("--csv", metavar="FILE", help="Write the main table, such as the tensors.")
    @click.option("--html", metavar="FILE", help="Write the report as one page that works offline.")
    @functools.wraps(run)
    def command(as_json: bool, csv: str | None, html: str | None, **options: Any) -> int:
        for path in (csv, html, options.get("save")):
            if path is not None:
                _expect_writable(path)
        _protect_inputs([csv, html], options)
        _expect_distinct([csv, html, options.get("save")])
        with _progress_line():
            result = run(**given(options))
            if csv:
                result.write_csv(csv)
            if html:
                result.write_html(html)
            shown = json.dumps(result.to_dict()) if as_json else str(result)
        _print(shown)
        _kept[1:] = [result]
        failed = any(getattr(result, verdict, None) is False for verdict in ("fits", "agrees"))
        return DOES_NOT_FIT if failed else 0

    return command


def _print(shown: str) -> None:
    try:
        click.echo(shown)
    except OSError as error:
        # Python would complain again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # Under `| head`, the status still counts.
            raise FileError(f"cannot write the result: {error.strerror}.") from None


def _expect_writable(path: str) -> None:
    """Before the work, so that a mistake costs no search and leaves no other output behind."""
    if path in ("", "-"):
        raise UsageError(f"{path!r} is no name for an output file. Give a path.")
    folder = os.path.dirname(os.path.realpath(path))
    if os.path.isdir(path):
        raise FileError(f"cannot write {path}: it is a folder. Name a file in it.")
    if os.path.exists(path) and not os.path.isfile(path):
        return  # A pipe or a device is written as it is.
    if not os.path.isdir(folder):
        raise FileError(f"cannot write {path}: its folder does not exist. Create it first.")
    if not os.access(folder, os.W_OK):
        raise FileError(f"cannot write {path}: its folder is read-only. Choose another path.")


def _protect_inputs(outputs: list[str | None], options: dict[str, Any]) -> None:
    sources = [options.get(name) for name in ("model", "config", "file", "log")]
    for output in (path for path in outputs if path and os.path.exists(path)):
        if any(s and os.path.exists(s) and os.path.samefile(s, output) for s in sources):
            raise UsageError(f"{output} is an input, and would be lost. Write to another file.")


def _expect_distinct(outputs: list[str | None]) -> None:
    paths = [os.path.realpath(path) for path in outputs if path]
    for path in (path for path in paths if paths.count(path) > 1):
        raise UsageError(f"two outputs would be written to {path}. Give each its own file.")


@contextmanager
def _progress_line() -> Iterator[None]:
    """On a terminal, work that takes a while says what it is doing on a line that goes away."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    from liverange.report.text import printable

    line, start = Text(overflow="ellipsis", no_wrap=True), time.monotonic()

    def show(message: str) -> None:
        line.plain = printable(message)

    def current() -> Text:
        return line if time.monotonic() - start > _PATIENCE_SECONDS else Text()

    with (
        Live(get_renderable=current, console=Console(stderr=True), transient=True),
        listening(show),
    ):
        yield
