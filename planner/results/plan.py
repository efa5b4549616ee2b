"""A `Plan`: the result that users hold. Its attributes carry the names of its JSON."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypeVar, cast

from liverange.analysis.binding import Accuracy, Dims
from liverange.analysis.notes import caveats
from liverange.analysis.peaks import formula_text
from liverange.analysis.start_values import dims_at, start_values
from liverange.analysis.target import Target
from liverange.analysis.usage import Usage
from liverange.frontends.loading import model_name
from liverange.ir.graph import Graph
from liverange.ir.tensors import Role, Space
from liverange.jobs.devices import Budget
from liverange.jobs.footprint import Footprint
from liverange.jobs.memory_limit import MemoryLimit
from liverange.jobs.runtime import runtime_of
from liverange.jobs.verdict import Verdict
from liverange.results.base import FORMAT, Result, as_dict
from liverange.results.layouts import Remedy
from liverange.results.plan_parts import Context, Largest, SecondOpinion, StepRow
from liverange.results.tensor_table import TensorPlan, shown, tensor_table
from liverange.support.errors import ShapeError, UsageError
from liverange.support.files import PathLike
from liverange.support.notes import Note

USUAL_SEQ = 2048

AnyPlan = TypeVar("AnyPlan", bound="Plan")


@dataclass(frozen=True, eq=False, kw_only=True)
class Basis:
    """What a plan's figures come from."""

    graph: Graph
    """As it was asked about, which may be folded."""
    usage: Usage
    footprint: Footprint
    refusals: Sequence[Note] = ()
    """The checks that fail, such as a server's at start-up."""
    notes: Sequence[str] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    """Those that were given and that the rest of the JSON does not show."""
    context: Context | None = None
    plan_at: Callable[[Dims], Plan] | None = None
    """The same question at other dimensions."""
    largest: Callable[[str, Dims], Largest | None] | None = None
    """What `--max` finds for a dimension, with these values for the others."""
    remedy: Callable[[], Remedy | None] | None = None
    framework: str = ""
    """The title of the code that runs the job, where that says more than the runtime's."""
    other_code: Callable[[], Iterator[tuple[str, Plan]]] | None = None
    """Where none was named: the same question under each other common one, after its flag."""

    @property
    def budget(self) -> Budget | None:
        return self.limit.budget

    @property
    def limit(self) -> MemoryLimit:
        return self.footprint.limit

    @property
    def name(self) -> str:
        return model_name(self.graph)

    @property
    def target(self) -> Target:
        return self.usage.lifetimes.storage.target

    @property
    def is_symbolic(self) -> bool:
        planned = self.usage.lifetimes.graph
        return planned.has_formulas and set(planned.dimensions) >= set(self.graph.dimensions)

    @property
    def asked(self) -> Usage:
        """The usage whose dimensions are the user's own."""
        return self.usage

    @property
    def resident_bytes(self) -> int | None:
        return self.usage.bytes_of(b for b in self.usage.trace.buffers if b.resident)

    def step(self, index: int) -> StepRow:
        usage, trace = self.usage, self.usage.trace
        timelines = (usage.activation_timeline, usage.resident_timeline)
        live, resident = (timeline[index] if timeline else None for timeline in timelines)
        return StepRow(index, trace.name_at(index), trace.steps[index].op.name, live, resident)


