"""Plans of seeded random fine-tuning and `generate` jobs, beside what they take on CUDA.

    python benchmarks/cuda_jobs.py [--seed 0] [--train 40] [--offload 6] [--serve 12]
    python -m liverange.frontends.dry_run.mock benchmarks/cuda_jobs.py     # With no GPU.

Allocated and reserved bytes are PyTorch's own. The least memory on which a job runs comes from
replaying its real requests, by the rule that cuda_allocators.py checks. Needs PyTorch's CUDA build,
transformers, peft and accelerate.
"""

import argparse
import json
import random
import statistics
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from cuda_runs import Job, Measured, in_child, measure

import liverange
from liverange.frontends.transformer.config import presets
from liverange.runtimes.registry import ALLOCATORS

CLASSIC = ("gpt2", "bert-base", "pythia-1.4b")
LLAMA_LIKE = ("llama-3.2-1b", "llama-3-8b", "mistral-7b", "qwen2.5-7b", "qwen3-8b", "gemma-2-9b")
FIGURES = {"peak_bytes": "Live tensors", "reserved_bytes": "Reserved", "required_bytes": "Required"}
FIXED = {"sizes": "fixed"}
ALL_LINEAR = ("q", "k", "v", "o", "gate", "up", "down")


def _common(rng: random.Random, name: str) -> tuple[dict, dict]:
    config = {key: None if value == "none" else value for key, value in presets()[name].items()}
    context = config.get("max_position_embeddings") or config.get("n_positions") or 512
    return config, {
        "batch": rng.choice((1, 2, 3, 4) if context > 1024 else (4, 8, 12)),
        "seq": min(rng.choice((384, 512, 1000, 1024, 2048, 3072)), context),
        "attention": "eager" if "gemma" in name or rng.random() < 0.15 else "sdpa",
        "allocator": rng.choice(("caching", "caching", "caching", "expandable")),
        "precision": "bf16",
    }


def training_job(rng: random.Random) -> Job:
    kind = rng.choice(("plain", "plain", "trainer", "trainer", "ddp", "fsdp"))
    name = rng.choice(LLAMA_LIKE if kind == "fsdp" else (*CLASSIC, *LLAMA_LIKE))
    config, options = _common(rng, name)
    options |= {
        "framework": "trainer" if kind == "trainer" else "pytorch",
        "sizes": "fixed",
        "recompute": rng.choice(("none", "full")),
        "microbatches": rng.choice((1, 1, 2)),
        "optimizer_impl": "fused" if kind == "trainer" else rng.choice(("fused", "foreach")),
    }
    if kind in ("ddp", "fsdp"):
        options |= {"dp": rng.choice((2, 4, 8)), "zero": 3 if kind == "fsdp" else 0}
    if name in LLAMA_LIKE and kind != "fsdp" and rng.random() < 0.5:
        options |= {"lora": rng.choice((8, 16, 64)), "lora_dropout": rng.choice((0.0, 0.05))}
        options["lora_targets"] = rng.choice((("q", "v"), ALL_LINEAR))
    elif name in (*CLASSIC, LLAMA_LIKE[0]) and rng.random() < 0.5:
        options["precision"] = "mixed" if kind == "fsdp" else "autocast"
    return Job(f"{name}, {kind}{', LoRA' * ('lora' in options)}", config, "train", options)


def offloading_job(rng: random.Random) -> Job:
    """Of few layers, since the host really steps the weights."""
    name = rng.choice(LLAMA_LIKE)
    config, options = _common(rng, name)
    config |= {"num_hidden_layers": rng.choice((3, 4)), "vocab_size": 32_000}
    options |= {"framework": "pytorch", "dp": 8, "zero": 3, "offload": "parameters"}
    options["sizes"] = "fixed"
    options |= {"recompute": rng.choice(("none", "full")), "microbatches": rng.choice((1, 2))}
    options |= {"precision": rng.choice(("bf16", "mixed")), "optimizer_impl": "fused"}
    return Job(f"{name}, offloaded", config, "train", options)


def serving_job(rng: random.Random) -> Job:
    name = rng.choice((CLASSIC[0], CLASSIC[2], *LLAMA_LIKE))
    config, options = _common(rng, name)
    return Job(f"{name}, generate", config, "serve", options | {"batch": 2 * options["batch"]})


KINDS = {"train": training_job, "offload": offloading_job, "serve": serving_job}


def least(real: Measured, allocator: str) -> int:
    """The highest of 100 capacities at which it runs out, since a job can be lucky at a lower."""
    replay = ALLOCATORS[allocator].replay([real.requests])
    edge, reserved = replay.least_capacity(), replay.unlimited.reserved
    sizes = (reserved - (reserved - edge) * part // 100 for part in range(100))
    return next((size + 1 for size in sizes if not replay.within(size)), edge)


def measured(job: Job) -> dict[str, int]:
    """By the plan's keys. FSDP's least would be that of loading, so it has none."""
    real = in_child(measure, job)
    found = {"peak_bytes": real.allocated, "reserved_bytes": real.reserved}
    if not job.options.get("zero"):
        found["required_bytes"] = least(real, job.options["allocator"])
    return found


def errors(job: Job, real: dict[str, int]) -> dict[str, float]:
    """Planned over measured, less one."""
    plan = getattr(liverange, job.command)(job.config, **job.options | FIXED, overhead=0)
    return {FIGURES[key]: getattr(plan, key) / size - 1 for key, size in real.items()}


def summary(title: str, rows: list[dict[str, float]]) -> Iterator[str]:
    for figure in FIGURES.values():
        if values := [row[figure] for row in rows if figure in row]:
            median = statistics.median(map(abs, values))
            ends = f"{min(values):+.1%} | {max(values):+.1%}"
            yield f"| {title} | {len(values)} | {figure} | {median:.2%} | {ends} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--train", type=int, default=40)
    parser.add_argument("--offload", type=int, default=6)
    parser.add_argument("--serve", type=int, default=12)
    parser.add_argument("--record", type=Path, help="Write the real figures, for the tests.")
    arguments = parser.parse_args()
    lines, recorded = [], []
    for command, make in KINDS.items():
        rng, rows = random.Random(f"{command} {arguments.seed}"), []
        for job in (make(rng) for _ in range(getattr(arguments, command))):
            rows.append(found := errors(job, real := measured(job)))
            recorded.append(json.dumps(asdict(job) | {"measured": real}))
            off = max(map(abs, found.values())) > 0.02
            figures = " ".join(f"{error:+.1%}" for error in found.values())
            print(f"{job.name}: {figures}", job.options if off else "", flush=True)
        lines += summary(command, rows)
    print("\n| Jobs | Count | Figure | Median absolute error | Lowest | Highest |")
    print("|---|--:|---|--:|--:|--:|", *lines, sep="\n")
    if arguments.record:
        arguments.record.write_text("[\n" + ",\n".join(recorded) + "\n]\n")


if __name__ == "__main__":
    main()
