"""A cross-check on the terminal: each row as a sum from the formula to the graph."""

import textwrap
from collections.abc import Iterator, Sequence

from liverange.report import text
from liverange.results.check import CheckRow, CrossCheck
from liverange.results.training import TrainingPlan
from liverange.support.units import format_size


def check_text(result: CrossCheck) -> str:
    plan = result.plan
    subject = "training" if isinstance(plan, TrainingPlan) else "serving"
    settings = plan.basis.described
    dims = text.dims_text({name: plan.dims[name] for name in ("batch", "seq")})
    title = f"Cross-check of {subject} {plan.basis.name}, at {dims}"
    stages = plan.settings["pp"]
    cells = [line for row in result.rows for line in _cells(row, stages > 1)]
    return text.sections(
        [*text.paragraph(title), *text.paragraph(f"Settings: {settings}")],
        text.table([("", "graph", result.peer, "difference"), *cells], "<>>>"),
        text.paragraph(verdict_text(result, stages)),
        text.warning_lines(result.warnings),
    )


def row_label(row: CheckRow, has_stages: bool) -> str:
    name = row.name.rpartition(".")[2].replace("_", " ").replace("kv", "KV")
    return f"stage {row.stage}: {name}" if has_stages else name


def _cells(row: CheckRow, has_stages: bool) -> list[tuple[str, ...]]:
    label = row_label(row, has_stages)
    sizes = format_size(row.graph_bytes), format_size(row.formula_bytes)
    lines: list[tuple[str, ...]] = [(label, *sizes, _signed(row.graph_bytes - row.formula_bytes))]
    terms = [(difference.what, _signed(difference.bytes)) for difference in row.differences]
    terms += [("UNEXPLAINED", f"{row.unexplained_bytes:+,} B")] if row.unexplained_bytes else []
    for what, size in terms:
        *leading, last = textwrap.wrap(what, text.page_width() - 46, subsequent_indent="  ")
        lines += [(f"  {line}", "", "", "") for line in leading] + [(f"  {last}", "", "", size)]
    return lines


def _signed(size: int) -> str:
    return f"{'+' * (size > 0)}{format_size(size)}" if size else "none"


def verdict_text(result: CrossCheck, stages: int) -> str:
    if result.agrees and result.peer == "trace":
        return "The graph agrees with a trace of transformers' own code."
    if result.agrees:
        where = ", on every stage" if stages > 1 else ""
        return f"The graph and the closed forms agree to the byte{where}."
    failed = ", ".join(row.name for row in result.rows if row.unexplained_bytes)
    return (
        f"The graph and {peer_text(result)} disagree in {failed}. One of the two is wrong, "
        "so this plan may be off by the unexplained bytes."
    )


def peer_text(result: CrossCheck) -> str:
    return "the trace" if result.peer == "trace" else "the closed forms"


def check_table(result: CrossCheck) -> Iterator[Sequence[object]]:
    """A line for each row's formula, differences, unexplained bytes and graph."""
    yield "row", "stage", "kind", "what", "bytes"
    for row in result.rows:
        yield row.name, row.stage, "formula", "", row.formula_bytes
        yield from ((row.name, row.stage, "difference", d.what, d.bytes) for d in row.differences)
        yield row.name, row.stage, "unexplained", "", row.unexplained_bytes
        yield row.name, row.stage, "graph", "", row.graph_bytes
