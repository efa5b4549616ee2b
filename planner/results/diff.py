"""The result of `diff`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from liverange.results.base import FORMAT, Result
from liverange.results.plan import Plan
from liverange.results.saved import SavedPlan
from liverange.results.tensor_table import TensorPlan

Side = Plan | SavedPlan

FIGURES = (
    *("peak_bytes", "weight_bytes", "gradient_bytes", "optimizer_bytes", "kv_cache_bytes"),
    *("activation_peak_bytes", "saved_bytes", "reserved_bytes", "touched_bytes", "required_bytes"),
    "host_bytes",
)


class Change(NamedTuple):
    before: int
    after: int

    @property
    def growth(self) -> int:
        return self.after - self.before


@dataclass(frozen=True, slots=True)
class ModuleChange:
    module: str
    """Empty for the tensors of no module."""
    peak_bytes: Change
    """Its buffers that are alive at each side's worst step."""
    total_bytes: Change
    """All its buffers, weights included."""


@dataclass(frozen=True, slots=True)
class TensorChange:
    """A tensor that is on one side only is None on the other."""

    name: str
    module: str
    bytes: Change
    before: TensorPlan | None
    after: TensorPlan | None


@dataclass(frozen=True, eq=False, kw_only=True)
class DiffBasis:
    names: tuple[str, str]
    is_settled: bool
    """False if the peak could have grown unseen."""
    modules: Callable[[], list[ModuleChange]]
    tensors: Callable[[], list[TensorChange]]


@dataclass(frozen=True, eq=False, repr=False)
class Diff(Result):
    """What changed from one plan to another."""

    before: Side
    after: Side
    tolerances: Mapping[str, int]
    """The bytes by which each judged figure may grow."""
    warnings: list[str]
    basis: DiffBasis

    @property
    def names(self) -> tuple[str, str]:
        return self.basis.names

    @property
    def format(self) -> int:
        return FORMAT

    @property
    def peak_bytes(self) -> Change:
        return self.figures["peak_bytes"]

    @cached_property
    def figures(self) -> dict[str, Change]:
        """Those that both sides have, by their keys in the JSON."""
        pairs = {n: (getattr(self.before, n, None), getattr(self.after, n, None)) for n in FIGURES}
        return {n: Change(a, b) for n, (a, b) in pairs.items() if a is not None and b is not None}

    @property
    def tolerance_bytes(self) -> int:
        """By how much the peak may grow."""
        return self.tolerances["peak_bytes"]

    @cached_property
    def failures(self) -> list[str]:
        """The figures that grew by more than their tolerance, and `fits` if it no longer does."""
        growth = {n: self.figures[n].growth for n in self.tolerances if n in self.figures}
        failed = [name for name, size in growth.items() if size > self.tolerances[name]]
        # Another version's verdict is stricter or laxer, and that alone is no regression.
        is_comparable = "required_bytes" in self.tolerances or self.peak_bytes.growth > 0
        if is_comparable and self.before.fits and self.after.fits is False:
            failed.append("fits")
        return failed

    @property
    def within_tolerance(self) -> bool | None:
        """Whether the gate passes. None if memory could have grown unseen."""
        if self.failures:
            return False
        return True if self.basis.is_settled else None

    @cached_property
    def modules(self) -> list[ModuleChange]:
        """Those that changed, with the most growth first."""
        return self.basis.modules()

    @cached_property
    def tensors(self) -> list[TensorChange]:
        """Those that changed in size, came or went, with the most growth first."""
        return self.basis.tensors()

    def to_dict(self) -> dict[str, Any]:
        """The JSON of this diff."""
        sides = {"before": self.before, "after": self.after}
        assumed = ("target", "order", "dims", "accuracy", "fits")
        return {
            "format": self.format,
            "within_tolerance": self.within_tolerance,
            "tolerance_bytes": self.tolerance_bytes,
            "failures": self.failures,
            **{name: change._asdict() for name, change in self.figures.items()},
            **{side: {n: getattr(plan, n) for n in assumed} for side, plan in sides.items()},
            "warnings": self.warnings,
            "modules": list(map(_module_dict, self.modules)),
            "tensors": list(map(_tensor_dict, self.tensors)),
        }


def _module_dict(row: ModuleChange) -> dict[str, Any]:
    peak, total = row.peak_bytes._asdict(), row.total_bytes._asdict()
    return {"module": row.module, "peak_bytes": peak, "total_bytes": total}


def _tensor_dict(row: TensorChange) -> dict[str, Any]:
    def brief(tensor: TensorPlan | None) -> dict[str, Any] | None:
        keys = ("name", "role", "dtype", "shape", "buffer")
        return {key: getattr(tensor, key) for key in keys} if tensor else None

    sides = {"before": brief(row.before), "after": brief(row.after)}
    return {"name": row.name, "module": row.module, "bytes": row.bytes._asdict(), **sides}
