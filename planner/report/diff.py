"""The reports of `diff` and of a saved plan."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from liverange.ir.tensors import shape_text
from liverange.report.document import (
    Answer,
    Bytes,
    Code,
    Document,
    Fact,
    Figure,
    Mark,
    Section,
    Table,
    change,
)
from liverange.report.plan import label_of
from liverange.report.words import QUALIFIERS, dims_text, sentences, shortened
from liverange.results.diff import FIGURES, Change, Diff, Side, TensorChange
from liverange.results.saved import SavedPlan
from liverange.results.tensor_table import TensorPlan
from liverange.support.units import format_size

Row = TypeVar("Row")

_LABELS = {
    **{"peak_bytes": "Peak", "weight_bytes": "  weights", "gradient_bytes": "  gradients"},
    **{"optimizer_bytes": "  optimizer", "kv_cache_bytes": "  KV cache"},
    **{"activation_peak_bytes": "  activations", "saved_bytes": "  saved for backward"},
    **{"reserved_bytes": "Reserved", "touched_bytes": "Touched", "required_bytes": "Required"},
    "host_bytes": "Host",
}
_SHOWN = 8


def diff_report(diff: Diff) -> Document:
    before, after = diff.names
    rows = [
        (
            _LABELS[key],
            *(_size(side, key) for side in (diff.before, diff.after)),
            change(sizes.growth),
            _percent(sizes),
        )
        for key, sizes in diff.figures.items()
        if key == "peak_bytes" or _says_more(key, sizes, diff.peak_bytes)
    ]
    figures = Table(("", "before", "after", "change", ""), "<>>>>", rows)
    sections = [
        Section("Figures", [figures], place="opening"),
        Section("Modules that changed", [_modules(diff)]),
        Section("Tensors that changed", [_tensors(diff)]),
    ]
    holds = False if diff.after.fits is False else diff.within_tolerance
    answer = Answer(
        Figure("growth", "Change of the peak", Bytes(diff.peak_bytes.growth, signed=True)),
        [Mark(holds, sentences(_verdict_text(diff), _fit_text(diff)))],
        text=(),
    )
    facts = [
        Fact("Before", f"{before}, {_described(diff.before)}"),
        Fact("After", f"{after}, {_described(diff.after)}"),
    ]
    return Document("diff", after, f"against {before}", "", answer, facts, sections, diff.warnings)


def _says_more(key: str, sizes: Change, peak: Change) -> bool:
    """Zeros say nothing, and nor does a process that adds nothing to the peak."""
    return any(sizes) and (_LABELS[key].startswith(" ") or sizes != peak)


def _size(plan: Side, key: str) -> Bytes:
    return Bytes(getattr(plan, key), "" if key == "weight_bytes" else QUALIFIERS[plan.accuracy])


def _described(plan: Side) -> str:
    saved = "a saved plan, " if isinstance(plan, SavedPlan) else ""
    return f"{saved}for {plan.target}" + (f" at {dims_text(plan.dims)}" if plan.dims else "")


def _percent(sizes: Change) -> str:
    if not (sizes.before and sizes.growth):
        return ""
    tenths = (2000 * abs(sizes.growth) // sizes.before + 1) // 2
    return f"{'-' if sizes.growth < 0 else '+'}{tenths // 10:,}.{tenths % 10}%"


def _verdict_text(diff: Diff) -> str:
    growth, allowed = diff.peak_bytes.growth, diff.tolerance_bytes
    if growth <= 0:
        said = f"The peak fell by {format_size(-growth)}." if growth else "The peak is the same."
    else:
        side = "within" if growth <= allowed else "more than"
        limit = f", {side} the tolerance of {format_size(allowed)}" if allowed else ""
        said = f"The peak grew by {format_size(growth)}{limit}."
    if diff.failures[:1] == ["required_bytes"]:
        growth = diff.figures["required_bytes"].growth
        said += f" The required memory grew by {format_size(growth)}, more than the tolerance."
    if diff.within_tolerance is None:
        return f"{said} That does not settle it: see the note."
    return said


def _fit_text(diff: Diff) -> str:
    if (budget := diff.after.budget_bytes) is None or diff.after.fits is None:
        return ""
    no = "no longer fits" if diff.before.fits else "does not fit"
    return f"It {'fits' if diff.after.fits else no} in {format_size(budget)}."


def _grouped(
    rows: Iterable[Row], key: Callable[[Row], tuple[object, ...]]
) -> Iterator[tuple[Code, Row, int]]:
    """Rows that differ only in a layer's number stand once: a name, the first, and how many."""
    groups: dict[tuple[object, ...], list[Row]] = {}
    for row in rows:
        name, *figures = key(row)
        starred = re.sub(r"(?<![^\W_])\d+(?![^\W_])", "*", str(name))
        groups.setdefault((starred, *figures), []).append(row)
    for (pattern, *_), (first, *others) in groups.items():
        name = f"{pattern} ×{1 + len(others):,}" if others else key(first)[0]
        yield Code(str(name) or "(no module)"), first, 1 + len(others)


