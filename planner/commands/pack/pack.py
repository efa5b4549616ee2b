"""`pack`: an offset in one arena for every buffer of a model, or of a list."""

from __future__ import annotations

import io
import math
import os
import time
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from liverange.commands.options.shared import GraphOptions
from liverange.commands.pack import buffer_lists
from liverange.commands.plan import plan
from liverange.frontends.loading import Model
from liverange.ir.tensors import Role
from liverange.jobs.runtime import runtime_of
from liverange.results.arena import Arena, ArenaBasis, ArenaLimit, Contents
from liverange.results.plan import Plan
from liverange.runtimes.registry import PLAIN, find_target
from liverange.solvers.arena.problem import Block
from liverange.support.errors import UsageError
from liverange.support.files import PathLike, expect_writable
from liverange.support.notes import Note
from liverange.support.option_kinds import Kind
from liverange.support.options import option, taking
from liverange.support.units import parse_size, size_notes

_SAVED_KINDS = (".csv", ".json", ".h")
_EXAMPLE_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class PackOptions(GraphOptions):
    topic = "The arena"

    allocator: None = field(default=None, init=False)  # The arena takes an allocator's place.
    sizes: None = field(default=None, init=False)  # Its offsets are for one run at one size.
    concurrency: int = field(default=1, init=False)
    capacity: int | str | None = option(
        None, Kind(metavar="SIZE"), "Stop at the first arena that is no larger."
    )
    save: PathLike | None = option(
        None,
        Kind(metavar="FILE"),
        "Write the offsets as FILE.csv, .json or .h, or into FILE.tflite.",
    )


@taking(PackOptions)
def pack(options: PackOptions) -> Arena:
    """At which offset each buffer goes, and how large the arena is.

    `model` is anything that `plan` takes, a `Plan`, a CSV file of buffers, or a list of
    `(id, lower, upper, size)` with half-open lifetimes. The search ends at the first packing
    within `capacity`, and within what the weights leave of a `budget` or a `device`.
    `save` is as `Arena.save`, with the path checked before the search starts.
    """
    model, capacity, save = options.model, options.capacity, options.save
    limit, time_limit, align = options.limit(PLAIN), options.time_limit, options.align
    room = ArenaLimit(
        None if capacity is None else parse_size(capacity), limit.budget, limit.overhead.size
    )
    if save is not None:
        expect_writable(save)
    names = ("dims", "inputs", "set", "backend", "target", "order", "kernels")
    settings = {name: getattr(options, name) for name in names}
    if isinstance(model, Plan):
        _refuse("a plan, which is already made", {**settings, "align": align})
        contents = _of_plan(model)
    elif _is_list(model):
        _refuse("a list of buffers", settings)
        start = time.monotonic()
        contents = _of_list(model, align)
        time_limit -= time.monotonic() - start
    else:
        start = time.monotonic()
        contents = _of_plan(plan(model, **settings, align=align, time_limit=time_limit / 2))
        if contents.plan and contents.plan.order == "best":  # The two searches share the time.
            time_limit -= min(time.monotonic() - start, time_limit / 2)
    if save is not None:
        _check_destination(save, _saved_kinds(contents))
        contents.require_sizes()
    if contents.plan and _model_suffix(contents):
        contents = _into_model(contents.plan, room, time_limit)
    notes = [*contents.warnings, *limit.notes, *size_notes(capacity=capacity)]
    arena = _packed(replace(contents, warnings=notes), room, time_limit)
    if save is not None:
        arena.save(save)
    return arena


def _packed(contents: Contents, room: ArenaLimit, time_limit: float) -> Arena:
    from liverange.solvers.arena.solve import search_packing  # It needs numpy, and --help does not.

    packing = contents.packed.packing if contents.packed else None
    if contents.blocks is not None and packing is None:
        blocks, most = list(contents.blocks.values()), room.for_arena(contents.resident)
        packing = search_packing(blocks, contents.align, most, time_limit)
    example = partial(_example, contents, room)
    check = partial(_check_destination, kinds=_saved_kinds(contents))
    return Arena(ArenaBasis(contents, packing, room, check, example))


