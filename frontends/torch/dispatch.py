"""The mode under which every tensor is fake, and no kernel runs."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

import torch
from torch._subclasses.fake_tensor import DynamicOutputShapeException, UnsupportedOperatorException
from torch.utils._python_dispatch import TorchDispatchMode

from liverange.frontends.torch.data_dependent import Answers
from liverange.frontends.torch.fake_tensor import FakeTensor, Handle, Layout, Source, Store, running
from liverange.frontends.torch.functions import Functions
from liverange.frontends.torch.kernels import (
    Exactly,
    Outcome,
    Result,
    Template,
    lstm_outcome,
    outcome,
)
from liverange.frontends.torch.selections import is_selection, selected
from liverange.frontends.torch.source_locations import here
from liverange.frontends.torch.values import TooLarge, evaluate, for_real, remember
from liverange.support.errors import UsageError

aten = torch.ops.aten
_SAME_TENSOR = (aten.detach.default, aten.alias.default)
_LIFTS = (aten.lift_fresh.default, aten.lift_fresh_copy.default)
_COMPARISONS = (aten.equal.default, aten.allclose.default)
_NO_RULE = (NotImplementedError, UnsupportedOperatorException, DynamicOutputShapeException)
_DRAWS = (aten.rand.default, aten.uniform_.default)


class Listener(Protocol):
    @property
    def clock(self) -> Sequence[Any]: ...

    def called(
        self, func: Any, tensors: list[Any], given: list[Handle], found: Outcome, made: list[Handle]
    ) -> None: ...


class Building(Answers):
    """While a model is made, any value can be worked out, even a random one."""

    def skips_initialiser(self, handle: Handle) -> bool:
        """`trunc_normal_` and its like read what they drew, unless the tensor says it is meta."""
        if is_asking := sys._getframe(2).f_globals.get("__name__") == "torch.nn.init":
            handle.store.source = Source.UNKNOWN
        return is_asking


class FakeTensorMode(TorchDispatchMode):
    def __init__(self, backend: str, answers: Answers, listener: Listener | None = None) -> None:
        super().__init__()
        self.backend, self.answers, self.listener = backend, answers, listener
        self._clock = listener.clock if listener else ()
        self._lifted: dict[int, tuple[Any, Handle]] = {}
        self.functions = Functions()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # That would import the compiler, and slow down every call.

    @contextmanager
    def entered(self) -> Iterator[None]:
        outer, running.reader = running.reader, self.answers
        try:
            with self.functions, self:
                yield
        finally:
            running.reader = outer

    def copy_of(self, tensor: Any, source: Source, dtype: Any = None) -> Handle:
        """A new store with the values of any tensor, which is left as it is."""
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise UsageError("sparse, nested and quantised tensors cannot be traced.")
        is_fake = type(tensor) is FakeTensor
        if tensor.handle.store.source is Source.UNKNOWN if is_fake else tensor.is_meta:
            source = Source.UNKNOWN
        handle = Handle(Store(source, self._clock), Layout.alone(tensor, dtype or tensor.dtype))
        if source is not Source.UNKNOWN:
            remember(
                None if is_fake else tensor, None, [tensor.handle] if is_fake else [], [handle]
            )
        return handle

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _SAME_TENSOR and not _is_left_on_meta(self, args[:1]):
            return FakeTensor.on(self._handle(args[0]))
        kwargs = kwargs or {}
        if rule := _rule_for(func):
            return rule(self, func, args, kwargs)
        tensors: list[Any] = []
        template = (
            _template(self, args, tensors),
            tuple([(name, _template(self, value, tensors)) for name, value in kwargs.items()]),
        )
        if self.listener is None and _is_left_on_meta(self, tensors, kwargs.get("device")):
            return func(*args, **kwargs)
        handles = [self._handle(tensor) for tensor in tensors]
        if _may_select(func) and is_selection(func, template):
            found, source = selected(func, template, handles, self.answers)
        else:
            found, source = self._outcome(func, template), self._source(func, template, handles)
        return self._returned(func, template, tensors, handles, found, source)

    def _outcome(self, func: Any, template: Template) -> Outcome:
        if func.overloadpacket is aten._ctc_loss_backward:  # It has no meta kernel.
            func, template = aten.empty_like.default, (template[0][1:2], ())
        if func is aten.mkldnn_rnn_layer.default and torch.is_grad_enabled():
            return lstm_outcome(func, template)
        try:
            return outcome(func, template, self.backend, torch.get_default_dtype())
        except _NO_RULE as error:
            if "sparse" in str(error).lower():
                raise UsageError(
                    "the model makes a sparse tensor, which cannot be traced. For an embedding, "
                    "sparse=False gives a plan with the whole gradient."
                ) from None
            raise UsageError(
                f"{func.name()} at {here()} cannot be traced: PyTorch has no rule for its "
                "result's size. For an operator of your own, give one with "
                "torch.library.register_fake."
            ) from None

    def _source(self, func: Any, template: Template, handles: list[Handle]) -> Source:
        traits = _traits(func)
        if traits == "random" and self.listener is not None:
            shape = handles[0].layout.shape if handles else template[0][0]
            return Source.DRAW if func in _DRAWS and math.prod(shape) == 1 else Source.UNKNOWN
        if traits == "shaped" or not handles:
            return Source.CONSTANT
        if func is aten.embedding.default:
            _expect_rows(*handles[:2])
        return max([handle.store.source for handle in handles])

    def _returned(
        self,
        func: Any,
        template: Template,
        tensors: list[Any],
        given: list[Handle],
        found: Outcome,
        source: Source,
    ) -> Any:
        changed = [given[index] for index in found.changed]
        made, fresh, results = list[Handle](), list[Handle | None](), []
        for index, layout in zip(found.changed, found.layouts):
            handle = given[index]
            if layout.storage_bytes > handle.layout.storage_bytes:
                tensors[index].move_to(Handle(Store(source, self._clock), layout))
            elif layout != handle.layout:
                tensors[index].move_to(Handle(handle.store, layout))
            handle.store.source = max(handle.store.source, source)
        for layout, shares, is_same in found.results:
            is_changed = is_same and shares in found.changed
            if is_changed and shares is not None:
                made.append(self._handle(tensors[shares]))
                results.append(tensors[shares])
            else:
                store = Store(source, self._clock) if shares is None else given[shares].store
                made.append(Handle(store, layout))
                results.append(FakeTensor.on(made[-1]))
            fresh.append(
                made[-1] if shares is None or made[-1].store is not given[shares].store else None
            )
        if source is not Source.UNKNOWN and (changed or any(fresh)):
            remember(func, template, given, fresh, changed)
        if self.listener:
            self.listener.called(func, tensors, given, found, made)
        return _rebuilt(found.returned, iter(results))

    def _handle(self, tensor: Any) -> Handle:
        """A real tensor that the model finds outside itself is never written to."""
        if type(tensor) is FakeTensor:
            return tensor.handle
        if id(tensor) not in self._lifted:
            source = Source.UNKNOWN if tensor.requires_grad else Source.CONSTANT
            self._lifted[id(tensor)] = tensor, self.copy_of(tensor, source)
        return self._lifted[id(tensor)][1]

    def _lift(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """`torch.tensor(data)`."""
        if _is_left_on_meta(self, args):
            return args[0]
        handle = self.copy_of(args[0], Source.CONSTANT)
        if self.listener:
            result = Result(handle.layout)
            self.listener.called(func, [], [], Outcome(result, (result,), (), ()), [handle])
        return FakeTensor.on(handle)

    def _item(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self.answers.scalar(self._handle(args[0]), None)

    def _compare(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        handles = [self._handle(tensor) for tensor in args[:2]]
        if func is aten.equal.default and args[0].shape != args[1].shape:
            return False
        if max(handle.store.source for handle in handles) >= Source.FLOATS:
            return self.answers.branch()
        with for_real():
            return func(*map(self.answers.values, handles), *args[2:], **kwargs)

    def _decompose(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Under `inference_mode`, operators arrive that autograd would have taken apart."""
        with self:
            if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "AutogradCPU"):
                return func._op_dk(torch._C.DispatchKey.AutogradCPU, *args, **kwargs)
            return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

    def _pass(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def _set(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args[0].move_to(self._handle(args[1]))
        return args[0]


@cache
def _rule_for(func: Any) -> Any:
    if func.namespace == "profiler":
        return FakeTensorMode._pass
    if func in _LIFTS:
        return FakeTensorMode._lift
    if func in _COMPARISONS:
        return FakeTensorMode._compare
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    if has(func.name(), "CompositeImplicitAutograd") and not any(
        has(func.name(), key)
        for key in ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    ):
        return FakeTensorMode._decompose
    rules = {
        aten._local_scalar_dense.default: FakeTensorMode._item,
        aten.set_.source_Tensor: FakeTensorMode._set,
    }
    return rules.get(func)


@cache
def _may_select(func: Any) -> bool:
    return torch.Tag.dynamic_output_shape in func.tags or func.namespace != "aten"


@cache
def _traits(func: Any) -> str:
    if torch.Tag.nondeterministic_seeded in func.tags:
        return "random"
    name = func.overloadpacket.__name__
    return "shaped" if name.startswith("new_") or name.endswith("_like") else ""


def _template(mode: FakeTensorMode, value: Any, tensors: list[Any]) -> Any:
    kind = type(value)
    if kind is int or value is None:
        return value
    if kind is FakeTensor:
        tensors.append(value)
        return value.handle.layout
    if kind is list or kind is tuple or kind is torch.Size:
        return tuple([_template(mode, member, tensors) for member in value])
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return mode._handle(value).layout
    if kind is torch.Generator:
        return None
    return Exactly(kind, value) if kind is float or kind is bool else value


def _rebuilt(returned: Any, tensors: Iterator[Any]) -> Any:
    if type(returned) is Result:
        return next(tensors)
    if isinstance(returned, list | tuple):
        return type(returned)([_rebuilt(member, tensors) for member in returned])
    return returned


def _is_left_on_meta(mode: FakeTensorMode, tensors: Sequence[Any], device: Any = None) -> bool:
    """Code that builds a model on the meta device expects to find it there."""
    if mode.listener is not None or any(type(tensor) is FakeTensor for tensor in tensors):
        return False
    return device.type == "meta" if device else any(tensor.is_meta for tensor in tensors)


def _expect_rows(table: Handle, indices: Handle) -> None:
    """No shape says that a table of positions is too short, but a real run would."""
    rows, count = table.layout.shape[0], math.prod(indices.layout.shape)
    if indices.store.source <= Source.INTEGERS and 0 < count <= 2**22:
        try:
            with for_real():
                highest = int(evaluate(indices).max())
        except TooLarge:
            return
        if highest >= rows:
            raise IndexError(f"it looks up row {highest:,} in a table of {rows:,}")
