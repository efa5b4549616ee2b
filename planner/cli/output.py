"""How every command delivers its result."""

import atexit
import functools
import gc
import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any, Protocol

import click

from liverange.cli.options import given
from liverange.support.files import expect_writable
from liverange.support.progress import listening
from liverange.support.protection import protecting

FAILED = 1
_VERDICTS = ("fits", "agrees", "within_tolerance")
_PATIENCE_SECONDS = 0.5

# Taking a large graph apart costs a tenth of the run, and the process is about to end. The list
# holds itself, and a frozen collector leaves it alone.
_kept: list[object] = []
_kept.append(_kept)
atexit.register(gc.freeze)


class Result(Protocol):
    """It also prints readably. One of the `_VERDICTS` that is false makes the status 1."""

    def to_dict(self) -> dict[str, Any]: ...

    def write_csv(self, path: str) -> None: ...

    def write_html(self, path: str) -> None: ...


def delivering(run: Callable[..., Result]) -> Callable[..., int]:
    """Turn a function from the options that were set to a result into a command's body."""

    @click.option("--json", "as_json", is_flag=True, help="Print one JSON object, nothing else.")
    @click.option("--csv", metavar="FILE", help="Write the main table, such as the tensors.")
    @click.option("--html", metavar="FILE", help="Write the report as one page that works offline.")
    @click.option("--strict", is_flag=True, help="Exit 1 also when the answer is not settled.")
    @functools.wraps(run)
    def command(as_json: bool, csv: str | None, html: str | None, **options: Any) -> int:
        is_strict = options.pop("strict")
        outputs = [path for path in (csv, html, options.get("save")) if path is not None]
        for path in outputs:
            expect_writable(path)
        # What a user's model prints is no part of the result.
        with protecting(outputs=outputs), _progress_line(), redirect_stdout(sys.stderr):
            result = run(**given(options))
            if csv:
                result.write_csv(csv)
            if html:
                result.write_html(html)
            shown = json.dumps(result.to_dict()) if as_json else str(result)
        _print(shown)
        _kept[1:] = [result]
        if any(getattr(result, verdict, None) is False for verdict in _VERDICTS):
            return FAILED
        if is_strict and (question := _open_question(result)):
            with suppress(OSError):
                click.echo(f"--strict: {question}", err=True)
            return FAILED
        return 0

    return command


def _open_question(result: Result) -> str | None:
    """Why a gate must not pass, although nothing is known to fail."""
    plan: Any = result if hasattr(result, "fits") else getattr(result, "plan", result)
    if hasattr(result, "within_tolerance"):
        if result.within_tolerance is None:
            return "it is not settled whether memory grew."
        if (plan := plan.after).budget_bytes is None:
            return None
    rows = list(getattr(plan, "sweep", None) or ())
    verdicts = [getattr(row, "fits", None) for row in rows or [plan]]
    if False in verdicts:
        return "a row of the sweep does not fit." if rows else "the plan does not fit."
    if None not in verdicts:
        return None
    if all(getattr(plan, name, None) is None for name in ("budget_bytes", "capacity_bytes")):
        return "there is nothing to fit in. Add --budget SIZE or --device NAME."
    return "it is not settled whether this fits."


def _print(shown: str) -> None:
    with suppress(BrokenPipeError):  # Under `| head`, the status still counts.
        click.echo(shown)


@contextmanager
def _progress_line() -> Iterator[None]:
    """On a terminal, work that takes a while says what it is doing on a line that goes away."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    from liverange.report.words import printable

    line, start = Text(overflow="ellipsis", no_wrap=True), time.monotonic()

    def show(message: str) -> None:
        line.plain = printable(message) or line.plain

    def current() -> Text:
        return line if time.monotonic() - start > _PATIENCE_SECONDS else Text()

    with (
        Live(get_renderable=current, console=Console(stderr=True), transient=True),
        listening(show),
    ):
        yield
