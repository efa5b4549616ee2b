"""One run's lifetimes as data for `run.js`: columns of small numbers, which compress well."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import groupby, pairwise
from typing import Generic, TypeVar

from liverange.analysis.lifetimes import Lifetimes
from liverange.analysis.trace import Buffer, Trace
from liverange.ir.tensors import Role, Tensor, TensorType
from liverange.report.html.page import Json
from liverange.report.html.sizes import Sizes
from liverange.report.text import printable

Key = TypeVar("Key", bound=Hashable)
Describe = Callable[[Trace, Buffer], tuple[str, str]]
"""A buffer's category, and its module if that is not its first tensor's."""

_BY_ROLE = {
    Role.WEIGHT: "weights",
    Role.KV_CACHE: "kv_cache",
    Role.OPTIMIZER: "optimizer",
    Role.GRADIENT: "gradients",
    Role.INPUT: "inputs",
    Role.OUTPUT: "outputs",
    Role.INTERMEDIATE: "intermediates",
    Role.SCRATCH: "scratch",
}


class Pool(Generic[Key]):
    """Values that repeat, each kept once and named by its index."""

    def __init__(self) -> None:
        self.indices: dict[Key, int] = {}

    def __call__(self, value: Key) -> int:
        return self.indices.setdefault(value, len(self.indices))


def differences(numbers: Iterable[int]) -> list[int]:
    return [after - before for before, after in pairwise([0, *numbers])]


def by_role(_: Trace, buffer: Buffer) -> tuple[str, str]:
    return _BY_ROLE[buffer.role], ""


def spans_json(trace: Trace, sizes: Sizes) -> Json:
    """All that a timeline needs."""
    return {
        "first": differences(buffer.first for buffer in trace.buffers),
        "length": [buffer.last - buffer.first for buffer in trace.buffers],
        "size": [sizes.of(buffer.size) for buffer in trace.buffers],
    }


def run_json(lifetimes: Lifetimes, sizes: Sizes, describe: Describe = by_role) -> Json:
    lifetimes, modules, categories = lifetimes.unabridged, Pool[str](), Pool[str]()
    trace, module_of = lifetimes.trace, _module_finder(lifetimes)
    described = [(buffer, *describe(trace, buffer)) for buffer in trace.buffers]
    places = [(kind, module or module_of(buffer.tensors[:1])) for buffer, kind, module in described]
    buffers = {
        **spans_json(trace, sizes),
        "category": [categories(kind) for kind, _ in places],
        "module": differences(modules(module) for _, module in places),
        "resident": [index for index, b in enumerate(lifetimes.trace.buffers) if b.resident],
        "names": _names_without_rows(lifetimes),
    }
    buffers["resident"] = differences(buffers["resident"])
    tensors = _tensors_json(lifetimes, sizes, lambda tensor: modules(module_of([tensor])))
    return {
        "steps": _steps_json(lifetimes),
        "buffers": buffers,
        "tensors": tensors,
        "categories": list(categories.indices),
        "modules": list(map(printable, modules.indices)),
    }


def _module_finder(lifetimes: Lifetimes) -> Callable[[Sequence[Tensor]], str]:
    """ONNX gives a weight no module, so it goes with the first node that reads it."""
    readers = {
        t: node.scope for node in reversed(lifetimes.steps) for t in node.reads if node.scope
    }

    def module_of(tensors: Sequence[Tensor]) -> str:
        return next(
            (t.scope or readers.get(t, "") * (t.role is not Role.INPUT) for t in tensors), ""
        )

    return module_of


def _names_without_rows(lifetimes: Lifetimes) -> dict[int, str]:
    """For buffers whose tensors are not in the table: the weights of bodies, and scratch."""
    listed = set(lifetimes.buffer_of.values())
    buffers = enumerate(lifetimes.trace.buffers)
    return {index: printable(buffer.name) for index, buffer in buffers if buffer not in listed}


def _steps_json(lifetimes: Lifetimes) -> Json:
    ops = Pool[str]()
    # A recomputation is part of the backward pass, and as a band of its own it would be a sliver.
    phases = ("backward" if node.phase == "recompute" else node.phase for node in lifetimes.steps)
    return {
        "name": [printable(node.name) for node in lifetimes.steps],
        "op": [ops(node.op.name) for node in lifetimes.steps],
        "ops": list(map(printable, ops.indices)),
        "phases": [(printable(name), len(list(run))) for name, run in groupby(phases)],
    }


def _tensors_json(lifetimes: Lifetimes, sizes: Sizes, module: Callable[[Tensor], int]) -> Json:
    tensors = list(lifetimes.buffer_of)
    types, roles = Pool[TensorType](), Pool[str]()
    position = {buffer: index for index, buffer in enumerate(lifetimes.trace.buffers)}
    spans = list(map(lifetimes.span, tensors))
    return {
        "name": [printable(tensor.name) for tensor in tensors],
        "type": [types(tensor.type) for tensor in tensors],
        "role": [roles(lifetimes.role(tensor).value) for tensor in tensors],
        "first": differences(first for first, _ in spans),
        "length": [last - first for first, last in spans],
        "buffer": differences(position[buffer] for buffer in lifetimes.buffer_of.values()),
        "module": differences(map(module, tensors)),
        "types": [_type_json(kind, sizes) for kind in types.indices],
        "roles": list(roles.indices),
    }


def _type_json(kind: TensorType, sizes: Sizes) -> Json:
    """A size that the data decides is null in the shape."""
    shape, nbytes = kind.known_shape, kind.nbytes
    return {
        "dtype": printable(kind.dtype.name),
        "shape": shape and [sizes.of(size) if sizes.is_exact(size) else None for size in shape],
        "bytes": None if nbytes is None else sizes.of(nbytes),
        "exact": nbytes is not None and sizes.is_exact(nbytes),
    }
