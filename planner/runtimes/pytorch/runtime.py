"""The target `pytorch`: eager PyTorch, on CUDA unless the CPU is asked for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from liverange.analysis.target import EAGER
from liverange.ir.graph import Node
from liverange.ir.symbolic.dims import Dim
from liverange.jobs.devices import Device
from liverange.jobs.runtime import Allocator, Overhead, Runtime, cuda_overhead
from liverange.runtimes.pytorch.kernels import cuda_scratch
from liverange.runtimes.pytorch.process import Caching, Expandable


@dataclass(frozen=True)
class PyTorchOnCuda(Runtime):
    title = "PyTorch on CUDA"

    capability: float | None = None

    def scratch(self, node: Node) -> Sequence[Dim]:
        return cuda_scratch(node)

    def allocators(self) -> tuple[Allocator, ...]:
        return Caching(self.capability), Expandable(self.capability)

    def overhead(self, device: Device | None, ranks: int) -> Overhead:
        return cuda_overhead(ranks)

    def placed_on(self, device: Device | None, backend: str | None) -> Runtime:
        if backend == "cpu":
            return PyTorchOnCpu()
        return PyTorchOnCuda(device.capability) if device else self


@dataclass(frozen=True)
class PyTorchOnCpu(Runtime):
    """Its tensors come straight from `malloc`."""

    title = "PyTorch on the CPU"

    def overhead(self, device: Device | None, ranks: int) -> Overhead:
        return Overhead()

    def runs_on(self, device: Device) -> bool:
        return False


PYTORCH = replace(EAGER, runtime=PyTorchOnCuda())
