"""`liverange phases`"""

from typing import Any

import click

import liverange
from liverange.cli import options
from liverange.cli.output import Result, delivering
from liverange.commands.phases.phases import PhaseOptions


@click.command("phases", cls=options.GroupedCommand)
@click.argument("file")
@options.flags(PhaseOptions.declared())
@delivering
def command(file: str, **given: Any) -> Result:
    """Whether an engine and a trainer fit when they take turns on one device.

    FILE is a TOML file that names tenants, each a serve or a train plan, and the phases of one
    step. The options take the place of what it says.
    """
    return liverange.phases(file, **given)
