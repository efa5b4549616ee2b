"""`liverange shrink`"""

from typing import Any

import click

import liverange
from liverange.cli import options
from liverange.cli.output import Result, delivering
from liverange.commands.shrink.shrink import ShrinkOptions

_NOT_FOR_FILES = ("set", "backend", "order")


@click.command("shrink", cls=options.GroupedCommand)
@click.argument("model")
@options.flags({n: o for n, o in ShrinkOptions.declared().items() if n not in _NOT_FOR_FILES})
@delivering
def command(model: str, **given: Any) -> Result:
    """Write a model that computes the same in less memory.

    Runs the parts that need most memory in chunks or strips, recomputes what is cheap, and chooses
    the order. With a limit it makes the cheapest change that fits. The saved file keeps its inputs,
    outputs and dynamic dimensions, and needs no special settings.

    MODEL is an ONNX file, or a .tflite file for TFLite Micro.
    """
    return liverange.shrink(model, **given)
