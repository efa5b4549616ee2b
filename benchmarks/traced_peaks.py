"""Plans of the models in other_models.py, beside real runs of them.

    python benchmarks/traced_peaks.py [MODEL ...]
    python -m liverange.frontends.dry_run.mock benchmarks/traced_peaks.py --backend cuda [MODEL ...]

A run is a forward pass, or the second step of foreach AdamW. On the CPU its live storages are
summed after each operator. On CUDA the figure is the allocator's peak of requested bytes, less
cuBLAS's workspaces. Needs timm, diffusers, torchvision, transformers and peft.
"""

import argparse
import gc
import inspect
import statistics
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import other_models
import torch
from pytorch_steps import LiveBytes
from torch.utils._pytree import tree_leaves, tree_map_only

import liverange

MODELS = {
    name: make
    for name, make in vars(other_models).items()
    if inspect.isfunction(make) and not name.startswith("_")
}
RUNS = {"cpu": ("forward", "fp32"), "cuda": ("forward", "fp32", "bf16", "autocast")}
NEED_VALUES = ("faster_rcnn", "retinanet", "llava", "qwen_vl")
"""These read what kernels computed, which on the dry GPU is zeros."""


def _loss(result: Any) -> Any:
    if isinstance(result, Mapping) and "loss" in result:
        return result["loss"]
    return sum(t.sum() if t.dim() else t for t in tree_leaves(result))


def _run(model: Any, inputs: Any, run: str, device: str, reset: Callable[[], None]) -> None:
    def call() -> Any:
        with torch.autocast(device, torch.bfloat16, run == "autocast"):
            return model(**inputs) if isinstance(inputs, dict) else model(*inputs)

    if run == "forward":
        reset()
        with torch.no_grad():
            call()
        return
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], foreach=True)
    for _ in range(2):
        reset()
        loss = _loss(call())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def on_cpu(make: Callable[[], Any], run: str) -> int:
    model, inputs = make()
    with LiveBytes() as live:
        live.track([*model.parameters(), *model.buffers(), inputs])
        _run(model.train(run != "forward"), inputs, run, "cpu", lambda: setattr(live, "peak", 0))
    return live.peak


def on_cuda(make: Callable[[], Any], run: str) -> int:
    dtype = torch.bfloat16 if run == "bf16" else torch.float32
    model, inputs = make()
    model.to("cuda", dtype).train(run != "forward")
    inputs = tree_map_only(
        torch.Tensor, lambda t: t.to("cuda", dtype if t.is_floating_point() else None), inputs
    )
    _run(model, inputs, "forward", "cuda", lambda: None)  # cuBLAS takes its workspace.
    _run(model, inputs, run, "cuda", torch.cuda.reset_peak_memory_stats)
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    del model, inputs
    gc.collect()
    return peak - torch.cuda.memory_stats()["requested_bytes.all.current"]


def without_cudnn() -> Any:
    """The dry GPU has none, so a convolution only makes its results, as with no workspace."""

    def results(op: Any, *args: Any) -> Any:
        with torch._subclasses.FakeTensorMode():
            fakes = tree_map_only(torch.Tensor, lambda t: like(t, "cpu"), args)
            made = op(*fakes)
        return tree_map_only(torch.Tensor, lambda t: like(t, "cuda"), made)

    def like(t: Any, device: str) -> Any:
        return torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device)

    torch.backends.cudnn.enabled = False
    library = torch.library.Library("aten", "IMPL")
    for op in (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default):
        library.impl(op, lambda *args, op=op: results(op, *args), "CUDA")
    return library


def planned(make: Callable[[], Any], run: str, backend: str) -> liverange.Plan:
    if run == "forward":
        return liverange.plan(make, backend=backend)
    return liverange.train(make, backend=backend, precision=run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL")
    parser.add_argument("--backend", choices=RUNS, default="cpu")
    options, errors = parser.parse_args(), []
    backend, is_cuda = options.backend, options.backend == "cuda"
    warnings.simplefilter("ignore")
    _kept = is_cuda and without_cudnn()
    print("| Model |", " | ".join(RUNS[backend]), "|\n|---|" + "--:|" * len(RUNS[backend]))
    for name in options.models or [n for n in MODELS if not (is_cuda and n in NEED_VALUES)]:
        cells = []
        for run in RUNS[backend]:
            torch.manual_seed(0)
            real = (on_cuda if is_cuda else on_cpu)(MODELS[name], run)
            plan = planned(MODELS[name], run, backend)
            errors.append(plan.peak_bytes / real - 1)
            bound = ", a bound" * (plan.accuracy == "upper_bound")
            cells.append(f"{real / 2**20:,.0f} MiB, {errors[-1]:+.2%}{bound}")
        print(f"| {name} |", " | ".join(cells), "|", flush=True)
    print(f"\nMedian absolute error {statistics.median(map(abs, errors)):.2%}.")


if __name__ == "__main__":
    main()
