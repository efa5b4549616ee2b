"""TFLite Micro's interpreter as a process, whose memory is its arena."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from liverange.frontends.tflite.importer import TfliteOrigin, graph_of
from liverange.frontends.tflite.model import Model
from liverange.frontends.tflite.ops import operator_of
from liverange.frontends.tflite.reader import read_bytes
from liverange.frontends.tflite.writer import serialized
from liverange.jobs.job import Job
from liverange.jobs.runtime import PackedModel, Part, Process
from liverange.runtimes.tflite_micro import arena
from liverange.runtimes.tflite_micro.builds import (
    ANY,
    BUILDS,
    CHOICES,
    REFERENCE,
    REFERENCE_32,
    Build,
)
from liverange.runtimes.tflite_micro.offline import OfflinePlan, plan_offline
from liverange.runtimes.tflite_micro.refusals import refusals, unknowns
from liverange.support.errors import UsageError
from liverange.support.notes import Note

_TAIL = {
    arena.KERNEL_DATA: "such as two integers for each output channel",
    arena.RECORDS: "one for each tensor and operator",
    arena.VARIABLES: "kept from one invocation to the next",
    arena.INTERPRETER: "its allocators",
}


class Interpreter(Process):
    def __init__(self, job: Job, kernels: str) -> None:
        super().__init__(job)
        self.kernels, self.builds = kernels, CHOICES[kernels]
        lifetimes = job.usages[0].lifetimes
        if not isinstance(origin := lifetimes.graph.origin, TfliteOrigin):
            raise UsageError("TFLite Micro runs .tflite files. Name another target.", "target")
        self.origin, self.model = origin, origin.in_order(lifetimes.steps)
        self._layouts: dict[Build, arena.Layout] = {}

    @cached_property
    def layout(self) -> arena.Layout:
        """That of the build which needs most."""
        return max(map(self._lay_out, self.builds), key=lambda layout: layout.size)

    @property
    def reserved(self) -> int:
        return self.layout.head

    @property
    def least(self) -> int:
        return self.layout.size

    @property
    def floor(self) -> int:
        return 0  # Under an offline plan, live tensors may overlap.

    @property
    def failure(self) -> str:
        return "not with the interpreter's own records"

    def refusals(self) -> Iterator[Note]:
        return iter(self._refusals)

    def doubts(self) -> Iterator[Note]:
        return iter(unknowns(self.model, self.builds[0]))

    def parts(self) -> list[Part]:
        layout = self.layout
        planner = (
            "at the file's own offsets" if self.model.offsets else "as its planner places them"
        )
        within = [
            Part("head_bytes", "head", layout.head, f"activations and scratch, {planner}"),
            *(
                Part("tail_bytes", name, layout.tail.get(name, 0), what)
                for name, what in _TAIL.items()
            ),
            Part(
                "planning_bytes",
                "planning",
                layout.planning,
                "padding, and room to allocate tensors",
            ),
        ]
        return [
            Part("required_bytes", "Arena", layout.size, layout.build.description, True),
            *(part for part in within if part.size),
            Part(
                "flash_bytes",
                "Flash",
                self._file_bytes,
                "the model's file, outside the arena",
                True,
            ),
        ]

    @property
    def declaration(self) -> str:
        if self._refusals or any(self.doubts()):
            return ""
        return (
            f"constexpr int kTensorArenaSize = {self.least};\n"
            "alignas(16) uint8_t tensor_arena[kTensorArenaSize];"
        )

    def notes(self) -> Iterator[Note]:
        yield from (*self._refusals, *self.doubts())
        if count := len(self.model.resource_variables()):
            yield Note(
                "resource-variables",
                f"the arena includes MicroResourceVariables::Create(allocator, {count}), which the "
                "interpreter must be given.",
            )

    def remarks(self) -> list[str]:
        """What the arena would be in the builds that were not chosen."""
        sizes = self._sizes
        if self._refusals or self.kernels not in (ANY, REFERENCE.name):
            return []
        saved = sizes[REFERENCE.name] - sizes[REFERENCE_32.name]
        others = ", ".join(f"{name} {size:,}" for name, size in sizes.items())
        return [f"32-bit pointers save {saved:,} bytes. The arena by --kernels: {others}."]

    def figures(self) -> dict[str, Any]:
        layout = self.layout
        return {
            "flash_bytes": self._file_bytes,
            "tensor_arena": {
                "kernels": layout.build.name,
                "head_bytes": layout.head,
                "tail_bytes": layout.tail_bytes,
                "planning_bytes": layout.planning,
                "has_offline_plan": self.model.offsets is not None,
                "bytes_by_kernels": self._sizes,
            },
        }

    def model_file(self) -> bytes:
        """A file that had an offline plan gets a new one, for its new order."""
        if self.model is self.origin.model or not self.origin.model.offsets or self._refusals:
            return serialized(self.model)
        return serialized(self.plan_offline(self.model).model)

    def packed(self, time_limit: float, limit: int | None) -> PackedModel:
        if self._refusals:
            raise UsageError(
                f"there is no arena to pack, since {self._refusals[0]}", code="refused"
            )
        plan = self.plan_offline(self.model, time_limit, limit)
        data = serialized(plan.model)
        graph = graph_of(read_bytes(data), self.origin.path)
        names = {record: name for name, record in self.origin.tensors.items()}
        nodes = {operator_of(node): node.name for node in self.job.usages[0].trace.steps}
        steps = [(nodes[op], op.name) if op else ("call", "") for op in plan.operators]
        tensors = [[names.get(t, t.name) for t in group.members] for group in plan.groups]
        blocks = [group.block for group in plan.groups]
        return PackedModel(data, graph, blocks, tensors, plan.packing, steps, plan.notes)

    def plan_offline(
        self, model: Model, time_limit: float = 0, limit: int | None = None
    ) -> OfflinePlan:
        return plan_offline(model, self.builds, self.kernels != ANY, time_limit, limit)

    @cached_property
    def _refusals(self) -> list[Note]:
        return refusals(self.model, self.builds)

    @property
    def _sizes(self) -> dict[str, int]:
        return {build.name: self._lay_out(build).size for build in BUILDS}

    def _lay_out(self, build: Build) -> arena.Layout:
        if build not in self._layouts:
            self._layouts[build] = arena.lay_out(self.model, build)
        return self._layouts[build]

    @cached_property
    def _file_bytes(self) -> int:
        return len(self.model.source if self._refusals else serialized(self.model))
