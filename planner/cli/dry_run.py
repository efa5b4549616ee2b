"""`liverange dry-run`"""

from typing import Any

import click

import liverange
from liverange.cli import options
from liverange.cli.output import Result, delivering
from liverange.commands.dry_run import DryRunOptions


@click.command(
    "dry-run", cls=options.GroupedCommand, context_settings={"allow_interspersed_args": False}
)
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
@click.option("-m", "module", is_flag=True, help="SCRIPT names a module, as after `python -m`.")
@options.flags(DryRunOptions.declared())
@delivering
def command(script: str, **given: Any) -> Result:
    """Whether your own PyTorch script fits, with no GPU.

    Runs the unchanged SCRIPT on a mock GPU, in a sandbox where it can change no file and upload
    nothing. It needs Linux and PyTorch's CUDA build: pip install 'torch==2.14.*'.

    Options go before SCRIPT. All that follows it is passed to the script, whose output goes to
    stderr.
    """
    return liverange.dry_run(script, **given)
