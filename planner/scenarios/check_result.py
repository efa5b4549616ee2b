"""The result of `check`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from liverange.ir.files import PathLike
from liverange.report.html.mixin import HtmlReport
from liverange.results import FORMAT, as_dict
from liverange.scenarios.serving_plan import ServingPlan
from liverange.scenarios.training_plan import TrainingPlan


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


class CrossCheck(HtmlReport):
    """A plan's bytes beside closed forms, with a named term for each way in which they differ."""

    def __init__(self, plan: TrainingPlan | ServingPlan, rows: Sequence[CheckRow]) -> None:
        self.plan = plan
        """What `train` or `serve` answers to the same question."""
        self.rows = list(rows)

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
            "rows": rows,
            "warnings": self.plan.warnings,
        }

    def write_csv(self, path: PathLike) -> None:
        """Write a line for each row's formula, differences, unexplained bytes and graph."""
        from liverange.report.csv_table import write_csv

        write_csv(path, ("row", "stage", "kind", "what", "bytes"), self._lines())

    def __str__(self) -> str:
        from liverange.report.check import check_text

        return check_text(self)

    def _lines(self) -> Iterator[tuple[object, ...]]:
        for row in self.rows:
            yield row.name, row.stage, "formula", "", row.formula_bytes
            yield from (
                (row.name, row.stage, "difference", d.what, d.bytes) for d in row.differences
            )
            yield row.name, row.stage, "unexplained", "", row.unexplained_bytes
            yield row.name, row.stage, "graph", "", row.graph_bytes
