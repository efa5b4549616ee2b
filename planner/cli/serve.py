"""`liverange serve`"""

from typing import Any

import click

import liverange
from liverange.cli import model_options
from liverange.cli.output import Result, delivering


@click.command("serve")
@click.argument("config")
@model_options.shared(
    precisions="bf16 (default), fp16 or fp32.",
    kernels="transformers (default) or vllm.",
    weights="fp32, bf16, fp16, fp8, int8, int4 or nf4. Default: as in the config.",
)
@model_options.serving
@model_options.planning
@delivering
def command(config: str, **given: Any) -> Result:
    """What weights, KV cache and prefill need, and how many tokens fit.

    CONFIG is a preset such as llama-3-8b, a config.json, a folder with one, or a hub id.
    """
    return liverange.serve(config, **given)
