"""The `vllm serve` line of a serving setup. The flags are those of vllm/engine/arg_utils.py."""

import json
import shlex
from collections.abc import Iterator

from liverange.frameworks.engine import Loading, Server
from liverange.frameworks.launch.shell import command, environment
from liverange.frameworks.launch.snippet import Snippet
from liverange.frameworks.serving_options import FLOATS, ServingOptions
from liverange.frameworks.vllm.accounting import BLOCK, accounting
from liverange.frontends.transformer.architecture import Architecture
from liverange.support.options import flag

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp8": "fp8"}


def write(server: Server, loading: Loading) -> Snippet:
    model, setup, seq = server.model, server.setup, server.seq or 1
    (name, revision), overrides, allocator, per_node = loading
    flags = [*_layout(setup), *_limits(setup, seq), *_formats(setup, model)]
    flags += [("--revision", revision)] if revision else []
    if overrides:
        flags.append(("--hf-overrides", json.dumps(overrides)))
    notes = [*_unexpressed(setup, model), *_remarks(setup, per_node)]
    if name is None:
        notes.append(f"set MODEL to the folder or hub id of {model.name}'s weights.")
    served = shlex.quote(name) if name else '"$MODEL"'
    text = command(f"{environment(allocator)}vllm serve {served}", flags)
    return Snippet("vLLM", text, tuple(notes))


def _layout(setup: ServingOptions) -> Iterator[tuple[object, ...]]:
    sizes = {"tensor": setup.tp, "pipeline": setup.pp, "data": setup.ranks // setup.tp}
    yield from ((f"--{name}-parallel-size", size) for name, size in sizes.items() if size > 1)
    if setup.ep > 1:
        yield ("--enable-expert-parallel",)


def _limits(setup: ServingOptions, seq: int) -> Iterator[tuple[object, ...]]:
    yield "--max-model-len", seq
    yield "--max-num-seqs", setup.max_seqs
    yield "--max-num-batched-tokens", setup.chunk
    if setup.utilization and setup.utilization < 1:
        yield "--gpu-memory-utilization", f"{setup.utilization:g}"
    if setup.block_size != BLOCK:
        yield "--block-size", setup.block_size
    yield from ((flag(n),) for n in ("enforce_eager", "language_model_only") if getattr(setup, n))
    if count := setup.speculative_tokens:
        yield "--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": count})


def _formats(setup: ServingOptions, model: Architecture) -> Iterator[tuple[object, ...]]:
    yield "--dtype", _DTYPES[str(setup.precision)]
    if setup.weights == "fp8" and not model.stored_as:
        yield "--quantization", "fp8"
    if setup.kv_dtype not in ("fp32", model.cache_dtype or setup.precision):
        yield "--kv-cache-dtype", _DTYPES[str(setup.kv_dtype)]


def _unexpressed(setup: ServingOptions, model: Architecture) -> Iterator[str]:
    stored = getattr(model.stored_as, "name", model.stored_as)
    made = (None, stored) if stored else (None, "fp8", setup.precision)
    if setup.weights not in made:
        remedy = (
            "vLLM keeps weights in its --dtype"
            if setup.weights in FLOATS and not stored
            else "serve a checkpoint that has this format"
        )
        yield f"--weights {setup.weights} is not expressed: {remedy}."
    if setup.logits == "all":
        yield "--logits all is not expressed: a request asks for those, with prompt_logprobs."


def _remarks(setup: ServingOptions, per_node: int) -> Iterator[str]:
    if setup.utilization == 1 and accounting(setup.vllm_version).measures_cache:
        yield "before vLLM 0.36 the default pool is smaller. For those, give --vllm-version."
    if setup.ranks * setup.pp > per_node:
        yield "this spans several nodes, which vLLM needs to be told of: see its --nnodes."
