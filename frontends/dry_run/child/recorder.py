"""Writes down each request to PyTorch's allocator, with its line and phase, and ends the run."""

import json
import linecache
import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, NamedTuple, NoReturn

import torch
from torch.optim import optimizer as optimizers

from liverange.frontends.dry_run.child import findings, source_lines, unrecorded
from liverange.frontends.dry_run.child.patching import do_nothing, hide_from_compiler, wrap
from liverange.frontends.dry_run.child.source_lines import Line
from liverange.frontends.dry_run.child.values import tensors_in
from liverange.frontends.dry_run.recording import Ending, Event, Site
from liverange.frontends.dry_run.redaction import redacted
from liverange.support.garbage import collector_paused

_EVALUATES = {"evaluate", "evaluation_loop", "_evaluation_step", "validate", "predict"}
_LOADS = {"_apply", "from_pretrained", "from_config", "to_empty", "reset_parameters"}
_EXIT = os._exit
_RECORD_HISTORY = torch._C._cuda_record_memory_history


class _Span(NamedTuple):
    """A part of the run. The backward pass runs on a thread whose stack lacks the user's line."""

    start: int
    """The number of its first allocation."""
    phase: str
    line: Line | None


class Recorder:
    def __init__(self, output: IO[str], most_steps: int) -> None:
        self.most_steps, self.steps = most_steps, 0
        self.counts_optimizers = True
        """False where an engine steps its optimizer in parts, and reports whole steps itself."""
        self.saw_longest_batch = self.is_distributed = False
        self._output, self._lock, self._pid = output, threading.RLock(), os.getpid()
        self._count = 0
        self._live: dict[int, int] = {}
        """The number of the allocation at each address."""
        self._labelled: set[int] = set()
        self._sites: dict[Site, int] = {}
        self._streams = {0: 0}
        self._spans = [_Span(0, "", None)]
        self._around_step = ""
        """The phase that an optimizer's step interrupts."""
        self._steps_by_optimizer = Counter[int]()
        self._modules = weakref.WeakValueDictionary[int, Any]()

    def install(self) -> None:
        self._restart_history()
        # A script's own profiling must not take the history or the count of allocations away.
        torch._C._cuda_record_memory_history = do_nothing
        torch._C._cuda_record_memory_history_legacy = do_nothing
        torch._C._cuda_resetAccumulatedMemoryStats = do_nothing
        wrap(os, "_exit", self._exit)
        wrap(torch.autograd, "_engine_run_backward", self._backward)
        optimizers.register_optimizer_step_pre_hook(self._before_step)
        optimizers.register_optimizer_step_post_hook(self._after_step)
        torch.nn.modules.module.register_module_parameter_registration_hook(self._keep_module)
        for hook in (self._before_step, self._after_step, self._keep_module):
            hide_from_compiler(hook)

    def _exit(self, leave: Callable[[int], None], status: int) -> None:
        if os.getpid() == self._pid:
            self.exit(status)
        leave(status)

    def exit(self, status: object) -> NoReturn:
        """The script has ended, with what it gave to `sys.exit`."""
        if status in (None, 0):
            self.finish(Ending.FINISHED)
        is_number = isinstance(status, int)
        self.finish(Ending.FAILED, f"it exited with status {status}" if is_number else str(status))

    def _keep_module(self, module: Any, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._modules[id(module)] = module

    def _backward(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.stop_if_due()
        with self.during("backward"):
            return run(*args, **kwargs)

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            if self._steps_by_optimizer[id(optimizer)] >= self.most_steps:
                self.stop_if_due()
            self._around_step = self._spans[-1].phase
            self._begin("optimizer")

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._begin(self._around_step)
            self._steps_by_optimizer[id(optimizer)] += self.counts_optimizers
            if self._steps_by_optimizer[id(optimizer)] > self.steps:
                self.end_step(optimizer)
            elif self._steps_by_optimizer[id(optimizer)] == 1:  # To find a second one's state.
                self._write_step(optimizer, ends_step=False)

    def end_step(self, optimizer: Any) -> None:
        self.steps += 1
        self._write_step(optimizer)

    def flush(self) -> None:
        """Writes out a part of a long step, whose history would fill the host's memory."""
        if os.getpid() == self._pid:
            self._write_step(None, ends_step=False)

    def stop_if_due(self) -> None:
        """The run goes on until the next step begins, to see what follows the last one."""
        if self.steps >= self.most_steps:
            self.finish(Ending.STEPS)

    @contextmanager
    def during(self, phase: str) -> Iterator[None]:
        outer = self._spans[-1]
        self._begin(phase)
        try:
            yield
        finally:
            self._begin(outer.phase)

    def _begin(self, phase: str) -> None:
        made = torch._C._cuda_memoryStats(0)["allocation"]["all"]["allocated"]
        user, library = source_lines.current()
        self._spans.append(_Span(made, phase, user or library or self._spans[-1].line))

    def finish(self, ending: Ending, error: str = "") -> NoReturn:
        """Ends the process at once: an exception could be caught, or start the script's saving."""
        with self._lock:
            if os.getpid() == self._pid:
                self._write_step(None)
                self._write_ending(ending, error)
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError, ValueError, RuntimeError):
                    stream.flush()
            _EXIT(0)

    def _write_ending(self, ending: Ending, error: str) -> None:
        unrecorded.check()
        names = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
        self._write(
            ending=ending,
            error=error,
            findings=findings.found,
            optimizer_steps=self.steps,
            allocator_settings=",".join(filter(None, map(os.environ.get, names))),
            saw_longest_batch=self.saw_longest_batch,
            is_distributed=self.is_distributed,
            modules=source_lines.own_modules(),
        )

    def _write(self, **record: Any) -> None:
        print(json.dumps(record, separators=(",", ":")), file=self._output, flush=True)

    def _restart_history(self) -> None:
        torch.cuda.init()
        skipped = ["free_requested", "segment_alloc", "snapshot"]
        _RECORD_HISTORY(
            "all", "alloc", "python", sys.maxsize, True, False, False, skipped, False, True
        )

    def _write_step(self, optimizer: Any, ends_step: bool = True) -> None:
        # A snapshot's objects would start a collection, and free tensors sooner than a real run.
        with self._lock, torch._C.DisableTorchFunction(), collector_paused():
            history = torch._C._cuda_memorySnapshot(None)["device_traces"][0]
            self._restart_history()
            known_sites = len(self._sites)
            events, allocations = self._events(history)
            del history
            self._write(
                events=events,
                allocations=allocations,
                sites=list(self._sites)[known_sites:],
                kinds=list(self._new_kinds(optimizer)) if ends_step or optimizer else [],
                ends_step=ends_step,
                reserved=torch.cuda.memory_reserved(0),
            )

    def _events(self, history: list[dict[str, Any]]) -> tuple[list[Event], list[Any]]:
        events, allocations, sites = list[Event](), list[Any](), dict[Any, int]()
        spans = self._spans
        for entry in history:
            action = entry["action"]
            if action == "alloc":
                while len(spans) > 1 and spans[1].start <= self._count:
                    del spans[0]
                # A snapshot has one object for each distinct frame.
                key = (spans[0], *map(id, entry["frames"]))
                if key not in sites:
                    site = _site(entry["frames"], spans[0])
                    sites[key] = self._sites.setdefault(site, len(self._sites))
                stream = self._streams.setdefault(entry["stream"], len(self._streams))
                allocations.append((entry["size"], stream, sites[key]))
                events.append(self._count)
                self._live[entry["addr"]] = self._count
                self._count += 1
            elif action == "free_completed" and entry["addr"] in self._live:
                events.append(~self._live.pop(entry["addr"]))
            elif action in ("segment_free", "segment_unmap") and events[-1:] != [None]:
                events.append(None)
        return events, allocations

    def _new_kinds(self, optimizer: Any) -> Iterator[tuple[int, str]]:
        for kind, tensor in self._model_state(optimizer):
            tensor = getattr(tensor, "_local_tensor", getattr(tensor, "ds_tensor", tensor))
            if tensor.is_cuda and tensor.layout is torch.strided:
                start = tensor.data_ptr() - tensor.storage_offset() * tensor.itemsize
                number = self._live.get(start)
                if number is not None and number not in self._labelled:
                    self._labelled.add(number)
                    yield number, kind

    def _model_state(self, optimizer: Any) -> Iterator[tuple[str, Any]]:
        for module in list(self._modules.values()):
            for tensor in tensors_in([*module._parameters.values(), *module._buffers.values()]):
                yield "weight", tensor
        groups = (group["params"] for group in getattr(optimizer, "param_groups", ()))
        for parameter in tensors_in([*groups, *getattr(optimizer, "state", ())]):
            is_master_copy = not isinstance(parameter, torch.nn.Parameter)
            yield "optimizer" if is_master_copy else "weight", parameter
            if parameter.grad is not None:
                yield "gradient", parameter.grad
        for state in getattr(optimizer, "state", {}).values():
            if isinstance(state, dict):
                yield from (("optimizer", tensor) for tensor in tensors_in(list(state.values())))


def _site(frames: list[dict[str, Any]], span: _Span) -> Site:
    user, library = source_lines.innermost((frame["filename"], frame["line"]) for frame in frames)
    line = user or (span.line if span.phase == "backward" else None) or library
    return Site(
        source_lines.short(line) if line else "(no Python code)",
        redacted(linecache.getline(*line).strip())[:120] if line else "",
        source_lines.short(library) if library and library != line else "",
        _phase({frame["name"] for frame in frames}, span),
    )


def _phase(functions: set[str], span: _Span) -> str:
    if span.phase == "backward":
        return span.phase
    if "generate" in functions:
        return "generation"
    if not functions.isdisjoint(_EVALUATES):
        return "evaluation"
    if "_call_impl" in functions or "forward" in functions:
        return "forward"
    return span.phase or ("other" if functions.isdisjoint(_LOADS) else "loading")
