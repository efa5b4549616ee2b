"""What `shrink` needs of a file format."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Protocol

from liverange.ir.graph import Graph
from liverange.ir.regions import Solution
from liverange.results.plan import Plan
from liverange.results.shrink import Proof, Rewrite
from liverange.support.errors import UsageError
from liverange.support.notes import Note
from liverange.transforms.shrink.problem import Problem

PlanOf = Callable[[Graph], Plan]
"""Plans a graph at the user's dimensions, and with their limit and options."""

_FORMATS = {
    "OnnxOrigin": ("liverange.commands.shrink.onnx_model", "OnnxModel"),
    "TfliteOrigin": ("liverange.commands.shrink.tflite_model", "TfliteModel"),
}
"""By the class of a graph's origin: the module and the class that rewrite it."""


class Rewritable(Protocol):
    """One model, of which versions are planned and one is saved."""

    target: str
    """The runtime that its files are for."""

    def __init__(self, graph: Graph, plan_of: PlanOf) -> None: ...

    def check_destination(self, path: Path) -> None:
        """Refuse a path that it cannot be saved to."""

    def reorder(self, before: Plan, seconds: float) -> Plan:
        """Choose the order that all later versions start from, and give its plan.

        That is `before` itself if the order stays.
        """

    def besides_regions(self, solution: Solution) -> list[Rewrite]:
        """What else its file gets, such as the order."""

    def problem(self) -> Problem:
        """What to search, without the user's limits. A `GraphError` says why there is nothing."""

    def graph_of(self, solution: Solution) -> Graph:
        """What the file would load as. Raises a `LiverangeError` if it cannot be written."""

    def save(self, solution: Solution, path: Path) -> tuple[Proof | None, list[Note]]:
        """Write the file. If it does not compute the same, raise and leave nothing behind."""


def format_of(graph: Graph) -> type[Rewritable]:
    if (found := _FORMATS.get(type(graph.origin).__name__)) is None:
        raise UsageError(
            "only a model's file can be shrunk, since the result is a file. Export it to ONNX or "
            "TFLite.",
            option="model",
        )
    kind: type[Rewritable] = getattr(import_module(found[0]), found[1])
    return kind
