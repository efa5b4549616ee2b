"""The same step with one thing changed: other pipeline schedules, and ways to make it fit."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from liverange.analysis.binding import Dims
from liverange.ir.errors import UsageError
from liverange.ir.progress import report_progress
from liverange.scenarios.options import flag
from liverange.scenarios.training_setup import TrainingSetup

if TYPE_CHECKING:
    from liverange.scenarios.training import TrainingRun

_SUGGESTED_LOSS_CHUNKS = 8


@dataclass(frozen=True, slots=True)
class Alternative:
    options: str
    """As on the command line."""
    peak_bytes: int
    fits: bool | None


def schedules(run: TrainingRun, dims: Dims, peak: int | None) -> list[Alternative]:
    setup = run.setup
    if setup.pp == 1 or peak is None or setup.recompute == "auto":
        return []
    found = []
    for schedule, interleave in (("1f1b", 1), ("1f1b", max(setup.interleave, 2)), ("gpipe", 1)):
        changes = {"schedule": schedule, "interleave": interleave}
        is_current = (schedule, interleave) == (setup.schedule, setup.interleave)
        try:
            found.append(
                _alternative(run, changes, peak if is_current else _peak(run, dims, changes))
            )
        except UsageError:  # Too few layers or micro-batches to interleave.
            continue
    return found


def suggestions(run: TrainingRun, dims: Dims, peak: int | None) -> list[Alternative]:
    if peak is None:
        return []
    found = [_alternative(run, change, _peak(run, dims, change)) for change in _changes(run.setup)]
    batch = dims.get("batch")
    if isinstance(batch, int) and batch > 1:
        smaller = {"batch": batch // 2}
        found.append(_alternative(run, smaller, run.peak_with({**dims, **smaller}) or 0))
    return sorted((a for a in found if a.peak_bytes < peak), key=lambda a: a.peak_bytes)


def _changes(setup: TrainingSetup) -> Iterator[dict[str, Any]]:
    if setup.recompute == "none" and setup.attention == "eager":
        yield {"recompute": "selective"}
    if setup.recompute in ("none", "selective"):
        yield {"recompute": "full"}
    if setup.attention == "eager":
        yield {"attention": "flash"}
    if setup.loss_chunks == 1:
        yield {"loss_chunks": _SUGGESTED_LOSS_CHUNKS}
    if setup.optimizer_impl != "fused":
        yield {"optimizer_impl": "fused"}
    if setup.optimizer == "adamw":
        yield {"optimizer": "adamw8bit"}
    if setup.dp > 1 and setup.zero < 3:
        yield {"zero": setup.zero + 1}
    if setup.tp > 1 and not setup.sequence_parallel:
        yield {"sequence_parallel": True}


def _peak(run: TrainingRun, dims: Dims, changes: dict[str, Any]) -> int:
    report_progress(f"Trying {_as_flags(changes)}")
    return run.peak_with(dims, **changes) or 0


def _alternative(run: TrainingRun, changes: dict[str, Any], peak: int) -> Alternative:
    return Alternative(_as_flags(changes), peak, peak <= run.budget.size if run.budget else None)


def _as_flags(changes: dict[str, Any]) -> str:
    return " ".join(flag(k) if v is True else f"{flag(k)} {v}" for k, v in changes.items())
