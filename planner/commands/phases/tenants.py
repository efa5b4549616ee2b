"""A tenant's plan, and the parts of it that can stay on the device while it does not run."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from liverange.commands.phases.file import Part, PhaseFile, Tenant
from liverange.commands.phases.forward import ForwardOptions, ForwardSetup, gathered_bytes
from liverange.commands.serve.serve import serve
from liverange.commands.train.train import train
from liverange.frameworks.serving_setup import ServingSetup
from liverange.frameworks.training_setup import TrainingSetup
from liverange.ir.tensors import Role
from liverange.jobs.devices import Budget
from liverange.jobs.job import Job
from liverange.jobs.runtime import CUDA_CONTEXT
from liverange.results.phases import ForwardPlan
from liverange.results.serving import ServingPlan
from liverange.results.training import TrainingPlan
from liverange.support.errors import LiverangeError, UsageError, unknown_name
from liverange.support.options import Options
from liverange.support.progress import report_progress

_SETUPS: dict[str, type[Options]] = {
    "serve": ServingSetup,
    "train": TrainingSetup,
    "forward": ForwardSetup,
}
_TEXT, _NUMBER, _TABLE = (str, "text"), (int | float | str, "a number"), (Mapping, "a table")
_SHARED_KEYS: dict[str, tuple[Any, str]] = {
    "model": (str | os.PathLike | Mapping, "a preset, a path, a hub id or a table"),
    "batch": _NUMBER,
    "seq": _NUMBER,
    "set": _TABLE,
    "target": _TEXT,
    "align": _NUMBER,
    "order": _TEXT,
    "time_limit": _NUMBER,
    "allocator": _TEXT,
    "overhead": (int | str, "a size"),
}
_OWN_KEYS: dict[str, tuple[Any, str]] = {"weights": _TEXT, "lora_targets": (str | list, "a list")}


_OF_THE_WEIGHTS = ("model", "set", "weights", "tp", "pp", "dp", "zero")
"""The keys that a tenant takes from the one whose weights it shares."""


@dataclass(frozen=True, eq=False)
class PlannedTenant:
    tenant: Tenant
    plan: ServingPlan | TrainingPlan | ForwardPlan
    shards: int = 0
    """Of a forward pass: the ranks that divide weights which it gathers as it goes, or 0."""
    _required: dict[Job, int] = field(default_factory=dict)

    @cached_property
    def job(self) -> Job:
        """What it does when it runs. Shared or sharded weights are not its graph's."""
        job = self.plan.basis.footprint.jobs[0]
        if not (self.shards or self.tenant.shares):
            return job
        gathered = gathered_bytes(self.plan) if self.shards else 0
        own = self.tensors[Part(self.tenant.name, "weights")]
        return replace(job, held=(*own, gathered), borrows_weights=True)

    def required(self, job: Job) -> int:
        """For a job in this tenant's process, without the overhead."""
        footprint = self.plan.basis.footprint
        if job is footprint.jobs[0]:  # Another of its ranks may need more than the fullest.
            return (footprint.required or 0) - self.plan.overhead_bytes
        if job not in self._required:
            process = footprint.limit.allocator.process(job)
            self._required[job] = process.least + process.allowance
        return self._required[job]

    @property
    def overhead_bytes(self) -> int:
        """The overhead that comes off an engine's pool leaves out its CUDA context.

        A tenant that shares weights is in their owner's process, which has the context.
        """
        has_pool = isinstance(self.plan, ServingPlan) and self.plan.basis.has_pool
        size = self.plan.overhead_bytes + CUDA_CONTEXT * has_pool
        if not self.tenant.shares or "overhead" in self.tenant.options:
            return size
        return max(size - CUDA_CONTEXT, 0) if isinstance(self.plan, ServingPlan) else 0

    @cached_property
    def tensors(self) -> dict[Part, list[int]]:
        """The bytes of each tensor of each part."""
        usage = self.plan.basis.usage

        def resident(role: Role) -> list[int]:
            return usage.sizes([b for b in usage.trace.buffers if b.resident and b.role is role])

        weights = [] if self.tenant.shares else resident(Role.WEIGHT)
        sizes = [[-(-size // (self.shards or 1)) for size in weights]]
        if isinstance(self.plan, ServingPlan):
            sizes += [resident(Role.KV_CACHE) or [self.plan.kv_cache_bytes or 0]]
        elif isinstance(self.plan, TrainingPlan):
            gradients = self.plan.basis.fullest.gradient_sizes
            sizes += [[usage.number(size) or 0 for size in gradients], resident(Role.OPTIMIZER)]
        return dict(zip(self.tenant.parts, sizes, strict=True))

    @property
    def parts(self) -> dict[Part, int]:
        return {part: sum(sizes) for part, sizes in self.tensors.items()}


def plan_tenant(
    file: PhaseFile, tenant: Tenant, budget: Budget | None, **changes: Any
) -> PlannedTenant:
    report_progress(f"Planning {tenant.name}")
    options, trainer = (
        _with_shared(file, tenant) if tenant.shares else (_options(file, tenant), None)
    )
    options |= changes
    model = _located(options.pop("model"), file)
    if budget is not None:
        options |= {"device": budget.device.name} if budget.device else {"budget": budget.size}
    try:
        planned = _planned(tenant, model, options, trainer)
    except LiverangeError as error:
        raise file.key_paths.error_at(error, *tenant.keys, *_blamed(error, tenant)) from None
    if planned.plan.peak_bytes is None:
        missing = " and ".join(name for name in ("batch", "seq") if name not in options)
        unsized = UsageError(f"the peak depends on {missing or 'batch and seq'}. Add a number.")
        raise file.key_paths.error_at(unsized, *tenant.keys)
    return planned


def _planned(
    tenant: Tenant, model: Any, options: dict[str, Any], trainer: TrainingSetup | None
) -> PlannedTenant:
    if tenant.kind != "forward":
        return PlannedTenant(tenant, (serve if tenant.kind == "serve" else train)(model, **options))
    asked = ForwardOptions.read(model, **options)
    is_sharded = trainer.shards == 3 if trainer else asked.zero == 3 and asked.dp > 1
    return PlannedTenant(tenant, asked.plan(trainer), asked.dp * is_sharded)


def _with_shared(file: PhaseFile, tenant: Tenant) -> tuple[dict[str, Any], TrainingSetup | None]:
    """Its keywords with those of the weights, and their owner's setup if that is a trainer."""
    owner = file.tenants[str(tenant.shares)]
    own, theirs, trainer = _options(file, tenant), _options(file, owner), None
    fixed = (*_OF_THE_WEIGHTS, "precision") if tenant.kind == "forward" else _OF_THE_WEIGHTS
    if name := next((n for n in fixed if n in own and own[n] != theirs.get(n)), None):
        error = UsageError(f"the weights are {owner.name}'s, and so is {name}. Leave it out.")
        raise file.key_paths.error_at(error, *tenant.keys, name)
    taken = {name: theirs[name] for name in (*fixed, "precision") if name in theirs}
    if owner.kind == "train":
        trainer = TrainingSetup.read(
            **{name: theirs[name] for name in theirs.keys() & TrainingSetup.declared().keys()}
        )
        dtype = {"float32": "fp32", "float16": "fp16"}.get(trainer.formats()[1].name, "bf16")
        taken |= {"precision": dtype, "dp": trainer.replicas, "zero": trainer.shards}
        taken |= {"attention": trainer.attention} if tenant.kind == "forward" else {}
    if tenant.kind == "serve":
        if ForwardSetup.read(zero=taken.pop("zero", None)).zero == 3:
            error = UsageError(f"an engine cannot run on {owner.name}'s shards. Give it a model.")
            raise file.key_paths.error_at(error, *tenant.keys, "shares")
        taken.pop("dp", None)
    return taken | own, trainer


def _options(file: PhaseFile, tenant: Tenant) -> dict[str, Any]:
    """The tenant's keys as keywords. `serve` and `train` check most of the values."""
    valid = [*_SHARED_KEYS, *_SETUPS[tenant.kind].declared()]
    options: dict[str, Any] = {}
    for key, value in tenant.options.items():
        name = str(key).lower().replace("-", "_")
        with file.key_paths.at(*tenant.keys, str(key)):
            if name in ("device", "budget", "host_budget", "unified", "bandwidth"):
                raise UsageError(f"{key} is for the whole file. Move it above the first table.")
            if name not in valid:
                raise unknown_name("key", str(key), [*valid, "shares"])
            if name in options:
                raise UsageError(f"{name} is given twice. Keep one.")
            kind, what = (_SHARED_KEYS | _OWN_KEYS).get(name, (str | int | float, "one value"))
            if not isinstance(value, kind):
                raise UsageError(f"this must be {what}, not {value!r:.60}.")
        options[name] = value
    if "model" not in options and not tenant.shares:
        error = UsageError('a tenant needs a model. Add model = "llama-3-8b", or a path.')
        raise file.key_paths.error_at(error, *tenant.keys)
    return options


def _located(model: Any, file: PhaseFile) -> Any:
    """A path counts from the phase file's folder, wherever the command is run."""
    if isinstance(model, Mapping):
        return model
    name = os.path.expanduser(model)
    path = os.path.join(file.folder, name)
    is_there = os.path.isfile(path) or os.path.isfile(os.path.join(path, "config.json"))
    is_path = name.lower().endswith(".json") or name.startswith(".") or name.count("/") > 1
    return path if is_there or is_path else name


def _blamed(error: LiverangeError, tenant: Tenant) -> list[str]:
    """The tenant's key that an error of `serve` or `train` is about."""
    keys = {str(key).lower().replace("-", "_"): str(key) for key in tenant.options}
    return [keys[error.option]] if error.option in keys else []
