"""How fast `fit` searches, and how well its costs rank measured runs.

    python benchmarks/layouts.py [--against OTHER/bin/liverange] [RUNS.csv]

`--against` names another version's command, and times the largest search under both.
The file is optional. It has a row for each run of the Ultra-Scale Playbook, with the columns that
`ranking` reads.
"""

import argparse
import csv
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from liverange.commands.train.search.costs import Cluster, step_costs
from liverange.commands.train.search.lower_bounds import Sharing
from liverange.commands.train.search.profile import Profile
from liverange.commands.train.train import TrainOptions

COMMAND = str(Path(sys.executable).with_name("liverange"))
ONE_PLAN = "train llama-3.1-70b --kernels megatron --batch 1 --seq 4096"
SEARCHES = {
    "8B on 8, Trainer": "llama-3.1-8b --framework trainer --seq 8192 --devices 8 --global-batch 64",
    "70B at 32k tokens on 64": "llama-3.1-70b --framework megatron --seq 32768 --devices 64 "
    "--global-batch 128",
    "Mixtral 8x22B on 256": "mixtral-8x22b --framework megatron --seq 4096 --devices 256 "
    "--global-batch 1024",
    "405B on 8,192": "llama-3.1-405b --framework megatron --seq 8192 --devices 8192 "
    "--global-batch 2048",
}
LARGEST = (
    "fit deepseek-v3 --seq 4096 --device h100-80gb --devices 256 --global-batch 1024 "
    "--time-limit 6000"
)
MODEL = ("layers", "hidden", "heads", "kv_heads", "ffn", "vocab", "tied", "seq")
KEYS = (
    *("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads"),
    *("intermediate_size", "vocab_size"),
)


def timed(words: str, command: str = COMMAND) -> tuple[float, dict]:
    before = os.times()
    done = subprocess.run([command, *words.split(), "--json"], capture_output=True, check=True)
    after = os.times()
    return sum(after[2:4]) - sum(before[2:4]), json.loads(done.stdout)


def speed() -> None:
    one = min(timed(ONE_PLAN)[0] for _ in range(3))
    print("| Search | CPU time | Cold plans | Looked at | A second | Planned |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, words in SEARCHES.items():
        seconds, found = timed(f"fit {words} --device h100-80gb --time-limit 600")
        count = found["considered"]
        cells = f"{seconds / one:.1f} | {count:,} | {count / seconds:,.0f} | {found['plans']}"
        print(f"| {name} | {seconds:.1f} s | {cells} |")


def against(other: str) -> None:
    """A version without `--framework textbook` plans that accounting by default."""
    usage = subprocess.run([other, "fit", "--help"], capture_output=True, text=True).stdout
    theirs, _ = timed(LARGEST + (" --framework textbook" if "textbook" in usage else ""), other)
    ours, _ = timed(f"{LARGEST} --framework textbook")
    print(f"DeepSeek-V3 on 256: {ours:.1f} s of CPU time, {ours / theirs:.2f} of {theirs:.1f} s")


def cost(row: dict[str, str], profiles: dict) -> float:
    config = {key: int(row[name]) for key, name in zip(KEYS, MODEL)}
    config |= {"model_type": "llama", "tie_word_embeddings": row["tied"] == "True"}
    layout = {name: row[name] for name in ("tp", "pp", "dp", "zero")}
    layout |= {"microbatches": row["grad_accum"], "framework": "megatron"}
    layout["sequence_parallel"] = row["tp_mode"] == "REDUCE_SCATTER"
    run = TrainOptions.read(config, **layout).run()
    if (key := (*config.values(), row["tp"], row["tp_mode"])) not in profiles:
        profiles[key] = Profile(run.model, run.setup, run.target)
    sized = profiles[key].at(int(row["micro_batch"]), int(row["seq"]))
    return step_costs(sized, Sharing(run.setup), Cluster(), 1).relative_cost


def ranking(path: str) -> None:
    """Among the runs of one job, how much less throughput the cheapest has than the fastest."""
    jobs, profiles = defaultdict(list), {}
    with open(path, newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            dp, tp, pp, batch, count = (
                int(row[name]) for name in ("dp", "tp", "pp", "micro_batch", "grad_accum")
            )
            if pp <= int(row["layers"]) and row["tokens_per_second_per_gpu"]:
                job = (dp * tp * pp, dp * batch * count, *map(row.get, MODEL))
                jobs[job].append((cost(row, profiles), float(row["tokens_per_second_per_gpu"])))
    print("\n| Jobs | Count | Our first | A median layout |\n|---|--:|--:|--:|")
    for name, has in (("All", lambda n: True), ("On one node", lambda n: n <= 8)):
        chosen = [runs for job, runs in jobs.items() if len(runs) >= 5 and has(job[0])]
        speeds = [[speed for _, speed in sorted(runs, key=lambda run: run[0])] for runs in chosen]
        ours = statistics.median(1 - own[0] / max(own) for own in speeds)
        usual = statistics.median(1 - statistics.median(own) / max(own) for own in speeds)
        print(f"| {name} | {len(chosen)} | {ours:.0%} | {usual:.0%} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("runs", nargs="?")
    parser.add_argument("--against")
    given = parser.parse_args()
    if given.runs:
        ranking(given.runs)
    if given.against:
        against(given.against)
    speed()
