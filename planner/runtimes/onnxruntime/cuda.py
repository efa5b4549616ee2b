"""ONNX Runtime's CUDA provider: what its kernels hold, and what its sessions take of the device.

Its arena follows the same rule as on the CPU, but holds the weights and the inputs too, and every
region is real memory. A node that it leaves to the CPU is counted on the device, which errs high.
"""

import random
from collections.abc import Iterator, Sequence
from functools import cached_property

from liverange.ir.graph import Node
from liverange.ir.ops.convolution import Conv, ConvTranspose
from liverange.ir.ops.elementwise import Elementwise, Where
from liverange.ir.ops.fused import Activation
from liverange.ir.ops.reduce import Reduce
from liverange.ir.symbolic.dims import Dim
from liverange.jobs.job import Job
from liverange.jobs.runtime import Cure
from liverange.runtimes.onnxruntime import scratch as cpu
from liverange.runtimes.onnxruntime.allocators import runs
from liverange.runtimes.onnxruntime.allocators.bfc import BfcArena
from liverange.runtimes.onnxruntime.allocators.runs import Call, Request, Run
from liverange.runtimes.onnxruntime.requests import Requests
from liverange.runtimes.onnxruntime.session import CpuSessions, Sessions, Settings

_LONGEST_SHAPE = 64
"""The bytes of a shape of rank 8. Shapes, and arithmetic on them, stay on the host."""
_LIBRARIES = 256 * 2**20
_WEIGHT_ORDERS = 4


def cudnn_workspace(node: Node) -> Dim:
    """Its tensor-core kernels work channels last, on copies of all three operands."""
    return sum(tensor.type.nbytes or 0 for tensor in (*node.reads[:2], node.writes[0]))


def scratch(node: Node) -> Sequence[Dim]:
    op = node.op
    if isinstance(op, Conv | ConvTranspose) and node.reads[0].dtype.kind == "float":
        return [cudnn_workspace(node)]
    if op.name in ("MatMulNBits", "MatMulBnb4"):  # The weight, dequantised.
        return [node.reads[0].dtype.nbytes(op.attrs["K"] * op.attrs["N"])]
    if op.name.endswith("Attention"):
        # Unfused, it has the scores twice. With grouped queries, it may repeat the cache for each.
        groups = op.attrs.get("num_heads", 1) // op.attrs.get("kv_num_heads", 1)
        caches = node.writes[1:3] if "kv_num_heads" in op.attrs else ()
        held = sum(cpu.scratch(op, node))
        return [2 * held + groups * sum(tensor.type.nbytes or 0 for tensor in caches)]
    if op.name == "TopK" or (isinstance(op, Reduce) and node.reads[0].dtype.bits != 32):
        # A sort has keys and indices twice. cuDNN reduces other dtypes as float32.
        return [(24 if op.name == "TopK" else 4) * node.reads[0].type.size]
    if isinstance(op, Where | Elementwise | Activation):
        return []
    return cpu.scratch(op, node)


class CudaSessions(Sessions):
    allowance_is = "cuBLAS and cuDNN, which are not replayed"

    def __init__(self, job: Job, is_unified: bool, settings: Settings | None = None) -> None:
        super().__init__(job, settings or Settings())
        self.is_unified = is_unified

    @cached_property
    def reserved(self) -> int:
        return sum(map(self._reserved, self.models))

    @cached_property
    def least(self) -> int:
        """Under pressure the arena takes smaller regions, but a run cannot count on that.

        Where host and device share their memory, loading the model takes from it too.
        """
        host = CpuSessions(self.job, self.settings).loading_peak if self.is_unified else 0
        return max(self.reserved + host, self.job.peak or 0)

    @cached_property
    def allowance(self) -> int:
        """The libraries, and the largest of cuDNN's workspaces once more."""
        workspaces = (
            model.usage.number(cudnn_workspace(node)) or 0
            for model in self.models
            for node in model.usage.trace.steps
            if isinstance(node.op, Conv | ConvTranspose)
        )
        return _LIBRARIES + self.job.concurrency * max(workspaces, default=0)

    @property
    def failure(self) -> str:
        return "the arena grows by doubling, and cannot join its regions"

    def cures(self) -> Iterator[Cure]:
        no_pattern, exact = "enable_mem_pattern = False", 'arena_extend_strategy "kSameAsRequested"'
        for words, settings in (
            (no_pattern, Settings(pattern=False)),
            (f"{no_pattern} and the provider's {exact}", Settings(pattern=False, doubles=False)),
        ):
            yield Cure(words, CudaSessions(self.job, self.is_unified, settings))

    def _reserved(self, model: Requests) -> int:
        """A session copies its weights in the order of a hash table, so several are tried."""
        usage, rng, count = model.usage, random.Random(0), self.job.concurrency
        weights = usage.sizes([buffer for buffer in usage.trace.buffers if buffer.resident])
        weights = [size for size in weights if size > _LONGEST_SHAPE]
        histories, most = list(model.histories(_on_device(model))), 0
        for index in range(max(len(histories), _WEIGHT_ORDERS)):
            rng.shuffle(weights)
            arena = BfcArena(weights, self.settings.doubles)
            loaded, used = sum(arena.sizes), sum(arena.touched)
            runs.replay(histories[index % len(histories)], arena, self.settings.pattern)
            # Each further run has a stream of its own, and shares no chunk with the others.
            further = max(sum(arena.sizes) - loaded, sum(arena.touched) - used)
            most = max(most, sum(arena.sizes) + (count - 1) * further)
        return most


def _on_device(model: Requests) -> Run:
    """A run with copies of its inputs first, and without the tensors that stay on the host."""
    given = [size for size in (*model.inputs, model.heap_scratch) if size]
    copies = [Request(-2 - index, size) for index, size in enumerate(given)]
    is_there = (x for x in model.largest if isinstance(x, Call) or not 0 < x.size <= _LONGEST_SHAPE)
    return [*copies, *is_there]
