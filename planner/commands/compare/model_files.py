"""Saving an order for a runtime that runs a model's operators as its file lists them."""

from collections.abc import Mapping
from pathlib import Path

from liverange.jobs.runtime import runtime_of
from liverange.results.plan import Plan
from liverange.support.errors import UsageError
from liverange.support.files import PathLike, atomic_file, expect_writable
from liverange.support.notes import Note


def check_model_path(path: PathLike, suffix: str) -> None:
    if Path(path).suffix.lower() != suffix:
        raise UsageError(f"the model is saved as it was read. End {path} in {suffix}.", "save")
    expect_writable(path)


def save_least(plans: Mapping[str, Plan], path: PathLike) -> list[str]:
    """The order that requires least. With a runtime's gaps, that need not have the lowest peak."""
    best = plans["best"]
    check_model_path(path, runtime_of(best.basis.target).model_suffix)
    least = min((best, *plans.values()), key=lambda plan: plan.required_bytes or 0)
    data = least.basis.footprint.fullest.model_file()
    with atomic_file(path) as file:
        file.write(data)
    if least is best:
        return []
    text = (
        f"the {least.order} order was saved: it requires {least.required_bytes:,} bytes, and the "
        f"order with the lowest peak {best.required_bytes:,}. `pack --order best` closes the gaps."
    )
    return [Note("other-order-saved", text, "save")]
