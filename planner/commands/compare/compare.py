"""`compare`: one graph in several orders, the best that a search finds, and how good that is."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from liverange.analysis.analyzer import Analyzer
from liverange.analysis.binding import dim_flags
from liverange.analysis.liveness import Lifetimes
from liverange.analysis.orders import ORDERS, SIZED_ORDERS, Order, ordering_problem, reordered
from liverange.analysis.usage import Usage
from liverange.commands.compare.model_files import check_model_path, save_least
from liverange.commands.compare.steering import steer
from liverange.commands.options.shared import GraphOptions
from liverange.commands.plan import planning
from liverange.ir.graph import Graph
from liverange.jobs.footprint import Footprint
from liverange.jobs.runtime import runtime_of
from liverange.results.comparison import Comparison, ComparisonBasis, Steered
from liverange.results.plan import Basis, Plan
from liverange.solvers.schedule.heuristics import breadth_first, depth_first, greedy
from liverange.solvers.schedule.search import Schedule, best_schedule
from liverange.support.errors import UsageError, unknown_name
from liverange.support.files import PathLike
from liverange.support.notes import Note
from liverange.support.option_kinds import Kind
from liverange.support.options import option, taking
from liverange.support.progress import report_progress
from liverange.support.spellings import spelt

if TYPE_CHECKING:
    from liverange.frontends.onnx.importer import OnnxOrigin

_HEURISTICS = {"dfs": depth_first, "bfs": breadth_first, "greedy": greedy}


@dataclass(frozen=True, kw_only=True)
class CompareOptions(GraphOptions):
    topic = "Orders"

    order: str | None = option(
        None, Kind(), "The order that savings count from. Default: what the target runs."
    )
    orders: Mapping[str, Sequence[str]] | None = None
    save: PathLike | None = option(None, Kind(metavar="FILE"), "Write the model in the best order.")


@taking(CompareOptions)
def compare(options: CompareOptions) -> Comparison:
    """Which order of a model's nodes needs least memory, and how far that is from the limit.

    `orders` adds orders of your own, each a list of node names under a name for its row.
    Savings count from the row named by `order`: by default, the one that the target runs.
    `save` is as `Comparison.save`, with the path checked before the search starts.
    """
    analyzer, save = options.analyzer("file"), options.save
    graph, limit = analyzer.source, options.limit(analyzer.target)
    usage = analyzer.usage(options.dims or {})
    wanted = _wanted_orders({} if options.orders is None else options.orders, usage)
    baseline = analyzer.target.order if options.order is None else options.order
    if isinstance(baseline, str) and baseline not in wanted:
        baseline = spelt(baseline, ORDERS) or baseline
    _check_baseline(baseline, wanted, usage)
    suffix = runtime_of(analyzer.target).model_suffix
    if save is not None and suffix:
        check_model_path(save, suffix)
    elif save is not None:
        from liverange.frontends.onnx.save import check_destination

        check_destination(_savable_origin(graph, usage), save)

    usages, search = _in_each_order(usage, wanted, options.time_limit)
    bases = {
        name: Basis(graph=graph, usage=usages[name], footprint=Footprint.of(usages[name], limit))
        for name in wanted
    }
    plans = {name: Plan(basis, name) for name, basis in bases.items()}
    base, best = plans[baseline], plans.get("best", plans[baseline])
    steered = _Steering(graph, plans, options)
    saving = partial(save_least, plans) if suffix else partial(_save, best, steered)
    later = partial(_contractions, base), saving, steered
    comparison = Comparison(plans, baseline, ComparisonBasis(base, search, *later))
    if save is not None:
        comparison.save(save)
    return comparison


def _wanted_orders(own: Mapping[str, Sequence[str]], usage: Usage) -> dict[str, Order]:
    """The rows, with the search last. Without sizes, the orders that need them are left out."""
    example = 'Write orders={"mine": [node names]}.'
    if not isinstance(own, Mapping):
        raise UsageError(f"each of your orders needs a name. {example}")
    for name, nodes in own.items():
        if name in ORDERS:
            raise UsageError(f"{name!r} is the name of a built-in order. Give yours another.")
        if isinstance(nodes, str) or not isinstance(nodes, Sequence):
            raise UsageError(f"order {name!r} is not a list of node names. {example}")
    built_in = [name for name in ORDERS if usage.peak is not None or name not in SIZED_ORDERS]
    wanted: dict[str, Order] = {name: name for name in built_in if name != "best"}
    return {**wanted, **own, **({"best": "best"} if "best" in built_in else {})}


def _check_baseline(name: str, wanted: Mapping[str, Order], usage: Usage) -> None:
    if not isinstance(name, str):
        raise UsageError('`order` names a row. Pass your own as orders={"mine": [node names]}.')
    if name in SIZED_ORDERS:
        _require_sizes(usage)
    if name not in wanted:
        raise unknown_name("order", name, wanted)


def _require_sizes(usage: Usage) -> None:
    if usage.peak is None:
        flags = dim_flags(usage.binding.open)
        raise UsageError(f"the best order depends on the dimensions. Give them: {flags}")


def _in_each_order(
    usage: Usage, wanted: Mapping[str, Order], time_limit: float
) -> tuple[dict[str, Usage], Schedule | None]:
    storage = usage.lifetimes.storage
    problem = ordering_problem(usage, sized="best" in wanted)
    task = {node: index for index, node in enumerate(storage.nodes)}
    # Orders often coincide, and on a large graph their lifetimes cost more than the search.
    known = {tuple(range(len(task))): usage}

    def in_order(indices: tuple[int, ...]) -> Usage:
        if indices not in known:
            nodes = [storage.nodes[index] for index in indices]
            known[indices] = Usage(Lifetimes(storage, nodes), usage.binding)
        return known[indices]

    usages, search = {}, None
    for name, order in wanted.items():
        report_progress(f"Planning the {name} order")
        if name == "file":
            usages[name] = usage
        elif name == "best":
            search = best_schedule(problem, time_limit, starts=list(known))
            usages[name] = in_order(search.order)
        elif name in _HEURISTICS:
            usages[name] = in_order(_HEURISTICS[name](problem))
        else:
            other = Usage(reordered(usage, order, time_limit), usage.binding)
            usages[name] = known.setdefault(tuple(task[n] for n in other.lifetimes.steps), other)
    return usages, search


def _contractions(plan: Plan) -> list[dict[str, Any]]:
    from liverange.commands.compare.contractions import contraction_orders

    return contraction_orders(plan)


@dataclass(frozen=True)
class _Steering:
    """For an ONNX model under ONNX Runtime: the best order that a file can make it run.

    It is searched for when it is first wanted. Unlike a cached function, this can be pickled.
    """

    graph: Graph
    plans: Mapping[str, Plan]
    options: CompareOptions

    def __call__(self) -> Steered | None:
        return self._found

    @cached_property
    def _found(self) -> Steered | None:
        from liverange.frontends.onnx.importer import OnnxOrigin

        best, origin = self.plans.get("best"), self.graph.origin
        if best is None or best.target != "onnxruntime" or not isinstance(origin, OnnxOrigin):
            return None
        plan_of, seconds = planning(self.options, best.basis.target), self.options.time_limit
        return steer(origin, plan_of(self.graph), best.basis.usage, plan_of, seconds)


def _save(best: Plan, steered: Callable[[], Steered | None], path: PathLike) -> list[str]:
    from liverange.frontends.onnx.save import save_reordered

    origin = _savable_origin(best.graph, best.basis.usage)
    if found := steered():
        report_progress("Saving the model")
        return [*save_reordered(origin, found.steps, path)]
    nodes = best.basis.usage.lifetimes.steps
    steps = {tensor.name: step for step, node in enumerate(nodes) for tensor in node.writes}
    report_progress("Saving the model")
    return [*save_reordered(origin, steps, path), *_departures(best, origin, steps)]


def _savable_origin(graph: Graph, usage: Usage) -> OnnxOrigin:
    from liverange.frontends.onnx.importer import OnnxOrigin

    if not isinstance(graph.origin, OnnxOrigin):
        raise UsageError(
            "only an ONNX or a .tflite model can be saved. --json lists the best order's nodes."
        )
    _require_sizes(usage)
    return graph.origin


def _departures(best: Plan, origin: OnnxOrigin, steps: Mapping[str, int]) -> Iterator[Note]:
    """Ways in which a run of the saved model differs from the plan."""
    from liverange.frontends.onnx.save import reordered_origin

    storage = best.basis.usage.lifetimes.storage
    if folded := [node for node in storage.folded if node.op.name != "Constant"]:
        yield Note(
            "folded-nodes",
            f"the plan folds {len(folded):,} of the nodes into weights, first {folded[0].name!r}. "
            "With its optimisations off, ONNX Runtime runs them, and their results take memory.",
        )
    if origin.model.functions:
        saved = Analyzer(reordered_origin(origin, steps).reload({}, {}), storage.target, "file")
        usage = saved.usage({n: size for n, size in best.dims.items() if n in saved.graph.symbols})
        if usage.activation_peak != best.activation_peak_bytes:
            yield Note(
                "order-within-functions",
                f"the saved model peaks at {usage.peak:,} bytes, not {best.peak_bytes:,}: the "
                "nodes within its functions cannot move. Inline them first, with onnx.inliner.",
            )
    yield Note(
        "order-not-followed",
        "a default ONNX Runtime session will not follow the file's order. To steer one, compare "
        "and save with --target onnxruntime.",
        "target",
    )
