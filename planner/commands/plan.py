"""`plan`, and the sweeps and searches over dimensions that every kind of plan offers."""

import itertools
import json
import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from liverange.analysis.analyzer import Analyzer
from liverange.analysis.binding import Dims, expect_dims
from liverange.analysis.largest_value import (
    blocking_rule,
    largest_running,
    largest_safe,
    search_largest,
)
from liverange.analysis.orders import SIZED_ORDERS
from liverange.analysis.retracing import Retracing
from liverange.analysis.target import Target
from liverange.commands.options.files import FILES
from liverange.commands.options.shared import (
    GraphOptions,
    ServiceOptions,
    SharedOptions,
    Sweep,
    expect_service,
)
from liverange.commands.other_models import Models, OtherModel, listed, split_options
from liverange.frontends.loading import Model
from liverange.ir.graph import Graph
from liverange.jobs.devices import Budget
from liverange.jobs.footprint import Footprint
from liverange.jobs.memory_limit import MemoryLimit
from liverange.results.plan import AnyPlan, Basis, Plan
from liverange.results.plan_parts import Largest
from liverange.support.errors import LimitError, ShapeError, UsageError
from liverange.support.options import option, taking
from liverange.support.progress import report_progress
from liverange.support.units import parse_count

MAX_SWEEP_ROWS = 10_000
KEPT_OPTIONS = ("set", "align", "allocator", "overhead", "backend", "weights", "kv_dtype")
_NOT_REPEATED = ("model", "inputs", "batch", "seq", "max", "sweep", "time_limit")


@dataclass(frozen=True, kw_only=True)
class PlanOptions(GraphOptions, SharedOptions):
    topic = ServiceOptions.topic

    beside: Sequence[Model] = option(
        (), Models(), "Another ONNX model in the same process, such as an encoder's decoder."
    )

    @property
    def is_deployed(self) -> bool:
        return super().is_deployed or bool(self.beside)


@taking(PlanOptions)
def plan(options: PlanOptions) -> Plan:
    """How much memory one run of a model needs.

    `dims` binds dimensions to numbers or to others. `order` is an order's name or a list of node
    names. With a `budget` or a `device`, `max` names a dimension to make as large as fits.
    `sweep` maps dimensions to values, and gives a row for each combination.
    """
    question = Question(options.dims or {}, options.found_budget, options.max, options.sweep)
    own, *rest = split_options(options, options.beside)
    analyzer, others = own.analyzer(options.order), list(map(OtherModel, rest))
    limit = options.limit(analyzer.target)
    if others:
        expect_service(limit, "beside")
    plan_at = partial(_plan_at, analyzer, limit, others)
    answer = replace(question, dims=own.dims or {}).answer([analyzer], plan_at, limit)
    return with_options(answer, vars(options))


def planning(options: GraphOptions, target: Target | str) -> Callable[[Graph], Plan]:
    """Plans versions of a loaded model with another command's dimensions, limit and options."""
    names = (PlanOptions.declared().keys() & options.declared().keys()) - {"inputs", "set", "order"}
    given: dict[str, Any] = {name: getattr(options, name) for name in names}
    return partial(plan, **{**given, "target": target})


def with_options(answer: AnyPlan, given: Mapping[str, Any]) -> AnyPlan:
    """The plan with a record of these, each in its one spelling, for when it is saved."""
    read = {
        "set": {key: _plain(value) for key, value in (given.get("set") or {}).items()},
        "align": answer.basis.target.align,
        "allocator": answer.basis.limit.allocator.name,
        "overhead": answer.overhead_bytes,
    }
    kept = {n: read.get(n, given[n]) for n in KEPT_OPTIONS if given.get(n) not in (None, {})}
    kept["given"] = _as_given(answer, given)
    rows = answer.sweep and [with_options(row, given) for row in answer.sweep]
    return replace(answer, basis=replace(answer.basis, options=kept), sweep=rows)


def _as_given(answer: Plan, options: Mapping[str, Any]) -> dict[str, Any]:
    """The command as `diff` repeats it. Each dimension has its value, however it was found."""
    given = {name: value for name, value in options["given"].items() if value is not None}
    dims = {**(options.get("dims") or {}), **{n: given[n] for n in ("batch", "seq") if n in given}}
    found = {*dims, given.get("max"), *given.get("sweep", ())}
    dims |= {name: size for name, size in answer.dims.items() if name in found}
    given = {name: value for name, value in given.items() if name not in _NOT_REPEATED}
    # A config that was given as a dict may hold secrets, so it counts as a file that is gone.
    given |= {name: "" for name in FILES if isinstance(given.get(name), Mapping)}
    others = [
        m if isinstance(m, str | os.PathLike) else "" for m in listed(given.get("beside", ()))
    ]
    names = {"target": answer.target, "order": answer.order, "beside": others}
    given |= {name: value for name, value in names.items() if name in given}
    return dict(json.loads(json.dumps({**given, "dims": dims}, default=str)))


