"""The same step with one thing changed: other pipeline schedules, and ways to make it fit."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from liverange.analysis.binding import Dims
from liverange.frameworks.training_setup import TrainingSetup
from liverange.results.training import Alternative
from liverange.support.errors import ShapeError, UsageError
from liverange.support.options import as_flag

_SUGGESTED_LOSS_CHUNKS = 8

Changes = Mapping[str, Any]
Attempt = Callable[[Changes], Alternative]
"""Plans the step with other options, among which `batch` may be."""


def schedules(setup: TrainingSetup, attempt: Attempt) -> list[Alternative]:
    if setup.pp == 1 or setup.recompute == "auto":
        return []
    found = []
    for schedule, interleave in (("1f1b", 1), ("1f1b", max(setup.interleave, 2)), ("gpipe", 1)):
        try:
            found.append(attempt({"schedule": schedule, "interleave": interleave}))
        except UsageError:  # Too few layers or micro-batches to interleave.
            continue
    return found


def suggestions(setup: TrainingSetup, dims: Dims, peak: int, attempt: Attempt) -> list[Alternative]:
    found = []
    for changes in _changes(setup, dims.get("batch")):
        with suppress(ShapeError, UsageError):  # A traced model does not take every option.
            found.append(attempt(changes))
    return sorted((a for a in found if a.peak_bytes < peak), key=lambda a: a.peak_bytes)


def _changes(setup: TrainingSetup, batch: object) -> Iterator[Changes]:
    if setup.recompute == "none" and setup.attention == "eager":
        yield {"recompute": "selective"}
    if setup.recompute in ("none", "selective"):
        yield {"recompute": "full"}
    if setup.attention != "flash":
        yield {"attention": "flash"}
    if setup.keeps_whole_gradients:
        yield {"sync_each_batch": True}
    if setup.eval_batch and setup.eval_batch > 1:
        yield {"eval_batch": setup.eval_batch // 2}
    if setup.eval_batch and setup.eval_rows and setup.eval_rows > setup.eval_batch * setup.dp:
        yield {"eval_rows": setup.eval_batch * setup.dp}
    if setup.precision == "autocast" and setup.lora:
        yield {"precision": "bf16"}
    if setup.loss_chunks == 1 and setup.loss in ("plain", "fused"):
        yield {"loss_chunks": _SUGGESTED_LOSS_CHUNKS}
    if setup.optimizer_impl != "fused":
        yield {"optimizer_impl": "fused"}
    if setup.optimizer == "adamw":
        yield {"optimizer": "adamw8bit"}
    if setup.replicas > 1 and setup.zero < 3:
        yield {"zero": 3 if setup.code.has_fsdp else setup.zero + 1}
    if setup.tp > 1 and not setup.sequence_parallel:
        yield {"sequence_parallel": True}
    if isinstance(batch, int) and batch > 1:
        yield {"batch": batch // 2}


def as_flags(changes: Changes) -> str:
    return " ".join(as_flag(name, value) for name, value in changes.items())
