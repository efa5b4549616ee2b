"""A cross-check on the terminal: each row as a sum from the formula to the graph."""

import textwrap

from liverange.report import serving, text, training
from liverange.scenarios.check_result import CheckRow, CrossCheck
from liverange.scenarios.training_plan import TrainingPlan
from liverange.units import format_size


def check_text(result: CrossCheck) -> str:
    plan = result.plan
    if isinstance(plan, TrainingPlan):
        subject, settings = "training", training.settings_text(plan)
    else:
        subject, settings = "serving", serving.settings_text(plan)
    dims = text.dims_text({name: plan.dims[name] for name in ("batch", "seq")})
    title = f"Cross-check of {subject} {plan.graph.name}, at {dims}"
    stages = plan.settings["pp"]
    cells = [line for row in result.rows for line in _cells(row, stages > 1)]
    return text.sections(
        [*text.paragraph(title), *text.paragraph(settings)],
        text.table([("", "graph", "formula", "difference"), *cells], "<>>>"),
        text.paragraph(verdict_text(result, stages)),
        text.warning_lines(plan.warnings),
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
    if result.agrees:
        where = ", on every stage" if stages > 1 else ""
        return f"The graph and the closed forms agree to the byte{where}."
    failed = ", ".join(row.name for row in result.rows if row.unexplained_bytes)
    return (
        f"The graph and the closed forms disagree in {failed}. One of the two is wrong, "
        "so this plan may be off by the unexplained bytes."
    )
