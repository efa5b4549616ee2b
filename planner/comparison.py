"""`compare`: one graph in several orders, the best that a search finds, and how good that is."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from liverange.analysis.analyzer import DEFAULT_TIME_LIMIT, Analyzer
from liverange.analysis.binding import Accuracy, Dims
from liverange.analysis.lifetimes import ACTIVATION_ROLES, Lifetimes
from liverange.analysis.orders import ORDERS, SIZED_ORDERS, Order, ordering_problem, reordered
from liverange.analysis.target import Target, find_target
from liverange.analysis.usage import Usage
from liverange.devices import find_budget
from liverange.ir.errors import UsageError, unknown_name
from liverange.ir.files import PathLike
from liverange.ir.graph import Graph
from liverange.ir.progress import report_progress
from liverange.loading import Inputs, Model, Overrides, load
from liverange.report.html.mixin import HtmlReport
from liverange.report.text import dim_flags
from liverange.results import FORMAT, Plan, Step
from liverange.schedule.heuristics import breadth_first, depth_first, greedy
from liverange.schedule.search import Schedule, best_schedule

if TYPE_CHECKING:
    from liverange.frontends.onnx.importer import OnnxOrigin

_HEURISTICS = {"dfs": depth_first, "bfs": breadth_first, "greedy": greedy}


def compare(
    model: Model,
    dims: Dims | None = None,
    *,
    inputs: Inputs | None = None,
    set: Overrides | None = None,
    target: Target | str | None = None,
    align: int | None = None,
    order: str | None = None,
    orders: Mapping[str, Sequence[str]] | None = None,
    time_limit: float = DEFAULT_TIME_LIMIT,
    budget: int | str | None = None,
    device: str | None = None,
    save: PathLike | None = None,
) -> Comparison:
    """Which order of a model's nodes needs least memory, and how far that is from the limit.

    `orders` adds orders of your own, each a list of node names under a name for its row.
    Savings count from the row named by `order`: by default, the one that the target runs.
    `save` is as `Comparison.save`, with the path checked before the search starts.
    """
    room = find_budget(budget, device)
    graph = load(model, inputs=inputs, set=set)
    runtime = find_target(target or graph.target, align)
    usage = Analyzer(graph, runtime, "file", time_limit).usage(dims or {})
    wanted = _wanted_orders({} if orders is None else orders, usage)
    baseline = runtime.order if order is None else order
    _check_baseline(baseline, wanted, usage)
    if save is not None:
        from liverange.frontends.onnx.save import check_destination

        check_destination(_savable_origin(graph, usage), save)

    usages, search = _in_each_order(usage, wanted, time_limit)
    plans = {name: Plan(graph, usages[name], name, room) for name in wanted}
    comparison = Comparison(plans, baseline, search)
    if save is not None:
        comparison.save(save)
    return comparison


class Comparison(HtmlReport):
    """A `Plan` for each order. A figure is None if it needs a dimension with no value."""

    def __init__(self, plans: dict[str, Plan], baseline: str, search: Schedule | None) -> None:
        self.plans, self.baseline = plans, baseline
        self._search = search
        self._saved: Path | None = None
        self._save_warnings: list[str] = []

    @property
    def best(self) -> Plan | None:
        return self.plans.get("best")

    @property
    def format(self) -> int:
        return FORMAT

    @property
    def target(self) -> str:
        return self._base.target

    @property
    def dims(self) -> dict[str, int | str]:
        return self._base.dims

    @property
    def unbound_dims(self) -> list[str]:
        return self._base.unbound_dims

    @property
    def accuracy(self) -> Accuracy:
        return self._base.accuracy

    @property
    def schedules(self) -> list[dict[str, Any]]:
        """A row of figures for each order."""
        return [self._row(name, plan) for name, plan in self.plans.items()]

    @cached_property
    def contractions(self) -> list[dict[str, Any]]:
        """For each einsum of three or more operands, the orders in which to pair them."""
        from liverange.contractions import contraction_orders

        return contraction_orders(self._base)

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
        if self._search is None:
            return None
        usage = self._base._usage
        resident = usage.bytes_of(b for b in usage.lifetimes.buffers if b.resident)
        return self._search.lower_bound + (resident or 0)

    @property
    def lower_bound_bytes(self) -> int | None:
        """No order has a lower `activation_peak_bytes`."""
        if self._search is None:
            return None
        # The search also counts caches and gradients that the run makes, so all of them come off.
        usage, lifetimes = self._base._usage, self._base._usage.lifetimes
        others = usage.total(
            buffer.size
            for tensor, buffer in lifetimes.buffer_of.items()
            if not buffer.resident and tensor.role not in ACTIVATION_ROLES
        )
        return max(self._search.lower_bound - (others or 0), 0)

    @property
    def optimal(self) -> bool:
        """Whether it is proven that no order beats the best. Never while a size is unknown."""
        return self._meets_bound and self.accuracy != "lower_bound"

    @property
    def floor_step(self) -> Step | None:
        """The step of the best order whose node sets the lower bound, if one node does."""
        if not self._search or not self.best or self._search.floor_task is None:
            return None
        return self.best._step(self._search.order.index(self._search.floor_task))

    @property
    def best_order(self) -> list[str] | None:
        """The nodes' names, as `plan` takes them for its `order`."""
        return [node.name for node in self.best._usage.lifetimes.steps] if self.best else None

    @property
    def budget_bytes(self) -> int | None:
        return self._base.budget_bytes

    @property
    def fits(self) -> bool | None:
        """Whether the best order fits the budget."""
        return (self.best or self._base).fits

    @property
    def warnings(self) -> list[str]:
        return [*self._base.warnings, *self._save_warnings]

    def save(self, path: PathLike) -> None:
        """Write the ONNX model in the best order. See `warnings` afterwards."""
        from liverange.frontends.onnx.save import save_reordered

        best = self.plans.get("best", self._base)
        origin = _savable_origin(best.graph, best._usage)
        nodes = best._usage.lifetimes.steps
        steps = {tensor.name: step for step, node in enumerate(nodes) for tensor in node.writes}
        report_progress("Saving the model")
        self._save_warnings = save_reordered(origin, steps, path)
        self._saved = Path(path)
        self._save_warnings += _departures(best, origin, steps)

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
            "warnings": self.warnings,
            "best_order": self.best_order,
        }

    def write_csv(self, path: PathLike) -> None:
        """Write the table of orders."""
        from liverange.report.comparison import write_order_table

        write_order_table(self, path)

    def __str__(self) -> str:
        from liverange.report.comparison import comparison_text

        return comparison_text(self)

    def __repr__(self) -> str:
        return str(self)

    @property
    def _base(self) -> Plan:
        return self.plans[self.baseline]

    @property
    def _meets_bound(self) -> bool:
        return self.best is not None and self.peak_bytes == self.peak_lower_bound_bytes

    def _row(self, name: str, plan: Plan) -> dict[str, Any]:
        before, peak = self._base.peak_bytes, plan.peak_bytes
        return {
            "name": name,
            "peak_bytes": peak,
            "activation_peak_bytes": plan.activation_peak_bytes,
            "saving_bytes": None if before is None or peak is None else before - peak,
            "peak_step": _step_dict(plan.peak_step),
            **({"activation_peak_formula": plan.activation_peak_formula} if peak is None else {}),
            **({"fits": plan.fits} if plan._budget else {}),
        }