@dataclass(frozen=True, eq=False, repr=False)
class Plan(Result):
    """How much memory one run needs. A figure is None if it needs a dimension with no value."""

    basis: Basis
    order: str
    max: Largest | None = None
    sweep: list[Plan] | None = None

    @property
    def name(self) -> str:
        return self.basis.name

    @property
    def usage(self) -> Usage:
        """The lifetimes at these dimensions."""
        return self.basis.usage

    @property
    def footprint(self) -> Footprint:
        return self.basis.footprint

    @property
    def limit(self) -> MemoryLimit:
        return self.basis.limit

    @property
    def budget(self) -> Budget | None:
        return self.basis.budget

    @property
    def target_rules(self) -> Target:
        return self.basis.target

    @property
    def context(self) -> Context | None:
        return self.basis.context

    @property
    def is_symbolic(self) -> bool:
        return self.basis.is_symbolic

    @property
    def is_traced(self) -> bool:
        return bool(self.basis.graph.traced)

    @property
    def resident_bytes(self) -> int | None:
        return self.basis.resident_bytes

    @property
    def graph(self) -> Graph:
        graph = self.basis.graph
        return graph.unfolded() if graph.unfolded else graph

    @property
    def format(self) -> int:
        return FORMAT

    @property
    def target(self) -> str:
        return self.basis.target.name

    @property
    def dims(self) -> dict[str, int | str]:
        return {name: shown(size) for name, size in self.basis.usage.binding.values.items()}

    @property
    def options(self) -> dict[str, Any]:
        """What else `diff` needs, beside `dims` and `settings`, to plan another model alike."""
        origin, device = self.basis.graph.origin, self.basis.budget and self.basis.budget.device
        inputs = {n: list(map(int, shape)) for n, shape in origin.inputs.items()} if origin else {}
        found = {**self.basis.options, "inputs": inputs, "device": device and device.name}
        return {name: value for name, value in found.items() if value not in (None, {})}

    @property
    def unbound_dims(self) -> list[str]:
        return list(self.basis.usage.binding.open)

    @property
    def accuracy(self) -> Accuracy:
        return self.basis.usage.binding.accuracy

    @cached_property
    def weight_bytes(self) -> int | None:
        """With those in a microcontroller's flash, which are no part of the peak."""
        usage = self.basis.usage
        stored = (b for b in usage.lifetimes.everywhere.buffers if b.space is not Space.HOST)
        return usage.bytes_of([buffer for buffer in stored if buffer.role is Role.WEIGHT])

    @cached_property
    def total_bytes(self) -> int | None:
        """Weights plus every other tensor, nothing reused."""
        lifetimes = self.basis.usage.lifetimes
        rest = self.basis.usage.bytes_of_tensors(lifetimes.besides_weights())
        return None if rest is None or self.weight_bytes is None else rest + self.weight_bytes

    @property
    def peak_bytes(self) -> int | None:
        """Everything resident at the worst step, weights included."""
        return self.basis.usage.peak

    @property
    def activation_peak_bytes(self) -> int | None:
        """The highest sum of live inputs, intermediates, outputs and scratch."""
        return self.basis.usage.activation_peak

    @property
    def activation_peak_formula(self) -> str | None:
        """A Python expression in the graph's dimensions. None if shapes needed numbers."""
        terms = self.basis.usage.lifetimes.activation_terms
        return formula_text(term.size for term in terms) if self.basis.is_symbolic else None

    @property
    def peak_formula(self) -> str | None:
        terms = self.basis.usage.lifetimes.peak_terms
        return formula_text(term.size for term in terms) if self.basis.is_symbolic else None

    @property
    def peak_step(self) -> StepRow | None:
        index = self.basis.usage.peak_step
        return None if index is None or not self.basis.usage.trace.steps else self.basis.step(index)

    @cached_property
    def steps(self) -> list[StepRow]:
        return [self.basis.step(index) for index in range(len(self.basis.usage.trace.steps))]

    @cached_property
    def tensors(self) -> list[TensorPlan]:
        return list(tensor_table(self.basis.usage))

    @cached_property
    def arena_bytes(self) -> int | None:
        """The height of a quick packing of all that is not resident. `pack` searches for less."""
        from liverange.solvers.arena.solve import quick_height

        usage = self.basis.usage
        if usage.peak is None:
            return None
        moving = usage.trace.transients
        lowers, uppers = [b.first for b in moving], [b.last + 1 for b in moving]
        return quick_height(lowers, uppers, usage.sizes(moving), self.basis.target.align)

    @property
    def allocator(self) -> str:
        return self.basis.limit.allocator.name

    @property
    def reserved_bytes(self) -> int | None:
        """The most that the allocator holds on a device of no limit."""
        return self.basis.footprint.fullest.reserved if self.basis.footprint.is_known else None

    @property
    def touched_bytes(self) -> int | None:
        """For ONNX Runtime: the pages of its arena that are ever used."""
        return self.basis.footprint.fullest.touched if self.basis.footprint.is_known else None

    @property
    def overhead_bytes(self) -> int:
        """Memory outside the allocator. It is no part of the peak."""
        return self.basis.limit.overhead.size

    @property
    def allowance_bytes(self) -> int | None:
        """The part of `required_bytes` that is for what the replay cannot know."""
        return self.basis.footprint.allowance

    @property
    def required_bytes(self) -> int | None:
        """The memory to ask for. The job fits any limit of at least this much."""
        return self.basis.footprint.required

    @property
    def runtime_figures(self) -> dict[str, Any]:
        """The keys of the JSON that only this runtime has, such as TFLite Micro's `flash_bytes`."""
        return self.basis.footprint.fullest.figures() if self.basis.footprint.is_known else {}

    @property
    def budget_bytes(self) -> int | None:
        return self.basis.budget.size if self.basis.budget else None

    @cached_property
    def verdict(self) -> Verdict:
        refusals, doubts = list(self.basis.refusals), []
        if self.max and self.max.value == 0 and self.max.is_certain:
            refusals.append(Note("no-value-fits", f"no {self.max.name} fits.", "max"))
        elif self.max and self.max.value == 0:
            doubts = self.max.notes()
        return self.basis.footprint.judged(refusals, doubts)

    @property
    def fits(self) -> bool | None:
        """None without a budget, and where what is known does not settle it."""
        return self.verdict.fits

    @property
    def runs_under(self) -> str:
        """The framework or runtime that the verdict speaks of."""
        target = self.basis.target
        return self.basis.framework or runtime_of(target).title or f"target {target.name}"

    @cached_property
    def second_opinion(self) -> SecondOpinion | None:
        """If no framework was named, and another common one gives the opposite verdict."""
        if self.fits is None or self.peak_bytes is None or self.basis.other_code is None:
            return None
        for options, other in self.basis.other_code():
            if other.fits is (not self.fits):
                return SecondOpinion(options, other.runs_under, other.required_bytes, not self.fits)
        return None

    @cached_property
    def best_fit(self) -> Remedy | None:
        """If a step of `train` or `serve` does not fit: what a short search for a layout finds."""
        return self.basis.remedy() if self.basis.remedy and self.fits is False else None

    @property
    def warnings(self) -> list[str]:
        basis, graph = self.basis, self.basis.usage.lifetimes.graph
        found = [*graph.warnings, *caveats(basis.usage.binding)]
        found += [*(basis.context.notes(self.dims) if basis.context else ()), *basis.notes]
        found += basis.limit.notes
        found += basis.footprint.fullest.notes() if basis.footprint.is_known else ()
        found += basis.target.runtime.caveats(graph.nodes)
        found += self.max.notes() if self.max else ()
        if not self.basis.is_symbolic and graph.traced:
            one = " A dimension of 1 often has operators of its own." * (1 in self.dims.values())
            words = f"this is a trace at these sizes, where no formula is known to hold.{one}"
            found.append(Note("no-formula", words))
        elif not self.basis.is_symbolic:
            words = "some shapes follow only from numbers, so there is no formula."
            found.append(Note("no-formula", words))
        return found

    def to_dict(self) -> dict[str, Any]:
        """The JSON of this plan."""
        return {
            "format": self.format,
            "target": self.target,
            "order": self.order,
            "allocator": self.allocator,
            "options": self.options,
            "unbound_dims": self.unbound_dims,
            **self._figures(),
            "runs_under": self.runs_under,
            "second_opinion": self.second_opinion and as_dict(self.second_opinion),
            "arena_bytes": self.arena_bytes,
            **self.runtime_figures,
            "activation_peak_formula": self.activation_peak_formula,
            "peak_formula": self.peak_formula,
            "warnings": self.warnings,
            **({"sweep": [row._figures() for row in self.sweep]} if self.sweep else {}),
            "steps": list(map(as_dict, self.steps)),
            "tensors": list(map(as_dict, self.tensors)),
        }

    def at(self, dims: Dims) -> Self:
        """The same question at other dimensions."""
        if self.basis.plan_at is None:
            raise UsageError("this plan holds only at its own dimensions.")
        plan = self.basis.plan_at(dims)
        basis = replace(plan.basis, largest=self.basis.largest, framework=self.basis.framework)
        return cast(Self, replace(plan, basis=basis))

    def largest(self, name: str, dims: Dims) -> Largest | None:
        try:
            return self.basis.largest(name, dims) if self.basis.largest else None
        except (ShapeError, UsageError):
            return None

    def with_numbers(self) -> tuple[Self, dict[str, int]]:
        binding, swept = self.basis.asked.binding, self.sweep[-1].dims if self.sweep else {}
        usual = {"seq": min(USUAL_SEQ, self.context.tokens)} if self.context else {}
        usual |= {name: value for name, value in swept.items() if isinstance(value, int)}
        if not (start := start_values(binding, usual)):
            return self, start
        try:
            plan = self.at(dims_at(binding, start))
        except (ShapeError, UsageError):  # A page then opens on the rule that these values break.
            return self, start
        plan = replace(plan, max=self.max, sweep=self.sweep)
        vars(plan)["call"] = self.call
        return plan, start

    def save(self, path: PathLike) -> None:
        """Write the JSON, for `load_plan` and `diff`."""
        self._write_json(path)

    def _figures(self) -> dict[str, Any]:
        """What a row of a sweep has too."""
        step = self.peak_step
        return {
            "dims": self.dims,
            "accuracy": self.accuracy,
            "weight_bytes": self.weight_bytes,
            "total_bytes": self.total_bytes,
            "peak_bytes": self.peak_bytes,
            "activation_peak_bytes": self.activation_peak_bytes,
            "reserved_bytes": self.reserved_bytes,
            "touched_bytes": self.touched_bytes,
            "overhead_bytes": self.overhead_bytes,
            "allowance_bytes": self.allowance_bytes,
            "required_bytes": self.required_bytes,
            "peak_step": step and {"index": step.index, "node": step.node, "op": step.op},
            **({"budget_bytes": self.budget_bytes, "fits": self.fits} if self.basis.budget else {}),
            **({"max": self.max.to_dict()} if self.max else {}),
        }
