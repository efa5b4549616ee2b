"""The options of `train` and `serve`, which `check` takes too."""

from typing import Any

import click

from liverange.cli import options


def _option(name: str, metavar: str, description: str) -> options.Decorator[Any]:
    kinds: dict[str, type] = {"N": int, "RANK": int, "STAGE": int, "X": float}
    return click.option(name, type=kinds.get(metavar, str), metavar=metavar, help=description)


def _switch(name: str, description: str) -> options.Decorator[Any]:
    return click.option(name, is_flag=True, default=None, help=description)


def shared(precisions: str, kernels: str, weights: str) -> options.Decorator[Any]:
    return options.together(
        _option("--batch", "N", "Sequences at a time. In training, the micro-batch on one device."),
        _option("--seq", "N", "Tokens in each sequence."),
        options.settings,
        _option("--precision", "NAME", precisions),
        _option("--kernels", "NAME", kernels),
        _option("--attention", "NAME", "flash (default; also spelled sdpa) or eager."),
        _option("--weights", "NAME", weights),
        _option("--tp", "N", "Tensor-parallel ranks."),
        _option("--pp", "N", "Pipeline stages."),
    )


training = options.together(
    _option("--recompute", "NAME", "none (default), selective, full, or auto to fit a budget."),
    _option("--loss-chunks", "N", "Take the logits and the loss in this many parts."),
    _option("--optimizer", "NAME", "adamw (default), adamw8bit or sgd."),
    _option("--optimizer-impl", "NAME", "foreach (default), loop or fused."),
    _switch("--fp32-gradients", "Accumulate gradients in fp32."),
    _option("--microbatches", "N", "Micro-batches in a step, pipelined or accumulated."),
    _switch("--sequence-parallel", "Split what lies between blocks over the --tp ranks."),
    _option("--interleave", "N", "Chunks of layers on each pipeline stage."),
    _option("--schedule", "NAME", "The pipeline's: 1f1b (default) or gpipe."),
    _option("--dp", "N", "Data-parallel ranks."),
    _option("--zero", "STAGE", "Shard over them: 1 optimizer, 2 gradients too, 3 weights too."),
    _option("--ep", "N", "Spread the experts over this many of them."),
    _option("--imbalance", "X", "Tokens on the fullest expert rank, over the mean. Default: 1."),
    _option("--lora", "RANK", "Freeze the model and train adapters of this rank."),
    _option("--lora-targets", "LIST", "Of q,k,v,o (default), gate,up,down; or all."),
)
serving = options.together(
    _option("--chunk", "N", "Prefill tokens in one step, over the whole batch."),
    _option("--max-seqs", "N", "vLLM's limit on the sequences in one step. Default: its own."),
    _option("--kv-dtype", "NAME", "fp32, bf16, fp16 or fp8. Default: the precision."),
    _option("--logits", "WHICH", "For the last token (default) or for all."),
    _option("--block-size", "N", "Tokens in a page of the cache. Default: 16 for vllm, else 1."),
    _option("--utilization", "X", "Make the cache a pool of what is left of this fraction."),
    _option("--overhead", "SIZE", "Memory outside the tensors, in place of the usual figure."),
)
planning = options.together(
    options.budget,
    options.searches,
    options.dims,
    options.target,
    options.order,
    options.time_limit,
)
