"""The report of `dry-run`."""

import shlex
from functools import partial

from liverange.report.document import (
    Answer,
    Block,
    Bytes,
    Cell,
    Code,
    Document,
    Fact,
    Figure,
    Section,
    Table,
)
from liverange.report.plan import answer_of, tensors_section, timeline_section
from liverange.report.text import chart
from liverange.report.verdict import qualified
from liverange.report.words import plural, shortened
from liverange.results.dry_run import DryRunPlan
from liverange.support.units import format_size

_LINES_SHOWN = 10
_ENDINGS = {
    "finished": "to its end",
    "steps": "until it was stopped",
    "time limit": "until the time limit",
}
_PHASES = {
    "loading": "while the model is loaded",
    "forward": "in a forward pass",
    "backward": "in a backward pass",
    "optimizer": "in the optimizer",
    "evaluation": "in evaluation",
    "generation": "in generation",
    "other": "outside the model",
}
_KINDS = {
    "optimizer": "its state, and master weights",
    "activations": "made in a forward pass",
    "temporaries": "made in the backward pass or the optimizer",
    "other": "batches, buffers and all else",
}


def dry_run_report(plan: DryRunPlan) -> Document:
    subtitle = f"run {_ENDINGS[plan.ended_by]}, {plural(plan.optimizer_steps, 'optimizer step')}"
    sections = [
        Section("Alive at the peak", partial(_lines, plan), has_text_title=True),
        timeline_section(partial(chart, plan.usage.resident_timeline), "Memory over the run"),
        tensors_section(),
    ]
    facts = [Fact("Command", shortened(shlex.join(plan.script), 400))] if plan.script[1:] else []
    heading = f"{plan.name}, {subtitle}"
    answer = dry_run_answer(plan)
    return Document("dry-run", plan.name, subtitle, heading, answer, facts, sections, plan.warnings)


def dry_run_answer(plan: DryRunPlan) -> Answer:
    when = _PHASES[plan.peak_phase]
    if plan.optimizer_steps and plan.peak_phase != "loading":
        is_after = plan.peak_optimizer_step > plan.optimizer_steps
        when += ", after the last step" if is_after else f", in step {plan.peak_optimizer_step:,}"
    peak = Figure("peak_bytes", "Peak", qualified(plan, plan.peak_bytes), when)
    parts = [
        Figure(f"peak_by_kind.{kind}", kind, Bytes(size), _KINDS.get(kind, ""))
        for kind, size in plan.peak_by_kind.items()
    ]
    return answer_of(plan, peak, parts, remark=_expandable(plan))


def _expandable(plan: DryRunPlan) -> str:
    """Where they make it fit, the verdict says so itself."""
    required, other = plan.required_bytes or 0, plan.expandable_required_bytes or 0
    if plan.allocator != "caching" or (plan.fits is False and plan.footprint.cure):
        return ""
    if other > 0.99 * required:
        return "Expandable segments would not help."
    setting = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
    return f"With {setting} it requires {format_size(other)}."


def _lines(plan: DryRunPlan) -> list[Block]:
    rows: list[list[Cell]] = [
        [Bytes(row.bytes), row.kind, Code(row.line), Code(row.within or shortened(row.source, 60))]
        for row in plan.peak_by_line
    ]
    table = Table(["size", "kind", "line", "allocated in"], "><<<", rows, _LINES_SHOWN)
    return [table, f"The allocation that reaches the peak is at {plan.peak_line}."]
