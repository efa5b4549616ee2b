"""The plan of ONNX Runtime's CUDA provider, beside the real provider on the dry GPU.

    python benchmarks/onnxruntime_cuda.py MODEL.onnx:batch=8,seq=256 ...

It needs PyTorch's CUDA build, for CUDA's headers and libraries, and onnxruntime-gpu in the place of
onnxruntime. The provider's optimiser, kernels' requests and arena are real. Kernels compute
nothing and cuDNN asks for no workspace, so the plan is made without that workspace too.

Each model serves requests of one size, and then of varying sizes. It does so on a device of no
limit, and on one with just the plan's arena, without the allowance and the context.
"""

import ctypes
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from importlib import util
from pathlib import Path
from unittest import mock

MIB = 2**20
DTYPES = {"float": "float32"}


def serve(path: str, dims: dict[str, int], sizes: str) -> None:
    """Prints the bytes of the device that are in use in the end."""
    import numpy as np
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CUDAExecutionProvider"])
    session.disable_fallback()
    rng = random.Random(0)
    smaller = [
        {n: max(1, round(v * rng.uniform(0.25, 1))) for n, v in dims.items()} for _ in range(6)
    ]
    for each in [*(smaller + smaller[:3] if sizes == "varying" else ()), dims, dims, dims]:
        feeds = {}
        for given in session.get_inputs():
            dtype = given.type[len("tensor(") : -1]
            shape = [each.get(size, size) for size in given.shape]
            feeds[given.name] = np.ones(shape, DTYPES.get(dtype, dtype))
        session.run(None, feeds)
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    ctypes.CDLL(None).cudaMemGetInfo(ctypes.byref(free), ctypes.byref(total))
    print(total.value - free.value)


def package(name: str) -> Path:
    return Path(util.find_spec(name).submodule_search_locations[0])


def dry_gpu(folder: Path) -> dict[str, str]:
    from liverange.frontends.dry_run.mock import build

    variables, nvidia = build(folder), package("nvidia")
    provider = package("onnxruntime") / "capi/libonnxruntime_providers_cuda.so"
    names = {
        name.decode() for name in re.findall(rb"\0(cudnn[A-Z]\w+)(?=\0)", provider.read_bytes())
    }
    stubs = folder / "cudnn_stubs.c"
    stubs.write_text(
        "".join(f"__attribute__((weak)) int {n}(void) {{ return 0; }}\n" for n in names)
    )
    includes = [nvidia / "cu13", nvidia / "cudnn", package("triton") / "backends/nvidia"]
    command = ["gcc", "-w", "-fPIC", "-shared", *(f"-I{each}/include" for each in includes)]
    source = Path(__file__).with_name("dry_cudnn.c")
    subprocess.run([*command, source, stubs, "-o", folder / "libcudnn.so.9"], check=True)
    (folder / "libcudnn.so").symlink_to("libcudnn.so.9")
    variables["LD_LIBRARY_PATH"] += f":{nvidia}/cu13/lib"
    return os.environ | variables


def row(path: str, dims: dict[str, int], sizes: str, variables: dict[str, str]) -> list[str]:
    import liverange
    from liverange.runtimes.onnxruntime import cuda

    def measure(**more: str) -> int | None:
        command = [sys.executable, __file__, "--serve", json.dumps([path, dims, sizes])]
        done = subprocess.run(command, env=variables | more, capture_output=True)
        return None if done.returncode else int(done.stdout)

    with mock.patch.object(cuda, "cudnn_workspace", return_value=0):
        plan = liverange.plan(path, dims, backend="cuda", sizes=sizes)
        reserved = plan.reserved_bytes
    took, runs = measure(), measure(DRY_GPU_BYTES=str(reserved)) is not None
    real = "fails" if took is None else f"{took / MIB:,.0f}"
    return [f"{real} ({reserved / MIB:,.0f})", "runs" if runs else "fails"]


def main(cases: list[str]) -> None:
    print("| Model | One size | In that | Varying sizes | In that |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        variables = dry_gpu(Path(folder))
        for case in cases:
            path, _, given = case.rpartition(":")
            dims = {name: int(size) for name, size in re.findall(r"([^=,]+)=(\d+)", given)}
            cells = [c for sizes in ("fixed", "varying") for c in row(path, dims, sizes, variables)]
            shape = " x ".join(map(str, dims.values()))
            print(f"| {Path(path).stem}, {shape} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    serve(*json.loads(sys.argv[2])) if sys.argv[1:2] == ["--serve"] else main(sys.argv[1:])
