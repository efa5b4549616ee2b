"""`liverange compare`"""

from typing import Any

import click

import liverange
from liverange.cli import options
from liverange.cli.output import Result, delivering
from liverange.commands.compare.compare import CompareOptions


@click.command("compare", cls=options.GroupedCommand)
@click.argument("model")
@options.flags(CompareOptions.declared())
@delivering
def command(model: str, **given: Any) -> Result:
    """Which order of operators needs least memory.

    Scores the file's order, DFS, BFS, greedy and ONNX Runtime's, searches for a better one, and
    gives a lower bound that no order can beat.

    MODEL is an ONNX or .tflite file, an einsum graph file, or a transformer's config or preset.
    """
    return liverange.compare(model, **given)
