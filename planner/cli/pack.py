"""`liverange pack`"""

from typing import Any

import click

import liverange
from liverange.cli import options
from liverange.cli.output import Result, delivering
from liverange.commands.pack.pack import PackOptions


@click.command("pack", cls=options.GroupedCommand)
@click.argument("model")
@options.flags(PackOptions.declared())
@delivering
def command(model: str, **given: Any) -> Result:
    """Where each buffer goes in one arena, and how large that is.

    MODEL is an ONNX file, an einsum graph file, a transformer's config or preset, or a CSV file
    of buffers with the columns id, lower, upper and size. A buffer is alive from step lower up
    to, but not at, step upper.

    For a .tflite file, --save writes the model with the offsets as TFLite Micro's offline plan.
    """
    return liverange.pack(model, **given)
