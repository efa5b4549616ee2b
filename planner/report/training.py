"""A training step on one screen."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from liverange.report import summary, text
from liverange.report.layouts import remedy_text
from liverange.report.verdict import ladder_rows, verdict_text
from liverange.results.training import Alternative, TrainingPlan
from liverange.support.units import format_size

PHASES = {
    "forward": "the forward pass",
    "recompute": "a recomputation",
    "backward": "the backward pass",
    "optimizer": "the optimizer's step",
}
SWEPT = {"activations": "saved_bytes"}
WIDENED = "The optimizer takes the gradients as fp32 copies."
_MOST_STAGES = 8


def training_text(plan: TrainingPlan) -> str:
    timeline = plan.basis.usage.resident_timeline
    trained = (
        f", {plan.trained_parameters:,} trained"
        if plan.trained_parameters != plan.parameters
        else ""
    )
    subject = f"Training {plan.basis.name}, {plan.parameters:,} parameters{trained}"
    return text.sections(
        [*summary.heading(plan, subject), *text.paragraph(f"Settings: {plan.basis.described}")],
        _figures(plan),
        text.table(ladder_rows(plan), "<><"),
        _verdict(plan),
        _alternatives("With one change:", plan.suggestions),
        summary.sweep_table(plan, SWEPT),
        _saved(plan),
        _recomputation(plan),
        _stages(plan),
        _alternatives("By schedule:", plan.schedules),
        text.chart(timeline) if timeline else [],
        summary.growth(plan, activations_only=False),
        text.warning_lines(plan.warnings),
        text.paragraph(remedy_text(plan.best_fit)),
    )


def _figures(plan: TrainingPlan) -> list[str]:
    whole = {
        "parameters": plan.parameter_bytes,
        "gradients": plan.gradient_bytes,
        "optimizer": plan.optimizer_bytes,
        "activations": plan.saved_bytes,
    }
    step, at_peak = plan.peak_step, plan.at_peak
    if step is None or at_peak is None:
        return text.table([(k, format_size(v)) for k, v in whole.items() if v is not None], "<>")
    rows = [("", "at the peak", "", "in all")]
    for name, size in at_peak.items():
        in_all = format_size(whole[name]) if name in whole else ""
        rows.append((name, format_size(size), text.bar(size, plan.peak_bytes or 0), in_all))
    stage = f" on stage {plan.stage}" if len(plan.stages) > 1 else ""
    where = f"{PHASES.get(plan.peak_phase or '', 'the pipeline')}, at {step.node}"
    title = f"Peak {format_size(plan.peak_bytes)}{stage}, in {where}:"
    lines = [*text.paragraph(title), *text.table(rows, "<><>")]
    if plan.host_bytes:
        lines.append(f"  The host holds up to {format_size(plan.host_bytes)} for each device.")
    if plan.peak_phase == "optimizer" and at_peak["gradients"] > (plan.gradient_bytes or 0):
        lines.append(f"  {WIDENED}")
    return lines


def _verdict(plan: TrainingPlan) -> list[str]:
    is_hopeless = plan.peak_bytes is None and plan.fits is False  # Then a sweep has it too.
    return text.paragraph(verdict_text(plan)) if is_hopeless else summary.verdict(plan)


def _saved(plan: TrainingPlan) -> list[str]:
    layers = dict(plan.saved_by_layer or {})
    other = layers.pop("other", {})
    if not layers:
        return []
    parts: Counter[str] = Counter()
    for layer in layers.values():
        parts.update(layer)
    rows = [(part.replace("_", "-"), size) for part, size in parts.most_common()]
    sizes = sorted(sum(layer.values()) for layer in layers.values())
    spread = format_size(sizes[-1])
    if format_size(sizes[0]) != spread:
        spread = f"{format_size(sizes[0])} to {spread}"
    cells = [
        (name, format_size(size))
        for name, size in [*rows, ("outside the layers", sum(other.values()))]
    ]
    return [
        f"Saved for the backward pass, {spread} in each of {len(layers)} layers:",
        *text.table(cells, "<>"),
    ]


def recomputation_text(plan: TrainingPlan) -> str:
    """What it costs, or why `auto` chose none. It leads into the list of what `auto` chose."""
    fraction = plan.recompute_flops_fraction
    if plan.recomputed is None:
        return f"Recomputation adds {fraction:.1%} to the FLOPs." if fraction else ""
    if not plan.recomputed and plan.fits:
        return "It fits with nothing recomputed."
    if not plan.recomputed:
        return "Recomputation cannot lower this peak."
    verdict = "To fit" if plan.fits else "Recomputation is not enough. For the lowest peak"
    return f"{verdict}, recompute these, for {fraction:.3%} more FLOPs:"


def _recomputation(plan: TrainingPlan) -> list[str]:
    lines = text.paragraph(recomputation_text(plan))
    if not plan.recomputed:
        return lines
    for group in plan.recomputed:
        lines += text.paragraph(
            f"layers {ranges_text(group.layers)}: {', '.join(group.modules)}", "  "
        )
    curve = plan.recompute_curve or []
    rows = [
        (
            f"+{p.recompute_flops_fraction:.3%}",
            format_size(p.peak_bytes),
            text.bar(p.peak_bytes, curve[0].peak_bytes, 40),
        )
        for p in curve
    ]
    return [*lines, "", *text.table([("FLOPs", "peak", ""), *rows], ">><")]


def ranges_text(numbers: Sequence[int]) -> str:
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _stages(plan: TrainingPlan) -> list[str]:
    stages = plan.stages
    if len(stages) == 1:
        return []
    shown = {0, 1, 2, plan.stage, len(stages) - 2, len(stages) - 1}
    rows: list[Sequence[object]] = [
        ("stage", "layers", "in flight", "parameters", "optimizer", "saved", "peak")
    ]
    for s in stages:
        if len(stages) <= _MOST_STAGES or s.stage in shown:
            sizes = (s.parameter_bytes, s.optimizer_bytes, s.saved_bytes, s.peak_bytes)
            rows.append(
                (
                    s.stage,
                    text.shortened(ranges_text(s.layers), 24),
                    s.in_flight,
                    *map(format_size, sizes),
                )
            )
        elif rows[-1][0] != "…":
            rows.append(("…", *[""] * 6))
    return text.table(rows, "><>>>>>")


def _alternatives(title: str, alternatives: Sequence[Alternative]) -> list[str]:
    verdicts = {True: "fits", False: "", None: ""}
    rows = [(a.options, format_size(a.peak_bytes), verdicts[a.fits]) for a in alternatives]
    return [title, *text.table(rows, "<><")] if rows else []
