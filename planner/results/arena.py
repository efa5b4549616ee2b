"""The result of `pack`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from liverange.analysis.binding import Accuracy, dim_flags
from liverange.jobs.devices import Budget
from liverange.jobs.runtime import PackedModel
from liverange.jobs.verdict import Demand, judge
from liverange.results.base import FORMAT, Result, as_dict
from liverange.results.plan import Plan
from liverange.solvers.arena.problem import Block, Packing
from liverange.support.errors import UsageError
from liverange.support.files import PathLike, atomic_file
from liverange.support.protection import protecting


@dataclass(frozen=True, slots=True)
class PlacedBuffer:
    """`size` bytes at `offset`, alive from step `lower` up to, but not at, step `upper`."""

    id: str
    lower: int
    upper: int
    size: int
    offset: int
    tensors: list[str]
    """The tensors that live in it. There are none in scratch, or in a buffer from a list."""


@dataclass(frozen=True)
class ArenaBasis:
    contents: Contents
    packing: Packing | None
    limit: ArenaLimit
    check_destination: Callable[[PathLike], None]
    with_numbers: Callable[[], tuple[Arena, dict[str, int]]]
    """For a page while a dimension is open: a packing at usual values, and those values."""
    saved: list[Path] = field(default_factory=list)
    """A log of where it was saved."""


@dataclass(frozen=True, eq=False, repr=False)
class Arena(Result):
    """Buffers at offsets, checked. A figure is None if it needs a dimension with no value."""

    basis: ArenaBasis

    @property
    def name(self) -> str:
        return self.basis.contents.name

    @property
    def limit(self) -> ArenaLimit:
        return self.basis.limit

    @property
    def saved_paths(self) -> list[Path]:
        return self.basis.saved

    @property
    def format(self) -> int:
        return FORMAT

    @property
    def plan(self) -> Plan | None:
        """The plan whose buffers these are, and whose steps `lower` and `upper` count."""
        return self.basis.contents.plan

    @property
    def accuracy(self) -> Accuracy:
        return self.plan.accuracy if self.plan else "exact"

    @property
    def align(self) -> int:
        return self.basis.contents.align

    @property
    def arena_bytes(self) -> int | None:
        return self.basis.packing.height if self.basis.packing else None

    @property
    def lower_bound_bytes(self) -> int | None:
        """No arena for these lifetimes is smaller."""
        return self.basis.packing.lower_bound if self.basis.packing else None

    @property
    def waste_bytes(self) -> int | None:
        """How far the arena is above the lower bound."""
        return (
            self.basis.packing.height - self.basis.packing.lower_bound
            if self.basis.packing
            else None
        )

    @property
    def optimal(self) -> bool:
        """Whether it is proven that no arena is smaller. Never while a size is unknown."""
        return self.waste_bytes == 0 and self.accuracy != "lower_bound"

    @property
    def resident_bytes(self) -> int | None:
        """What is on the device throughout, such as the weights, and so not in the arena."""
        return self.basis.contents.resident

    @property
    def required_bytes(self) -> dict[str, int | None] | None:
        """Where the offsets go into the model's file: what it requires `before` and `after`."""
        before = self.basis.contents.unpacked
        if before is None or self.plan is None:
            return None
        return {"before": before.required_bytes, "after": self.plan.required_bytes}

    @property
    def capacity_bytes(self) -> int | None:
        """The room for the arena. It is negative if the weights alone pass the budget."""
        if self.basis.contents.packed and (whole := self.basis.limit.for_arena(0)) is not None:
            return whole - (self.resident_bytes or 0)
        return self.basis.limit.for_arena(self.resident_bytes)

    @property
    def fits(self) -> bool | None:
        """Whether this arena is within the capacity. None without one, or if sizes are missing."""
        if self.plan and self.basis.contents.packed:
            return judge(self.plan.basis.footprint, self.basis.limit.for_arena(0)).fits
        accuracy: Accuracy = "lower_bound" if self.accuracy == "lower_bound" else "exact"
        return judge(Demand(self.arena_bytes, accuracy), self.capacity_bytes).fits

    @cached_property
    def buffers(self) -> list[PlacedBuffer]:
        blocks, tensors = self.basis.contents.blocks or {}, self.basis.contents.tensors
        offsets = self.basis.packing.offsets if self.basis.packing else ()
        return [
            PlacedBuffer(name, *block, offset, tensors.get(name, []))
            for (name, block), offset in zip(blocks.items(), offsets)
        ]

    @property
    def warnings(self) -> list[str]:
        return self.basis.contents.warnings

    def with_numbers(self) -> tuple[Arena, dict[str, int]]:
        return self.basis.with_numbers() if self.arena_bytes is None else (self, {})

    def save(self, path: PathLike) -> None:
        """Write the offsets as CSV, JSON, a C header or a .tflite model, by the path's ending."""
        self.basis.check_destination(path)
        self.basis.contents.require_sizes()
        suffix = Path(path).suffix.lower()
        if suffix == ".json":
            self._write_json(path)
        elif suffix != ".csv" and (packed := self.basis.contents.packed):
            with protecting(self), atomic_file(path) as file:
                file.write(packed.file)
        else:
            self._write(path, self._shown("csv" if suffix == ".csv" else "header", Path(path).stem))
        self.basis.saved.append(Path(path))

    def write_csv(self, path: PathLike) -> None:
        """Write the buffers with their offsets, in MiniMalloc's columns."""
        self.basis.contents.require_sizes()
        super().write_csv(path)

    def to_dict(self) -> dict[str, Any]:
        """The JSON of this arena."""
        assumed = ("target", "order", "dims", "unbound_dims") if self.plan else ()
        has_limit = self.basis.limit.capacity is not None or self.basis.limit.budget is not None
        return {
            "format": self.format,
            **{name: getattr(self.plan, name) for name in assumed},
            "accuracy": self.accuracy,
            "align": self.align,
            "arena_bytes": self.arena_bytes,
            "lower_bound_bytes": self.lower_bound_bytes,
            "waste_bytes": self.waste_bytes,
            "optimal": self.optimal,
            "resident_bytes": self.resident_bytes,
            **({"required_bytes": self.required_bytes} if self.required_bytes else {}),
            **({"capacity_bytes": self.capacity_bytes, "fits": self.fits} if has_limit else {}),
            **self._formula(),
            "warnings": self.warnings,
            **self._steps(),
            "buffers": list(map(as_dict, self.buffers)),
        }

    def _steps(self) -> dict[str, list[dict[str, Any]]]:
        if not self.plan:
            return {}
        if packed := self.basis.contents.packed:
            return {"steps": [{"node": node, "op": op} for node, op in packed.steps]}
        return {"steps": [{"node": step.node, "op": step.op} for step in self.plan.steps]}

    def _formula(self) -> dict[str, str | None]:
        """With a dimension open, the formula is all that there is to say."""
        if self.basis.packing or not self.plan:
            return {}
        return {"activation_peak_formula": self.plan.activation_peak_formula}


