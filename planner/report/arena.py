"""An arena on one screen."""

import heapq
from collections.abc import Sequence

from liverange.analysis.binding import dim_flags
from liverange.report import text
from liverange.report.summary import growth, heading
from liverange.report.verdict import fit_sentence, qualified
from liverange.results.arena import Arena
from liverange.support.units import format_size

_LARGEST_SHOWN = 8


def arena_text(arena: Arena) -> str:
    return text.sections(
        _heading(arena),
        _without_sizes(arena) if arena.arena_bytes is None else _figures(arena),
        text.paragraph(f"{verdict_text(arena)} {conclusion_text(arena)}".strip()),
        _largest(arena),
        _saved(arena),
        text.warning_lines(arena.warnings),
    )


def _heading(arena: Arena) -> list[str]:
    subject, count = arena.basis.contents.name, len(arena.buffers)
    if arena.arena_bytes is not None:
        subject += f", {count:,} buffer{'s' * (count != 1)}"
    if arena.align > 1:
        subject += f", aligned to {arena.align:,} bytes"
    return heading(arena.plan, subject) if arena.plan else text.paragraph(subject)


def _figures(arena: Arena) -> list[str]:
    def row(name: str, size: int | None, what: str, hedged: bool = False) -> tuple[str, ...]:
        shown = qualified(arena.plan, size) if arena.plan and hedged else format_size(size)
        return name, shown, f"{size:,} bytes", what

    rows = [
        row("Arena", arena.arena_bytes, "", hedged=True),
        row("Lower bound", arena.lower_bound_bytes, "no packing is smaller"),
        row("Waste", arena.waste_bytes or 0, waste_text(arena)),
    ]
    if arena.resident_bytes:
        rows.append(row("Resident", arena.resident_bytes, "such as weights, outside the arena"))
    return text.table(rows, "<>><")


def waste_text(arena: Arena) -> str:
    waste, bound = arena.waste_bytes or 0, arena.lower_bound_bytes or 1
    share = f"{waste / bound:.2%}" if 10_000 * waste >= bound else "under 0.01%"
    return f"{share} above the bound" if waste else ""


def _without_sizes(arena: Arena) -> list[str]:
    assert arena.plan is not None
    lead = "Offsets depend on the dimensions. The arena needs at least the activations' peak."
    flags = dim_flags(arena.plan.unbound_dims)
    return [*text.paragraph(lead), *(growth(arena.plan) or text.paragraph(f"Add {flags}"))]


def verdict_text(arena: Arena) -> str:
    capacity, budget = arena.capacity_bytes, arena.basis.limit.budget
    if capacity is None:
        return ""
    where = f"the capacity of {format_size(capacity)}"
    if budget and capacity != arena.basis.limit.capacity:
        where = text.budget_text(budget) + " beside what is resident" * bool(arena.resident_bytes)
        if capacity < 0:
            return f"Does not fit in {text.budget_text(budget)}: the weights alone are larger."
    spare = capacity - (arena.arena_bytes or 0)
    if arena.fits is None:
        return f"Whether it fits in {where} is not known, since some sizes are not."
    if arena.fits:
        return fit_sentence(arena.arena_bytes or 0, capacity, where)
    over = f"the best is {format_size(-spare)} over"
    if (arena.lower_bound_bytes or 0) <= capacity:
        return f"Found no packing that fits in {where}: {over}."
    if arena.accuracy == "upper_bound":
        return f"May not fit in {where}: in the worst case no packing does, and {over}."
    return f"Does not fit in {where}: no packing can, and {over}."


def conclusion_text(arena: Arena) -> str:
    if arena.arena_bytes is None:
        return ""
    if arena.accuracy == "lower_bound":
        return "Some sizes are not known, so these offsets are not safe to use."
    if arena.optimal:
        return "The packing is proven optimal."
    if arena.fits:
        return "The search stopped there, and a smaller arena may exist."
    return "The packing is not proven optimal. A longer --time-limit may find a smaller one."


def _largest(arena: Arena) -> list[str]:
    if not arena.buffers:
        return []
    shown = heapq.nlargest(_LARGEST_SHOWN, arena.buffers, key=lambda buffer: buffer.size)
    rows = [("offset", "size", "steps")]
    rows += [(f"{b.offset:,}", format_size(b.size), f"[{b.lower}, {b.upper})") for b in shown]
    room = max(text.page_width() - max(map(len, text.table(rows, ">>>"))) - 2, 12)
    names = ["buffer", *(text.shortened(buffer.id, room) for buffer in shown)]
    lines = text.table([(*row, name) for row, name in zip(rows, names)], ">>><")
    if len(shown) == len(arena.buffers):
        return lines
    hint = "" if arena.basis.saved else " (--save FILE.csv or FILE.h has them all)"
    return [f"The largest buffers{hint}:", *lines]


def _saved(arena: Arena) -> list[str]:
    if not arena.basis.saved:
        return []
    lines = [text.printable(f"Saved to {arena.basis.saved[-1]}.")]
    if arena.plan and arena.plan.order != "file":
        lines += text.paragraph(
            f"The offsets hold only in the {arena.plan.order} order, whose nodes are the `steps` "
            "of the JSON."
        )
    return lines


def buffer_table(arena: Arena) -> list[Sequence[object]]:
    rows = ((b.id, b.lower, b.upper, b.size, b.offset) for b in arena.buffers)
    return [("id", "lower", "upper", "size", "offset"), *rows]
