"""The page of `train`. It holds every stage, so it knows which is fullest at any values."""

from collections.abc import Collection, Sequence
from functools import partial

from liverange.analysis.saved import Saved, category, module_of
from liverange.analysis.trace import Buffer, Trace
from liverange.report import text
from liverange.report.html import plan as common
from liverange.report.html.page import Bytes, Code, Json, Page, Section, Table, fit_mark
from liverange.report.html.runs import run_json
from liverange.report.html.sizes import Sizes
from liverange.report.html.transformer import lasting_notes, limit_context
from liverange.report.training import ranges_text
from liverange.results.plan import with_numbers
from liverange.results.training import Alternative, StagePlan, StageUsage, TrainingPlan


def training_page(asked: TrainingPlan) -> Page:
    plan, start = with_numbers(asked)
    sizes = Sizes([stage.usage.binding for stage in plan.basis.stages], start)
    limit_context(sizes, plan)
    stages = [_stage_json(*pair, sizes) for pair in zip(plan.basis.stages, plan.stages)]
    trained = (
        f", {plan.trained_parameters:,} trained"
        if plan.trained_parameters != plan.parameters
        else ""
    )
    choice = (
        f"What to recompute was chosen at {text.dims_text(sizes.free)}, and is kept here. "
        "--recompute auto would choose again at these values."
    )
    kept = [choice] if plan.settings["recompute"] == "auto" else []
    return Page(
        "train",
        plan.basis.name,
        f"{plan.parameters:,} parameters{trained}",
        assumptions=common.assumptions(plan, plan.basis.described),
        notes=lasting_notes(plan, sizes),
        sections=[
            *_alternatives("With one change", plan.suggestions, sizes),
            *([Section("Pipeline stages", view="stages")] if len(stages) > 1 else []),
            common.TIMELINE,
            common.TREEMAP,
            *_recomputation(plan, sizes),
            *_alternatives("By pipeline schedule", plan.schedules, sizes),
            *common.sweep_section(asked, sizes),
            common.TENSORS,
        ],
        data=common.plan_json(plan, sizes, stages, common.largest_remark(asked), kept),
    )


def _describe(shared: Collection[str], trace: Trace, buffer: Buffer) -> tuple[str, str]:
    kind = category(trace, buffer)
    return kind, module_of(trace, buffer, shared) if kind == "activations" else ""


def _stage_json(stage: StageUsage, facts: StagePlan, sizes: Sizes) -> Json:
    lifetimes = stage.usage.lifetimes
    gradients = sizes.total(stage.gradient_sizes)
    later = "at the peak, some may not exist yet"
    saved = "activations alive when the forward pass ends"
    layers = f"layer{'s' * (len(facts.layers) > 1)} {ranges_text(facts.layers)}"
    return run_json(lifetimes, sizes, partial(_describe, stage.step.shared)) | {
        "about": f"{layers}, {facts.in_flight:,} in flight",
        "saved": [_saved_json(moment, sizes) for moment in stage.saved_moments],
        "figures": [
            {"key": "saved_bytes", "label": "Saved", "note": saved, "saved": True},
            common.figure("gradient_bytes", "Gradients in all", gradients, later),
        ],
    }


def _saved_json(moment: Sequence[Saved], sizes: Sizes) -> list[tuple[str, str, int]]:
    return [(saved.buffer.name, saved.module, sizes.of(saved.buffer.size)) for saved in moment]


def _alternatives(title: str, found: Sequence[Alternative], sizes: Sizes) -> list[Section]:
    rows = [(Code(a.options), Bytes(a.peak_bytes), fit_mark(a.fits)) for a in found]
    table = Table(("Options", "Peak", ""), "<><", rows)
    return [Section(title, table=table, fixed=sizes.fixed_note)] if rows else []


def _recomputation(plan: TrainingPlan, sizes: Sizes) -> list[Section]:
    if not plan.recomputed:
        return []
    chosen = [
        (ranges_text(group.layers), Code(", ".join(group.modules))) for group in plan.recomputed
    ]
    curve = [
        (f"+{point.recompute_flops_fraction:.3%}", Bytes(point.peak_bytes))
        for point in plan.recompute_curve or ()
    ]
    stage = f" on stage {plan.stage}" if len(plan.stages) > 1 else ""
    return [
        Section(
            "What is recomputed",
            f"For {plan.recompute_flops_fraction:.3%} more FLOPs{stage}.",
            table=Table(("Layers", "Modules"), "<<", chosen),
            fixed=sizes.fixed_note,
        ),
        Section(
            "Memory against repeated work",
            table=Table(("FLOPs", "Peak"), ">>", curve),
            fixed=sizes.fixed_note,
        ),
    ]