def _plain(value: object) -> object:
    """A key's value as JSON has it."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return parse_count(value) or json.loads(value)
    return json.loads(json.dumps(value, default=str))


def _plan_at(analyzer: Analyzer, limit: MemoryLimit, others: list[OtherModel], dims: Dims) -> Plan:
    again, usage = partial(_plan_at, analyzer, limit, others), analyzer.usage(dims)
    beside = [other.usage(dims, must_be_known=usage.peak is not None) for other in others]
    notes = [other.note(each) for other, each in zip(others, beside)]
    footprint = Footprint.of(usage, limit, beside)
    basis = Basis(
        graph=analyzer.graph, usage=usage, footprint=footprint, plan_at=again, notes=notes
    )
    return Plan(basis, order_name(analyzer))


def _runs(plan_at: Callable[[Dims], Plan], dims: Dims) -> bool:
    report_progress(f"Replaying the allocator at {', '.join(f'{n}={v}' for n, v in dims.items())}")
    try:
        return plan_at(dims).fits is not False
    except (ShapeError, UsageError):
        return False


def order_name(analyzer: Analyzer) -> str:
    return analyzer.order if isinstance(analyzer.order, str) else "given"


def _is_sweep(given: object) -> bool:
    return isinstance(given, Mapping) and all(
        isinstance(values, Collection) and not isinstance(values, str | bytes)
        for values in given.values()
    )


@dataclass(frozen=True)
class Question:
    """What a user asks about the dimensions."""

    dims: Dims
    budget: Budget | None = None
    max: str | None = None
    sweep: Sweep | None = None

    def __post_init__(self) -> None:
        expect_dims(self.dims)
        if not isinstance(self.max, str | None):
            raise UsageError(f'max cannot be {self.max!r}. Name one dimension, as in max="batch".')
        if self.sweep is not None and not _is_sweep(self.sweep):
            raise UsageError('a sweep needs a list for each name, as in sweep={"batch": [1, 2]}.')
        if self.max is not None and self.budget is None:
            raise UsageError("--max needs something to fit in. Add --budget SIZE or --device NAME.")
        if self.max in (self.sweep or {}):
            raise UsageError(f"{self.max!r} is both swept and searched. Sweep another dimension.")
        if math.prod(map(len, (self.sweep or {}).values())) > MAX_SWEEP_ROWS:
            raise LimitError(f"a sweep may have up to {MAX_SWEEP_ROWS:,} rows. Give fewer values.")

    def answer(
        self, analyzers: Sequence[Analyzer], plan_at: Callable[[Dims], AnyPlan], limit: MemoryLimit
    ) -> AnyPlan:
        """The plan, with its sweep and its largest value. All the analyzers' graphs must fit."""
        found = self._with_sweep(analyzers, plan_at, limit)
        largest = partial(self._largest, analyzers, plan_at, limit)
        return replace(found, basis=replace(found.basis, largest=largest))

    def _largest(
        self,
        analyzers: Sequence[Analyzer],
        plan_at: Callable[[Dims], Plan],
        limit: MemoryLimit,
        name: str,
        dims: Dims,
    ) -> Largest | None:
        return Question(dims, self.budget, name)._row(analyzers, plan_at, limit, dims).max

    def _with_sweep(
        self, analyzers: Sequence[Analyzer], plan_at: Callable[[Dims], AnyPlan], limit: MemoryLimit
    ) -> AnyPlan:
        if not self.sweep:
            return self._row(analyzers, plan_at, limit, self.dims)
        rows: list[Plan] = []
        for values in itertools.product(*self.sweep.values()):
            report_progress(f"Sweeping: row {len(rows) + 1}")
            rows.append(
                self._row(analyzers, plan_at, limit, {**self.dims, **dict(zip(self.sweep, values))})
            )
        if not rows:
            raise UsageError("the sweep has no values. Write it as --sweep batch=1,2,4.")
        # Some orders need every dimension, and so does a trace without formulas.
        sized = analyzers[0].order in SIZED_ORDERS or not analyzers[0].graph.has_formulas
        borrows = sized and analyzers[0].binding(self.dims).open
        return replace(plan_at(rows[-1].dims if borrows else self.dims), sweep=rows)

    def _row(
        self,
        analyzers: Sequence[Analyzer],
        plan_at: Callable[[Dims], AnyPlan],
        limit: MemoryLimit,
        dims: Dims,
    ) -> AnyPlan:
        if self.max is None or self.budget is None:
            return plan_at(dims)
        report_progress(f"Looking for the largest {self.max}")
        value, is_certain = search_largest(analyzers, dims, self.max, limit.for_tensors)
        if value and limit.allocator.is_replayed:
            search = largest_safe if limit.allocator.is_erratic else largest_running
            value = search(analyzers[0], dims, self.max, value, partial(_runs, plan_at))
        try:
            result = plan_at({self.max: value or 1, **dims})
        except (ShapeError, UsageError):
            if value or self.max in dims:
                raise
            result = plan_at(dims)  # There is no largest value, and the shapes do not allow 1.
        result = replace(result, max=Largest(self.max, value, is_certain))
        beyond = {**dims, self.max: (value or 0) + 1}
        if value and (rule := blocking_rule(analyzers, beyond, limit.for_tensors)):
            note = (
                f"{self.max}={value + 1:,} would fit, but node {rule.node.name!r} "
                f"({rule.node.op.name}) does not allow it: {rule.reason}."
            )
        elif value and analyzers[0].graph.traced:
            note = Retracing(analyzers[0], dims, self.max).obstacle(value) or ""
        else:
            return result
        notes = [*result.basis.notes, *filter(None, [note])]
        return replace(result, basis=replace(result.basis, notes=notes))
