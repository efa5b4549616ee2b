"""The result of `check`."""

from dataclasses import dataclass
from typing import Any

from liverange.results.base import FORMAT, Result, as_dict
from liverange.results.serving import ServingPlan
from liverange.results.training import TrainingPlan


@dataclass(frozen=True, slots=True)
class Difference:
    what: str
    bytes: int
    """Positive where the graph has more than the formula."""


@dataclass(frozen=True, slots=True)
class CheckRow:
    name: str
    stage: int
    graph_bytes: int
    formula_bytes: int
    differences: list[Difference]

    @property
    def unexplained_bytes(self) -> int:
        named = sum(difference.bytes for difference in self.differences)
        return self.graph_bytes - self.formula_bytes - named


@dataclass(frozen=True, eq=False, repr=False)
class CrossCheck(Result):
    """A plan's bytes beside closed forms, with a named term for each way in which they differ."""

    plan: TrainingPlan | ServingPlan
    """What `train` or `serve` answers to the same question."""
    rows: list[CheckRow]

    notes: tuple[str, ...] = ()
    """What is not checked, and why."""
    peer: str = "formula"
    """Where each row's `formula_bytes` comes from: a closed `formula`, or a `trace`."""

    @property
    def warnings(self) -> list[str]:
        return [*self.notes, *self.plan.warnings]

    @property
    def agrees(self) -> bool:
        """Whether every byte is explained."""
        return not any(row.unexplained_bytes for row in self.rows)

    def to_dict(self) -> dict[str, Any]:
        rows = [
            as_dict(row)
            | {
                "differences": list(map(as_dict, row.differences)),
                "unexplained_bytes": row.unexplained_bytes,
            }
            for row in self.rows
        ]
        return {
            "format": FORMAT,
            "dims": self.plan.dims,
            "settings": self.plan.settings,
            "agrees": self.agrees,
            "peer": self.peer,
            "rows": rows,
            "warnings": self.warnings,
        }
