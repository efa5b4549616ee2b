"""The report of `train`."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

from liverange.report import plan as common
from liverange.report.document import (
    Answer,
    Bar,
    Block,
    Bytes,
    Cell,
    Document,
    Figure,
    Flags,
    Section,
    Table,
    View,
    fit_mark,
)
from liverange.report.growth import growth
from liverange.report.layouts import remedy_section
from liverange.report.text import chart
from liverange.report.verdict import qualified
from liverange.report.words import shortened
from liverange.results.training import Alternative, TrainingPlan
from liverange.support.units import format_size

PHASES = {
    "forward": "the forward pass",
    "recompute": "a recomputation",
    "backward": "the backward pass",
    "optimizer": "the optimizer's step",
    "evaluation": "the evaluation",
}
FP32_GRADIENTS = "The optimizer takes the gradients as fp32 copies."
_MOST_STAGES = 8


def training_report(plan: TrainingPlan) -> Document:
    count = f"{plan.parameters:,} parameters"
    if plan.trained_parameters != plan.parameters:
        count += f", {plan.trained_parameters:,} trained"
    sections = []
    if plan.fits is False:
        sections += [
            remedy_section(plan),
            _alternatives("With one change", lambda: plan.suggestions),
        ]
    sections.append(common.sweep_section(plan, {"activations": "saved_bytes"}))
    if plan.recomputed:
        chosen = partial(_recomputation, plan)
        sections.append(Section("What is recomputed", chosen, is_for_planned_dims=True))
    if len(plan.stages) > 1:
        sections.append(Section("Pipeline stages", [View("stages", partial(_stages, plan))]))
        sections.append(_alternatives("By schedule", lambda: plan.schedules))
    sections += [
        common.timeline_section(lambda: chart(plan.usage.resident_timeline)),
        common.treemap_section(partial(_saved, plan)),
        common.tensors_section(partial(growth, plan, activations_only=False)),
    ]
    heading = f"Training {plan.name}, {count}{common.at_sizes(plan)}"
    answer, facts = training_answer(plan), common.facts(plan, plan.described)
    subtitle = count + _layout(plan)
    return Document("train", plan.name, subtitle, heading, answer, facts, sections, plan.warnings)


def _layout(plan: TrainingPlan) -> str:
    ranks = {name: plan.settings[name] for name in ("tp", "cp", "pp", "dp")}
    split = " × ".join(f"{name} {count:,}" for name, count in ranks.items() if count > 1)
    return split and f", on each of {math.prod(ranks.values()):,} devices ({split})"


def training_answer(plan: TrainingPlan) -> Answer:
    saved = "activations alive when the forward pass ends"
    if plan.settings["cp"] > 1:
        saved += f", for this device's 1/{plan.settings['cp']} of each sequence"
    figures = [
        Figure("saved_bytes", "Saved", qualified(plan, plan.saved_bytes), saved),
        Figure("gradient_bytes", "Gradients in all", Bytes(plan.gradient_bytes), _gradients(plan)),
    ]
    if plan.host_bytes:
        figures.append(Figure("host_bytes", "Host", Bytes(plan.host_bytes), "for each device"))
    peak = Figure("peak_bytes", "Peak", qualified(plan, plan.peak_bytes))
    remarks = _evaluation_text(plan), "" if plan.recomputed else _recomputation_text(plan)
    remark = " ".join(filter(None, remarks))
    return common.answer_of(plan, peak, (), figures, remark, _breakdown(plan))


def _evaluation_text(plan: TrainingPlan) -> str:
    """Which batch of an evaluation fits, whether or not the job has one."""
    asked, largest = plan.evaluation and plan.evaluation.batch, plan.largest_eval_batch
    if largest is None or (asked and plan.fits):
        return ""
    batch = asked or plan.usual_eval_batch
    default = "" if asked else ", the default,"
    if largest == batch:
        return f"An evaluation in batches of {batch}{default} fits too, without compute_metrics."
    if not largest:
        return "No evaluation fits, even in batches of 1."
    return (
        f"An evaluation in batches of {batch}{default} runs out of memory. "
        f"per_device_eval_batch_size={largest} fits (--eval-batch {largest})."
    )


def _gradients(plan: TrainingPlan) -> str:
    """Why the peak has more or fewer bytes of gradients than there are in all."""
    at_peak, in_all = (plan.at_peak or {}).get("gradients", 0), plan.gradient_bytes or 0
    if not in_all:
        return "they wait on the host"
    if at_peak < in_all:
        return "some do not exist yet at the peak, or no longer"
    if at_peak == in_all:
        return "all are there at the peak"
    if plan.peak_phase == "optimizer":
        return f"the peak has more. {FP32_GRADIENTS}"
    return "the peak has more, since some are also held in another form"


def _breakdown(plan: TrainingPlan) -> list[Block]:
    whole = {
        "parameters": plan.parameter_bytes,
        "gradients": plan.gradient_bytes,
        "optimizer": plan.optimizer_bytes,
        "activations": plan.saved_bytes,
    }
    step, at_peak, peak = plan.peak_step, plan.at_peak, plan.peak_bytes or 0
    if step is None or at_peak is None:
        return [Table([], "<>", [(k, Bytes(v)) for k, v in whole.items() if v is not None])]
    rows = [
        (name, Bytes(size), Bar(size, peak), Bytes(whole[name]) if name in whole else "")
        for name, size in at_peak.items()
    ]
    stage = f" on stage {plan.stage}" if len(plan.stages) > 1 else ""
    where = f"{PHASES.get(plan.peak_phase or '', 'the pipeline')}, at {step.node}"
    title = f"Peak {format_size(peak)}{stage}, in {where}:"
    blocks: list[Block] = [title, Table(("", "at the peak", "", "in all"), "<><>", rows)]
    if plan.host_bytes:
        blocks.append(f"The host holds up to {format_size(plan.host_bytes)} for each device.")
    if plan.peak_phase == "optimizer" and at_peak["gradients"] > (plan.gradient_bytes or 0):
        blocks.append(FP32_GRADIENTS)
    return blocks


def _saved(plan: TrainingPlan) -> list[Block]:
    layers = dict(plan.saved_by_layer or {})
    other = layers.pop("other", {})
    if not layers:
        return []
    parts: Counter[str] = Counter()
    for layer in layers.values():
        parts.update(layer)
    rows = [(part.replace("_", "-"), Bytes(size)) for part, size in parts.most_common()]
    sizes = sorted(sum(layer.values()) for layer in layers.values())
    spread = " to ".join(dict.fromkeys(map(format_size, (sizes[0], sizes[-1]))))
    return [
        f"Saved for the backward pass, {spread} in each of {len(layers)} layers:",
        Table([], "<>", [*rows, ("outside the layers", Bytes(sum(other.values())))]),
    ]


def _recomputation_text(plan: TrainingPlan) -> str:
    """What it costs, or why `auto` chose none."""
    fraction = plan.recompute_flops_fraction
    if plan.recomputed is None:
        return f"Recomputation adds {fraction:.1%} to the FLOPs." if fraction else ""
    if plan.fits:
        return "It fits with nothing recomputed."
    return "Recomputation cannot lower this peak."


def _recomputation(plan: TrainingPlan) -> list[Block]:
    """What `auto` chose, and the peak at other amounts of recomputation."""
    aim = "To fit" if plan.fits else "Recomputation is not enough. For the lowest peak"
    stage = f" on stage {plan.stage}" if len(plan.stages) > 1 else ""
    groups, curve = plan.recomputed or [], plan.recompute_curve or []
    chosen = [(f"layers {ranges_text(g.layers)}: {', '.join(g.modules)}",) for g in groups]
    points = [
        (f"+{p.recompute_flops_fraction:.3%}", Bytes(size), Bar(size, curve[0].peak_bytes, 40))
        for p in curve
        for size in [p.peak_bytes]
    ]
    return [
        f"{aim}, recompute these{stage}, for {plan.recompute_flops_fraction:.3%} more FLOPs:",
        Table([], "<", chosen),
        Table(("FLOPs", "peak", ""), ">><", points),
    ]


def ranges_text(numbers: Sequence[int]) -> str:
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _stages(plan: TrainingPlan) -> list[Block]:
    stages = plan.stages
    shown = {0, 1, 2, plan.stage, len(stages) - 2, len(stages) - 1}
    rows: list[Sequence[Cell]] = []
    for s in stages:
        if len(stages) <= _MOST_STAGES or s.stage in shown:
            sizes = (s.parameter_bytes, s.optimizer_bytes, s.saved_bytes, s.peak_bytes)
            layers = shortened(ranges_text(s.layers), 24)
            rows.append((str(s.stage), layers, str(s.in_flight), *map(Bytes, sizes)))
        elif rows[-1][0] != "…":
            rows.append(("…", *[""] * 6))
    head = ("stage", "layers", "in flight", "parameters", "optimizer", "saved", "peak")
    return [Table(head, "><>>>>>", rows)]


def _alternatives(title: str, found: Callable[[], list[Alternative]]) -> Section:
    def table() -> list[Block]:
        rows = [
            (Flags(a.options), Bytes(a.peak_bytes), Bytes(a.required_bytes), fit_mark(a.fits))
            for a in found()
        ]
        return [Table(("options", "peak", "required", "fits"), "<>><", rows)]

    return Section(title, table, has_text_title=True, is_for_planned_dims=True)
