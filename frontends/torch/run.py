"""One run of a model on fake tensors."""

import gc
import inspect
import logging
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

from liverange.frontends.torch import checkpoints, modules
from liverange.frontends.torch.autocast import planned_autocast
from liverange.frontends.torch.cuda import cuda_kernels
from liverange.frontends.torch.cuda_stubs import cuda_is_there
from liverange.frontends.torch.data_dependent import Answers
from liverange.frontends.torch.dispatch import Building, FakeTensorMode
from liverange.frontends.torch.fake_tensor import FakeTensor, Source, running, tensors_in
from liverange.frontends.torch.layer_folding import absent, separable
from liverange.frontends.torch.libraries import plain_operators
from liverange.frontends.torch.log import Log
from liverange.frontends.torch.losses import loss_of
from liverange.frontends.torch.module_swap import ModuleSwap
from liverange.frontends.torch.recording import Call, Given, Recording
from liverange.frontends.torch.request import Example, LocalSubject, Request, Sizes
from liverange.ir.blocks import Blocks
from liverange.ir.tensors import Role
from liverange.support.errors import UsageError
from liverange.support.notes import Note

_CACHES = ("cache", "past_key_values", "cache_params", "state", "mems")
"""What transformers' models call theirs."""
_RECURRENT = Note(
    "recurrent-without-cudnn",
    "recurrent layers are planned a step at a time, as without cuDNN. What cuDNN reserves for the "
    "backward pass is of that order, but not the same.",
)
_FUSED = Note(
    "attention-fast-path",
    "nn.MultiheadAttention is planned without its fused path for inference, which with a mask or "
    "on the CPU keeps every score. torch.backends.mha.set_fastpath_enabled(False) turns that off.",
)
_one_at_a_time = threading.RLock()
"""A trace puts rules into PyTorch's dispatcher, which all threads share."""


class CannotSkip(BaseException):
    """A folded block is called with other arguments than the block that represents it."""


def built(subject: LocalSubject, sizes: Sizes, request: Request) -> Example:
    with _isolated(), cuda_is_there(), FakeTensorMode("cpu", Building()).entered():
        example: Example = calling_the_model(subject.example, sizes, request)
        return replace(example, default_dtype=torch.get_default_dtype())


