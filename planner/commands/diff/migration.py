"""The question behind a plan that does not record what was given, as earlier versions saved it.

Such a plan has only the settings that followed. They all apply again, and where a default has
changed since, its earlier meaning is spelled out.
"""

from collections.abc import Mapping
from typing import Any

from liverange.commands.options.files import FILES
from liverange.commands.plan import KEPT_OPTIONS
from liverange.commands.train.train import TrainOptions
from liverange.frameworks.serving_setup import ServingSetup
from liverange.frameworks.training_setup import TrainingSetup
from liverange.jobs.runtime import runtime_of
from liverange.results.diff import Side
from liverange.runtimes.registry import TARGETS
from liverange.support.errors import UsageError

Keywords = dict[str, Any]
_OF_A_TRACE = {"backend", "trace", "freeze", "checkpoint"}


def settings_of(side: Side) -> Keywords:
    return dict(getattr(side, "settings", {}))


def keywords_from_settings(side: Side, command: str, given: Mapping[str, Any]) -> Keywords:
    """`given` has the options of `diff`. What its config files say replaces saved settings."""
    kept = (*KEPT_OPTIONS, "device")
    asked = {name: value for name, value in (side.options or {}).items() if name in kept}
    asked |= {"target": side.target, "order": side.order, "dims": _dims(side, command)}
    if "device" not in asked and side.budget_bytes is not None:
        asked["budget"] = side.budget_bytes
    if command != "analyze":
        asked |= _settings(side, command)
    if command == "train":
        for name in TrainOptions.from_files({name: given.get(name) for name in FILES})[0]:
            (asked["dims"] if name == "batch" else asked).pop(name, None)
    return asked


def with_earlier_defaults(side: Side, command: str, asked: Keywords, given: Keywords) -> Keywords:
    settings, earlier = settings_of(side), {"sizes": "fixed"}
    if command == "train" and not given.keys() & FILES:
        earlier["framework"] = settings.get("framework") or "textbook"
    if command == "train" and "backend" not in settings:
        earlier["task"] = "lm"
    target = TARGETS.get(str(side.target))
    if command == "analyze" and target and runtime_of(target).allocators()[0].serves:
        earlier["backend"] = "cpu"  # A device did not bring in other kernels.
    if settings.get("utilization"):
        return earlier | asked
    if settings.get("kernels") == "vllm":  # A limit would now give it a pool.
        asked = {name: value for name, value in asked.items() if name not in ("budget", "device")}
    if "budget" in asked and not (asked | given).keys() & {"allocator", "overhead", "device"}:
        asked = {**asked, "allocator": "none", "overhead": 0}  # A budget judged the peak alone.
    return earlier | asked


def _dims(side: Side, command: str) -> dict[str, int | str]:
    """Serving has further dimensions, which follow from these unless one was given."""
    dims = dict(side.dims)
    if command != "serve":
        return dims
    names = ["batch", "seq"]
    if dims.get("new_tokens") != dims.get("seq") and not settings_of(side).get("chunk"):
        names.append("new_tokens")
    return {name: dims[name] for name in names if name in dims}


def _settings(side: Side, command: str) -> Keywords:
    """Those that differ from the defaults, since some may be given only beside others."""
    settings, setup = settings_of(side), TrainingSetup if command == "train" else ServingSetup
    if stray := sorted(settings.keys() - setup.declared().keys() - _OF_A_TRACE):
        raise UsageError(f"this version has no setting {stray[0]!r:.60}. Save the plan again.")
    if command == "train":
        framework = settings.get("framework") or "textbook"
        usual = setup.read(framework=framework).values() | {"framework": None}
        if "backend" in settings:  # A traced module's usual precision is its own.
            del usual["precision"]
        if not settings.get("lora"):
            settings.pop("lora_targets", None)
        return {name: value for name, value in settings.items() if value != usual.get(name)}
    # What a config decides is left to the other config. The first release cannot tell which it is.
    for name in ("weights", "kv_dtype"):
        if side.options is not None or settings.get(name) == settings.get("precision"):
            settings.pop(name, None)
    if side.options is not None or not settings.get("utilization"):
        settings.pop("overhead", None)
    return settings