def _modules(diff: Diff) -> Table:
    """The most growth first, or if the peak fell, the most saved."""
    groups = _grouped(diff.modules, lambda r: (r.module, r.peak_bytes.growth, r.total_bytes.growth))
    sums = [(n * r.peak_bytes.growth, n * r.total_bytes.growth, name) for name, r, n in groups]
    sums.sort(key=lambda row: row[:2], reverse=diff.peak_bytes.growth >= 0)
    rows = [(change(at_peak), change(in_all), name) for at_peak, in_all, name in sums]
    return Table(("at the peak", "in all", "module"), ">><", rows, _SHOWN)


def _tensors(diff: Diff) -> Table:
    """Without views and results made in place, which take no memory of their own."""
    own = (r for r in diff.tensors if any(t and t.buffer == t.name for t in (r.before, r.after)))
    groups = _grouped(own, lambda row: (label_of(row.name, row.module), _became(row)))
    sums = [(count * row.bytes.growth, name, row) for name, row, count in groups]
    sums.sort(key=lambda row: row[0], reverse=diff.peak_bytes.growth >= 0)
    rows = [(change(size), name, shortened(_became(row), 56)) for size, name, row in sums]
    return Table(("change", "tensor", ""), "><<", rows, _SHOWN)


def _type_text(tensor: TensorPlan | None) -> str:
    return f"{tensor.dtype or '?'}{shape_text(tensor.shape)}" if tensor else ""


def _became(row: TensorChange) -> str:
    """As in `float32[8, 64→128]`."""
    old, new = row.before, row.after
    if not (old and new):
        return f"{'new' if new else 'gone'}: {_type_text(new or old)}"
    if old.dtype != new.dtype or not (old.shape and new.shape) or len(old.shape) != len(new.shape):
        return f"{_type_text(old)} → {_type_text(new)}"
    sizes = (
        ["?" if size is None else str(size) for size in axis] for axis in zip(old.shape, new.shape)
    )
    return f"{new.dtype}[{', '.join('→'.join(dict.fromkeys(axis)) for axis in sizes)}]"


def diff_table(diff: Diff) -> Iterator[Sequence[object]]:
    """A line for each figure, for each module at the peak and in all, and for each tensor."""

    def line(kind: str, name: str, module: str, size: Change, *types: str) -> Sequence[object]:
        return kind, name, module, *size, size.growth, *(types or ("", ""))

    yield "kind", "name", "module", "before", "after", "growth", "type_before", "type_after"
    yield from (line("figure", key, "", sizes) for key, sizes in diff.figures.items())
    for module in diff.modules:
        yield line("module", "peak_bytes", module.module, module.peak_bytes)
        yield line("module", "total_bytes", module.module, module.total_bytes)
    for row in diff.tensors:
        types = map(_type_text, (row.before, row.after))
        yield line("tensor", row.name, row.module, row.bytes, *types)


def saved_report(plan: SavedPlan) -> Document:
    keys = (key for key in FIGURES if getattr(plan, key) is not None)
    figures = Table([], "<>", [(_LABELS[key], _size(plan, key)) for key in keys])
    largest = sorted(plan.tensors, key=lambda tensor: -(tensor.bytes or 0))
    rows = [(Code(tensor.name), _type_text(tensor), Bytes(tensor.bytes)) for tensor in largest]
    tensors = Table(("tensor", "type", "size"), "<<>", rows, most_rows=0)
    sections = [Section("Figures", [figures]), Section("Tensors", [tensors])]
    answer = Answer(Figure("peak_bytes", "Peak", _size(plan, "peak_bytes")), text=())
    about, notes = _described(plan), list(map(str, plan.warnings))
    if plan.accuracy != "exact":
        about += f" ({plan.accuracy.replace('_', ' ')})"
    heading = f"{plan.name}, {about}"
    return Document("saved plan", plan.name, about, heading, answer, (), sections, notes)
