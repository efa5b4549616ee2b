"""The `tflite-micro` target. What needs the schema is imported only when a model is planned."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from liverange.analysis.target import Target
from liverange.ir.graph import Graph, Node
from liverange.jobs.devices import Device
from liverange.jobs.job import Job
from liverange.jobs.runtime import Allocator, Overhead, Process, Runtime
from liverange.runtimes.tflite_micro.builds import ALIGNMENT, ANY, CHOICES, aligned, find_kernels
from liverange.support.errors import UsageError


@dataclass(frozen=True)
class GreedyPlanner(Allocator):
    name = "tflite-micro"
    is_replayed = True
    is_portable = False

    kernels: str = ANY

    def process(self, job: Job) -> Process:
        from liverange.runtimes.tflite_micro.process import Interpreter

        return Interpreter(job, self.kernels)


@dataclass(frozen=True)
class TfliteMicro(Runtime):
    title = "TFLite Micro"
    has_own_arena = True
    model_suffix = ".tflite"

    kernels: str = ANY

    def rewrite(self, graph: Graph, target: Target) -> Graph:
        if not all(node.op.domain.startswith("tflite") for node in graph.nodes):
            raise UsageError(
                f"target {target.name} plans .tflite files. Convert the model, or name another.",
                "target",
            )
        if target.align != ALIGNMENT:
            raise UsageError(f"{target.name} aligns to {ALIGNMENT}. Leave --align out.", "align")
        return graph

    def scratch(self, node: Node) -> Sequence[int]:
        """In the first of the builds. The arena has that of each."""
        from liverange.frontends.tflite.ops import operator_of
        from liverange.runtimes.tflite_micro.arena import requests_of

        requests = requests_of(operator_of(node), CHOICES[self.kernels][0])
        return [aligned(size) for size in requests.scratch]

    def with_kernels(self, name: str) -> Runtime:
        return replace(self, kernels=find_kernels(name))

    def allocators(self) -> tuple[Allocator, ...]:
        return (GreedyPlanner(self.kernels),)

    def overhead(self, device: Device | None, ranks: int) -> Overhead:
        return Overhead()

    def runs_on(self, device: Device) -> bool:
        return False


TFLITE_MICRO = Target(
    "tflite-micro",
    "TFLite Micro's arena, with the weights in flash",
    leaves_out="the stack, the operator resolver and the rest of the firmware",
    overwrites=True,
    align=ALIGNMENT,
    runtime=TfliteMicro(),
)
