"""A warm `train` of a config not seen before, beside an earlier commit's.

    python benchmarks/warm.py [COMMIT]

Each side plans 30 configs like Llama-3-8B's in one process, under the Trainer on an H100. The
figure is the median CPU time for `required_bytes`. It needs the repository's history.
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
RELEASED = "9c8b67d"
PLANS = """
import json, statistics, sys, time, liverange
job = {"batch": 1, "seq": 4096, "framework": "trainer", "device": "h100-80gb"}
times = []
for step in range(31):
    start = time.process_time()
    keys = {"intermediate_size": 14336 + 64 * step}
    assert liverange.train("llama-3-8b", set=keys, **job, **json.loads(sys.argv[1])).required_bytes
    times.append(time.process_time() - start)
print(statistics.median(times[1:]))
"""


def lay_out(commit: str, folder: Path) -> None:
    """That commit's three folders, as the one package that they install as."""
    command = ["git", "archive", commit, "planner", "ir", "frontends"]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(command, cwd=ROOT))) as archive:
        archive.extractall(folder, filter="data")
    package = (folder / "planner").rename(folder / "liverange")
    for name in ("ir", "frontends"):
        (folder / name).rename(package / name)


def measure(path: str, **options: str) -> float:
    command = [sys.executable, "-c", PLANS, json.dumps(options)]
    return float(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}))


def main() -> None:
    commit = sys.argv[1] if sys.argv[1:] else RELEASED
    with tempfile.TemporaryDirectory() as folder:
        lay_out(commit, Path(folder))
        rounds = [(measure(folder), measure("", sizes="fixed"), measure("")) for _ in range(3)]
    before, fixed, varying = map(min, zip(*rounds))
    print(f"{commit}: {before:.3f} s")
    for name, seconds in (("--sizes fixed", fixed), ("--sizes varying", varying)):
        print(f"{name}: {seconds:.3f} s, or {seconds / before:.2f} of that")


if __name__ == "__main__":
    main()