def _step_dict(step: Step | None) -> dict[str, Any] | None:
    return {"index": step.index, "node": step.node, "op": step.op} if step else None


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


def _savable_origin(graph: Graph, usage: Usage) -> OnnxOrigin:
    from liverange.frontends.onnx.importer import OnnxOrigin

    if not isinstance(graph.origin, OnnxOrigin):
        raise UsageError("only an ONNX model can be saved. --json lists the best order's nodes.")
    _require_sizes(usage)
    return graph.origin


def _departures(best: Plan, origin: OnnxOrigin, steps: Mapping[str, int]) -> Iterator[str]:
    """Ways in which a run of the saved model differs from the plan."""
    from liverange.frontends.onnx.save import reordered_graph

    storage = best._usage.lifetimes.storage
    if folded := [node for node in storage.folded if node.op.name != "Constant"]:
        yield (
            f"the plan folds {len(folded):,} of the nodes into weights, first {folded[0].name!r}. "
            "With its optimisations off, ONNX Runtime runs them, and their results take memory."
        )
    if origin.model.functions:
        saved = Analyzer(reordered_graph(origin, steps), storage.target, "file")
        known = {name: size for name, size in best.dims.items() if name in saved.graph.symbols}
        if (peak := saved.usage(known).peak) != best.peak_bytes:
            yield (
                f"the saved model peaks at {peak:,} bytes, not {best.peak_bytes:,}: the nodes "
                "within its functions cannot move. Inline them first, with onnx.inliner."
            )
