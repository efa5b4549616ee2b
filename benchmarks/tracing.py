"""A traced plan of Llama 3 8B with its largest batch, beside one pass of PyTorch's fake tensors.

    python benchmarks/tracing.py [--runs 5]

Each builds transformers' model without weights. Fake tensors give the peak at one batch size. The
plan has its formula, the largest batch and its summary. Each figure is CPU time after the imports,
in a new process, and the least of its runs.
"""

import argparse
import gc
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from importlib import import_module

import torch
import transformers
from pytorch_steps import LiveBytes
from torch._subclasses import FakeTensorMode
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.initialization import no_init_weights

import liverange
from liverange.frontends.transformer.config import presets

CONFIG = {k: None if v == "none" else v for k, v in presets()["llama-3-8b"].items()}
SEQ = 2048
LAZY_IMPORTS = (
    "torch._dynamo",
    "liverange.frontends.torch.configs",
    "liverange.frontends.torch.model",
    "liverange.commands.traced.training",
    "liverange.commands.train.train",
    "liverange.report.training",
)


def fake_pass(counts: bool) -> None:
    with FakeTensorMode(allow_non_fake_inputs=True):
        with no_init_weights():
            model = LlamaForCausalLM._from_config(LlamaConfig(**CONFIG), dtype=torch.bfloat16)
        ids = torch.ones(4, SEQ, dtype=torch.long)
        with LiveBytes() if counts else nullcontext():
            model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
            if counts:
                torch.optim.AdamW(model.parameters(), foreach=True).step()


def plan(**room: str) -> None:
    found = liverange.train(CONFIG, trace=True, seq=SEQ, precision="bf16", max="batch", **room)
    assert found.max.value and found.peak_formula and str(found)


WORK = {
    "Fake tensors: one step, with its bytes counted": partial(fake_pass, counts=True),
    "Fake tensors: forward and backward alone": partial(fake_pass, counts=False),
    "`--max batch --budget 141GB`": partial(plan, budget="141GB"),
    "`--max batch --device h200-141gb`, with the allocator": partial(plan, device="h200-141gb"),
}


def timed(work: Callable[[], None]) -> float:
    gc.collect()  # Or whoever comes first pays for the imports' garbage.
    start = time.process_time()
    work()
    return time.process_time() - start


def in_child(work: Callable[[], None]) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(timed, work).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=5)
    transformers.logging.set_verbosity_error()
    for name in LAZY_IMPORTS:
        import_module(name)
    rounds = [list(map(in_child, WORK.values())) for _ in range(parser.parse_args().runs)]
    times = [min(results) for results in zip(*rounds)]
    print("| Work | CPU time | Over the first |\n|---|--:|--:|")
    for name, seconds in zip(WORK, times):
        print(f"| {name} | {seconds:.2f} s | {seconds / times[0]:.2f} |")


if __name__ == "__main__":
    main()
