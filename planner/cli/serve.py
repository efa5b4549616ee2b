"""`liverange serve`"""

from typing import Any

import click

import liverange
from liverange.cli import options
from liverange.cli.output import Result, delivering
from liverange.commands.serve.serve import ServeOptions


@click.command("serve", cls=options.ServingCommand)
@click.argument("config")
@options.flags(ServeOptions.declared())
@delivering
def command(config: str, **given: Any) -> Result:
    """What weights, KV cache and prefill need, and how many tokens fit.

    CONFIG is a preset such as llama-3-8b, a config.json, a folder with one, or a hub id. The
    flags of a `vllm serve` line may follow it as they are.
    """
    return liverange.serve(config, **given)
