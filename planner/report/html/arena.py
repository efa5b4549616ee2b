"""The page of `pack`. Offsets hold at one set of dimensions, so it has no sliders."""

from liverange.analysis.binding import dim_flags
from liverange.report import text
from liverange.report.arena import conclusion_text, verdict_text, waste_text
from liverange.report.html import plan as common
from liverange.report.html.page import Answer, Bytes, Figure, Json, Mark, Page, Section
from liverange.report.verdict import QUALIFIERS
from liverange.results.arena import Arena


def arena_page(asked: Arena) -> Page:
    arena, start = asked.basis.with_numbers() if asked.arena_bytes is None else (asked, {})
    plan, count = arena.plan, len(arena.buffers)
    aligned = f", aligned to {arena.align:,} bytes" if arena.align > 1 else ""
    notes = list(arena.warnings)
    if start:
        notes.insert(0, f"for offsets at your own sizes, add {dim_flags(start)}")
    assumptions = common.assumptions(plan) if plan else []
    if plan and plan.dims:
        at = f"{text.dims_text(plan.dims)}. Offsets hold at no others, so there are no sliders."
        assumptions.insert(0, ("Dimensions", at))
    lead = "A buffer is as wide as its life and as high as its size. Shades mean nothing."
    views = [Section("The arena", lead, view="arena"), Section("Buffers", view="buffers")]
    return Page(
        "pack",
        arena.basis.contents.name,
        f"{count:,} buffer{'s' * (count != 1)}{aligned}",
        _answer(
            arena, f"Arena at {text.dims_text(start)} (this page's choice)" if start else "Arena"
        ),
        assumptions,
        notes,
        views if count else [],
        {"arena": _arena_json(arena)} if count else {},
    )


def _answer(arena: Arena, label: str) -> Answer:
    size = Bytes(arena.arena_bytes, QUALIFIERS[arena.accuracy])
    verdict, remark = verdict_text(arena), conclusion_text(arena)
    if arena.plan and arena.arena_bytes is None:
        remark = f"Offsets depend on the dimensions. Add {dim_flags(arena.plan.unbound_dims)}"
    figures = [
        Figure(
            "lower_bound_bytes",
            "Lower bound",
            Bytes(arena.lower_bound_bytes),
            "no packing is smaller",
        ),
        Figure("waste_bytes", "Waste", Bytes(arena.waste_bytes), waste_text(arena)),
    ]
    if arena.resident_bytes:
        outside = "such as weights, outside the arena"
        figures.append(Figure("resident_bytes", "Resident", Bytes(arena.resident_bytes), outside))
    verdicts = [Mark(arena.fits, verdict)] if verdict else []
    return Answer(Figure("arena_bytes", label, size), verdicts, remark, figures)


def _arena_json(arena: Arena) -> Json:
    buffers, capacity = arena.buffers, arena.capacity_bytes
    return {
        "name": [text.printable(buffer.id) for buffer in buffers],
        "tensors": [[text.printable(t) for t in b.tensors if t != b.id] for b in buffers],
        "lower": [str(buffer.lower) for buffer in buffers],
        "length": [str(buffer.upper - buffer.lower) for buffer in buffers],
        "size": [str(buffer.size) for buffer in buffers],
        "offset": [str(buffer.offset) for buffer in buffers],
        "height": str(arena.arena_bytes),
        "bound": str(arena.lower_bound_bytes),
        "capacity": None if capacity is None else str(capacity),
    }
