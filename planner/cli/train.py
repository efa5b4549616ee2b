"""`liverange train`"""

from typing import Any

import click

import liverange
from liverange.cli import model_options
from liverange.cli.output import Result, delivering


@click.command("train")
@click.argument("config")
@model_options.shared(
    precisions="mixed (default), bf16, autocast or fp32.",
    kernels="transformers (default) or megatron.",
    weights="With --lora, the frozen weights' format, such as nf4.",
)
@model_options.training
@model_options.planning
@delivering
def command(config: str, **given: Any) -> Result:
    """What one training step needs on each device.

    CONFIG is a preset such as llama-3-8b, a config.json, a folder with one, or a hub id.
    """
    return liverange.train(config, **given)
