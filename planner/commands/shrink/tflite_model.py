"""A .tflite model under `shrink`: in its best order, in strips, and with an offline plan."""

from pathlib import Path
from typing import cast

from liverange.analysis.orders import reordered
from liverange.commands.compare.model_files import check_model_path
from liverange.commands.shrink.formats import PlanOf
from liverange.commands.shrink.tflite_proof import prove
from liverange.frontends.tflite.importer import TARGET, TfliteOrigin, graph_of
from liverange.frontends.tflite.model import Model
from liverange.frontends.tflite.reader import read_bytes
from liverange.frontends.tflite.strips import can_cut, in_strips
from liverange.frontends.tflite.writer import serialized
from liverange.ir.graph import Graph
from liverange.ir.regions import Solution
from liverange.results.plan import Plan
from liverange.results.shrink import Proof, Rewrite
from liverange.runtimes.tflite_micro.arena import bytes_for_each_copy
from liverange.runtimes.tflite_micro.offline import obstacle
from liverange.runtimes.tflite_micro.process import Interpreter
from liverange.support.errors import GraphError, UsageError
from liverange.support.files import atomic_file
from liverange.support.notes import Note
from liverange.support.progress import report_progress
from liverange.transforms.shrink.problem import Costs, Problem

_EVALUATIONS = 60
# A microcontroller has no cache to miss, and starts a kernel in the time of a few hundred products.
_COPIED_BYTE, _DISPATCH = 2, 1000


class TfliteModel:
    target = TARGET

    def __init__(self, graph: Graph, plan_of: PlanOf) -> None:
        self._origin, self._plan_of = cast(TfliteOrigin, graph.origin), plan_of
        self._interpreter: Interpreter
        self._graph = graph
        """In the order that strips are cut from."""
        self._uncut = self._origin.model
        """The best model without strips."""

    def check_destination(self, path: Path) -> None:
        check_model_path(path, ".tflite")

    def reorder(self, before: Plan, seconds: float) -> Plan:
        """An offline plan costs no time, so even a model that needs no strips gets one."""
        interpreter = before.basis.footprint.fullest
        if not isinstance(interpreter, Interpreter):
            raise UsageError("the arena decides what is cut. Leave --allocator out.", "allocator")
        if refusal := next(interpreter.refusals(), None):
            raise UsageError(f"there is no arena to shrink, since {refusal}", code="refused")
        self._interpreter, best = interpreter, before
        if before.fits or obstacle(interpreter.model, interpreter.builds[0]):
            return before
        in_best_order = self._origin.in_order(
            reordered(before.basis.usage, "best", seconds / 2).steps
        )
        for model in dict.fromkeys([interpreter.model, in_best_order]):
            packed = interpreter.plan_offline(model, seconds / 4).model
            plan = self._plan_of(graph_of(packed, self._origin.path))
            if (plan.required_bytes or 0) < (best.required_bytes or 0):
                best, self._uncut, self._graph = plan, packed, graph_of(model, self._origin.path)
        return best

    def besides_regions(self, solution: Solution) -> list[Rewrite]:
        before = self._origin.model
        found = [] if self._uncut.main.operators == before.main.operators else [Rewrite("order")]
        if solution.regions or self._uncut is not before:
            found.append(Rewrite("offsets"))
        return found

    def problem(self) -> Problem:
        model, build = self._interpreter.model, self._interpreter.layout.build
        if why := obstacle(model, build):
            raise GraphError(f"{why}, so the model stays as it is.")
        costs = Costs(
            copied_byte=_COPIED_BYTE,
            reread_byte=0,
            dispatch=_DISPATCH,
            unrolled_bytes=bytes_for_each_copy(model, build),
        )
        return Problem(
            self._graph,
            lambda size: cast(int, size),
            costs=costs,
            trims_halos=True,
            can_cut=can_cut,
            nests=False,
            recomputes=False,
            evaluations=_EVALUATIONS,
        )

    def graph_of(self, solution: Solution) -> Graph:
        return graph_of(self._rewritten(solution), self._origin.path)

    def save(self, solution: Solution, path: Path) -> tuple[Proof | None, list[Note]]:
        report_progress("Saving the model")
        data, before = serialized(self._rewritten(solution)), self._origin.model
        after = read_bytes(data)
        proof, notes = (None, []) if data == before.source else prove(before, after)
        with atomic_file(path) as file:
            file.write(data)
        return proof, [*notes, *_resolver_notes(before, after)]

    def _rewritten(self, solution: Solution) -> Model:
        if not solution.regions:
            return self._uncut
        model = in_strips(self._graph, solution)
        return self._interpreter.plan_offline(model).model


def _resolver_notes(before: Model, after: Model) -> list[Note]:
    """Firmware links only the kernels that it registers."""
    added = {op.name for op in after.operators()} - {op.name for op in before.operators()}
    calls = [f"Add{name.title().replace('v2', 'V2')}()" for name in sorted(added)]
    text = f"the model has new operators. Add them to your resolver: {', '.join(calls)}."
    return [Note("new-operators", text)] if calls else []
