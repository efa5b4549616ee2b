"""Runs rank 0 of a distributed job. The other ranks are taken to hold and send what it does."""

import inspect
import os
from collections.abc import Callable
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed import distributed_c10d

from liverange.frontends.dry_run.child.patching import after_import, do_nothing, wrap
from liverange.frontends.dry_run.child.recorder import Recorder

_OPTIMIZER_KERNELS = (
    "fused_adam",
    "fused_lamb",
    "fused_lion",
    "cpu_adam",
    "cpu_adagrad",
    "cpu_lion",
)


def install(recorder: Recorder, devices: int | None) -> None:
    def start(init: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        asked = inspect.signature(init).bind(*args, **kwargs).arguments.get("world_size", -1)
        world_size = asked if asked and asked > 0 else int(os.environ.get("WORLD_SIZE", 1))
        recorder.is_distributed = world_size > 1
        import_module("torch.testing._internal.distributed.fake_pg")
        init("fake", rank=0, world_size=world_size, store=torch.distributed.HashStore())

    if devices:
        os.environ.update(_torchrun_variables(devices))
    for module in (distributed_c10d, torch.distributed):
        wrap(module, "init_process_group", start)
        wrap(module, "all_reduce", _all_reduce)
        wrap(module, "all_gather_single", _all_gather)
    wrap(distributed_c10d, "_new_process_group_helper", _new_group)
    wrap(torch.nn.parallel.DistributedDataParallel, "_lazy_init", _start_ddp)
    for module in (import_module("torch.multiprocessing.spawn"), torch.multiprocessing):
        vars(module).update(start_processes=_run_first_process)
    after_import("deepspeed.ops.op_builder.builder", _skip_deepspeed_kernels)
    after_import("deepspeed.runtime.engine", lambda module: _count_steps(module, recorder))


def _torchrun_variables(devices: int) -> dict[str, str]:
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK"), "0"),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(devices)),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29500",
        "TORCHELASTIC_RUN_ID": "dry-run",
    }


def _new_group(create: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(create).bind(*args, **kwargs)
    call.arguments.update(backend="fake", backend_options=None, device_id=None)
    return create(*call.args, **call.kwargs)


def _completed(value: Any) -> Any:
    future = torch.futures.Future()
    future.set_result(value)
    return future


def _all_reduce(reduce: Callable[..., Any], /, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """The fake process group's futures have no result, and DDP's hooks wait for one."""
    work = reduce(tensor, *args, **kwargs)
    return work and torch._C._distributed_c10d._create_work_from_future(_completed([tensor]))


def _all_gather(gather: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """NCCL takes any shapes of the right sizes, and the fake process group only matching ones."""
    if len(args) > 1 and args[0].dim() == 1:
        args = (args[0], args[1].reshape(-1), *args[2:])
    return gather(*args, **kwargs)


def _start_ddp(start: Callable[[Any], None], model: Any) -> None:
    """Its own reduction is in place, and needs a result too."""
    start(model)
    if not model._comm_hooks:
        model.register_comm_hook(None, lambda _, bucket: _completed(bucket.buffer()))


def _run_first_process(fn: Callable[..., Any], args: Any = (), *_: Any, **__: Any) -> Any:
    """`torch.multiprocessing.spawn` runs rank 0 in this process, where it is recorded."""
    fn(0, *args)
    return SimpleNamespace(join=lambda *_, **__: True, pids=list, processes=[])


class _NoKernels:
    def __getattr__(self, name: str) -> Callable[..., None]:
        return do_nothing


def _skip_deepspeed_kernels(module: Any) -> None:
    """Its optimizers' kernels take nvcc to build, and allocate nothing."""

    def load(build: Callable[..., Any], builder: Any, *args: Any, **kwargs: Any) -> Any:
        is_skipped = builder.name in _OPTIMIZER_KERNELS
        return _NoKernels() if is_skipped else build(builder, *args, **kwargs)

    wrap(module.OpBuilder, "load", load)


def _count_steps(module: Any, recorder: Recorder) -> None:
    def step(take: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
        recorder.counts_optimizers = False
        with recorder.during("optimizer"):
            take(engine, *args, **kwargs)
        if engine.global_steps > recorder.steps:
            recorder.end_step(engine.basic_optimizer)

    wrap(module.DeepSpeedEngine, "_take_model_step", step)
