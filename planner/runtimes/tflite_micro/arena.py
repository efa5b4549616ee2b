"""The whole arena, by a replay of `MicroInterpreter::AllocateTensors`.

The head grows from the start of the arena, and the tail from its end. Before the head is laid out,
its place is borrowed twice: for the tensors that each kernel's `Prepare` opens, and for the
planner's own tables. So the least arena is the largest of three sums, and not always the last.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from liverange.frontends.tflite.model import Model, Operator, TensorDef
from liverange.runtimes.tflite_micro.builds import ALIGNMENT, Build, aligned
from liverange.runtimes.tflite_micro.head import Timeline, place, timeline
from liverange.runtimes.tflite_micro.kernels import Kernel, find_kernel
from liverange.runtimes.tflite_micro.requests import MALFORMED, Requests, int_array, operands

INTERPRETER = "interpreter"
RECORDS = "records"
KERNEL_DATA = "kernel data"
VARIABLES = "variables"

_SCRATCH_REQUESTS_AHEAD = 12  # kMaxScratchBuffersPerOp.
_PLANNER_BYTES = 40  # GreedyMemoryPlanner::per_buffer_size().


@dataclass(frozen=True)
class Layout:
    """The arena of one model in one build, which starts at a multiple of 16."""

    build: Build
    head: int
    tail: Mapping[str, int]
    """Its bytes, by what they hold."""
    size: int
    """The least multiple of 16 in which the model can be allocated."""
    timeline: Timeline
    """What is in the head, with offsets."""

    @property
    def tail_bytes(self) -> int:
        return sum(self.tail.values())

    @property
    def planning(self) -> int:
        """What allocating needs beyond the head and the tail, with the rounding up to 16."""
        return self.size - self.head - self.tail_bytes


def lay_out(model: Model, build: Build) -> Layout:
    requests = {operator: requests_of(operator, build) for operator in model.operators()}
    scratch = {operator: asked.scratch for operator, asked in requests.items() if asked.scratch}
    planned = timeline(model, scratch)
    allocation = _Allocation(model, build, requests)
    allocation.start()
    allocation.initialize_kernels()
    allocation.prepare_kernels()
    allocation.plan(len(planned.buffers))
    allocation.open_inputs_and_outputs()
    height = place(planned.buffers)
    allocation.borrow(height)
    size = aligned(allocation.most)
    return Layout(build, height, dict(allocation.parts), size, planned)


def bytes_for_each_copy(model: Model, build: Build) -> int:
    """What one more copy of an operator adds to the tail. It only steers `shrink`.

    The mean is weighted by the operators' results, since those with large ones are copied.
    """
    total = weights = 0
    for operator in model.main.operators:
        kernel = find_kernel(operator, build) or Kernel()
        structs = ["NodeAndRegistration", "TfLiteEvalTensor", kernel.params, kernel.record]
        kept = [*map(build.sizeof, filter(None, structs)), *requests_of(operator, build).persistent]
        weight = sum(tensor.nbytes for tensor in operator.outputs)
        total, weights = total + weight * sum(kept), weights + weight
    return total // max(weights, 1)


def requests_of(operator: Operator, build: Build) -> Requests:
    """Nothing for an unknown or a malformed operator, of which `refusals` tells."""
    kernel = find_kernel(operator, build)
    try:
        return kernel.requests(operator, build) if kernel else Requests()
    except MALFORMED:
        return Requests()


class _Allocation:
    """The steps of `AllocateTensors`, in their order."""

    def __init__(self, model: Model, build: Build, requests: Mapping[Operator, Requests]) -> None:
        self.model, self.build, self.requests = model, build, requests
        self.kernels = [kernel for op in requests if (kernel := find_kernel(op, build))]
        self.parts: Counter[str] = Counter()
        self.tail = self.most = self.scratch_count = 0

    def keep(self, part: str, size: int, alignment: int = ALIGNMENT) -> None:
        grown = aligned(self.tail + size, alignment)
        self.parts[part] += grown - self.tail
        self.tail = grown

    def keep_structs(self, part: str, struct: str, count: int = 1) -> None:
        self.keep(part, count * self.build.sizeof(struct), self.build.alignof(struct))

    def borrow(self, size: int) -> None:
        """This much is in use at the start of the arena, beside the tail as it is now."""
        self.most = max(self.most, size + self.tail)

    def start(self) -> None:
        prefix = "Recording" if self.build.records_allocations else ""
        self.keep_structs(INTERPRETER, f"{prefix}SingleArenaBufferAllocator")
        self.keep_structs(INTERPRETER, "GreedyMemoryPlanner")
        self.keep_structs(INTERPRETER, f"{prefix}MicroAllocator")
        if count := len(self.model.resource_variables()):
            self.keep(VARIABLES, self.build.sizeof("MicroResourceVariables"))
            self.keep(VARIABLES, count * self.build.sizeof("MicroResourceVariable"))
        self.keep_structs(INTERPRETER, "MicroBuiltinDataAllocator")
        self.keep_structs(INTERPRETER, "SubgraphAllocations", len(self.model.subgraphs))
        self.keep_structs(RECORDS, "TfLiteEvalTensor", sum(1 for _ in self.model.tensors()))
        self.keep_structs(RECORDS, "NodeAndRegistration", len(self.requests))
        for kernel in self.kernels:
            if kernel.params:
                self.keep_structs(RECORDS, kernel.params)

    def initialize_kernels(self) -> None:
        for kernel in self.kernels:
            if kernel.record and self.build.sizeof(kernel.record):
                self.keep(KERNEL_DATA, self.build.sizeof(kernel.record))
        for asked in self.requests.values():
            for size in asked.initial:
                self.keep(KERNEL_DATA, size)

    def prepare_kernels(self) -> None:
        variables = Counter(filter(None, self.model.resource_variables().values()))
        for operator, asked in self.requests.items():
            for size in asked.persistent:
                self.keep(KERNEL_DATA, size)
            if operator.name == "ASSIGN_VARIABLE":
                for value in operator.reads[1:]:
                    self.keep(VARIABLES, variables.pop(value, 0) * aligned(value.nbytes))
            opened = operands(operator) if asked.opened is None else asked.opened
            self.borrow(self._scratch_requests() + sum(map(self._opened_bytes, opened)))
            self.scratch_count += len(asked.scratch)

    def plan(self, buffer_count: int) -> None:
        if self.scratch_count:
            self.keep_structs(RECORDS, "ScratchBufferHandle", self.scratch_count)
        tensors, offsets = list(self.model.tensors()), self.model.offsets or {}
        for tensor in tensors:
            if tensor.is_variable and tensor not in offsets:
                self.keep(VARIABLES, tensor.nbytes)
        tables = self._scratch_requests() + self.build.pointer * len(self.model.subgraphs)
        tables += self.build.sizeof("AllocationInfo") * (len(tensors) + self.scratch_count)
        planner = aligned(tables) + aligned(_PLANNER_BYTES * buffer_count)
        self.borrow(planner + -self.tail % ALIGNMENT)

    def open_inputs_and_outputs(self) -> None:
        for tensors in (self.model.main.inputs, self.model.main.outputs):
            self.keep(RECORDS, self.build.pointer * len(tensors))
            for tensor in tensors:
                self.keep_structs(RECORDS, "TfLiteTensor")
                if tensor.quantization:
                    self.keep_structs(RECORDS, "TfLiteAffineQuantization")
                    self.keep(RECORDS, int_array(tensor.quantization.channels), 4)

    def _scratch_requests(self) -> int:
        count = self.scratch_count + _SCRATCH_REQUESTS_AHEAD
        return count * self.build.sizeof("ScratchBufferRequest")

    def _opened_bytes(self, tensor: TensorDef) -> int:
        """A `TfLiteTensor`, with a copy of its zero points."""
        size = self.build.sizeof("TfLiteTensor")
        if tensor.quantization:
            size += self.build.sizeof("TfLiteAffineQuantization")
            size += int_array(tensor.quantization.channels)
        return aligned(size, self.build.pointer)
