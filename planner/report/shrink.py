"""The report of `shrink`: the memory before and after, and what was done."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, fields
from functools import partial
from itertools import groupby

from liverange.report.document import (
    Answer,
    Block,
    Bytes,
    Cell,
    Code,
    Document,
    Figure,
    Lines,
    Section,
    Table,
    View,
    change,
)
from liverange.report.own_account import declaration_section
from liverange.report.plan import at_sizes, facts
from liverange.report.text import column_highs
from liverange.report.verdict import qualified, where_text, worded
from liverange.report.words import plural, sentences
from liverange.results.shrink import Rewrite, Shrunk

_FIGURES = {"peak_bytes": "Peak", "touched_bytes": "Touched"}
_MOST_ROWS = 12
_CHART_COLUMNS = 240


def shrink_report(result: Shrunk) -> Document:
    before, after = result.before, result.after
    bars = [
        Figure(f"required_{when}", f"Required {when}", qualified(plan, plan.required_bytes))
        for when, plan in result.plans.items()
    ]
    answer = Answer(
        Figure("required_bytes", "Required", bars[1].value, "by the rewritten model"),
        [worded(after.verdict, where_text(after))] if after.budget else [],
        _summary(result),
        bars=bars,
        budget=after.budget,
        text=[_figures(result)],
    )
    chart = View("timelines.html", content=partial(_timelines, result))
    sections = [
        Section("What keeps it from being less", result.obstacles),
        Section("Activations over one run", [chart] if result.rewrites else []),
        Section("What was done", _rewrites(result.rewrites)),
        Section("The saved model", _saved(result)),
        declaration_section(after),
    ]
    subtitle = plural(len(result.rewrites), "rewrite") + at_sizes(before)
    heading = f"Shrinking {before.name}{at_sizes(before)}"
    given = facts(before, with_order=False)
    return Document(
        "shrink", before.name, subtitle, heading, answer, given, sections, result.warnings
    )


def _figures(result: Shrunk) -> Table:
    rows: list[Sequence[Cell]] = []
    for key, label in _FIGURES.items():
        old, new = (getattr(plan, key) for plan in result.plans.values())
        if old is not None and new is not None:
            rows.append((label, Bytes(old), Bytes(new), change(new - old)))
    return Table(("", "before", "after", "change"), "<>>>", rows)


def _timelines(result: Shrunk) -> list[tuple[str, Bytes, list[float]]]:
    """Before and after: the most live activations, and the chart's columns in percent of both."""
    timelines = {when: plan.usage.activation_timeline or [0] for when, plan in result.plans.items()}
    top = max(1, *map(max, timelines.values()))
    return [
        (
            when,
            qualified(result.plans[when], max(timeline)),
            [100 * high / top for high in column_highs(timeline, _CHART_COLUMNS)],
        )
        for when, timeline in timelines.items()
    ]


def _summary(result: Shrunk) -> str:
    if not result.rewrites and result.fits:
        return "The model fits as it is, so it is unchanged."
    if not result.rewrites:
        return "No rewrite was found that lowers its memory, so the model is unchanged."
    share = result.required_bytes.after / max(result.required_bytes.before, 1)
    work = f"{result.extra_work:.1%} more" if result.extra_work else "no more"
    return f"It requires {share:.0%} of the memory, and does {work} arithmetic."


def _rewrites(rewrites: Sequence[Rewrite]) -> list[Block]:
    """Equal layers share a row."""
    rows: list[Sequence[Cell]] = []
    for (depth, nodes, what), alike in groupby(rewrites, lambda r: (r.depth, r.nodes, _what(r))):
        first, *others = alike
        where = first.module or (first.nodes and f"{first.first_node} to {first.last_node}") or ""
        more = f", and {len(others):,} more like it" if others else ""
        count = f"{nodes:,}" if nodes else ""
        rows.append((Code(where or "the whole model"), count, f"{'within: ' * depth}{what}{more}"))
    return [Table(("where", "nodes", "rewrite"), "<><", rows, _MOST_ROWS)]


def _what(rewrite: Rewrite) -> str:
    if rewrite.kind == "order":
        return "another order of its nodes"
    if rewrite.kind == "offsets":
        return "an offline plan of the arena"
    if rewrite.kind == "recompute":
        return "run again, so that the result need not be kept"
    axis = rewrite.dimension or f"axis {rewrite.axis}"
    halo = f", halo {rewrite.halo:,}" if rewrite.halo else ""
    return f"{rewrite.pieces:,} {rewrite.kind} of {rewrite.chunk:,} along {axis}{halo}"


def _saved(result: Shrunk) -> list[Block]:
    if result.path is None:
        return ["Nothing was written. Add --save FILE for that."]
    compared = ""
    if proof := result.proof:
        at = f"On random inputs of {plural(len(proof.shapes), 'size')}"
        compared = f"{at} its outputs equal the original's."
        if proof.difference:
            compared = f"{at} its outputs differ by at most {proof.difference:.0e} of their scale."
    planned = "The figures are those of that file."
    return [Lines([f"Saved to {result.path}."]), sentences(planned, compared)]


def rewrite_table(result: Shrunk) -> Iterator[Sequence[object]]:
    yield [field.name for field in fields(Rewrite)]
    yield from map(astuple, result.rewrites)
