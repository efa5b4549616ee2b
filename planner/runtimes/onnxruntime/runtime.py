"""The target `onnxruntime`. Its rules are imported when they are first needed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from liverange.analysis.target import Target
from liverange.ir.graph import Graph, Node
from liverange.ir.ops.base import View
from liverange.ir.symbolic.dims import Dim
from liverange.jobs.devices import Device
from liverange.jobs.job import Job
from liverange.jobs.runtime import Allocator, Overhead, Process, Runtime

# Python with numpy and onnxruntime 1.32 has 45 MiB resident, and 55 to 60 MiB once a session has
# run. benchmarks/onnxruntime_process.py measures it.
_OWN_BYTES = 64 * 2**20
_WIDEST_BLOCK = 16


@dataclass(frozen=True)
class SessionArena(Allocator):
    name = "onnxruntime"
    is_replayed = is_erratic = True
    is_portable = False

    def process(self, job: Job) -> Process:
        from liverange.runtimes.onnxruntime.session import Session

        return Session(job)


@dataclass(frozen=True)
class OnnxRuntime(Runtime):
    title = "ONNX Runtime on the CPU"
    has_own_arena = True

    block: int = 8
    """The floats in a vector, to which it pads channels: 8 with AVX2, and 16 with AVX-512."""
    optimises: bool = True

    def rewrite(self, graph: Graph, target: Target) -> Graph:
        from liverange.runtimes.onnxruntime.optimiser import optimised, with_casts

        return optimised(graph, self.block) if self.optimises else with_casts(graph)

    def without_fusions(self) -> Runtime:
        return replace(self, optimises=False)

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
            yield "most x86-64 CPU kernels take no float16, so those nodes are counted in float32."
        if self.block < _WIDEST_BLOCK and any(map(_has_narrow_blocks, nodes)):
            yield (
                "convolutions are planned for AVX2, which pads channels to 8. With AVX-512 they "
                "are padded to 16, and some of this model's then need more."
            )


def _does_nothing(node: Node) -> bool:
    if node.op.name in ("Cast", "CastLike"):
        return node.reads[0].dtype == node.writes[0].dtype
    if node.op.name == "Dropout" and len(node.writes) == 1:
        training = node.inputs[2] if len(node.inputs) > 2 else None
        return training is None or training.type.value == (0,)
    return False


def _has_narrow_blocks(node: Node) -> bool:
    is_blocked = node.op.domain == "com.microsoft.nchwc" and node.op.name == "Conv"
    return is_blocked and (node.reads[1].type.known_shape or (0,))[0] % _WIDEST_BLOCK != 0


ONNXRUNTIME = Target(
    "onnxruntime",
    "ONNX Runtime on the CPU, with its fusions, views, folding and scratch",
    leaves_out="outputs that are kept from run to run, and runs at other shapes",
    views=frozenset({View.FLAT}),
    folds=True,
    holds_inputs=True,
    order="onnxruntime",
    runtime=OnnxRuntime(),
)
