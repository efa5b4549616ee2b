"""The result of `compare`."""

from bisect import bisect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from liverange.analysis.binding import Accuracy
from liverange.analysis.trace import ACTIVATION_ROLES
from liverange.results.base import FORMAT, Result
from liverange.results.plan import Plan
from liverange.results.plan_parts import StepRow
from liverange.solvers.schedule.search import Schedule
from liverange.support.files import PathLike
from liverange.support.protection import protecting


@dataclass(frozen=True)
class Steered:
    """What a default ONNX Runtime session runs: of the file as it is, and in its best order."""

    before: Plan
    after: Plan
    steps: Mapping[str, int]
    """Where that file makes each tensor. It is empty if the file is best as it is."""


@dataclass(frozen=True)
class ComparisonBasis:
    base: Plan
    """The row that savings count from."""
    search: Schedule | None
    contractions: Callable[[], list[dict[str, Any]]]
    save: Callable[[PathLike], list[str]]
    """Writes the model in the best order, and gives the warnings."""
    steered: Callable[[], Steered | None]
    saved: list[tuple[Path, list[str]]] = field(default_factory=list)
    """A log of those writes."""


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """A `Plan` for each order. A figure is None if it needs a dimension with no value."""

    plans: dict[str, Plan]
    baseline: str
    basis: ComparisonBasis

    @property
    def best(self) -> Plan | None:
        return self.plans.get("best")

    @property
    def base(self) -> Plan:
        """The plan that savings count from."""
        return self.basis.base

    @property
    def saved_paths(self) -> list[Path]:
        return [path for path, _ in self.basis.saved]

    @property
    def format(self) -> int:
        return FORMAT

    @property
    def target(self) -> str:
        return self.basis.base.target

    @property
    def dims(self) -> dict[str, int | str]:
        return self.basis.base.dims

    @property
    def unbound_dims(self) -> list[str]:
        return self.basis.base.unbound_dims

    @property
    def accuracy(self) -> Accuracy:
        return self.basis.base.accuracy

    @property
    def schedules(self) -> list[dict[str, Any]]:
        """A row of figures for each order."""
        return [self._row(name, plan) for name, plan in self.plans.items()]

    @cached_property
    def contractions(self) -> list[dict[str, Any]]:
        """For each einsum of three or more operands, the orders in which to pair them."""
        return self.basis.contractions()

    @property
    def peak_bytes(self) -> int | None:
        """Of the best order, weights included."""
        return self.best.peak_bytes if self.best else None

    @property
    def activation_peak_bytes(self) -> int | None:
        """Of the best order."""
        return self.best.activation_peak_bytes if self.best else None

    @property
    def peak_lower_bound_bytes(self) -> int | None:
        """No order has a lower `peak_bytes`."""
        if self.basis.search is None:
            return None
        return self.basis.search.lower_bound + (self.basis.base.basis.resident_bytes or 0)

    @property
    def lower_bound_bytes(self) -> int | None:
        """No order has a lower `activation_peak_bytes`."""
        if self.basis.search is None:
            return None
        # The search also counts caches and gradients that the run makes, so all of them come off.
        usage, lifetimes = self.basis.base.basis.usage, self.basis.base.basis.usage.lifetimes
        others = usage.total(
            buffer.size
            for tensor, buffer in lifetimes.buffer_of.items()
            if not buffer.resident and lifetimes.graph.role(tensor) not in ACTIVATION_ROLES
        )
        return max(self.basis.search.lower_bound - (others or 0), 0)

    @property
    def optimal(self) -> bool:
        """Whether it is proven that no order beats the best. Never while a size is unknown."""
        return self._meets_bound and self.accuracy != "lower_bound"

    @property
    def floor_step(self) -> StepRow | None:
        """The step of the best order whose node sets the lower bound, if one node does."""
        if not self.basis.search or not self.best or self.basis.search.floor_task is None:
            return None
        index = self.basis.search.order.index(self.basis.search.floor_task)
        return self.best.basis.step(bisect(self.best.basis.usage.lifetimes.position, index) - 1)

    @property
    def best_order(self) -> list[str] | None:
        """The nodes' names, as `plan` takes them for its `order`."""
        return [node.name for node in self.best.basis.usage.lifetimes.steps] if self.best else None

    @property
    def budget_bytes(self) -> int | None:
        return self.basis.base.budget_bytes

    @property
    def fits(self) -> bool | None:
        """Whether the best order that the runtime can be made to run fits the budget."""
        if self.budget_bytes is not None and self.steered:
            return self.steered.fits
        return (self.best or self.basis.base).fits

    @property
    def steered(self) -> Plan | None:
        """Under `onnxruntime`, the plan of the file that `save` writes, in a default session."""
        found = self.basis.steered()
        return found.after if found else None

    @property
    def warnings(self) -> list[str]:
        return [*self.basis.base.warnings, *(self.basis.saved[-1][1] if self.basis.saved else ())]

    def save(self, path: PathLike) -> None:
        """Write the ONNX model in the best order. See `warnings` afterwards."""
        with protecting(self):
            self.basis.saved.append((Path(path), self.basis.save(path)))

    def to_dict(self) -> dict[str, Any]:
        """The JSON of this comparison."""
        has_budget = self.budget_bytes is not None
        return {
            "format": self.format,
            "target": self.target,
            "dims": self.dims,
            "unbound_dims": self.unbound_dims,
            "accuracy": self.accuracy,
            "baseline": self.baseline,
            "schedules": self.schedules,
            "contractions": self.contractions,
            "peak_bytes": self.peak_bytes,
            "activation_peak_bytes": self.activation_peak_bytes,
            "peak_lower_bound_bytes": self.peak_lower_bound_bytes,
            "lower_bound_bytes": self.lower_bound_bytes,
            "optimal": self.optimal,
            "floor_step": _step_dict(self.floor_step),
            **({"budget_bytes": self.budget_bytes, "fits": self.fits} if has_budget else {}),
            **({"steered": self._steered_row()} if has_budget or self.basis.saved else {}),
            "warnings": self.warnings,
            "best_order": self.best_order,
        }

    @property
    def _meets_bound(self) -> bool:
        return self.best is not None and self.peak_bytes == self.peak_lower_bound_bytes

    def _steered_row(self) -> dict[str, Any] | None:
        if (found := self.basis.steered()) is None:
            return None
        required = {"before": found.before.required_bytes, "after": found.after.required_bytes}
        return {**self._row("steered", found.after), "required_bytes": required}

    def _row(self, name: str, plan: Plan) -> dict[str, Any]:
        before, peak = self.basis.base.peak_bytes, plan.peak_bytes
        return {
            "name": name,
            "peak_bytes": peak,
            "activation_peak_bytes": plan.activation_peak_bytes,
            "saving_bytes": None if before is None or peak is None else before - peak,
            "peak_step": _step_dict(plan.peak_step),
            **({"activation_peak_formula": plan.activation_peak_formula} if peak is None else {}),
            **({"fits": plan.fits} if plan.basis.budget else {}),
        }


def _step_dict(step: StepRow | None) -> dict[str, Any] | None:
    return {"index": step.index, "node": step.node, "op": step.op} if step else None
