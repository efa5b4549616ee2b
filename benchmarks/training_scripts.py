"""Plans of seeded random Trainer, TRL, FSDP and DeepSpeed scripts, beside what they take.

    python -m liverange.frontends.dry_run.mock benchmarks/training_scripts.py [--seed 0] [--each 4]

The models have their real widths and a few layers. The least memory on which a script runs comes
from replaying its real requests, by the rule that cuda_allocators.py checks.
"""

import argparse
import random
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import script_runs

import liverange
from liverange.frontends.transformer.config import presets

Options = dict[str, Any]

DECODERS = (
    "llama-3.2-1b",
    "qwen2.5-0.5b",
    "qwen2.5-1.5b",
    "qwen3-1.7b",
    "smollm3-3b",
    "mistral-7b",
)
SMALLER = DECODERS[:4]


def _adapters(rng: random.Random) -> Options:
    return {"lora": rng.choice((8, 16, 64)), "lora_targets": rng.choice(("q,v", "all"))}


def _trainer(rng: random.Random) -> Options:
    options = {"recompute": rng.choice(("none", "full")), "microbatches": rng.choice((1, 1, 2))}
    return options | rng.choice(({}, _adapters(rng)))


def _trl(rng: random.Random) -> Options:
    options = {"framework": "trl", "precision": rng.choice(("autocast", "bf16"))}
    return options | rng.choice(({}, _adapters(rng)))


def _qlora(rng: random.Random) -> Options:
    framework = rng.choice(("trainer", "trl"))
    weights = rng.choice(("nf4", "nf4", "int8"))
    return {"framework": framework, "weights": weights, "recompute": "full"} | _adapters(rng)


def _evaluation(rng: random.Random) -> Options:
    options = rng.choice((_trainer, _trl))(rng) | {"eval_batch": rng.choice((2, 4, 8))}
    return options | {"seq": 512, "eval_rows": rng.choice((None, 16, 40))}


def _experts(rng: random.Random) -> Options:
    options = {"model": "qwen3-30b-a3b", "recompute": "full", "lora": rng.choice((8, 16))}
    return options | {"lora_targets": "all", "framework": rng.choice(("trainer", "trl"))}


def _classifier(rng: random.Random) -> Options:
    options = {"task": "classification", "batch": rng.choice((8, 16, 32)), "seq": 512}
    return options | rng.choice(({"model": "bert-base", "precision": "autocast"}, {}))


def _fsdp(rng: random.Random) -> Options:
    options = {"dp": rng.choice((2, 4, 8)), "zero": 3, "microbatches": rng.choice((1, 2, 2))}
    options |= {"recompute": rng.choice(("none", "full")), "sync_each_batch": rng.random() < 0.3}
    return options | {"framework": rng.choice(("trainer", "trainer", "trl"))}


def _deepspeed(rng: random.Random) -> Options:
    options = {"framework": "deepspeed", "model": rng.choice(SMALLER), "dp": rng.choice((2, 4, 8))}
    options |= {"zero": rng.randrange(4), "microbatches": rng.choice((1, 2))}
    options |= {"reduce_bucket_size": rng.choice((None, 2 * 10**8, 5 * 10**7))}
    return options | {"recompute": rng.choice(("none", "full"))}


def _sharded_adapters(rng: random.Random) -> Options:
    options = rng.choice((_fsdp, _deepspeed))(rng) | _adapters(rng)
    return options | {"weights": rng.choice((None, None, "nf4"))}


KINDS: dict[str, Callable[[random.Random], Options]] = {
    "Trainer": _trainer,
    "SFTTrainer": _trl,
    "DPOTrainer": lambda rng: _trl(rng) | {"task": "dpo"},
    "QLoRA and int8": _qlora,
    "Adapters on experts": _experts,
    "Evaluation": _evaluation,
    "Classifiers": _classifier,
    "FSDP2": _fsdp,
    "DeepSpeed": _deepspeed,
    "Sharded, with adapters": _sharded_adapters,
}


def drawn(kind: str, seed: int, index: int) -> script_runs.Job:
    """Half of the jobs have lengths that vary over many steps, and the others are padded."""
    rng = random.Random(f"{kind} {seed} {index}")
    options = {"model": rng.choice(DECODERS), "batch": rng.choice((2, 3, 4, 8))}
    options |= {"seq": rng.choice((512, 768, 1024, 2048))} | KINDS[kind](rng)
    model = options.pop("model")
    config = {key: None if value == "none" else value for key, value in presets()[model].items()}
    config["num_hidden_layers"] = rng.choice((3, 4, 6))
    lengths = {"varies": True, "steps": 8} if index % 2 else {}
    return {
        "name": f"{kind} {seed}.{index}, {model}",
        "config": config,
        "options": options,
        **lengths,
    }


def errors(job: script_runs.Job, run: dict[str, Any]) -> tuple[float, float]:
    """Of the peak, and of what is required. Each is planned over measured, less one."""
    plan = liverange.train(job["config"], **job["options"], device=script_runs.DEVICE, overhead=0)
    return plan.peak_bytes / run["allocated"] - 1, plan.required_bytes / run["least"] - 1


def table(found: dict[str, list[tuple[float, float]]]) -> Iterator[str]:
    yield "| Scripts | Count | Peak, median error | Range | Required, median | Range |"
    yield "|---|--:|--:|--:|--:|--:|"
    for kind, rows in {**found, "All": [row for own in found.values() for row in own]}.items():
        peaks, required = zip(*rows)
        yield (
            f"| {kind} | {len(rows)} | {statistics.median(map(abs, peaks)):.1%} "
            f"| {min(peaks):+.1%} to {max(peaks):+.1%} | {statistics.median(required):+.1%} "
            f"| {min(required):+.1%} to {max(required):+.1%} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--each", type=int, default=4, help="Scripts of each kind.")
    arguments = parser.parse_args()
    script_runs.prepare()
    found: dict[str, list[tuple[float, float]]] = {}
    for kind in KINDS:
        jobs = [drawn(kind, arguments.seed, index) for index in range(arguments.each)]
        for job, run in zip(jobs, script_runs.results(jobs)):
            if "error" in run:
                raise SystemExit(f"{job['name']} failed:\n{run['error']}")
            peak, required = errors(job, run)
            found.setdefault(kind, []).append((peak, required))
            print(f"{job['name']}: {peak:+.1%} {required:+.1%} {job['options']}", flush=True)
    print("", *table(found), sep="\n")


if __name__ == "__main__":
    main()
