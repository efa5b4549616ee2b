"""Our arenas beside TFLite Micro's own, as a model is, after `pack`, and after `shrink`.

    python benchmarks/tflite_micro_arenas.py [FILE.tflite ...]

Needs tflite-micro. Without files it takes the example and some seeded random models. The runtime's
figure is the least arena in which it allocates the model, by bisection. Times are CPU seconds: of
our plan, and of that bisection. A saved model runs in the arena that we give for it.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import liverange as lr
from liverange.frontends.tflite.reader import read_bytes
from liverange.frontends.tflite.writer import serialized

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))

from support import micro  # noqa: E402
from support.tflite_nets import random_net  # noqa: E402

COLUMNS = ["Runtime", "Ours", "Time", "Bisection", "`pack`", "`shrink`", "Saving", "Same outputs"]


def seconds() -> float:
    return sum(os.times()[:4])


def row(data: bytes, saved: Path) -> list[str]:
    start = seconds()
    plan = lr.plan(data, kernels="reference", budget="1GiB")
    fits, planned = plan.fits, seconds()
    if micro.head_and_tail(data) is None:
        return ["refused", "refused" if fits is False else "not refused"]
    least, bisected = micro.least_arena(data), seconds()
    cells = [f"{least:,}", f"{plan.required_bytes:,}"]
    cells += [f"{planned - start:.2f} s", f"{bisected - planned:.2f} s"]
    main = read_bytes(data).main
    counts = len(main.inputs), len(main.outputs)
    expected, is_same = micro.outputs(data, micro.ROOMY, *counts), True
    for command in (lr.pack, lr.shrink):
        command(data, kernels="reference", save=saved)
        ours = lr.plan(saved, kernels="reference").required_bytes
        is_same &= micro.outputs(saved.read_bytes(), ours, *counts) == expected
        cells.append(f"{(after := micro.least_arena(saved.read_bytes())):,}")
    return [*cells, f"{least / after:.2f} x", "yes" if is_same and expected else "NO"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", type=Path)
    files = parser.parse_args().files
    models = {
        path.stem: path.read_bytes() for path in files or [ROOT / "examples/wake_words.tflite"]
    }
    for seed in () if files else range(3):
        models[f"random {seed}"] = serialized(random_net(seed, sizes=(48, 96)))
    _ = lr.plan(serialized(random_net(0))).required_bytes  # So that no row pays for the imports.
    print(f"| Model | {' | '.join(COLUMNS)} |\n|---|{'--:|' * len(COLUMNS)}")
    with tempfile.TemporaryDirectory() as folder:
        for name, data in models.items():
            print(f"| {name} | {' | '.join(row(data, Path(folder, 'saved.tflite')))} |", flush=True)


if __name__ == "__main__":
    main()
