"""A `Plan`: the result that users hold. Its attributes carry the names of its JSON."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from liverange.analysis.binding import Accuracy
from liverange.analysis.peaks import formula_text
from liverange.analysis.usage import Usage
from liverange.devices import Budget
from liverange.ir.dims import Dim, Expr
from liverange.ir.files import PathLike
from liverange.ir.graph import Graph
from liverange.ir.tensors import Role, Tensor, TensorType
from liverange.report.html.mixin import HtmlReport

FORMAT = 1


@dataclass(frozen=True, slots=True)
class Step:
    index: int
    node: str
    op: str
    live_bytes: int | None
    """Inputs, intermediates, outputs and scratch."""
    resident_bytes: int | None
    """Everything, weights included."""


@dataclass(frozen=True, slots=True)
class TensorPlan:
    """One row of the tensor table. A size that is not known is None."""

    name: str
    role: str
    dtype: str | None
    shape: list[int | None] | None
    max_shape: list[int | None] | None
    symbolic_shape: list[int | str] | None
    bytes: int | None
    first_step: int
    last_step: int
    buffer: str
    """The first tensor in the storage that it lives in."""
    module: str


@dataclass(frozen=True, slots=True)
class Largest:
    name: str
    value: int | None
    """0 if nothing fits, and None if memory sets this dimension no limit."""


def as_dict(record: Any) -> dict[str, Any]:
    return {name: getattr(record, name) for name in record.__slots__}


class Plan(HtmlReport):
    """How much memory one run needs. A figure is None if it needs a dimension with no value."""

    def __init__(self, graph: Graph, usage: Usage, order: str, budget: Budget | None) -> None:
        self.graph, self.order = graph, order
        self._usage, self._budget = usage, budget
        self._notes: list[str] = []
        self.max: Largest | None = None
        self.sweep: list[Plan] | None = None

    @property
    def format(self) -> int:
        return FORMAT

    @property
    def target(self) -> str:
        return self._usage.lifetimes.storage.target.name

    @property
    def dims(self) -> dict[str, int | str]:
        return {name: _shown(size) for name, size in self._usage.binding.values.items()}

    @property
    def unbound_dims(self) -> list[str]:
        return list(self._usage.binding.open)

    @property
    def accuracy(self) -> Accuracy:
        return self._usage.binding.accuracy

    @cached_property
    def weight_bytes(self) -> int | None:
        return self._usage.bytes_with_role(Role.WEIGHT)

    @cached_property
    def total_bytes(self) -> int | None:
        """Weights plus every other tensor, nothing reused."""
        lifetimes = self._usage.lifetimes
        others = (t for t in lifetimes.buffer_of if lifetimes.role(t) is not Role.WEIGHT)
        rest = self._usage.total(map(lifetimes.storage.size, others))
        return None if rest is None or self.weight_bytes is None else rest + self.weight_bytes

    @property
    def peak_bytes(self) -> int | None:
        """Everything resident at the worst step, weights included."""
        return self._usage.peak

    @property
    def activation_peak_bytes(self) -> int | None:
        """The highest sum of live inputs, intermediates, outputs and scratch."""
        return self._usage.activation_peak

    @property
    def activation_peak_formula(self) -> str | None:
        """A Python expression in the graph's dimensions. None if shapes needed numbers."""
        terms = self._usage.lifetimes.activation_terms
        return formula_text(term.size for term in terms) if self._is_symbolic else None

    @property
    def peak_formula(self) -> str | None:
        terms = self._usage.lifetimes.peak_terms
        return formula_text(term.size for term in terms) if self._is_symbolic else None

    @property
    def peak_step(self) -> Step | None:
        index = self._usage.peak_step
        return None if index is None or not self._usage.lifetimes.steps else self._step(index)

    @cached_property
    def steps(self) -> list[Step]:
        return [self._step(index) for index in range(len(self._usage.lifetimes.steps))]

    @cached_property
    def tensors(self) -> list[TensorPlan]:
        sizes: dict[TensorType, tuple[Any, ...]] = {}
        return [self._tensor(tensor, sizes) for tensor in self._usage.lifetimes.buffer_of]

    @cached_property
    def arena_bytes(self) -> int | None:
        """The height of a quick packing of all that is not resident. `pack` searches for less."""
        from liverange.arena.problem import Block
        from liverange.arena.solve import quick_pack

        usage, lifetimes = self._usage, self._usage.lifetimes
        if usage.peak is None:
            return None
        spans = lifetimes.transients()
        blocks = [Block(first, last + 1, usage.number(size) or 0) for _, first, last, size in spans]
        return quick_pack(blocks, lifetimes.storage.target.align).height

    @property
    def budget_bytes(self) -> int | None:
        return self._budget.size if self._budget else None

    @property
    def fits(self) -> bool | None:
        """None without a budget, and where what is known of the peak does not settle it."""
        if self.max and self.max.value == 0:
            return False
        least = self.weight_bytes if self.peak_bytes is None else self.peak_bytes
        if self._budget is None or least is None:
            return None
        if least > self._budget.size:
            return False
        return None if self.peak_bytes is None or self.accuracy == "lower_bound" else True

    @property
    def warnings(self) -> list[str]:
        from liverange.report.caveats import caveats, runtime_caveats

        found = [*self._usage.lifetimes.graph.warnings, *caveats(self._usage.binding), *self._notes]
        found += runtime_caveats(self._usage.lifetimes.storage)
        if not self._is_symbolic:
            found.append("some shapes follow only from numbers, so there is no formula.")
        return found

    def to_dict(self) -> dict[str, Any]:
        """The JSON of this plan."""
        return {
            "format": self.format,
            "target": self.target,
            "order": self.order,
            "unbound_dims": self.unbound_dims,
            **self._figures(),
            "arena_bytes": self.arena_bytes,
            "activation_peak_formula": self.activation_peak_formula,
            "peak_formula": self.peak_formula,
            "warnings": self.warnings,
            **({"sweep": [row._figures() for row in self.sweep]} if self.sweep else {}),
            "steps": list(map(as_dict, self.steps)),
            "tensors": list(map(as_dict, self.tensors)),
        }

    def write_csv(self, path: PathLike) -> None:
        """Write the tensor table."""
        from liverange.report.csv_table import write_tensor_table

        write_tensor_table(self, path)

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
            "peak_step": step and {"index": step.index, "node": step.node, "op": step.op},
            **({"budget_bytes": self.budget_bytes, "fits": self.fits} if self._budget else {}),
            **({"max": as_dict(self.max)} if self.max else {}),
        }

    def __str__(self) -> str:
        from liverange.report.summary import plan_text

        return plan_text(self)

    def __repr__(self) -> str:
        return str(self)

    @property
    def _is_symbolic(self) -> bool:
        return set(self._usage.lifetimes.graph.dimensions) >= set(self.graph.dimensions)

    def _step(self, index: int) -> Step:
        usage, node = self._usage, self._usage.lifetimes.steps[index]
        timelines = (usage.activation_timeline, usage.resident_timeline)
        live, resident = (timeline[index] if timeline else None for timeline in timelines)
        return Step(index, node.name, node.op.name, live, resident)

    def _tensor(self, tensor: Tensor, known: dict[TensorType, tuple[Any, ...]]) -> TensorPlan:
        lifetimes = self._usage.lifetimes
        if tensor.type not in known:
            known[tensor.type] = self._sizes(tensor.type)
        dtype, shape, max_shape, symbolic, nbytes = known[tensor.type]
        first, last = lifetimes.span(tensor)
        role, buffer = lifetimes.role(tensor).value, lifetimes.buffer_of[tensor].name
        return TensorPlan(
            tensor.name,
            role,
            dtype,
            shape,
            max_shape,
            symbolic,
            nbytes,
            first,
            last,
            buffer,
            tensor.scope,
        )

    def _sizes(self, kind: TensorType) -> tuple[Any, ...]:
        binding = self._usage.binding
        dtype = None if kind.dtype.name == "unknown" else kind.dtype.name
        nbytes = None if kind.nbytes is None else binding.exact(kind.nbytes)
        if kind.known_shape is None:
            return dtype, None, None, None, nbytes
        views = (binding.exact, binding.bound, _shown)
        return dtype, *([view(size) for size in kind.shape] for view in views), nbytes


def _shown(size: Dim) -> int | str:
    return str(size) if isinstance(size, Expr) else size
