"""One run's lifetimes as data for `run.js`: columns of small numbers, which compress well."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import groupby, pairwise
from typing import Generic, TypeVar

from liverange.analysis.liveness import Lifetimes
from liverange.analysis.trace import Buffer, Trace
from liverange.ir.tensors import Role, Tensor, TensorType
from liverange.report.charts.sizes import Sizes
from liverange.report.document import Json
from liverange.report.words import printable

Key = TypeVar("Key", bound=Hashable)
Describe = Callable[[Trace, Buffer], tuple[str, str]]
"""A buffer's category, and its module if that is not its first tensor's."""

_BY_ROLE = {
    Role.WEIGHT: "weights",
    Role.KV_CACHE: "kv_cache",
    Role.STATE: "state",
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


def buffers_json(trace: Trace, sizes: Sizes, kinds: Iterable[str]) -> Json:
    """All that a timeline needs. `kinds` has each buffer's category."""
    categories = Pool[str]()
    return {
        "first": differences(buffer.first for buffer in trace.buffers),
        "length": [buffer.last - buffer.first for buffer in trace.buffers],
        "size": [sizes.of(buffer.size) for buffer in trace.buffers],
        "category": list(map(categories, kinds)),
        "categories": list(categories.indices),
    }


def run_json(lifetimes: Lifetimes, sizes: Sizes, describe: Describe = by_role) -> Json:
    """The calculator has no table of a transformer's tensors, so it needs no whole graph."""
    is_brief = sizes.is_live and lifetimes.graph.unfolded is not None
    lifetimes = lifetimes if is_brief else lifetimes.unfolded
    trace, modules, module_of = lifetimes.trace, Pool[str](), _module_finder(lifetimes)
    described = [describe(trace, buffer) for buffer in trace.buffers]
    places = (
        module or buffer.scope or module_of(buffer.tensors[:1])
        for buffer, (_, module) in zip(trace.buffers, described)
    )
    buffers = {
        **buffers_json(trace, sizes, (kind for kind, _ in described)),
        "module": differences(map(modules, places)),
        "resident": differences(index for index, b in enumerate(trace.buffers) if b.resident),
        "names": {} if is_brief else _names_without_rows(lifetimes),
    }
    if is_brief:
        tensors = _first_tensors_json(trace, sizes, buffers)
    else:
        tensors = _tensors_json(lifetimes, sizes, lambda tensor: modules(module_of([tensor])))
    return {
        "steps": _steps_json(trace),
        "buffers": buffers,
        "tensors": tensors,
        "modules": list(map(printable, modules.indices)),
    }


def _module_finder(lifetimes: Lifetimes) -> Callable[[Sequence[Tensor]], str]:
    """ONNX gives a weight no module, so it goes with the first node that consumes it."""
    consumers = {
        t: node.scope for node in reversed(lifetimes.steps) for t in node.reads if node.scope
    }

    def module_of(tensors: Sequence[Tensor]) -> str:
        return next(
            (t.scope or consumers.get(t, "") * (t.role is not Role.INPUT) for t in tensors), ""
        )

    return module_of


def _names_without_rows(lifetimes: Lifetimes) -> dict[int, str]:
    """For buffers whose tensors are not in the table: the weights of bodies, and scratch."""
    listed = set(lifetimes.buffer_of.values())
    buffers = enumerate(lifetimes.trace.buffers)
    return {index: printable(buffer.name) for index, buffer in buffers if buffer not in listed}


def _steps_json(trace: Trace) -> Json:
    ops, phases = Pool[str](), groupby(node.phase for node in trace.steps)
    return {
        "name": [printable(trace.name_at(step)) for step in range(len(trace.steps))],
        "op": [ops(node.op.name) for node in trace.steps],
        "ops": list(map(printable, ops.indices)),
        "phases": [(printable(name), len(list(run))) for name, run in phases],
    }


def _first_tensors_json(trace: Trace, sizes: Sizes, buffers: Json) -> Json:
    """One tensor for each buffer, which names it."""
    types = Pool[TensorType]()
    return {
        **{column: buffers[column] for column in ("first", "length", "module")},
        "name": [printable(buffer.name) for buffer in trace.buffers],
        "type": [types(buffer.tensors[0].type) for buffer in trace.buffers],
        "buffer": differences(range(len(trace.buffers))),
        "types": [_type_json(kind, sizes) for kind in types.indices],
    }


def _tensors_json(lifetimes: Lifetimes, sizes: Sizes, module: Callable[[Tensor], int]) -> Json:
    """Those on the device."""
    position = {buffer: index for index, buffer in enumerate(lifetimes.trace.buffers)}
    tensors = [tensor for tensor, buffer in lifetimes.buffer_of.items() if buffer in position]
    types, roles = Pool[TensorType](), Pool[str]()
    spans = list(map(lifetimes.span, tensors))
    return {
        "name": [printable(tensor.name) for tensor in tensors],
        "type": [types(tensor.type) for tensor in tensors],
        "role": [roles(lifetimes.role(tensor).value) for tensor in tensors],
        "first": differences(first for first, _ in spans),
        "length": [last - first for first, last in spans],
        "buffer": differences(position[lifetimes.buffer_of[t]] for t in tensors),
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
