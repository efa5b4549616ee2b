"""Each model after `shrink`, beside the original with and without its memory pattern.

    python benchmarks/shrink.py                       # models that are built here
    python benchmarks/shrink.py MODEL.onnx batch=8 seq=512 [OTHER.onnx ...]

A fresh process makes a default session on one thread and runs it three times, and that is
done twice. Its highest resident size and its least CPU time are set beside the original's. The
search's CPU time is given in cold analyses of the same model. It needs Linux.
"""

import json
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

MIB = 2**20
ROUNDS = 2
"""The models take turns, since a shared machine's speed drifts."""

Case = tuple[Path, dict[str, int]]


def run_session(path: str, shapes: dict[str, list[int]], pattern: bool) -> list[float]:
    import numpy as np
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.enable_mem_pattern = pattern
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    dtypes = {"tensor(float)": "float32", "tensor(double)": "float64"}
    inputs = {
        each.name: np.ones(shapes[each.name], dtypes.get(each.type, each.type[7:-1]))
        for each in session.get_inputs()
    }
    seconds = []
    for _ in range(3):
        start = time.process_time()
        session.run(None, inputs)
        seconds.append(time.process_time() - start)
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return [1024 * int(peak), min(seconds)]


def timed(*words: object) -> tuple[str, float]:
    """A child's output and CPU time."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    output = subprocess.run(list(map(str, words)), stdout=subprocess.PIPE, text=True, check=True)
    return output.stdout, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def in_process(job: list[object]) -> list[float]:
    return json.loads(timed(sys.executable, __file__, "--session", json.dumps(job))[0])


def row(path: Path, dims: dict[str, int], saved: Path) -> list[str]:
    import liverange as lr

    command = Path(sys.executable).with_name("liverange")
    question = [path, *(f"--dim={name}={size}" for name, size in dims.items()), "--sizes=fixed"]
    analysis = timed(command, "analyze", *question, "--target=onnxruntime")[1]
    output, search = timed(command, "shrink", *question, "--save", saved, "--json")
    shapes = {
        tensor.name: [eval(str(size), {}, {**dims, "dims": dims}) for size in tensor.shape]
        for tensor in lr.load(path).inputs
    }
    jobs = [[str(file), shapes, on] for file, on in ((path, True), (path, False), (saved, True))]
    rounds = [list(map(in_process, jobs)) for _ in range(ROUNDS)]
    (memory, seconds), *others = (
        (max(size for size, _ in runs), min(took for _, took in runs)) for runs in zip(*rounds)
    )
    result = json.loads(output)
    return [
        f"{path.stem}, {' x '.join(map(str, next(iter(shapes.values()))))}",
        f"{memory / MIB:.0f}",
        *(f"{size / MIB:.0f} in {took / seconds:.2f}" for size, took in others),
        f"{result['required_bytes']['after'] / MIB:.0f}",
        f"{result['extra_work']:.0%}",
        f"{search / analysis:.0f}",
    ]


def built(folder: Path) -> Iterator[Case]:
    import onnx

    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support.networks import convolutional, transformer

    for name, (model, dims) in {"encoder": transformer(0, 7), "image": convolutional(0, 4)}.items():
        onnx.save(model, folder / f"{name}.onnx")
        yield folder / f"{name}.onnx", dims


def given(words: list[str]) -> list[Case]:
    cases: list[Case] = []
    for word in words:
        name, _, size = word.rpartition("=")
        if name:
            cases[-1][1][name] = int(size)
        else:
            cases.append((Path(word), {}))
    return cases


def main(words: list[str]) -> None:
    if words[:1] == ["--session"]:
        print(json.dumps(run_session(*json.loads(words[1]))))
        return
    head = ["Model", "Original", "No pattern", "Shrunk", "Required", "Added work", "Search"]
    print(f"| {' | '.join(head)} |\n|---|{'--:|' * (len(head) - 1)}")
    with tempfile.TemporaryDirectory() as name:
        for path, dims in given(words) or built(Path(name)):
            print(f"| {' | '.join(row(path, dims, Path(name) / 'small.onnx'))} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
