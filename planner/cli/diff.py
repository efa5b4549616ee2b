"""`liverange diff`"""

from typing import Any

import click

import liverange
from liverange.cli import options
from liverange.cli.output import Result, delivering
from liverange.commands.diff.questions import NOT_TAKEN, OPTIONS

_OWN = {name: kind for name, kind in OPTIONS["analyze"].declared().items() if name not in NOT_TAKEN}
_SETUP = options.either(OPTIONS["train"].declared(), OPTIONS["serve"].declared())


@click.command("diff", cls=options.GroupedCommand)
@click.argument("before")
@click.argument("after")
@click.option(
    "--tolerance", metavar="5%", help="How much memory may grow: a share, or a size. Default: 0%."
)
@click.option("--train", is_flag=True, help="Compare training steps, with the options of train.")
@click.option("--serve", is_flag=True, help="Compare serving, with the options of serve.")
@options.flags(_OWN)
@options.flags({n: o for n, o in _SETUP.items() if n not in (*_OWN, *NOT_TAKEN)}, hidden=True)
@delivering
def command(before: str, after: str, **given: Any) -> Result:
    """Whether the memory that a model needs grew, and which modules and tensors did.

    BEFORE and AFTER are each a model, or the JSON that analyze, train or serve printed. The
    options that a saved plan was given apply to the other side, unless they are given here. The
    exit status is 1 if the peak or the required memory grew by more than the tolerance, or if the
    job no longer fits.
    """
    return liverange.diff(before, after, **given)
