"""Turns the calls that a run makes into a `Recording`, each under its module and its phase."""

import itertools
import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from liverange.frontends.torch.copies import copied_inputs
from liverange.frontends.torch.fake_tensor import Handle, Layout, Source, Store
from liverange.frontends.torch.kernels import Outcome
from liverange.frontends.torch.recording import Call, Effect, Given, Recording
from liverange.ir.tensors import Role
from liverange.support.errors import LimitError
from liverange.support.progress import report_progress

aten = torch.ops.aten
MAX_CALLS = 500_000
_REPORT_EVERY = 1024
# Gradient formulas fill a tensor of zeros in place, unless a mode is watching them.
_FILLS = ("scatter", "scatter_add", "index_add", "index_put", "masked_scatter")


class Diverged(BaseException):
    """The run is unlike the one that it had to be like. No model's code may catch this."""


class Log:
    def __init__(self, title: str, backend: str, expected: Sequence[Call] | None = None) -> None:
        self.recording = Recording()
        self.clock = self.recording.calls
        self.function: Callable[[], Any] = lambda: None
        self.in_gradient_sum = False
        """Whether autograd is adding up a tensor's gradients, between two of its nodes."""
        self._title, self._backend, self._expected = title, backend, expected
        self._modules = [""]
        self._owners: dict[Store, int] = {}
        self._last_write: dict[int, tuple[int, int]] = {}
        """By owner: the latest call that wrote into it, and the tensor that this gave."""
        self._spare: list[int] = []
        """Calls that a real run does in place if their first operand dies there."""
        self._numbers, self._scopes = [torch.autograd._get_sequence_nr()], [""]
        """Which module made the autograd nodes from each number on."""
        self._is_backward = False
        self._constants = itertools.count()
        self._empty = Handle(Store(Source.CONSTANT), Layout(torch.uint8, (0,), (1,), 0, 0))

    def declare(self, handle: Handle, given: Given) -> None:
        self._bind(handle, self._owners.setdefault(handle.store, self._new(handle.layout)))
        self.recording.given[handle.index] = given

    def index(self, handle: Handle) -> int:
        """A view of a weight counts as the weight, since sharding puts another in its place."""
        if handle.log is not self:
            if not handle.layout.storage_bytes:  # One stands for all, so that blocks stay equal.
                handle = self._empty
            if handle.store not in self._owners:
                name = f"constant_{next(self._constants)}"
                self.declare(handle, Given(name, Role.WEIGHT))
            self._bind(handle, self._owners[handle.store])
        return handle.index

    @contextmanager
    def inside(self, module: str) -> Iterator[None]:
        self._modules.append(module)
        self._mark()
        try:
            yield
        finally:
            self._modules.pop()
            self._mark()

    def start_backward(self) -> None:
        self._is_backward = True

    def called(
        self,
        func: Any,
        tensors: list[Any],
        given: list[Handle],
        found: Outcome,
        made: list[Handle],
    ) -> None:
        recording, reads = self.recording, [self.index(handle) for handle in given]
        shared = [r.shares for r, h in zip(found.results, made) if h.store in self._owners]
        if found.changed and all(h.store in self._owners for h in made) and not _moves(func):
            effect, source = Effect.IN_PLACE, found.changed[0]
            written = (
                tensors[source].handle if hasattr(tensors[source], "handle") else given[source]
            )
            made = [written, *(h for h in made if h.store not in self._owners)]
        elif shared and len(shared) == len(made):
            effect, source = Effect.VIEW, shared[0] or 0
        elif made and (reads or any(handle.layout.storage_bytes for handle in made)):
            effect, source = Effect.NEW, 0
            made = [handle for handle in made if handle.store not in self._owners]
        else:
            return  # An empty tensor, such as a checkpoint's, is declared if it is ever read.
        owner = recording.owners[reads[source]] if effect is not Effect.NEW else None
        is_weight = owner in recording.given and recording.given[owner].role is Role.WEIGHT
        if owner is not None and is_weight:
            for handle in made:
                self._bind(handle, owner)
            if effect is Effect.VIEW:
                return
            effect, made = Effect.NEW, []
        after = self._after(reads)
        writes = [self._write(handle) for handle in made]
        if effect is Effect.IN_PLACE and owner is not None:
            self._last_write[owner] = len(self.clock), writes[0]
        name, (scope, phase) = _op_name(func), self._place()
        if effect is Effect.NEW and self._spares(name, reads, tensors, given, made):
            self._spare.append(len(self.clock))
        copied = copied_inputs(name, [h.layout for h in given]) if self._backend == "cuda" else ()
        at = len(self.clock)
        if self._expected and (at == len(self._expected) or self._expected[at].op != name):
            raise Diverged
        self.clock.append(
            Call(name, scope, phase, tuple(reads), tuple(writes), effect, source, copied, after)
        )
        if not len(self.clock) % _REPORT_EVERY:
            self._report()

    def finish(self) -> Recording:
        """Call it while all that outlives the run is still referred to."""
        recording = self.recording
        for store, owner in self._owners.items():
            if not store.handles and store.freed_at is not None and owner not in recording.given:
                recording.freed[owner] = store.freed_at
        self._write_in_place()
        return recording

    def _new(self, layout: Layout) -> int:
        """An owner has all of its storage, gaps included."""
        count = layout.storage_bytes // layout.dtype.itemsize
        shape = layout.shape if math.prod(layout.shape) == count else (count,)
        return self.recording.add(_name(layout.dtype), shape)

    def _write(self, handle: Handle) -> int:
        layout, owner = handle.layout, self._owners.get(handle.store)
        if owner is None:
            index = self._owners[handle.store] = self._new(layout)
        else:
            index = self.recording.add(_name(layout.dtype), layout.shape, owner)
        self._bind(handle, index)
        return index

    def _bind(self, handle: Handle, index: int) -> None:
        handle.log, handle.index = self, index

    def _after(self, reads: list[int]) -> tuple[int, ...]:
        if not self._last_write:
            return ()
        owners = self.recording.owners
        found = ((read, self._last_write.get(owners[read])) for read in reads)
        return tuple({last[0]: None for read, last in found if last and read < last[1]})

    def _mark(self) -> None:
        self._numbers.append(torch.autograd._get_sequence_nr())
        self._scopes.append(self._modules[-1])

    def _place(self) -> tuple[str, str]:
        node = torch._C._current_autograd_node() if self._is_backward else None
        if node is None:
            return self._modules[-1], "backward" if self._is_backward else "forward"
        if len(self._modules) > 1:
            return self._modules[-1], "recompute"
        leaf = getattr(node, "variable", None)
        if leaf is not None:
            given = (
                self.recording.given.get(self.index(leaf.handle))
                if hasattr(leaf, "handle")
                else None
            )
            return given.scope if given else "", "backward"
        scope = self._scopes[max(bisect_right(self._numbers, node._sequence_nr()) - 1, 0)]
        return scope, "recompute" if torch.is_grad_enabled() else "backward"

    def _spares(
        self,
        name: str,
        reads: list[int],
        tensors: list[Any],
        given: list[Handle],
        made: list[Handle],
    ) -> bool:
        """PyTorch avoids some in-place operators while a mode watches. A real run has them."""
        if name == "add" and len(given) == 2:
            may = not tensors[0]._is_view() if self.in_gradient_sum else self.function() is _LINEAR
        else:
            may = name in _FILLS and self._is_backward and self.clock[-1].op.endswith("zeros")
            may = may and self.clock[-1].writes == tuple(reads[:1])
        if not may:
            return False
        old, new = given[0].layout, made[0].layout
        return (old.dtype, old.shape, old.storage_bytes) == (
            new.dtype,
            new.shape,
            new.storage_bytes,
        )

    def _write_in_place(self) -> None:
        recording, merged = self.recording, dict[int, int]()
        for index in self._spare:
            call = recording.calls[index]
            old, new = recording.owners[call.reads[0]], call.writes[0]
            old = merged.get(old, old)
            if recording.freed.get(old) == index and recording.owners[call.reads[1]] != old:
                recording.calls[index] = call._replace(effect=Effect.IN_PLACE)
                merged[new] = old
                del recording.freed[old]
                if new in recording.freed:
                    recording.freed[old] = recording.freed.pop(new)
        recording.owners = [merged.get(owner, owner) for owner in recording.owners]

    def _report(self) -> None:
        count = len(self.clock)
        report_progress(
            f"{self._title}: {count:,} operators, in {self.clock[-1].scope or 'the model'}"
        )
        if count > MAX_CALLS:
            raise LimitError(
                f"the model runs more than {MAX_CALLS:,} operators, which is the limit. "
                "A Python loop probably grows with a dimension: choose a smaller value."
            )


_LINEAR = torch.nn.functional.linear


@cache
def _op_name(func: Any) -> str:
    name: str = func.overloadpacket.__name__
    return name


@cache
def _moves(func: Any) -> bool:
    """Whether it changes how a tensor views its storage, and no value."""
    return torch.Tag.inplace_view in func.tags


@cache
def _name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")
