"""The `liverange` command: finds the subcommand, and turns errors into exit statuses."""

import codecs
import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

import click

from liverange.support.errors import LiverangeError, unknown_name

# Each is the `command` of the module of its name, which is imported only when it is needed.
COMMANDS = (
    *("analyze", "compare", "shrink", "pack", "train", "serve", "fit"),
    *("phases", "check", "diff", "dry-run", "ui"),
)

BAD_INPUT = 2
INTERRUPTED = 130

_LOOKALIKES = dict(zip("▁▂▃▄▅▆▇█│…→×", "__..::##|~>x"))


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if (cmd_name := cmd_name.lower()) not in COMMANDS:
            raise unknown_name("command", cmd_name, COMMANDS)
        command: click.Command = import_module(
            f"liverange.cli.{cmd_name.replace('-', '_')}"
        ).command
        return command


@click.group(
    cls=_Commands,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "token_normalize_func": lambda word: word.lower().replace("_", "-"),
    },
)
@click.version_option(package_name="liverange")
def _liverange() -> None:
    """How much memory a model needs, from the lifetimes of its tensors.

    Exit status: 0 done; 1 does not fit, grew, or a cross-check failed; 2 bad input.
    """


def _plainer(error: UnicodeError) -> tuple[str, int]:
    """Stand-ins for what the output's encoding lacks, as in a pipe on Windows."""
    if not isinstance(error, UnicodeEncodeError):
        raise error
    missing = error.object[error.start : error.end]
    return "".join(_LOOKALIKES.get(sign, "?") for sign in missing), error.end


def main(args: Sequence[str] | None = None) -> int:
    codecs.register_error("liverange", _plainer)
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is None:  # The shell has closed it.
            setattr(sys, name, io.StringIO())
        elif isinstance(stream, io.TextIOWrapper):  # Not every terminal can show every name.
            stream.reconfigure(errors="liverange")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Starting its threads is all that it does.
    try:
        return int(_liverange.main(args, "liverange", standalone_mode=False) or 0)
    except click.ClickException as error:
        with suppress(OSError):
            error.show()
    except LiverangeError as error:
        _complain(str(error))
    except click.Abort:
        return INTERRUPTED
    except OSError as error:  # Such as a full disk under `--help > file`.
        _complain(f"{error.filename or 'cannot write the result'}: {error.strerror or error}.")
    finally:
        _flush_or_drop()
    return BAD_INPUT


def _complain(message: str) -> None:
    from liverange.report.words import printable

    with suppress(OSError):
        click.echo("Error: " + "\n".join(map(printable, message.split("\n"))), err=True)


def _flush_or_drop() -> None:
    """Python would complain of the same full disk or closed pipe again, and change the status."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
