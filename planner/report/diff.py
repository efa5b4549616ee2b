"""A diff, and a saved plan, on the terminal and as a table."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from liverange.ir.tensors import shape_text
from liverange.report import text
from liverange.results.diff import FIGURES, Change, Diff, ModuleChange, Side, TensorChange
from liverange.results.plan import TensorPlan
from liverange.results.saved import SavedPlan
from liverange.support.units import format_size

Row = TypeVar("Row")

LABELS = {
    **{"peak_bytes": "Peak", "weight_bytes": "  weights", "gradient_bytes": "  gradients"},
    **{"optimizer_bytes": "  optimizer", "kv_cache_bytes": "  KV cache"},
    **{"activation_peak_bytes": "  activations", "saved_bytes": "  saved for backward"},
    **{"reserved_bytes": "Reserved", "touched_bytes": "Touched", "required_bytes": "Required"},
    "host_bytes": "Host",
}
NO_MODULE = "(no module)"
_SHOWN = 8


def diff_text(diff: Diff) -> str:
    figures = [
        (LABELS[key], *map(format_size, change), signed(change.growth), percent(change))
        for key, change in shown_figures(diff).items()
    ]
    return text.sections(
        [line for side in sides(diff) for line in text.paragraph(": ".join(side))],
        text.table([("", "before", "after", "change", ""), *figures], "<>>>>"),
        text.paragraph(" ".join(filter(None, (verdict_text(diff), fit_text(diff))))),
        _modules(diff),
        _tensors(diff),
        text.warning_lines(diff.warnings),
    )


def sides(diff: Diff) -> list[tuple[str, str]]:
    pairs = zip(("Before", "After"), diff.basis.names, (diff.before, diff.after))
    return [(side, f"{name}, {_described(plan)}") for side, name, plan in pairs]


def _described(plan: Side) -> str:
    saved = "a saved plan, " if isinstance(plan, SavedPlan) else ""
    return f"{saved}for {plan.target}" + (f" at {text.dims_text(plan.dims)}" if plan.dims else "")


def shown_figures(diff: Diff) -> dict[str, Change]:
    """Without those that say nothing: zeros, and a process that adds nothing to the peak."""
    return {
        key: change
        for key, change in diff.figures.items()
        if key == "peak_bytes"
        or (any(change) and (LABELS[key].startswith(" ") or change != diff.peak_bytes))
    }


def signed(size: int) -> str:
    return f"{'+' * (size > 0)}{format_size(size)}" if size else "none"


def percent(change: Change) -> str:
    if not (change.before and change.growth):
        return ""
    tenths = (2000 * abs(change.growth) // change.before + 1) // 2
    return f"{'+-'[change.growth < 0]}{tenths // 10:,}.{tenths % 10}%"


def verdict_text(diff: Diff) -> str:
    growth, allowed = diff.peak_bytes.growth, diff.tolerance_bytes
    if growth <= 0:
        said = f"The peak fell by {format_size(-growth)}." if growth else "The peak is the same."
    else:
        side = "within" if growth <= allowed else "more than"
        limit = f", {side} the tolerance of {format_size(allowed)}" if allowed else ""
        said = f"The peak grew by {format_size(growth)}{limit}."
    return said + " That does not settle it: see the note." * (diff.within_tolerance is None)


def fit_text(diff: Diff) -> str:
    if (budget := diff.after.budget_bytes) is None or diff.after.fits is None:
        return ""
    no = "no longer fits" if diff.before.fits else "does not fit"
    return f"It {'fits' if diff.after.fits else no} in {format_size(budget)}."


def _alike(
    rows: Iterable[Row], key: Callable[[Row], tuple[object, ...]]
) -> list[tuple[str, Row, int]]:
    """Rows that differ only in a layer's number stand once: a name, the first, and how many."""
    groups: dict[object, list[Row]] = {}
    for row in rows:
        name, *figures = key(row)
        groups.setdefault((_starred(str(name)), *figures), []).append(row)
    names = (str(key(rows[0])[0]) for rows in groups.values())
    return [
        (_starred(name) if rows[1:] else name, rows[0], len(rows))
        for name, rows in zip(names, groups.values())
    ]


def _starred(name: str) -> str:
    return re.sub(r"(?<![^\W_])\d+(?![^\W_])", "*", name)


def module_groups(diff: Diff) -> list[tuple[str, ModuleChange, int]]:
    """The most growth first, or if the peak fell, the most saved."""
    groups = _alike(diff.modules, lambda r: (r.module, r.peak_bytes.growth, r.total_bytes.growth))
    sign = 1 if diff.peak_bytes.growth < 0 else -1
    return sorted(
        groups,
        key=lambda g: [sign * g[2] * size.growth for size in (g[1].peak_bytes, g[1].total_bytes)],
    )


