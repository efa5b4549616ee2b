"""A cold `liverange train llama-3-8b` beside PyTorch's fake tensors, which give the same answer.

    python benchmarks/cold_start.py [--runs 3] [--liverange PATH]

Each figure is the CPU time of a whole process, imports included, and the least of its runs. The
step is one sequence of 4,096 tokens in bf16, with sdpa and AdamW a parameter at a time.
Needs torch and transformers.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from liverange.frontends.transformer.config import presets

MODEL, SEQ = "llama-3-8b", 4096
PEER = """
import json, sys, torch
from pytorch_steps import Step, build_model, train_step
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers.models.llama import modeling_llama
# Real tensors get no mask here. Fake ones would, since their positions cannot be read.
modeling_llama.create_causal_mask = lambda **_: None
step = Step(batch=1, seq=int(sys.argv[2]))
with FakeTensorMode():
    model = build_model(json.loads(sys.argv[1]), step)
    _, peak = train_step(model, torch.zeros(1, step.seq, dtype=torch.int64), step)
print(json.dumps({"peak_bytes": peak}))
"""


def run(command: list[str]) -> tuple[float, str]:
    """A process's CPU seconds and its output."""
    before = os.times()
    output = subprocess.check_output(command, text=True, cwd=Path(__file__).parent)
    after = os.times()
    seconds = after.children_user + after.children_system
    return seconds - before.children_user - before.children_system, output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--liverange", type=Path, default=Path(sys.executable).parent / "liverange")
    arguments = parser.parse_args()
    usual = [str(arguments.liverange.absolute()), "train", MODEL, "--batch", "1", "--seq", str(SEQ)]
    same_step = [*usual, "--precision", "bf16", "--optimizer-impl", "loop", "--json"]
    commands = {
        "PyTorch fake tensors": [
            sys.executable,
            "-c",
            PEER,
            json.dumps(presets()[MODEL]),
            str(SEQ),
        ],
        "liverange, the same step as JSON": same_step,
        "liverange, its defaults as text": usual,
    }
    rounds = [[run(command) for command in commands.values()] for _ in range(arguments.runs)]
    best = [min(results) for results in zip(*rounds)]
    print("| Planner | CPU seconds | Times faster | Peak bytes |\n|---|--:|--:|--:|")
    for name, (seconds, output) in zip(commands, best):
        peak = f"{json.loads(output)['peak_bytes']:,}" if output.startswith("{") else ""
        print(f"| {name} | {seconds:.2f} | {best[0][0] / seconds:.1f} | {peak} |")


if __name__ == "__main__":
    main()
