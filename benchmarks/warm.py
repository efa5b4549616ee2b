"""A warm `train` of a config not seen before, beside an earlier commit's.

    python benchmarks/warm.py [COMMIT]

Each side plans 30 configs like Llama-3-8B's in one process, and the figure is the median CPU time
for `peak_bytes`. It needs the repository's history.
"""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
RELEASED = "ba03065"
PLANS = """
import json, statistics, time, liverange
times, peaks = [], []
for step in range(31):
    start = time.process_time()
    keys = {"intermediate_size": 14336 + 64 * step}
    peaks.append(liverange.train("llama-3-8b", batch=1, seq=4096, set=keys).peak_bytes)
    times.append(time.process_time() - start)
print(json.dumps([statistics.median(times[1:]), peaks]))
"""


def lay_out(commit: str, folder: Path) -> None:
    """That commit's three folders, as the one package that they install as."""
    command = ["git", "archive", commit, "planner", "ir", "frontends"]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(command, cwd=ROOT))) as archive:
        archive.extractall(folder, filter="data")
    package = (folder / "planner").rename(folder / "liverange")
    for name in ("ir", "frontends"):
        (folder / name).rename(package / name)


def measure(path: str) -> tuple[float, list[int]]:
    environment = os.environ | {"PYTHONPATH": path}
    seconds, peaks = json.loads(
        subprocess.check_output([sys.executable, "-c", PLANS], env=environment)
    )
    return seconds, peaks


def main() -> None:
    commit = sys.argv[1] if sys.argv[1:] else RELEASED
    with tempfile.TemporaryDirectory() as folder:
        lay_out(commit, Path(folder))
        (before, old), (now, new) = measure(folder), measure("")
    print(f"{commit}: {before:.3f} s. Now: {now:.3f} s, or {now / before:.2f} of that.")
    print(f"The peaks are {'the same' if old == new else 'different'}.")


if __name__ == "__main__":
    main()
