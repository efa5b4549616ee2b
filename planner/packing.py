"""`pack`: an offset in one arena for every buffer of a model, or of a list."""

from __future__ import annotations

import json
import math
import os
import time
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from liverange import buffer_lists
from liverange.analysis.analyzer import DEFAULT_TIME_LIMIT, check_time_limit
from liverange.analysis.binding import Accuracy, Dims
from liverange.analysis.orders import Order
from liverange.analysis.target import PLAIN, Target, find_target
from liverange.arena.problem import Block, Packing
from liverange.arena.solve import search_packing
from liverange.devices import Budget, find_budget
from liverange.ir.errors import FileError, UsageError
from liverange.ir.files import PathLike, write_text
from liverange.loading import Inputs, Model, Overrides, model_name
from liverange.planning import plan
from liverange.report.html.mixin import HtmlReport
from liverange.report.text import dim_flags
from liverange.results import FORMAT, Plan, as_dict
from liverange.units import parse_size

_SAVED_KINDS = (".csv", ".json", ".h")


def pack(
    model: Model,
    dims: Dims | None = None,
    *,
    inputs: Inputs | None = None,
    set: Overrides | None = None,
    target: Target | str | None = None,
    align: int | None = None,
    order: Order | None = None,
    time_limit: float = DEFAULT_TIME_LIMIT,
    capacity: int | str | None = None,
    budget: int | str | None = None,
    device: str | None = None,
    save: PathLike | None = None,
) -> Arena:
    """At which offset each buffer goes, and how large the arena is.

    `model` is anything that `plan` takes, a `Plan`, a CSV file of buffers, or a list of
    `(id, lower, upper, size)` with half-open lifetimes. The search ends at the first packing
    within `capacity`, and within what the weights leave of a `budget` or a `device`.
    `save` is as `Arena.save`, with the path checked before the search starts.
    """
    check_time_limit(time_limit)
    room = _Room(None if capacity is None else parse_size(capacity), find_budget(budget, device))
    if save is not None:
        _check_destination(save, model)
    settings: dict[str, Any] = {
        "dims": dims,
        "inputs": inputs,
        "set": set,
        "target": target,
        "order": order,
    }
    if isinstance(model, Plan):
        _refuse("a plan, which is already made", {**settings, "align": align})
        contents = _of_plan(model)
    elif _is_list(model):
        _refuse("a list of buffers", settings)
        contents = _of_list(model, align)
    else:
        start = time.monotonic()
        contents = _of_plan(plan(model, **settings, align=align, time_limit=time_limit / 2))
        if contents.plan and contents.plan.order == "best":  # The two searches share the time.
            time_limit -= min(time.monotonic() - start, time_limit / 2)
    if save is not None:
        contents.require_sizes()

    packing = None
    if contents.blocks is not None:
        blocks, most = list(contents.blocks.values()), room.for_arena(contents.resident)
        packing = search_packing(blocks, contents.align, most, time_limit)
    arena = Arena(contents, packing, room)
    if save is not None:
        arena.save(save)
    return arena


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


class Arena(HtmlReport):
    """Buffers at offsets, checked. A figure is None if it needs a dimension with no value."""

    def __init__(self, contents: _Contents, packing: Packing | None, room: _Room) -> None:
        self._contents, self._packing, self._room = contents, packing, room
        self._saved: Path | None = None

    @property
    def format(self) -> int:
        return FORMAT

    @property
    def plan(self) -> Plan | None:
        """The plan whose buffers these are, and whose steps `lower` and `upper` count."""
        return self._contents.plan

    @property
    def accuracy(self) -> Accuracy:
        return self.plan.accuracy if self.plan else "exact"

    @property
    def align(self) -> int:
        return self._contents.align

    @property
    def arena_bytes(self) -> int | None:
        return self._packing.height if self._packing else None

    @property
    def lower_bound_bytes(self) -> int | None:
        """No arena for these lifetimes is smaller."""
        return self._packing.lower_bound if self._packing else None

    @property
    def waste_bytes(self) -> int | None:
        """How far the arena is above the lower bound."""
        return self._packing.height - self._packing.lower_bound if self._packing else None

    @property
    def optimal(self) -> bool:
        """Whether it is proven that no arena is smaller. Never while a size is unknown."""
        return self.waste_bytes == 0 and self.accuracy != "lower_bound"

    @property
    def resident_bytes(self) -> int | None:
        """What is on the device throughout, such as the weights, and so not in the arena."""
        return self._contents.resident

    @property
    def capacity_bytes(self) -> int | None:
        """The room for the arena. It is negative if the weights alone pass the budget."""
        return self._room.for_arena(self.resident_bytes)

    @property
    def fits(self) -> bool | None:
        """Whether this arena is within the capacity. None without one, or if sizes are missing."""
        if self.capacity_bytes is None:
            return None
        if (self.arena_bytes or 0) > self.capacity_bytes:
            return False
        return None if self._packing is None or self.accuracy == "lower_bound" else True

    @cached_property
    def buffers(self) -> list[PlacedBuffer]:
        blocks, tensors = self._contents.blocks or {}, self._contents.tensors
        offsets = self._packing.offsets if self._packing else ()
        return [
            PlacedBuffer(name, *block, offset, tensors.get(name, []))
            for (name, block), offset in zip(blocks.items(), offsets)
        ]

    @property
    def warnings(self) -> list[str]:
        return self._contents.warnings

    def save(self, path: PathLike) -> None:
        """Write the offsets as CSV, as JSON or as a C header, by the ending of the path."""
        from liverange.report.c_header import c_header

        _check_destination(path, self._contents.source)
        self._contents.require_sizes()
        suffix = Path(path).suffix.lower()
        if suffix == ".csv":
            self.write_csv(path)
        elif suffix == ".json":
            write_text(path, json.dumps(self.to_dict()) + "\n")
        else:
            write_text(path, c_header(self, Path(path).stem))
        self._saved = Path(path)

    def write_csv(self, path: PathLike) -> None:
        """Write the buffers with their offsets, in MiniMalloc's columns."""
        from liverange.report.csv_table import write_csv

        self._contents.require_sizes()
        rows = ((b.id, b.lower, b.upper, b.size, b.offset) for b in self.buffers)
        write_csv(path, ("id", "lower", "upper", "size", "offset"), rows)

    def to_dict(self) -> dict[str, Any]:
        """The JSON of this arena."""
        assumed = ("target", "order", "dims", "unbound_dims") if self.plan else ()
        has_limit = self._room.capacity is not None or self._room.budget is not None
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
            **({"capacity_bytes": self.capacity_bytes, "fits": self.fits} if has_limit else {}),
            **self._formula(),
            "warnings": self.warnings,
            **self._steps(),
            "buffers": list(map(as_dict, self.buffers)),
        }

    def __str__(self) -> str:
        from liverange.report.arena import arena_text

        return arena_text(self)

    def __repr__(self) -> str:
        return str(self)

    def _steps(self) -> dict[str, list[dict[str, Any]]]:
        if not self.plan:
            return {}
        return {"steps": [{"node": step.node, "op": step.op} for step in self.plan.steps]}

    def _formula(self) -> dict[str, str | None]:
        """With a dimension open, the formula is all that there is to say."""
        if self._packing or not self.plan:
            return {}
        return {"activation_peak_formula": self.plan.activation_peak_formula}


