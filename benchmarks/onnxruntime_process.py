"""`required_bytes` and the arena's replay, beside whole processes that run ONNX Runtime.

    python benchmarks/onnxruntime_process.py [--seed N] [--count N] [--exports FOLDER]

Each model is saved with its weights inside and with external data. A fresh Python process makes a
default session and runs it three times, and its highest resident size is the truth. The arena's
regions come from the runtime's log and their touched pages from mincore, in a second process in
which glibc maps every region afresh. It needs Linux with glibc.
"""

import argparse
import random
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import onnx
import onnxruntime
from onnxruntime_exports import exports

from liverange import Plan

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.networks import convolutional, quantised, transformer
from support.processes import measure
from support.sessions import planned

MIB = 2**20
MAPPED = {"MALLOC_MMAP_THRESHOLD_": "65536"}
NO_PATTERN = {"enable_mem_pattern": False}
NO_ARENA = dict.fromkeys(("enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse"), False)
# The first of `Session.cures`, in its order, as SessionOptions and variables.
CURES = {
    "No pattern": (0, NO_PATTERN, {}),
    "Fixed threshold": (1, {}, MAPPED),
    "No pattern, fixed threshold": (3, NO_PATTERN, MAPPED),
    "No arena, fixed threshold": (4, NO_ARENA, MAPPED),
}
FAMILIES = {
    "convolutional": lambda seed: convolutional(seed, 4),
    "transformer": lambda seed: transformer(seed, 7),
    "float16 transformer": lambda seed: transformer(seed, 6, "float16"),
    "dynamic int8 transformer": lambda seed: quantised(*transformer(seed, 6), "dynamic"),
    "static int8 convolutional": lambda seed: quantised(*convolutional(seed, 4), "QUInt8"),
}

Case = tuple[str, onnx.ModelProto, dict[str, int]]


class Result(NamedTuple):
    """Each error is ours over the measured figure, less 1."""

    is_arena_exact: bool
    errors: dict[str, float]
    shares: dict[str, float]
    """What each setting took, of what the defaults did."""


def seeded(seed: int, count: int) -> Iterator[Case]:
    for name, build in FAMILIES.items():
        for each in range(seed, seed + count):
            yield f"{name} {each}", *build(each)


def _replayed(plan: Plan) -> int:
    """Without the allowance, which is there to cover the errors that this script finds."""
    return plan.required_bytes - plan.allowance_bytes


def compared(name: str, model: onnx.ModelProto, dims: dict[str, int], folder: Path) -> Result:
    inline, external = folder / "inline.onnx", folder / "external.onnx"
    onnx.save(model, inline)
    (folder / "weights").unlink(missing_ok=True)
    onnx.save(model, external, save_as_external_data=True, location="weights")
    plan, took = planned(inline, dims), measure(inline, dims)["peak"]
    arena, took_external = measure(inline, dims, variables=MAPPED), measure(external, dims)["peak"]
    errors = {
        "Touched": plan.touched_bytes / arena["touched"] - 1,
        "Required, inline weights": _replayed(plan) / took - 1,
        "Required, external weights": _replayed(planned(external, dims)) / took_external - 1,
    }
    shares = {"Required, external weights": took_external / took}
    cures = list(plan.basis.footprint.fullest.cures())
    for label, (index, settings, variables) in CURES.items():
        cured = measure(inline, dims, settings, variables)["peak"]
        errors[label] = (cures[index].process.least + plan.overhead_bytes) / cured - 1
        shares[label] = cured / took
    shares["No arena"] = measure(inline, dims, NO_ARENA)["peak"] / took
    touched, of_inline, of_external, *_ = errors.values()
    cells = [
        name,
        f"{arena['reserved'] / MIB:.0f} ({plan.reserved_bytes / MIB:.0f})",
        f"{arena['touched'] / MIB:.1f} ({touched:+.1%})",
        f"{took / MIB:.0f} ({of_inline:+.1%})",
        f"{took_external / MIB:.0f} ({of_external:+.1%})",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return Result(plan.reserved_bytes == arena["reserved"], errors, shares)


def summarise(results: list[Result]) -> None:
    exact = sum(result.is_arena_exact for result in results)
    print(f"\nThe arena's regions are exact for {exact} of {len(results)}.\n")
    print("| Figure | Median error | Lowest | Highest | Within 10% | Took, of the defaults |")
    print("|---|--:|--:|--:|--:|--:|")
    for label in dict.fromkeys([*results[0].errors, *results[0].shares]):
        cells = [label, *[""] * 5]
        if errors := [each.errors[label] for each in results if label in each.errors]:
            cells[1:4] = (f"{pick(errors):+.1%}" for pick in (statistics.median, min, max))
            cells[4] = str(sum(abs(error) <= 0.1 for error in errors))
        if shares := [each.shares[label] for each in results if label in each.shares]:
            cells[5] = f"{statistics.median(shares):.2f} ({min(shares):.2f} to {max(shares):.2f})"
        print(f"| {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=random.randrange(1000, 10_000))
    parser.add_argument("--count", type=int, default=4, help="seeded models of each family")
    parser.add_argument("--exports", type=Path, help="keep the exports of hub models here")
    parser.add_argument("--no-exports", action="store_true", help="only the seeded models")
    args = parser.parse_args()
    print(f"onnxruntime {onnxruntime.__version__}, seed {args.seed}, MiB measured (and ours)\n")
    print("| Model | Arena | Touched | Process, inline weights | Process, external weights |")
    print("|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        results = [compared(*case, folder) for case in seeded(args.seed, args.count)]
        for case in () if args.no_exports else exports(args.exports or folder):
            results.append(compared(*case, folder))
    summarise(results)


if __name__ == "__main__":
    main()
