"""The target `onnxruntime`. Its rules are imported when they are first needed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from liverange.analysis.target import Target
from liverange.ir.graph import Graph, Node
from liverange.ir.ops.base import View
from liverange.ir.symbolic.dims import Dim
from liverange.jobs.devices import Device
from liverange.jobs.job import Job
from liverange.jobs.runtime import Allocator, Overhead, Process, Runtime, cuda_overhead
from liverange.support.notes import Note

# Python with numpy and onnxruntime 1.32 has 45 MiB resident, and 55 to 60 MiB once a session has
# run. benchmarks/onnxruntime_process.py measures it.
_OWN_BYTES = 64 * 2**20
_USUAL_BLOCK = 8


@dataclass(frozen=True)
class SessionArena(Allocator):
    name = "onnxruntime"
    is_replayed = is_erratic = serves = True
    is_portable = False

    def process(self, job: Job) -> Process:
        from liverange.runtimes.onnxruntime.session import CpuSessions

        return CpuSessions(job)


@dataclass(frozen=True)
class CudaArena(SessionArena):
    is_unified: bool = False

    def process(self, job: Job) -> Process:
        from liverange.runtimes.onnxruntime.cuda import CudaSessions

        return CudaSessions(job, self.is_unified)


@dataclass(frozen=True)
class OnnxRuntime(Runtime):
    title = "ONNX Runtime on the CPU"
    has_own_arena = True

    block: int | None = None
    """The floats in a vector, to which it pads channels: 8 with AVX2, and 16 with AVX-512. Without
    one, the tensors are those of AVX2, and what the process requires covers both."""

    def is_usual_for(self, graph: Graph) -> bool:
        if graph.origin is None or graph.traced:
            return False
        from liverange.frontends.onnx.importer import OnnxOrigin

        return isinstance(graph.origin, OnnxOrigin)

    def placed_on(self, device: Device | None, backend: str | None) -> Runtime:
        if backend == "cuda" or (backend is None and device and device.capability):
            return OnnxRuntimeOnCuda(is_unified=bool(device and device.unified))
        return self

    def rewrite(self, graph: Graph, target: Target) -> Graph:
        from liverange.runtimes.onnxruntime.optimiser import optimised

        return optimised(graph, self.block or _USUAL_BLOCK)

    def aliases(self, graph: Graph) -> Mapping[Node, bool]:
        """An output of the graph gets storage of its own, even where it is a view."""
        outputs = (tensor for tensor in graph.outputs if tensor in graph.producers)
        copies = dict.fromkeys(map(graph.producers.__getitem__, outputs), False)
        return dict.fromkeys(filter(_does_nothing, graph.nodes), True) | copies

    def scratch(self, node: Node) -> Sequence[Dim]:
        from liverange.runtimes.onnxruntime.scratch import scratch

        return scratch(node.op, node)

    def allocators(self) -> tuple[Allocator, ...]:
        return (SessionArena(),)

    def overhead(self, device: Device | None, ranks: int) -> Overhead:
        return Overhead(_OWN_BYTES, "Python and the runtime")

    def runs_on(self, device: Device) -> bool:
        return False

    def caveats(self, nodes: Sequence[Node]) -> Iterator[str]:
        from liverange.runtimes.onnxruntime.casts import AddedCast

        if any(isinstance(node.op, AddedCast) for node in nodes):
            words = (
                "most x86-64 CPU kernels take no float16, so those nodes are counted in float32."
            )
            yield Note("widened-float16", words)


@dataclass(frozen=True)
class OnnxRuntimeOnCuda(OnnxRuntime):
    title = "ONNX Runtime's CUDA provider"
    assumes = "the CUDA provider, with its fusions and workspaces"

    is_unified: bool = False

    def rewrite(self, graph: Graph, target: Target) -> Graph:
        from liverange.runtimes.onnxruntime.optimiser import optimised

        return optimised(graph, None)

    def scratch(self, node: Node) -> Sequence[Dim]:
        from liverange.runtimes.onnxruntime.cuda import scratch

        return scratch(node)

    def allocators(self) -> tuple[Allocator, ...]:
        return (CudaArena(self.is_unified),)

    def overhead(self, device: Device | None, ranks: int) -> Overhead:
        return cuda_overhead(ranks)

    def runs_on(self, device: Device) -> bool:
        return bool(device.capability)


def _does_nothing(node: Node) -> bool:
    if node.op.name in ("Cast", "CastLike"):
        return node.reads[0].dtype == node.writes[0].dtype
    if node.op.name == "Dropout" and len(node.writes) == 1:
        training = node.inputs[2] if len(node.inputs) > 2 else None
        return training is None or training.type.value == (0,)
    return False


ONNXRUNTIME = Target(
    "onnxruntime",
    "ONNX Runtime on the CPU, with its fusions, views, folding and scratch",
    leaves_out="what your own code holds, such as outputs that it keeps",
    views=frozenset({View.FLAT}),
    folds=True,
    holds_inputs=True,
    order="onnxruntime",
    runtime=OnnxRuntime(),
)
