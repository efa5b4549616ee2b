"""`liverange train`"""

from typing import Any

import click

import liverange
from liverange.cli import options
from liverange.cli.output import Result, delivering
from liverange.commands.train.train import TrainOptions


@click.command("train", cls=options.GroupedCommand)
@click.argument("config")
@options.flags(TrainOptions.declared())
@delivering
def command(config: str, **given: Any) -> Result:
    """What one training step needs on each device.

    CONFIG is a preset such as llama-3-8b, a config.json, a folder with one, or a hub id.
    It may also be FILE.py:FUNCTION, where the function returns (module, inputs), or a .pt2 file.
    """
    return liverange.train(config, **given)
