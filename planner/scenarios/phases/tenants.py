"""A tenant's plan, and the parts of it that can stay on the device while it does not run."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from liverange.ir.errors import LiverangeError, UsageError, unknown_name
from liverange.ir.progress import report_progress
from liverange.results.serving import ServingPlan
from liverange.results.training import TrainingPlan
from liverange.scenarios.options.declaration import Options
from liverange.scenarios.phases.file import Part, PhaseFile, Tenant
from liverange.scenarios.serving.serve import serve
from liverange.scenarios.serving.setup import ServingSetup
from liverange.scenarios.training.setup import TrainingSetup
from liverange.scenarios.training.train import train
from liverange.targets.devices import Budget
from liverange.targets.room import CUDA_CONTEXT

_SETUPS: dict[str, type[Options]] = {"serve": ServingSetup, "train": TrainingSetup}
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


@dataclass(frozen=True)
class Planned:
    tenant: Tenant
    plan: ServingPlan | TrainingPlan

    @property
    def peak_bytes(self) -> int:
        return self.plan.peak_bytes or 0

    @property
    def overhead_bytes(self) -> int:
        """The overhead that comes off an engine's pool leaves out its CUDA context."""
        has_pool = isinstance(self.plan, ServingPlan) and self.plan.basis.has_pool
        return self.plan.overhead_bytes + CUDA_CONTEXT * has_pool

    @property
    def slack_bytes(self) -> int:
        """What its allocator needs beyond the tensors."""
        return (self.plan.required_bytes or 0) - self.plan.overhead_bytes - self.peak_bytes

    @property
    def parts(self) -> dict[Part, int]:
        plan = self.plan
        if isinstance(plan, ServingPlan):
            sizes = [plan.weight_bytes, plan.kv_cache_bytes]
        else:
            sizes = [plan.parameter_bytes, plan.gradient_bytes, plan.optimizer_bytes]
        return {part: size or 0 for part, size in zip(self.tenant.parts, sizes, strict=True)}


def plan_tenant(file: PhaseFile, tenant: Tenant, budget: Budget | None, **changes: Any) -> Planned:
    report_progress(f"Planning {tenant.name}")
    options = _options(file, tenant) | changes
    model = _located(options.pop("model"), file)
    if budget is not None:
        options |= {"device": budget.device.name} if budget.device else {"budget": budget.size}
    try:
        plan = (serve if tenant.kind == "serve" else train)(model, **options)
    except LiverangeError as error:
        raise file.places.placed(error, *tenant.keys, *_blamed(error, tenant, model)) from None
    if plan.peak_bytes is None:
        missing = " and ".join(name for name in ("batch", "seq") if name not in options)
        unsized = UsageError(f"the peak depends on {missing or 'batch and seq'}. Add a number.")
        raise file.places.placed(unsized, *tenant.keys)
    return Planned(tenant, plan)


def _options(file: PhaseFile, tenant: Tenant) -> dict[str, Any]:
    """The tenant's keys as keywords. `serve` and `train` check most of the values."""
    valid = [*_SHARED_KEYS, *_SETUPS[tenant.kind].declared()]
    options: dict[str, Any] = {}
    for key, value in tenant.options.items():
        name = str(key).lower().replace("-", "_")
        with file.places.at(*tenant.keys, str(key)):
            if name in ("device", "budget", "host_budget", "unified", "bandwidth"):
                raise UsageError(f"{key} is for the whole file. Move it above the first table.")
            if name not in valid:
                raise unknown_name("key", str(key), valid)
            if name in options:
                raise UsageError(f"{name} is given twice. Keep one.")
            kind, what = (_SHARED_KEYS | _OWN_KEYS).get(name, (str | int | float, "one value"))
            if not isinstance(value, kind):
                raise UsageError(f"this must be {what}, not {value!r:.60}.")
        options[name] = value
    if "model" not in options:
        error = UsageError('a tenant needs a model. Add model = "llama-3-8b", or a path.')
        raise file.places.placed(error, *tenant.keys)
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


def _blamed(error: LiverangeError, tenant: Tenant, model: Any) -> list[str]:
    """The key that an error of `serve` or `train` is about, if its message shows that."""
    keys = {str(key).replace("_", "-"): str(key) for key in tenant.options}
    named = [keys[flag] for flag in re.findall(r"--([\w-]+)", str(error)) if flag in keys]
    cause = str(error).partition(". ")[0]
    return named[:1] or ["model"] * (isinstance(model, str) and model in cause)
