"""`liverange fit`"""

from typing import Any

import click

import liverange
from liverange.cli import options
from liverange.cli.output import Result, delivering
from liverange.commands.fit.options import NOT_FOR_A_SEARCH, FitOptions
from liverange.commands.serve.serve import ServeOptions
from liverange.commands.train.train import TrainOptions

_OWN = dict(FitOptions.declared())
_EITHER = options.either(TrainOptions.declared(), ServeOptions.declared())


@click.command("fit", cls=options.ServingCommand)
@click.argument("config")
@options.flags(_OWN | {n: o for n, o in _EITHER.items() if n not in (*_OWN, *NOT_FOR_A_SEARCH)})
@delivering
def command(config: str, **given: Any) -> Result:
    """How to lay a job out so that it fits, at the least cost.

    CONFIG and the other options are those of train, or of serve with --serve. An option that is
    given is fixed, and the others are searched. Training needs --devices, --global-batch and
    --seq. Serving needs --batch and --seq, and without a device it tries each in the table.
    """
    return liverange.fit(config, **given)
