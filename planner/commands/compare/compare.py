"""`compare`: one graph in several orders, the best that a search finds, and how good that is."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from liverange.analysis.analyzer import Analyzer
from liverange.analysis.binding import dim_flags
from liverange.analysis.liveness import Lifetimes
from liverange.analysis.orders import ORDERS, SIZED_ORDERS, Order, ordering_problem, reordered
from liverange.analysis.usage import Usage
from liverange.commands.compare.model_files import check_model_path, save_least
from liverange.commands.options.shared import GraphOptions
from liverange.ir.graph import Graph
from liverange.jobs.footprint import Footprint
from liverange.jobs.runtime import runtime_of
from liverange.results.comparison import Comparison, ComparisonBasis
from liverange.results.plan import Basis, Plan
from liverange.solvers.schedule.heuristics import breadth_first, depth_first, greedy
from liverange.solvers.schedule.search import Schedule, best_schedule
from liverange.support.errors import UsageError, unknown_name
from liverange.support.files import PathLike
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
    saving = partial(save_least, plans) if suffix else partial(_save, best)
    later = partial(_contractions, base), saving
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


def _save(best: Plan, path: PathLike) -> list[str]:
    from liverange.frontends.onnx.save import save_reordered

    origin = _savable_origin(best.graph, best.basis.usage)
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


def _departures(best: Plan, origin: OnnxOrigin, steps: Mapping[str, int]) -> Iterator[str]:
    """Ways in which a run of the saved model differs from the plan."""
    from liverange.frontends.onnx.save import reordered_graph

    storage = best.basis.usage.lifetimes.storage
    if folded := [node for node in storage.folded if node.op.name != "Constant"]:
        yield (
            f"the plan folds {len(folded):,} of the nodes into weights, first {folded[0].name!r}. "
            "With its optimisations off, ONNX Runtime runs them, and their results take memory."
        )
    unfused = replace(storage.target, runtime=storage.target.runtime.without_fusions())
    if not origin.model.functions and unfused == storage.target:
        return
    saved = Analyzer(reordered_graph(origin, steps), unfused, "file")
    known = {name: size for name, size in best.dims.items() if name in saved.graph.symbols}
    usage = saved.usage(known)
    if usage.activation_peak != best.activation_peak_bytes:
        why = "the nodes within its functions cannot move. Inline them first, with onnx.inliner"
        if not origin.model.functions:
            why = (
                "with its optimisations off, ONNX Runtime fuses nothing. To keep the fusions, "
                "compare and save the model that it writes to optimized_model_filepath"
            )
        yield f"the saved model peaks at {usage.peak:,} bytes, not {best.peak_bytes:,}: {why}."
