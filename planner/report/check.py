"""The report of `check`: each row as a sum from the formula to the graph."""

from collections.abc import Iterator, Sequence

from liverange.report.document import (
    Answer,
    Bytes,
    Cell,
    Document,
    Fact,
    Figure,
    Mark,
    Section,
    Table,
    change,
)
from liverange.report.words import dims_text
from liverange.results.check import CheckRow, CrossCheck
from liverange.results.training import TrainingPlan


def check_report(result: CrossCheck) -> Document:
    plan, has_stages = result.plan, result.plan.settings["pp"] > 1
    subject = "training" if isinstance(plan, TrainingPlan) else "serving"
    at = f"at {dims_text({name: plan.dims[name] for name in ('batch', 'seq')})}"
    unexplained = sum(abs(row.unexplained_bytes) for row in result.rows)
    answer = Answer(
        Figure("unexplained_bytes", "Unexplained", Bytes(unexplained)),
        [Mark(result.agrees, _verdict_text(result, has_stages))],
        figures=[Figure("peak_bytes", "Peak", Bytes(plan.peak_bytes), "of the checked plan")],
        text=(),
    )
    rows = [line for row in result.rows for line in _lines(row, has_stages)]
    table = Table(("", "graph", result.peer, "difference"), "<>>>", rows)
    sections = [Section(f"The graph beside {_peer_text(result)}", [table], place="opening")]
    heading, facts = (
        f"Cross-check of {subject} {plan.name}, {at}",
        [Fact("Settings", plan.described)],
    )
    return Document(
        "check", plan.name, f"{subject}, {at}", heading, answer, facts, sections, result.warnings
    )


def _lines(row: CheckRow, has_stages: bool) -> Iterator[Sequence[Cell]]:
    """The row, and under it the named terms by which the graph differs."""
    name = row.name.rpartition(".")[2].replace("_", " ").replace("kv", "KV")
    label = f"stage {row.stage}: {name}" if has_stages else name
    graph, formula = row.graph_bytes, row.formula_bytes
    yield label, Bytes(graph), Bytes(formula), change(graph - formula)
    for term in row.differences:
        yield f"  {term.what}", "", "", change(term.bytes)
    if row.unexplained_bytes:
        yield "  UNEXPLAINED", "", "", Mark(False, f"{row.unexplained_bytes:+,} B")


def _verdict_text(result: CrossCheck, has_stages: bool) -> str:
    if result.agrees and result.peer == "trace":
        return "The graph agrees with a trace of transformers' own code."
    if result.agrees:
        where = ", on every stage" if has_stages else ""
        return f"The graph and the closed forms agree to the byte{where}."
    failed = ", ".join(row.name for row in result.rows if row.unexplained_bytes)
    return (
        f"The graph and {_peer_text(result)} disagree in {failed}. One of the two is wrong, "
        "so this plan may be off by the unexplained bytes."
    )


def _peer_text(result: CrossCheck) -> str:
    return "the trace" if result.peer == "trace" else "the closed forms"


def check_table(result: CrossCheck) -> Iterator[Sequence[object]]:
    """A line for each row's formula, differences, unexplained bytes and graph."""
    yield "row", "stage", "kind", "what", "bytes"
    for row in result.rows:
        yield row.name, row.stage, "formula", "", row.formula_bytes
        yield from ((row.name, row.stage, "difference", d.what, d.bytes) for d in row.differences)
        yield row.name, row.stage, "unexplained", "", row.unexplained_bytes
        yield row.name, row.stage, "graph", "", row.graph_bytes
