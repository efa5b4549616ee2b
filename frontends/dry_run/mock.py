"""Builds the dry GPU, a mock of the CUDA runtime on which kernels do nothing.

    python -m liverange.frontends.dry_run.mock ARGS...

runs Python with those arguments on the bare mock, as the benchmarks do. Nothing is confined or
patched then, and whatever a kernel would compute is junk. assets/dry_gpu.c lists the variables of
the environment that describe the device.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata, util
from pathlib import Path

from liverange.support.errors import UsageError

_SOURCE = Path(__file__).with_name("assets") / "dry_gpu.c"
_INSTALL = "pip install 'torch==2.14.*'"
_TORCH = "2.14."
_HEADERS = ("cuda.h", "cuda_runtime_api.h", "cuda_profiler_api.h", "cublas_api.h", "cublasLt.h")
_DECLARED = re.compile(r"\b(?:CUDAAPI|CUDARTAPI|CUBLASWINAPI)\s+(cu\w+)\s*\(")
_RENAMED = re.compile(r"#\s*define\s+cu\w+\s+(?:\w+\()?(cu\w+_v\d)\b")
_UNDECLARED = (
    *("__cudaGetKernel", "__cudaInitModule", "__cudaLaunchKernel", "__cudaPopCallConfiguration"),
    *("__cudaRegisterFatBinaryEnd", "__cudaRegisterFunction", "__cudaRegisterVar"),
    *("__cudaUnregisterFatBinary", "cudaProfilerStart", "cudaProfilerStop"),
)
_LEFT_OUT = re.compile(r"cuGetProcAddress|cublas\w*(String|Name|Version)$")
"""A stub would hand its caller a pointer that leads nowhere."""


def check_installation() -> None:
    """Raises an error with the line that installs what is missing."""
    if sys.platform != "linux":
        raise _missing("runs on Linux only. On Windows, use WSL 2.")
    try:
        version = metadata.version("torch")
    except metadata.PackageNotFoundError:
        raise _missing(f"needs PyTorch's CUDA build, but no GPU: {_INSTALL}") from None
    if not version.startswith(_TORCH) or not _include_folders():
        raise _missing(
            f"needs PyTorch {_TORCH}x built for CUDA 13, and this environment has {version}. "
            f"No GPU is needed: pip uninstall -y torch && {_INSTALL}"
        )
    if not _compiler():
        raise _missing("needs a C compiler to build its mock GPU: apt install gcc")


def build(folder: Path) -> dict[str, str]:
    """Compiles the mock into a folder. Gives the variables that put a process on it."""
    check_installation()
    includes = _include_folders()
    library, stubs = folder / "libcuda.so.1", folder / "stubs.c"
    stubs.write_text(_stubs(includes), "utf-8")
    command = [
        *(_compiler(), "-w", "-fPIC", "-shared", "-Wl,-soname,libcuda.so.1", "-o", str(library)),
        *(f"-I{include}" for include in includes),
        *(str(_SOURCE), str(stubs), "-ldl", "-lpthread"),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise _missing(f"could not compile its mock GPU: {done.stderr.strip()[-600:]}")
    (folder / "libcuda.so").symlink_to(library.name)
    return {
        "LD_PRELOAD": _before(library, "LD_PRELOAD"),
        "LD_LIBRARY_PATH": _before(folder, "LD_LIBRARY_PATH"),
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",
        "USE_PYTORCH_KERNEL_CACHE": "0",  # A real GPU must never be given the mock's kernels.
    }


def _missing(text: str) -> UsageError:
    return UsageError(f"dry-run {text}", code="missing-extra")


def _compiler() -> str:
    return shutil.which("gcc") or shutil.which("cc") or shutil.which("clang") or ""


def _before(path: Path, variable: str) -> str:
    return os.pathsep.join(filter(None, [str(path), os.environ.get(variable)]))


def _package_folders(name: str) -> list[Path]:
    spec = util.find_spec(name)
    return [Path(folder) for folder in spec.submodule_search_locations or ()] if spec else []


def _include_folders() -> list[Path]:
    """CUDA's headers come with PyTorch's wheels: most with the runtime, the rest with Triton."""
    runtime = [folder / "cu13/include" for folder in _package_folders("nvidia")]
    runtime = [folder for folder in runtime if (folder / "cuda_runtime_api.h").is_file()]
    triton = [folder / "backends/nvidia/include" for folder in _package_folders("triton")]
    has_cuda = any((f / "lib/libtorch_cuda.so").is_file() for f in _package_folders("torch"))
    return runtime + triton if has_cuda and runtime and triton else []


def _stubs(includes: list[Path]) -> str:
    """Every entry point succeeds and does nothing, unless dry_gpu.c defines it."""
    names = set(_UNDECLARED)
    for header in _HEADERS:
        if path := next((f / header for f in includes if (f / header).is_file()), None):
            text = path.read_text("utf-8", "replace")
            names.update(_DECLARED.findall(text), _RENAMED.findall(text))
    lines = [
        f'int {name}(void) __attribute__((weak, alias("nothing")));'
        for name in sorted(names)
        if not _LEFT_OUT.match(name)
    ]
    return "\n".join(["static int nothing(void) { return 0; }", *lines, ""])


def _main() -> int:
    with tempfile.TemporaryDirectory(prefix="liverange-") as folder:
        try:
            variables = {"OMP_NUM_THREADS": "1", **os.environ, **build(Path(folder))}
        except UsageError as error:
            sys.exit(str(error))
        return subprocess.run([sys.executable, *sys.argv[1:]], env=variables).returncode


if __name__ == "__main__":
    sys.exit(_main())
