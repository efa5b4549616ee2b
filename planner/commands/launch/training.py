"""What to paste to run a training setup, and what of it cannot be said there."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from liverange.commands.launch import deepspeed, megatron, pytorch, trainer
from liverange.commands.launch.checkpoint import checkpoint_of
from liverange.commands.launch.job import Draft, Job
from liverange.commands.options.declaration import as_flag
from liverange.commands.search_budget import NODE_SIZE
from liverange.commands.train.models import Transformer
from liverange.commands.train.setup import TrainingSetup
from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.config import Config, read_architecture, typed
from liverange.results.launch import Snippet

_WRITERS = {
    "deepspeed": ("DeepSpeed", deepspeed.write),
    "trainer": ("the Trainer", trainer.write),
    "pytorch": ("a plain loop", pytorch.write),
    "megatron": ("Megatron-LM", megatron.write),
}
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
    job = Job(checkpoint_of(config), overrides, model, setup, seq, batch, allocator, per_node)
    if setup.framework:
        return _noted(job, setup.framework)
    gaps = {name: _gaps(setup, name, write(job)) for name, (_, write) in _WRITERS.items()}
    lacks = {
        name: [words for key, words in found.items() if key.partition(":")[0] in _ESSENTIAL]
        for name, found in gaps.items()
    }
    if able := [name for name in gaps if not lacks[name]]:
        if setup.tp * setup.ep > 1 and "megatron" in able:  # Its splits are the ones planned.
            able = ["megatron"]
        best = min(able, key=lambda name: ("precision" in gaps[name], len(gaps[name])))
        check = f"the plan is of no framework. Add --framework {best} for what this one needs."
        return _noted(job, best, check)
    each = "; ".join(f"{_WRITERS[name][0]} lacks {' '.join(lacks[name])}" for name in lacks)
    return (Snippet("No framework", "", (f"none of these can express this layout: {each}.",)),)


def _noted(job: Job, framework: str, *more: str) -> tuple[Snippet, ...]:
    title, write = _WRITERS[framework]
    draft = write(job)
    notes = []
    for key, words in _gaps(job.setup, framework, draft).items():
        reason = (_REASONS | draft.reasons).get(key)
        notes.append(f"{words} is not expressed for {title}{f': {reason}' if reason else ''}.")
    first, *rest = draft.snippets
    return replace(first, notes=(*notes, *draft.remarks, *more)), *rest


def _gaps(setup: TrainingSetup, framework: str, draft: Draft) -> dict[str, str]:
    """Each option that is neither said nor the framework's default, as a flag."""
    usual, done = TrainingSetup.read(framework=framework), {*draft.said, *_without_effect(setup)}
    gaps = {
        name: as_flag(name, getattr(setup, name))
        for name in TrainingSetup.declared()
        if getattr(setup, name) != getattr(usual, name)
    }
    gaps |= {f"offload:{name}": as_flag("offload", name) for name in setup.offload}
    if "precision" not in draft.said:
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