def tensor_groups(diff: Diff) -> list[tuple[str, TensorChange, int]]:
    """Without views and results made in place, which take no memory of their own."""
    own = (r for r in diff.tensors if any(t and t.buffer == t.name for t in (r.before, r.after)))
    groups = _alike(own, lambda row: (_label(row), kind_text(row.before), kind_text(row.after)))
    sign = 1 if diff.peak_bytes.growth < 0 else -1
    return sorted(groups, key=lambda group: sign * group[2] * group[1].bytes.growth)


def _label(row: TensorChange) -> str:
    if row.name.startswith(row.module):
        return row.name
    return f"{row.module}: {row.name.rpartition('/')[2]}"


def counted(name: str, count: int, width: int) -> str:
    times = f" ×{count:,}" if count > 1 else ""
    return text.shortened(name or NO_MODULE, width - len(times)) + times


def kind_text(tensor: TensorPlan | None) -> str:
    return f"{tensor.dtype or '?'}{shape_text(tensor.shape)}" if tensor else "-"


def _modules(diff: Diff) -> list[str]:
    groups, width = module_groups(diff), text.page_width() - 32
    rows = [
        (
            signed(n * row.peak_bytes.growth),
            signed(n * row.total_bytes.growth),
            counted(name, n, width),
        )
        for name, row, n in groups[:_SHOWN]
    ]
    rest = sum(count for *_, count in groups[_SHOWN:])
    return _listed([("at the peak", "in all", "module"), *rows], ">><", rest)


def _tensors(diff: Diff) -> list[str]:
    groups, rows = tensor_groups(diff), []
    for name, row, count in groups[:_SHOWN]:
        rows.append(
            (signed(count * row.bytes.growth), text.shortened(_became(row), 56), name, count)
        )
    width = max(text.page_width() - 18 - max((len(row[1]) for row in rows), default=0), 24)
    cells = [(size, counted(name, count, width), change) for size, change, name, count in rows]
    rest = sum(count for *_, count in groups[_SHOWN:])
    return _listed([("change", "tensor", ""), *cells], "><<", rest)


def _became(row: TensorChange) -> str:
    """As in `float32[8, 64→128]`."""
    old, new = row.before, row.after
    if not (old and new):
        return f"{'new' if new else 'gone'}: {kind_text(new or old)}"
    if old.dtype != new.dtype or not (old.shape and new.shape) or len(old.shape) != len(new.shape):
        return f"{kind_text(old)} → {kind_text(new)}"
    sizes = (
        ["?" if size is None else str(size) for size in axis] for axis in zip(old.shape, new.shape)
    )
    return f"{new.dtype}[{', '.join('→'.join(dict.fromkeys(axis)) for axis in sizes)}]"


def _listed(rows: Sequence[Sequence[str]], align: str, rest: int) -> list[str]:
    more = [f"  And {rest:,} more, which --csv and --json have."] if rest else []
    return [*text.table(rows, align), *more] if rows[1:] else []


def diff_table(diff: Diff) -> Iterator[Sequence[object]]:
    """A line for each figure, for each module at the peak and in all, and for each tensor."""

    def line(kind: str, name: str, module: str, size: Change, *types: str) -> Sequence[object]:
        return kind, name, module, *size, size.growth, *(types or ("", ""))

    yield "kind", "name", "module", "before", "after", "growth", "type_before", "type_after"
    yield from (line("figure", key, "", change) for key, change in diff.figures.items())
    for module in diff.modules:
        yield line("module", "peak_bytes", module.module, module.peak_bytes)
        yield line("module", "total_bytes", module.module, module.total_bytes)
    for row in diff.tensors:
        types = (kind_text(tensor) if tensor else "" for tensor in (row.before, row.after))
        yield line("tensor", row.name, row.module, row.bytes, *types)


def saved_figures(plan: SavedPlan) -> dict[str, int]:
    return {key: size for key in FIGURES if (size := getattr(plan, key)) is not None}


def saved_text(plan: SavedPlan) -> str:
    rows = [(LABELS[key], format_size(size)) for key, size in saved_figures(plan).items()]
    bound = "" if plan.accuracy == "exact" else f" ({plan.accuracy.replace('_', ' ')})"
    return text.sections(
        text.paragraph(f"{plan.name}, {_described(plan)}{bound}"),
        text.table(rows, "<>"),
        text.warning_lines(map(str, plan.warnings)),
    )
