"""The pages of `diff` and of a saved plan. They have no graph, and so no sliders."""

from liverange.report import diff as words
from liverange.report import text
from liverange.report.html.page import Answer, Bytes, Cell, Code, Figure, Mark, Page, Section, Table
from liverange.report.verdict import QUALIFIERS
from liverange.results.diff import Diff
from liverange.results.saved import SavedPlan

_SHOWN = 200
_WIDTH = 120


def diff_page(diff: Diff) -> Page:
    peak = diff.peak_bytes
    answer = Answer(
        Figure("growth", "Change of the peak", Bytes(peak.growth, signed=True)),
        [Mark(diff.within_tolerance, words.verdict_text(diff))],
        words.fit_text(diff),
        [
            Figure("before", "Before", Bytes(peak.before)),
            Figure("after", "After", Bytes(peak.after)),
        ],
    )
    figures = [
        (_label(key), *map(Bytes, size), _growth(size.growth))
        for key, size in words.shown_figures(diff).items()
    ]
    modules = [
        (_name(name, n), _growth(n * row.peak_bytes.growth), _growth(n * row.total_bytes.growth))
        for name, row, n in words.module_groups(diff)
    ]
    tensors = [
        (
            _name(name, n),
            *map(words.kind_text, (row.before, row.after)),
            _growth(n * row.bytes.growth),
        )
        for name, row, n in words.tensor_groups(diff)
    ]
    tables = {
        "Figures": Table(("", "Before", "After", "Change"), "<>>>", figures),
        "Modules that changed": Table(("Module", "At the peak", "In all"), "<>>", modules),
        "Tensors that changed": Table(("Tensor", "Before", "After", "Change"), "<<<>", tensors),
    }
    sections = [_section(title, table) for title, table in tables.items() if table.rows]
    before, after = diff.basis.names
    return Page(
        "diff", after, f"against {before}", answer, words.sides(diff), diff.warnings, sections
    )


def saved_page(plan: SavedPlan) -> Page:
    peak = Figure("peak_bytes", "Peak", Bytes(plan.peak_bytes, QUALIFIERS[plan.accuracy]))
    figures = [(_label(k), Bytes(n)) for k, n in words.saved_figures(plan).items()]
    largest = sorted(plan.tensors, key=lambda tensor: -(tensor.bytes or 0))
    tensors = [(_name(t.name, 1), words.kind_text(t), Bytes(t.bytes)) for t in largest]
    sections = [
        _section("Figures", Table(("", "Size"), "<>", figures)),
        _section("Tensors", Table(("Tensor", "Type", "Size"), "<<>", tensors)),
    ]
    assumed = [("Target", plan.target), ("Dimensions", text.dims_text(plan.dims) or "None")]
    return Page("saved plan", plan.name, "", Answer(peak, []), assumed, plan.warnings, sections)


def _section(title: str, table: Table) -> Section:
    lead = f"The first {_SHOWN} of {len(table.rows):,} rows." * (len(table.rows) > _SHOWN)
    return Section(title, lead, table=Table(table.head, table.align, table.rows[:_SHOWN]))


def _label(key: str) -> str:
    label = words.LABELS[key].strip()
    return label[0].upper() + label[1:]


def _name(name: str, count: int) -> Cell:
    return Code(words.counted(name, count, _WIDTH))


def _growth(size: int) -> Cell:
    return Bytes(size, signed=True) if size else "none"
