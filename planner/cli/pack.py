"""`liverange pack`"""

from typing import Any

import click

import liverange
from liverange.cli import options
from liverange.cli.output import Result, delivering


@click.command("pack")
@click.argument("model")
@options.shared("dims inputs set backend target align order time_limit")
@click.option("--capacity", metavar="SIZE", help="Stop at the first arena that is no larger.")
@options.shared("budget device overhead")
@click.option("--save", metavar="FILE", help="Write the offsets as FILE.csv, FILE.json or FILE.h.")
@delivering
def command(model: str, **given: Any) -> Result:
    """Where each buffer goes in one arena, and how large that is.

    MODEL is an ONNX file, an einsum graph file, a transformer's config or preset, or a CSV file
    of buffers with the columns id, lower, upper and size. A buffer is alive from step lower up
    to, but not at, step upper.
    """
    return liverange.pack(model, **given)