def _model_suffix(contents: Contents) -> str:
    return runtime_of(contents.plan.basis.target).model_suffix if contents.plan else ""


def _saved_kinds(contents: Contents) -> tuple[str, ...]:
    suffix = _model_suffix(contents)
    return (suffix, ".csv", ".json") if suffix else _SAVED_KINDS


def _into_model(before: Plan, room: ArenaLimit, time_limit: float) -> Contents:
    """For a runtime that takes its offsets from the model's file. The limit is for all its RAM."""
    packed = before.basis.footprint.fullest.packed(time_limit, room.for_arena(0))
    after = plan(packed.graph, target=before.basis.target)
    blocks: dict[str, Block] = {}
    for block, tensors in zip(packed.blocks, packed.tensors):
        name = tensors[0] if tensors else f"{packed.steps[block.lower][0]}:scratch"
        blocks[_unused(name, blocks)] = block
    return Contents(
        before.basis.name,
        blocks,
        before.basis.target.align,
        [*after.warnings, *packed.notes],
        (after.required_bytes or 0) - packed.packing.height,
        after,
        dict(zip(blocks, packed.tensors)),
        packed,
        before,
    )


def _unused(name: str, blocks: dict[str, Block]) -> str:
    while name in blocks:
        name += "+"
    return name


def _example(contents: Contents, room: ArenaLimit) -> tuple[Arena, dict[str, int]]:
    assert contents.plan
    planned, start = contents.plan.with_numbers()
    return _packed(_of_plan(planned), room, _EXAMPLE_SECONDS), start


def _is_list(model: Model) -> bool:
    if isinstance(model, str | os.PathLike):
        return buffer_lists.is_buffer_file(model)
    is_model = isinstance(model, bytes | bytearray | memoryview | io.BufferedIOBase | dict)
    return hasattr(model, "__iter__") and not is_model


def _of_list(given: Any, align: int | None) -> Contents:
    align = find_target(PLAIN, align).align
    if isinstance(given, str | os.PathLike):
        name, listed = os.path.basename(given), buffer_lists.read_buffer_file(given)
    else:
        name, listed = "The list", buffer_lists.from_items(given)
    return Contents(name, listed.blocks, math.lcm(align, listed.align), listed.warnings)


def _of_plan(planned: Plan) -> Contents:
    usage = planned.basis.usage.unfolded
    blocks: dict[str, Block] = {}
    tensors: dict[str, list[str]] = {}
    for buffer in usage.trace.transients:
        name = _unused(buffer.name, blocks)
        blocks[name] = Block(buffer.first, buffer.last + 1, usage.number(buffer.size) or 0)
        tensors[name] = [t.name for t in buffer.tensors if t.role is not Role.SCRATCH]
    return Contents(
        planned.basis.name,
        None if usage.peak is None else blocks,
        planned.basis.target.align,
        [*planned.warnings, *_own_code_notes(planned)],
        planned.basis.resident_bytes,
        planned,
        tensors,
    )


def _own_code_notes(planned: Plan) -> list[Note]:
    """People who pack an exported model often have a microcontroller in mind."""
    graph, target = planned.basis.graph, planned.basis.target
    is_exported = graph.origin is not None and not graph.traced
    if not is_exported or runtime_of(target).has_own_arena:
        return []
    text = (
        "these offsets are for code of your own. This is not TFLite Micro's arena, which also "
        "holds that runtime's records: for that, give the .tflite file."
    )
    return [Note("own-code", text)]


def _refuse(subject: str, settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if value is not None and value != {}:
            flag = name.removesuffix("s")
            raise UsageError(f"--{flag} does not apply to {subject}. Leave it out.", name)


def _check_destination(path: PathLike, kinds: tuple[str, ...]) -> None:
    if Path(path).suffix.lower() not in kinds:
        endings = f"{', '.join(kinds[:-1])} or {kinds[-1]}"
        raise UsageError(f"cannot tell what to write to {path}. End it in {endings}.", "save")
    expect_writable(path)
