"""Which modules and tensors changed, from the two tables of tensors alone.

A saved plan has no graph, so both sides are read as their JSON has them. A buffer counts once, for
the module of its first tensor. Alignment and scratch belong to no module and are left out.
"""

import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress

from liverange.ir.dtypes import dtype
from liverange.results.diff import Change, ModuleChange, Side, TensorChange
from liverange.results.tensor_table import TensorPlan
from liverange.support.errors import UsageError

Pair = tuple[TensorPlan | None, TensorPlan | None]


def module_changes(before: Side, after: Side) -> list[ModuleChange]:
    if not (before.tensors and after.tensors):
        return []
    (peak_0, total_0), (peak_1, total_1) = _by_module(before), _by_module(after)
    rows = (
        ModuleChange(name, Change(peak_0[name], peak_1[name]), Change(total_0[name], total_1[name]))
        for name in total_1.keys() | total_0.keys()
    )
    changed = (row for row in rows if row.peak_bytes.growth or row.total_bytes.growth)
    return sorted(changed, key=lambda r: (-r.peak_bytes.growth, -r.total_bytes.growth, r.module))


def tensor_changes(before: Side, after: Side) -> list[TensorChange]:
    if not (before.tensors and after.tensors):
        return []
    modules: defaultdict[str, tuple[list[TensorPlan], ...]] = defaultdict(lambda: ([], []))
    for side, plan in enumerate((before, after)):
        for tensor in plan.tensors:
            modules[_module(tensor)][side].append(tensor)
    rows = []
    for module, (olds, news) in modules.items():
        for old, new in _paired(olds, news):
            if (size := Change(_bytes(old), _bytes(new))).growth and (named := new or old):
                rows.append(TensorChange(named.name, module, size, old, new))
    return sorted(rows, key=lambda row: -row.bytes.growth)


def _by_module(plan: Side) -> tuple[Counter[str], Counter[str]]:
    """The bytes at the worst step, and in all."""
    buffers: dict[str, list[TensorPlan]] = {}
    for tensor in plan.tensors:
        buffers.setdefault(tensor.buffer, []).append(tensor)
    step = plan.peak_step.index if plan.peak_step else 0
    at_peak, total = Counter[str](), Counter[str]()
    for name, tensors in buffers.items():
        owner = next((tensor for tensor in tensors if tensor.name == name), tensors[0])
        total[_module(owner)] += _bytes(owner)
        if min(t.first_step for t in tensors) <= step <= max(t.last_step for t in tensors):
            at_peak[_module(owner)] += _bytes(owner)
    return at_peak, total


def _module(tensor: TensorPlan) -> str:
    """An ONNX file gives a weight no module, but exporters name it `module.weight`."""
    return tensor.module or (tensor.name.rpartition(".")[0] if tensor.role == "weight" else "")


def _bytes(tensor: TensorPlan | None) -> int:
    """A size that data decides counts as its bound, if it has one."""
    if tensor is None or tensor.bytes is not None:
        return (tensor.bytes if tensor else 0) or 0
    if tensor.max_shape is not None and tensor.dtype:
        with suppress(UsageError):
            return -(-math.prod(n or 0 for n in tensor.max_shape) * dtype(tensor.dtype).bits // 8)
    return 0


def _kind(tensor: TensorPlan) -> Hashable:
    return tensor.role, _bytes(tensor)


def _stem(tensor: TensorPlan) -> str:
    return re.sub(r"\d+", "", tensor.name)


def _paired(olds: list[TensorPlan], news: list[TensorPlan]) -> Iterator[Pair]:
    """Exporters number their tensors, so one new node renames all that follow it."""
    if Counter(map(_kind, olds)) == Counter(map(_kind, news)):
        return
    keys: list[Callable[[TensorPlan], Hashable]] = [lambda tensor: tensor.name, _stem]
    if {tensor.name for tensor in olds} != {tensor.name for tensor in news}:
        keys[:0] = [lambda t: (t.name, _kind(t)), lambda t: (_stem(t), _kind(t))]
    for key in [*keys, _kind]:
        waiting: defaultdict[Hashable, deque[TensorPlan]] = defaultdict(deque)
        for old in olds:
            waiting[key(old)].append(old)
        unpaired = []
        for new in news:
            if alike := waiting.get(key(new)):
                yield alike.popleft(), new
            else:
                unpaired.append(new)
        olds, news = [old for alike in waiting.values() for old in alike], unpaired
    yield from ((old, None) for old in olds)
    yield from ((None, new) for new in news)
