"""A cold plan of Llama 3.1 405B on 8,192 devices, beside fewer micro-batches and one device.

    python benchmarks/large_training.py [--runs 3]

Each figure is the CPU time of a whole process, imports and summary included, and the least of its
runs. A micro-batch is one sequence of 8,192 tokens.
"""

import argparse
import sys
from pathlib import Path

from cold_start import run

STEP = "train llama-3.1-405b --batch 1 --seq 8192 --kernels megatron"
CLUSTER = "--tp 8 --sequence-parallel --pp 16 --dp 64 --zero 1"
LAYOUTS = {
    "One device": "",
    "8,192 devices, 16 micro-batches": f"{CLUSTER} --microbatches 16",
    "8,192 devices, 256 micro-batches": f"{CLUSTER} --microbatches 256",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    program = str(Path(sys.executable).with_name("liverange"))
    commands = [[program, *STEP.split(), *layout.split()] for layout in LAYOUTS.values()]
    rounds = [[run(command)[0] for command in commands] for _ in range(options.runs)]
    times = [min(results) for results in zip(*rounds)]
    one_device, few_microbatches, _ = times
    print("| Layout | CPU time | Over one device | Over 16 micro-batches |\n|---|--:|--:|--:|")
    for name, seconds in zip(LAYOUTS, times):
        ratios = f"{seconds / one_device:.2f} | {seconds / few_microbatches:.2f}"
        print(f"| {name} | {seconds:.2f} s | {ratios} |")


if __name__ == "__main__":
    main()
