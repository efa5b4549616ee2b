"""`liverange check`"""

from typing import Any

import click

import liverange
from liverange.cli import model_options
from liverange.cli.output import Result, delivering


@click.command("check")
@click.argument("config")
@click.option("--serve", is_flag=True, help="Check serving, not training.")
@model_options.shared(
    precisions="mixed (default), bf16, autocast or fp32. With --serve: bf16, fp16 or fp32.",
    kernels="transformers (default) or megatron. With --serve: transformers or vllm.",
    weights="The format of served weights, or of frozen ones with --lora.",
)
@model_options.training
@model_options.serving
@model_options.planning
@delivering
def command(config: str, **given: Any) -> Result:
    """Whether the graph agrees with closed forms, term by term.

    CONFIG and the options are those of train, or of serve with --serve. It needs --batch and
    --seq. The exit status is 1 if a byte is unexplained.
    """
    return liverange.check(config, **given)