def calling_the_model(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Marks where user code starts on the stack. Messages name only lines below it."""
    return function(*args, **kwargs)


class Run:
    def __init__(
        self,
        example: Example,
        request: Request,
        blocks: Blocks,
        answers: Answers,
        title: str,
        expected: Sequence[Call] | None = None,
    ) -> None:
        self._example, self._request, self._blocks = example, request, blocks
        self._log = Log(title, request.backend, expected)
        self._mode = FakeTensorMode(request.backend, answers, self._log)
        self._log.function = lambda: self._mode.functions.current
        casts = request.dtype and request.dtype != modules.main_dtype(example.module)
        self._dtype = getattr(torch, str(request.dtype)) if casts else None
        self._named = dict(example.module.named_modules())
        self._absent = absent(blocks)
        self._stand_ins = {name for repeat in blocks.repeats for name in repeat.periods[1]}
        self._arguments: dict[str, object] = {}
        self._latest: tuple[list[Any], Any] | None = None
        self._parameters: list[Any] = []

    def recorded(self) -> Recording:
        request = self._request
        with ExitStack() as stack:
            for context in (_isolated(), plain_operators(), planned_autocast(request.backend)):
                stack.enter_context(context)
            torch.set_default_dtype(self._example.default_dtype)
            if request.backend == "cuda":
                stack.enter_context(cuda_kernels())
            model, args, kwargs = self._swap_in(stack)
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(request.task == "train"))
            stack.enter_context(patch.object(running, "inside", self._log.inside))
            stack.enter_context(patch.object(running, "on_cuda", request.backend == "cuda"))
            stack.enter_context(self._mode.entered())
            step = self._train if request.task == "train" else self._infer
            kept = calling_the_model(step, model, args, kwargs)
            recording = self._log.finish()
            del kept
        recording.blocks = separable(recording, self._blocks)
        return recording

    def _swap_in(self, stack: ExitStack) -> tuple[Any, Any, Any]:
        example, request = self._example, self._request
        model = example.module
        frozen = tuple(f"{name}." for name in modules.matching(model, request.frozen, "--freeze"))
        weights = stack.enter_context(ModuleSwap(partial(self._weight, frozen)))
        for name, module in self._named.items():
            is_idle = example.is_ours and self._blocks.of(name) in self._absent
            weights.module(module, name, with_tensors=not is_idle)
            self._watch(name, module)
        model.train(request.task == "train")
        self._checkpoint(self._named)
        inputs = stack.enter_context(ModuleSwap(self._input))
        args = [inputs.value(arg, name) for name, arg in zip(_names(model), example.args)]
        return model, args, inputs.value(dict(example.kwargs), "")

    def _weight(self, frozen: tuple[str, ...], tensor: Any, name: str) -> Any:
        if torch.nn.parameter.is_lazy(tensor):
            raise UsageError(f"{name} is lazy and has no size yet. Run the module once first.")
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        trained = is_parameter and tensor.requires_grad and not name.startswith(frozen)
        made = self._copy(tensor, Source.UNKNOWN if is_parameter else Source.CONSTANT)
        if is_parameter:
            made.requires_grad_(trained)
            vars(made).update({**vars(tensor), "handle": made.handle, "_is_param": True})
        scope = name.rpartition(".")[0]
        if self._blocks.of(scope) not in self._absent:
            stored = self._example.stored.get(name)
            given = Given(name, Role.WEIGHT, scope, is_parameter, trained, stored)
            self._log.declare(made.handle, given)
            self._parameters += [made] * trained
        return made

    def _input(self, tensor: Any, name: str) -> Any:
        is_data = tensor.is_floating_point() or tensor.is_complex()
        made = self._copy(tensor, Source.FLOATS if is_data else Source.INTEGERS)
        self._log.declare(made.handle, Given(name, Role.INPUT))
        return made.requires_grad_(tensor.requires_grad)

    def _copy(self, tensor: Any, source: Source) -> Any:
        if hasattr(tensor, "__tensor_flatten__"):
            raise UsageError(
                f"the model has a {type(tensor).__name__}, which cannot be traced. Give the model "
                "before it is sharded or quantised."
            )
        dtype = self._dtype if tensor.is_floating_point() else None
        return FakeTensor.on(self._mode.copy_of(tensor, source, dtype))

    def _watch(self, name: str, module: Any) -> None:
        """A module that has been compiled is called through this attribute, so we use it too."""
        body = self._skip if name in self._absent else self._call
        vars(module)["_compiled_call_impl"] = partial(body, name, module._call_impl)

    def _checkpoint(self, named: dict[str, Any]) -> None:
        """transformers' layers have a switch of their own, which also turns their cache off."""
        chosen = {named[name] for name in self._request.checkpointed}
        own = {
            m
            for m in chosen
            if any(c.__name__ == "GradientCheckpointingLayer" for c in type(m).__mro__)
        }
        if own:
            layers = [m for m in named.values() if hasattr(type(m), "gradient_checkpointing")]
            before = [layer for layer in layers if layer.gradient_checkpointing]
            for module in named.values():
                if getattr(module, "supports_gradient_checkpointing", False):
                    enable = getattr(module, "activation_checkpointing_enable", None)
                    (enable or module.gradient_checkpointing_enable)({"use_reentrant": False})
                    break
            own = {layer for layer in own if layer.gradient_checkpointing}
            for layer in layers:
                layer.gradient_checkpointing = layer in own or layer in before
        for module in chosen - own:
            wrapped = partial(checkpoint, module._compiled_call_impl, use_reentrant=False)
            vars(module)["_compiled_call_impl"] = wrapped

    def _call(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        module, request = self._named[name], self._request
        if request.backend == "cuda" and isinstance(module, torch.nn.RNNBase):
            self._log.recording.notes.append(_RECURRENT)
        if request.task != "train" and isinstance(module, torch.nn.MultiheadAttention):
            self._log.recording.notes += [_FUSED] if module.batch_first else []
        if name in self._stand_ins:
            self._arguments.setdefault(name, _layouts(args, kwargs))
        with self._log.inside(name):
            result = forward(*args, **kwargs)
        if name in self._stand_ins:
            leaves, structure = pytree.tree_flatten(result)
            self._latest = (
                [weakref.ref(x) if type(x) is FakeTensor else x for x in leaves],
                structure,
            )
            leaves.clear()
        return result

    def _skip(self, name: str, _: object, /, *args: Any, **kwargs: Any) -> Any:
        """In place of a folded block: return what the last block that ran returned."""
        if self._latest is None or self._arguments.get(self._absent[name]) != _layouts(
            args, kwargs
        ):
            raise CannotSkip
        leaves, structure = self._latest
        alive = [leaf() if type(leaf) is weakref.ref else leaf for leaf in leaves]
        return pytree.tree_unflatten(alive, structure)

    def _forward(self, model: Any, args: Any, kwargs: Any) -> Any:
        dtype = self._request.autocast
        usual = "float16" if self._request.backend == "cuda" else "bfloat16"  # If it names none.
        with torch.autocast("cpu", getattr(torch, dtype or usual), enabled=bool(dtype)):
            return model(*args, **kwargs)

    def _infer(self, model: Any, args: Any, kwargs: Any) -> Any:
        result, recording = self._forward(model, args, kwargs), self._log.recording
        recording.outputs = self._indices(result)
        if self._request.task == "serve":
            caches = (value for name, value in result.items() if name in _CACHES)
            recording.state = self._indices(list(caches))
            if not recording.state:
                recording.notes.append(Note("no-cache", "the model returns no cache."))
        return result

    def _train(self, model: Any, args: Any, kwargs: Any) -> Any:
        log, recording = self._log, self._log.recording
        loss, note = loss_of(self._forward(model, args, kwargs))
        recording.notes += [note] if note else []
        recording.outputs = self._indices(loss)
        _watch_sums(loss.grad_fn, log)
        log.start_backward()
        # `backward()` would turn the mode that sees `.cuda()` off for a recomputation.
        engine = torch.autograd.Variable._execution_engine
        engine.run_backward(
            (loss,),
            (torch.ones_like(loss),),
            False,
            False,
            (),
            allow_unreachable=True,
            accumulate_grad=True,
        )
        trained = (p for p in self._parameters if p.grad is not None)
        recording.gradients = {log.index(p.handle): log.index(p.grad.handle) for p in trained}
        return loss

    def _indices(self, value: Any) -> list[int]:
        found = (self._log.index(t.handle) for t in tensors_in(value) if type(t) is FakeTensor)
        return list(dict.fromkeys(found))


def _watch_sums(root: Any, log: Log) -> None:
    """After a node's hooks, autograd adds its results to those that wait."""

    def before(*_: object) -> None:
        log.in_gradient_sum = False

    def after(*_: object) -> None:
        log.in_gradient_sum = True

    seen, pending = {None}, [root]
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if not hasattr(node, "variable"):
            node.register_prehook(before)
            node.register_hook(after)
            pending += [earlier for earlier, _ in node.next_functions]
        elif type(node.variable) is not FakeTensor:  # It would be given a fake gradient.
            raise UsageError(
                "the model trains a tensor that is none of its parameters. Register it as one."
            )


def _layouts(args: Any, kwargs: dict[str, Any]) -> tuple[object, ...]:
    values = [*args, *kwargs.values()]
    members = (m for value in values for m in (value if type(value) in (tuple, list) else [value]))
    return tuple([m.handle.layout if type(m) is FakeTensor else type(m) for m in members])


def _names(model: Any) -> Iterator[str]:
    """For the positional inputs."""
    try:
        parameters = list(inspect.signature(model.forward).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    yield from named
    yield from (f"input_{index}" for index in range(len(named), 2**31))


@contextmanager
def _isolated() -> Iterator[None]:
    """The model's code saves no file, leaves the default dtype as it was, and is quiet.

    The garbage collector is off, so that no tensor in a cycle is freed at a random moment.
    """
    with _one_at_a_time, warnings.catch_warnings(action="ignore"), ExitStack() as restore:
        restore.enter_context(checkpoints.redirected())
        restore.callback(torch.set_default_dtype, torch.get_default_dtype())
        restore.callback(logging.disable, muted := logging.root.manager.disable)
        logging.disable(max(muted, logging.WARNING))  # A dozen traces would each say the same.
        if gc.isenabled():
            restore.callback(gc.enable)
        gc.disable()
        yield
