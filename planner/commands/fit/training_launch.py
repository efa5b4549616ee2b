"""What to paste to run a training setup, and what of it cannot be said there."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from liverange.commands.search_budget import NODE_SIZE
from liverange.commands.train.models import Transformer
from liverange.frameworks.base import NAMES, find_framework, module_of
from liverange.frameworks.launch.checkpoint import checkpoint_of
from liverange.frameworks.launch.script import Launch, Script
from liverange.frameworks.launch.snippet import Snippet
from liverange.frameworks.training_setup import TrainingSetup
from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.config import Config, read_architecture, typed
from liverange.support.options import as_flag

_LAYOUT = ("tp", "sequence_parallel", "cp", "pp", "interleave", "schedule", "ep", "zero", "offload")
_ESSENTIAL = (*_LAYOUT, "lora")
_REASONS = {"loss_chunks": "that takes a loss function of your own"}


def training_launch(
    config: Config,
    setup: TrainingSetup,
    seq: int,
    batch: int,
    *,
    allocator: str | None = None,
    set: Mapping[str, Any] | None = None,
    model: Architecture | None = None,
    per_node: int = NODE_SIZE,
) -> tuple[Snippet, ...]:
    """The first snippet has the notes. `batch` is the micro-batch, and `model` saves a reading.

    With no framework, it is for the one that expresses the layout and most of the rest. If none
    expresses the layout, there is one snippet, with no text.
    """
    model = model or read_architecture(config, set)
    setup = Transformer(model).checked(setup.part(TrainingSetup))
    overrides = {key: typed(value) for key, value in (set or {}).items()}
    launch = Launch(checkpoint_of(config), overrides, model, setup, seq, batch, allocator, per_node)
    if setup.code.is_real_code:
        return _noted(launch, str(setup.framework))
    real = [name for name in reversed(NAMES) if find_framework(name).is_real_code]
    gaps = {name: _gaps(setup, name, module_of(name).write(launch)) for name in real}
    lacks = {
        name: [words for key, words in found.items() if key.partition(":")[0] in _ESSENTIAL]
        for name, found in gaps.items()
    }
    if able := [name for name in gaps if not lacks[name]]:
        if setup.tp * setup.ep > 1:  # Those that have it built in split a model as it is planned.
            able = [name for name in able if find_framework(name).offers.splits_model] or able
        best = min(able, key=lambda name: ("precision" in gaps[name], len(gaps[name])))
        check = f"the plan is of no framework. Add --framework {best} for what this one needs."
        return _noted(launch, best, check)
    each = "; ".join(
        f"{find_framework(name).title} lacks {' '.join(lacks[name])}" for name in lacks
    )
    return (Snippet("No framework", "", (f"none of these can express this layout: {each}.",)),)


def _noted(launch: Launch, framework: str, *more: str) -> tuple[Snippet, ...]:
    title, script = find_framework(framework).title, module_of(framework).write(launch)
    notes = []
    for key, words in _gaps(launch.setup, framework, script).items():
        reason = (_REASONS | script.reasons).get(key)
        notes.append(f"{words} is not expressed for {title}{f': {reason}' if reason else ''}.")
    first, *rest = script.snippets
    return replace(first, notes=(*notes, *script.remarks, *more)), *rest


def _gaps(setup: TrainingSetup, framework: str, script: Script) -> dict[str, str]:
    """Each option that is neither said nor the framework's default, as a flag."""
    usual, done = TrainingSetup.read(framework=framework), {*script.said, *_without_effect(setup)}
    gaps = {
        name: as_flag(name, getattr(setup, name))
        for name in TrainingSetup.declared()
        if getattr(setup, name) != getattr(usual, name)
    }
    gaps |= {f"offload:{name}": as_flag("offload", name) for name in setup.offload}
    if "precision" not in script.said:
        gaps["precision"] = as_flag("precision", setup.precision)
    return {key: words for key, words in gaps.items() if key not in done}


def _without_effect(setup: TrainingSetup) -> Iterator[str]:
    yield from ("framework", "offload", "imbalance")  # The last is an assumption about the data.
    if not setup.lora:
        yield from ("lora_targets", "lora_dtype", "unquantised")
    if setup.pp == 1:
        yield "schedule"
    if "optimizer" in setup.offload:
        yield "optimizer_impl"