@dataclass(frozen=True)
class _Room:
    capacity: int | None
    """For the arena alone."""
    budget: Budget | None
    """For the arena and all that is resident."""

    def for_arena(self, resident: int | None) -> int | None:
        limits = [] if self.capacity is None else [self.capacity]
        if self.budget is not None and resident is not None:
            limits.append(self.budget.size - resident)
        return min(limits, default=None)


@dataclass(frozen=True)
class _Contents:
    """What goes into an arena."""

    name: str
    source: PathLike | None
    blocks: dict[str, Block] | None
    """By their ids. None while a dimension has no value."""
    align: int
    warnings: list[str]
    resident: int | None = 0
    plan: Plan | None = None
    tensors: dict[str, list[str]] = field(default_factory=dict)

    def require_sizes(self) -> None:
        """A program that trusted offsets made from missing sizes would overwrite its own data."""
        if self.plan and self.blocks is None:
            flags = dim_flags(self.plan.unbound_dims)
            raise UsageError(f"the offsets depend on the dimensions. Give them: {flags}")
        if self.plan and self.plan.accuracy == "lower_bound":
            lead = "some sizes are not known, so the offsets are not safe to save:"
            raise UsageError("\n".join([lead, *self.warnings]))


def _is_list(model: Model) -> bool:
    if isinstance(model, str | os.PathLike):
        return buffer_lists.is_buffer_file(model)
    return hasattr(model, "__iter__") and not isinstance(model, bytes | dict)


def _of_list(given: Any, align: int | None) -> _Contents:
    align = find_target(PLAIN, align).align
    if isinstance(given, str | os.PathLike):
        name, source, listed = os.path.basename(given), given, buffer_lists.read_buffer_file(given)
    else:
        name, source, listed = "The list", None, buffer_lists.from_items(given)
    return _Contents(name, source, listed.blocks, math.lcm(align, listed.align), listed.warnings)


def _of_plan(planned: Plan) -> _Contents:
    usage, lifetimes = planned._usage, planned._usage.lifetimes
    moving = [buffer for buffer in lifetimes.buffers if not buffer.resident]
    blocks: dict[str, Block] = {}
    for name, first, last, size in lifetimes.transients():
        while name in blocks:
            name += "+"
        blocks[name] = Block(first, last + 1, usage.number(size) or 0)
    return _Contents(
        model_name(planned.graph),
        planned.graph.origin.path if planned.graph.origin else None,
        None if usage.peak is None else blocks,
        lifetimes.storage.target.align,
        planned.warnings,
        usage.bytes_of(buffer for buffer in lifetimes.buffers if buffer.resident),
        planned,
        {name: [tensor.name for tensor in buffer.tensors] for name, buffer in zip(blocks, moving)},
    )


def _refuse(subject: str, settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if value is not None and value != {}:
            flag = name.removesuffix("s")
            raise UsageError(f"--{flag} does not apply to {subject}. Leave it out.")


def _check_destination(path: PathLike, source: object) -> None:
    if Path(path).suffix.lower() not in _SAVED_KINDS:
        raise UsageError(f"cannot tell what to write to {path}. End it in .csv, .json or .h.")
    if os.path.isdir(path) or not os.path.isdir(Path(path).parent):
        why = "it is a folder" if os.path.isdir(path) else "its folder does not exist"
        raise FileError(f"cannot write {path}: {why}. Choose another path.")
    if not isinstance(source, str | os.PathLike) or not os.path.exists(source):
        return
    if os.path.exists(path) and os.path.samefile(source, path):
        raise UsageError(f"{path} is an input, and would be lost. Write to another file.")
