"""The page of `train`. It holds every stage, so it knows which is fullest at any values."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

from liverange.analysis.saved_activations import Saved, category, module_of
from liverange.analysis.trace import Buffer, Trace
from liverange.report import text
from liverange.report.html import plan as common
from liverange.report.html.page import Bytes, Code, Json, Live, Page, Section, Table, fit_mark, slow
from liverange.report.html.remedy import remedy_sections
from liverange.report.html.runs import run_json
from liverange.report.html.sizes import Sizes
from liverange.report.html.transformer import lasting_notes, limit_context
from liverange.report.training import PHASES, SWEPT, WIDENED, ranges_text, recomputation_text
from liverange.results.plan import with_numbers
from liverange.results.training import Alternative, TrainingPlan

_GRADIENT_NOTES = {
    "fewer": "some do not exist yet at the peak, or no longer",
    "none": "they wait on the host",
    "same": "all are there at the peak",
    "more": "the peak has more, since some are also held in another form",
    "widened": f"the peak has more. {WIDENED}",
}


def training_page(asked: TrainingPlan, live: Live = None) -> Page:
    (plan, start), is_live = with_numbers(asked), bool(live)
    sizes = Sizes([stage.usage.binding for stage in plan.basis.stages], start, is_live=is_live)
    limit_context(sizes, plan)
    stages = [_stage_json(plan, index, sizes) for index in range(len(plan.stages))]
    runs = common.runs_json(plan, sizes, stages, live, host=_host_size(plan, sizes))
    trained = (
        f", {plan.trained_parameters:,} trained"
        if plan.trained_parameters != plan.parameters
        else ""
    )

    def alternatives(title: str, found: Callable[[], list[Alternative]]) -> list[Section]:
        return slow(title, lambda: _alternatives(title, found(), sizes), is_live)

    advice = [common.largest_remark(asked), "" if plan.recomputed else recomputation_text(plan)]
    remark = " ".join(filter(None, [*advice, "" if is_live else _best_change(plan)]))
    lifetimes = [stage.usage.lifetimes for stage in plan.basis.stages]
    data = common.plan_json(plan, sizes, remark, list(_choices(plan, sizes)), lifetimes)
    return Page(
        "train",
        plan.basis.name,
        f"{plan.parameters:,} parameters{trained}{_layout(plan)}",
        assumptions=common.assumptions(plan, plan.basis.described),
        notes=lasting_notes(plan, sizes),
        sections=[
            *remedy_sections(asked, sizes),
            *(
                alternatives("With one change", lambda: plan.suggestions)
                if plan.fits is False
                else ()
            ),
            *([Section("Pipeline stages", view="stages")] if len(stages) > 1 else []),
            common.TIMELINE,
            common.TREEMAP,
            *(
                slow("What is recomputed", lambda: _recomputation(plan, sizes), is_live)
                if plan.recomputed
                else ()
            ),
            *(
                alternatives("By pipeline schedule", lambda: plan.schedules)
                if len(stages) > 1
                else ()
            ),
            *common.sweep_section(asked, sizes, SWEPT),
            *([] if is_live else [common.TENSORS]),
        ],
        data=runs | data | {"phases": PHASES},
        sizes=sizes.to_json,
    )


def _layout(plan: TrainingPlan) -> str:
    ranks = {name: plan.settings[name] for name in ("tp", "cp", "pp", "dp")}
    split = " × ".join(f"{name} {count:,}" for name, count in ranks.items() if count > 1)
    return split and f", on each of {math.prod(ranks.values()):,} devices ({split})"


def _host_size(plan: TrainingPlan, sizes: Sizes) -> int | None:
    if not plan.host_bytes:
        return None
    terms = (t.size for stage in plan.basis.stages for t in stage.usage.lifetimes.host_terms)
    return sizes.highest(terms) if sizes.sliders else sizes.of(plan.host_bytes)


def _choices(plan: TrainingPlan, sizes: Sizes) -> Iterator[common.Kept]:
    chosen = f"was chosen at {text.dims_text(sizes.free)}, and is kept here."
    if plan.settings["recompute"] == "auto":
        again = "--recompute auto would choose again at these values."
        yield common.Kept(f"What to recompute {chosen} {again}", may_fall=True)
    if plan.settings["interleave"] > 1:
        other = "At these values another may be fuller."
        yield common.Kept(f"The schedule's fullest moment {chosen} {other}", may_rise=True)


def _best_change(plan: TrainingPlan) -> str:
    fitting = [found.options for found in plan.suggestions if found.fits]
    if fitting:
        return f"It fits with {', or with '.join(fitting)}."
    return "No single change below makes it fit." if plan.suggestions else ""


def _describe(shared: Collection[str], trace: Trace, buffer: Buffer) -> tuple[str, str]:
    kind = category(trace, buffer)
    return kind, module_of(trace, buffer, shared) if kind == "activations" else ""


def _stage_json(plan: TrainingPlan, index: int, sizes: Sizes) -> Json:
    stage, cp = plan.basis.stages[index], plan.settings["cp"]
    lifetimes = stage.usage.lifetimes
    gradients = sizes.total(stage.gradient_sizes)
    saved = "activations alive when the forward pass ends"
    saved += f", for this device's 1/{cp} of each sequence" * (cp > 1)
    layers = f"layer{'s' * (len(stage.layers) > 1)} {ranges_text(stage.layers)}"
    return run_json(lifetimes, sizes, partial(_describe, stage.step.shared)) | {
        "about": f"{layers}, {stage.in_flight:,} in flight",
        "saved": [_saved_json(moment, sizes) for moment in stage.saved_moments],
        "figures": [
            {"key": "saved_bytes", "label": "Saved", "note": saved, "saved": True},
            common.figure("gradient_bytes", "Gradients in all", gradients)
            | {"gradient_notes": _GRADIENT_NOTES},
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
    stage = f"This is stage {plan.stage}. " if len(plan.stages) > 1 else ""
    return [
        Section(
            "What is recomputed",
            f"{stage}{recomputation_text(plan)}",
            table=Table(("Layers", "Modules"), "<<", chosen),
            fixed=sizes.fixed_note,
        ),
        Section(
            "Memory against repeated work",
            table=Table(("FLOPs", "Peak"), ">>", curve),
            fixed=sizes.fixed_note,
        ),
    ]
