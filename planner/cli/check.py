"""`liverange check`"""

from typing import Any

import click

import liverange
from liverange.cli import options
from liverange.cli.output import Result, delivering
from liverange.commands.serve.serve import ServeOptions
from liverange.commands.train.train import TrainOptions


@click.command("check", cls=options.GroupedCommand)
@click.argument("config")
@click.option("--serve", is_flag=True, help="Check serving, not training.")
@options.flags(options.either(TrainOptions.declared(), ServeOptions.declared()))
@delivering
def command(config: str, **given: Any) -> Result:
    """Whether the graph agrees with closed forms, term by term.

    CONFIG and the options are those of train, or of serve with --serve. It needs --batch and
    --seq. The exit status is 1 if a byte is unexplained. With --trace it is set beside a trace of
    transformers' own code instead.
    """
    return liverange.check(config, **given)
