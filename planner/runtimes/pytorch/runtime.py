"""The target `pytorch`: eager PyTorch, on CUDA unless the CPU is asked for."""

from collections.abc import Sequence
from dataclasses import dataclass

from liverange.analysis.target import Target
from liverange.ir.graph import Node
from liverange.ir.ops.base import View
from liverange.ir.symbolic.dims import Dim
from liverange.jobs.devices import Device
from liverange.jobs.runtime import Allocator, Overhead, Runtime, cuda_overhead
from liverange.runtimes.pytorch.kernels import cuda_scratch
from liverange.runtimes.pytorch.process import CACHING, EXPANDABLE


@dataclass(frozen=True)
class PyTorchOnCuda(Runtime):
    def scratch(self, node: Node) -> Sequence[Dim]:
        return cuda_scratch(node)

    def allocators(self) -> tuple[Allocator, ...]:
        return CACHING, EXPANDABLE

    def overhead(self, device: Device | None, ranks: int) -> Overhead:
        return cuda_overhead(ranks)

    def placed_on(self, device: Device | None, backend: str | None) -> Runtime:
        return PyTorchOnCpu() if backend == "cpu" else self


@dataclass(frozen=True)
class PyTorchOnCpu(Runtime):
    """Its tensors come straight from `malloc`."""

    def overhead(self, device: Device | None, ranks: int) -> Overhead:
        return Overhead()

    def runs_on(self, device: Device) -> bool:
        return False


PYTORCH = Target(
    "pytorch",
    "eager PyTorch, with its views and what autograd and variables keep",
    leaves_out="the workspaces of cuDNN and of custom kernels",
    views=frozenset(View),
    overwrites=True,
    holds_inputs=True,
    holds_variables=True,
    runtime=PyTorchOnCuda(),
)
