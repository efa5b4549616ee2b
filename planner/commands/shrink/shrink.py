"""`shrink`: searches for a rewrite, saves it, and plans the saved file."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from liverange.analysis.binding import dim_flags
from liverange.commands.options.shared import GraphOptions
from liverange.commands.plan import planning
from liverange.commands.shrink.explain import obstacles, rewrites
from liverange.commands.shrink.formats import PlanOf, Rewritable, format_of
from liverange.frontends.loading import load
from liverange.ir.graph import Graph
from liverange.ir.regions import Solution
from liverange.results.plan import Plan
from liverange.results.shrink import Proof, Shrunk
from liverange.support.errors import GraphError, LiverangeError, UsageError
from liverange.support.files import PathLike
from liverange.support.notes import Note
from liverange.support.option_kinds import Kind, Number, Seconds
from liverange.support.options import option, taking
from liverange.support.progress import reported_as
from liverange.transforms.shrink.problem import DEFAULT_EXTRA_WORK, Candidate, Outcome, Problem
from liverange.transforms.shrink.search import search
from liverange.transforms.shrink.validate import validate

_ORDER_SHARE = 1 / 30
"""Of the time limit, what the order of the file gets."""


@dataclass(frozen=True, kw_only=True)
class ShrinkOptions(GraphOptions):
    topic = "The rewrite"

    save: PathLike | None = option(
        None, Kind(metavar="FILE"), "Write the model here. Without it, only say what can be had."
    )
    extra_work: float = option(
        DEFAULT_EXTRA_WORK,
        Number("a share such as 30%", lambda share: 0 <= share <= 10, metavar="SHARE"),
        "The most FLOPs to add, such as 30%. Halos and recomputation add some.",
    )
    time_limit: float = option(
        120.0,
        Seconds("0 seconds or more", lambda seconds: seconds >= 0, metavar="SECONDS"),
        "How long the search may take. Ctrl-C also ends it with the best so far.",
    )


@taking(ShrinkOptions)
def shrink(options: ShrinkOptions) -> Shrunk:
    """Rewrite a model so that it computes the same in less memory, and write it to `save`.

    With a `budget` or a `device` it makes the cheapest change that fits. Without one it saves as
    much memory as is worth its cost. The best model is always saved, even if that is the original.
    """
    graph = load(options.model, inputs=options.inputs, set=options.set, backend=options.backend)
    kind, path = format_of(graph), None if options.save is None else Path(options.save)
    plan_of = planning(options, options.target or kind.target)
    model, before = kind(graph, plan_of), plan_of(graph)
    _expect_question(options, before, kind.target)
    if path is not None:
        model.check_destination(path)
    ordered = model.reorder(before, options.time_limit * _ORDER_SHARE)
    found = _Search(model, plan_of, ordered, options)
    solution = found.outcome.best.solution
    done = model.besides_regions(solution)
    done += rewrites(found.problem.graph, solution, found.problem.number) if found.problem else []

    def result(
        after: Plan, path: Path | None = None, proof: Proof | None = None, notes: Sequence[str] = ()
    ) -> Shrunk:
        is_stuck = after.fits is False or not (done or after.fits)
        return Shrunk(
            before,
            after,
            path,
            write,
            rewrites=done,
            extra_work=found.outcome.best.extra_work,
            proof=proof,
            obstacles=obstacles(after, found.outcome) if is_stuck else [],
            candidates=found.outcome.evaluations,
            notes=[*found.notes, *notes],
        )

    def write(path: Path) -> Shrunk:
        model.check_destination(path)
        proof, notes = model.save(solution, path)
        with reported_as("Planning the saved model"):
            return result(plan_of(_saved_graph(graph, path)), path, proof, notes)

    return write(path) if path else result(found.plans.get(id(solution), ordered))


def _expect_question(options: ShrinkOptions, before: Plan, target: str) -> None:
    if before.target != target:
        raise UsageError(
            f"this file is shrunk for {target}, which runs it. Leave --target out.", option="target"
        )
    if options.order is not None:
        raise UsageError("shrink chooses the order itself. Leave --order out.", option="order")
    if before.required_bytes is None:
        raise UsageError(
            f"what to cut depends on the dimensions. Give them: {dim_flags(before.unbound_dims)}",
            option="dims",
        )


def _saved_graph(original: Graph, path: Path) -> Graph:
    """With the sizes that were given for the original when it was loaded."""
    saved, given = load(path), original.origin
    if saved.origin and given and (given.dims or given.inputs):
        return saved.origin.reload(given.dims, given.inputs)
    return saved


class _Search:
    """Runs the search, and keeps the plan of each solution that it evaluates."""

    def __init__(
        self, model: Rewritable, plan_of: PlanOf, start: Plan, options: ShrinkOptions
    ) -> None:
        self._model, self._plan_of, self._start = model, plan_of, start
        self.problem: Problem | None = None
        self.plans: dict[int, Plan] = {}
        """By the identity of each solution."""
        self.notes: list[Note] = []
        self.outcome = Outcome(Candidate(Solution(), 0), start.required_bytes or 0, 0)
        if start.fits:
            return
        try:
            self.problem = replace(
                model.problem(),
                limit=start.budget_bytes,
                extra_work=options.extra_work,
                seconds=options.time_limit,
            )
            self.outcome = search(self.problem, self._evaluate, self.outcome.required)
        except GraphError as error:
            self.notes.append(Note("not-cut", f"no region was cut, since {error}"))
        except KeyboardInterrupt:
            self.outcome = replace(self.outcome, was_interrupted=True)
        if self.outcome.was_interrupted:
            text = "the search was cut short, so it may have missed something. Raise --time-limit."
            self.notes.append(Note("cut-short", text, "time_limit"))

    def _evaluate(self, solution: Solution) -> int | None:
        """A version whose plan leaves out more than the original's would only seem smaller."""
        with suppress(LiverangeError):
            if self.problem:
                validate(self.problem.graph, solution, self.problem.number)
            planned = self.plans[id(solution)] = self._plan_of(self._model.graph_of(solution))
            if planned.accuracy != "lower_bound" or self._start.accuracy == "lower_bound":
                return planned.required_bytes
        return None
