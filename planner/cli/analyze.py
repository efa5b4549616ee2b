"""`liverange analyze`"""

from typing import Any

import click

import liverange
from liverange.cli import options
from liverange.cli.output import Result, delivering
from liverange.commands.plan import PlanOptions


@click.command("analyze", cls=options.GroupedCommand)
@click.argument("model")
@options.flags(PlanOptions.declared())
@delivering
def command(model: str, **given: Any) -> Result:
    """How much memory a model needs, and where its peak is.

    MODEL is an ONNX or .tflite file, an einsum graph file, a transformer's config or preset, or
    for PyTorch a .pt2 file or FILE.py:FUNCTION, where the function returns (module, inputs).
    """
    return liverange.plan(model, **given)