@dataclass(frozen=True)
class ArenaLimit:
    capacity: int | None
    """For the arena alone."""
    budget: Budget | None
    """For the arena and all that is resident."""
    overhead: int = 0

    def for_arena(self, resident: int | None) -> int | None:
        limits = [] if self.capacity is None else [self.capacity]
        if self.budget is not None and resident is not None:
            limits.append(self.budget.size - resident - self.overhead)
        return min(limits, default=None)


@dataclass(frozen=True)
class Contents:
    """What goes into an arena."""

    name: str
    blocks: dict[str, Block] | None
    """By their ids. None while a dimension has no value."""
    align: int
    warnings: list[str]
    resident: int | None = 0
    plan: Plan | None = None
    tensors: dict[str, list[str]] = field(default_factory=dict)
    packed: PackedModel | None = None
    """For a runtime that takes offsets from its model's file. `plan` is then of the new file."""
    unpacked: Plan | None = None

    def require_sizes(self) -> None:
        """A program that trusted offsets made from missing sizes would overwrite its own data."""
        if self.plan and self.blocks is None:
            flags = dim_flags(self.plan.unbound_dims)
            raise UsageError(f"the offsets depend on the dimensions. Give them: {flags}")
        if self.plan and self.plan.accuracy == "lower_bound":
            lead = "some sizes are not known, so the offsets are not safe to save:"
            raise UsageError("\n".join([lead, *self.warnings]))
