"""The report of `pack`."""

import heapq
from collections.abc import Sequence
from functools import partial

from liverange.analysis.binding import dim_flags
from liverange.jobs.verdict import judge
from liverange.report.document import (
    Answer,
    Block,
    Bytes,
    Code,
    Document,
    Figure,
    Lines,
    Mark,
    Section,
    Table,
    View,
)
from liverange.report.growth import growth
from liverange.report.own_account import declaration_section, own_figures
from liverange.report.plan import at_sizes, facts
from liverange.report.verdict import size_verdict, worded
from liverange.report.words import QUALIFIERS, budget_text, plural
from liverange.results.arena import Arena
from liverange.results.plan import Plan
from liverange.support.units import format_size

_LARGEST_SHOWN = 8
_MAP = (
    "A buffer is as wide as its lifetime and as high as its size. The offsets hold only at these "
    "dimensions, so there are no sliders."
)


def arena_report(arena: Arena) -> Document:
    plan, about = arena.plan, []
    if arena.arena_bytes is not None:
        about.append(plural(len(arena.buffers), "buffer"))
    if arena.align > 1:
        about.append(f"aligned to {arena.align:,} bytes")
    at = at_sizes(plan) if plan else ""
    sections = [Section("Saved", _saved(arena))]
    if arena.buffers:
        sections[:0] = [
            Section("The arena", [View("arena", caption=_MAP)]),
            Section("Buffers", [View("buffers", partial(_largest, arena))]),
        ]
    if plan and arena.required_bytes:
        sections.insert(0, declaration_section(plan))
    subtitle, heading = ", ".join(about) + at, ", ".join([arena.name, *about]) + at
    assumed = facts(plan) if plan else []
    return Document(
        "pack", arena.name, subtitle, heading, _answer(arena), assumed, sections, arena.warnings
    )


def _answer(arena: Arena) -> Answer:
    def figure(key: str, label: str, what: str = "", qualifier: str = "") -> Figure:
        size = getattr(arena, key)
        note = "" if size is None else ", ".join(filter(None, [f"{size:,} bytes", what]))
        return Figure(key, label, Bytes(size, qualifier), note)

    if arena.plan and arena.required_bytes:
        return _answer_for_model(arena, arena.plan, arena.required_bytes["before"])
    headline = figure("arena_bytes", "Arena", qualifier=QUALIFIERS[arena.accuracy])
    verdicts = [Mark(arena.fits, text)] if (text := _verdict_text(arena)) else []
    if arena.plan and arena.arena_bytes is None:
        lead = "Offsets depend on the dimensions. The arena needs at least the activations' peak."
        formulas = growth(arena.plan) or [f"Add {dim_flags(arena.plan.unbound_dims)}"]
        return Answer(headline, verdicts, text=[lead, *formulas])
    figures = [
        figure("lower_bound_bytes", "Lower bound", "no packing is smaller"),
        figure("waste_bytes", "Waste", _waste_text(arena)),
    ]
    if arena.resident_bytes:
        figures.append(figure("resident_bytes", "Resident", "such as weights, outside the arena"))
    return Answer(headline, verdicts, _conclusion_text(arena), figures=figures)


def _answer_for_model(arena: Arena, plan: Plan, before: int | None) -> Answer:
    """Where the offsets go into a model's file, the arena is all that its runtime requires."""
    headline, *parts = own_figures(plan)
    was = Figure("required_bytes", "Before", Bytes(before), f"{before:,} bytes, as the model was")
    limit, verdicts = arena.limit.for_arena(0), []
    if limit is not None:
        verdicts.append(worded(judge(plan.footprint, limit), format_size(limit)))
    return Answer(headline, verdicts, _conclusion_text(arena), figures=[*parts, was])


def _waste_text(arena: Arena) -> str:
    waste, bound = arena.waste_bytes or 0, arena.lower_bound_bytes or 1
    share = f"{waste / bound:.2%}" if 10_000 * waste >= bound else "under 0.01%"
    return f"{share} above the bound" if waste else ""


def _verdict_text(arena: Arena) -> str:
    capacity, budget = arena.capacity_bytes, arena.limit.budget
    if capacity is None:
        return ""
    where = f"the capacity of {format_size(capacity)}"
    if budget and capacity != arena.limit.capacity:
        where = budget_text(budget)
        if capacity < 0:
            return f"Does not fit in {where}: the weights alone are larger."
        if arena.resident_bytes:
            where += " beside what is resident"
    if arena.fits is None:
        return f"Whether it fits in {where} is not known, since some sizes are not."
    if arena.fits:
        return size_verdict(arena.arena_bytes or 0, capacity, where).text
    over = f"the best is {format_size((arena.arena_bytes or 0) - capacity)} over"
    if (arena.lower_bound_bytes or 0) <= capacity:
        return f"Found no packing that fits in {where}: {over}."
    if arena.accuracy == "upper_bound":
        return f"May not fit in {where}: in the worst case no packing does, and {over}."
    return f"Does not fit in {where}: no packing can, and {over}."


def _conclusion_text(arena: Arena) -> str:
    if arena.accuracy == "lower_bound":
        return "Some sizes are not known, so these offsets are not safe to use."
    if arena.optimal:
        return "The packing is proven optimal."
    if arena.fits:
        return "The search stopped there, and a smaller arena may exist."
    return "The packing is not proven optimal. A longer --time-limit may find a smaller one."


def _largest(arena: Arena) -> list[Block]:
    shown = heapq.nlargest(_LARGEST_SHOWN, arena.buffers, key=lambda buffer: buffer.size)
    rows = [(f"{b.offset:,}", Bytes(b.size), f"[{b.lower}, {b.upper})", Code(b.id)) for b in shown]
    files = "FILE.csv" if arena.required_bytes else "FILE.csv or FILE.h"
    hint = "" if arena.saved_paths else f" (--save {files} has them all)"
    title = "" if len(shown) == len(arena.buffers) else f"The largest buffers{hint}:"
    return [title, Table(("offset", "size", "steps", "buffer"), ">>><", rows)]


def _saved(arena: Arena) -> list[Block]:
    if not arena.saved_paths:
        return []
    blocks: list[Block] = [Lines([f"Saved to {arena.saved_paths[-1]}."])]
    if arena.plan and (order := arena.plan.order) != "file":
        blocks.append(
            f"The offsets hold only in the {order} order, whose nodes are the `steps` of the JSON."
        )
    return blocks


def buffer_table(arena: Arena) -> list[Sequence[object]]:
    rows = ((b.id, b.lower, b.upper, b.size, b.offset) for b in arena.buffers)
    return [("id", "lower", "upper", "size", "offset"), *rows]
