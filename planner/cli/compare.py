"""`liverange compare`"""

from typing import Any

import click

import liverange
from liverange.cli import options
from liverange.cli.output import Result, delivering


@click.command("compare")
@click.argument("model")
@options.shared("dims inputs set backend target align")
@click.option(
    "--order",
    metavar="NAME",
    help="The order that savings count from. Default: what the target runs.",
)
@options.shared("time_limit budget device allocator overhead")
@click.option("--save", metavar="FILE.onnx", help="Write the model in the best order.")
@delivering
def command(model: str, **given: Any) -> Result:
    """Which order of operators needs least memory.

    Scores the file's order, DFS, BFS, greedy and ONNX Runtime's, searches for a better one, and
    gives a lower bound that no order can beat.

    MODEL is an ONNX file, an einsum graph file, or a transformer's config or preset.
    """
    return liverange.compare(model, **given)
