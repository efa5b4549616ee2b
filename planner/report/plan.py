"""The report of `analyze`, and the parts that the report of every plan has."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from liverange.analysis.trace import Buffer
from liverange.ir.tensors import Role, Tensor, shape_text
from liverange.jobs.runtime import runtime_of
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
    View,
    fit_mark,
)
from liverange.report.growth import growth
from liverange.report.own_account import declaration_section, own_figures
from liverange.report.shrink_hint import shrink_section
from liverange.report.text import chart
from liverange.report.verdict import (
    largest_text,
    plan_verdicts,
    process_figures,
    qualified,
    second_opinion_text,
)
from liverange.report.words import plural, sentences, shortened
from liverange.results.plan import Plan

_LARGEST_SHOWN = 5


def plan_report(plan: Plan) -> Document:
    timeline = plan.usage.activation_timeline
    steps = plural(len(timeline or plan.usage.lifetimes.steps), "step")
    sections = [
        declaration_section(plan),
        shrink_section(plan),
        sweep_section(plan, {"activations": "activation_peak_bytes"}),
        treemap_section(partial(at_peak, plan)),
        timeline_section(partial(chart, timeline)),
        tensors_section(partial(growth, plan)),
    ]
    heading = f"{plan.name}, {steps}{at_sizes(plan)}"
    return Document(
        "analyze",
        plan.name,
        steps,
        heading,
        plan_answer(plan),
        facts(plan),
        sections,
        plan.warnings,
    )


def plan_answer(plan: Plan) -> Answer:
    def figure(key: str, label: str, note: str) -> Figure:
        return Figure(key, label, qualified(plan, getattr(plan, key)), note)

    if own := own_figures(plan):
        return Answer(own[0], plan_verdicts(plan), "", (), own[:1], plan.budget, own[1:])
    weights = Figure("weight_bytes", "weights", Bytes(plan.weight_bytes))
    if plan.peak_bytes is None:
        return answer_of(plan, weights._replace(label="Weights"))
    total = "weights and every tensor, nothing reused"
    if plan.usage.bytes_with_role(Role.SCRATCH):  # The total may then be below the peak.
        total += ", no scratch"
    figures = [figure("total_bytes", "Total", total)]
    if not runtime_of(plan.target_rules).has_own_arena:
        packed = "the activations at fixed offsets, packed quickly"
        figures.insert(0, figure("arena_bytes", "Arena", packed))
    peak = figure("peak_bytes", "Peak", "weights and all that is alive at the worst step")
    activations = "inputs, intermediates, outputs and scratch"
    parts = [weights, figure("activation_peak_bytes", "activations", activations)]
    return answer_of(plan, peak, parts, figures)


def answer_of(
    plan: Plan,
    headline: Figure,
    parts: Sequence[Figure] = (),
    figures: Sequence[Figure] = (),
    remark: str = "",
    text: Sequence[Block] | None = None,
) -> Answer:
    """With what every plan has: the rows up to Required, the verdict and the largest value."""
    remark = sentences(second_opinion_text(plan), largest_text(plan, plan.max), remark)
    verdicts, bars = plan_verdicts(plan), process_figures(plan)
    return Answer(headline, verdicts, remark, parts, bars, plan.budget, figures, text)


def facts(plan: Plan, settings: str = "", with_order: bool = True) -> list[Fact]:
    target = plan.target_rules
    order = f", {plan.order} order" if with_order else ""
    assumes = f": {target.assumes}" if target.assumes else ""
    found = [
        Fact("Target", f"{target.name}{order}{assumes}.", " "),
        Fact("Not counted", f"{target.leaves_out}."),
    ]
    return [*found, Fact("Settings", settings)] if settings else found


def given_sizes(plan: Plan) -> list[str]:
    """Whole shapes of inputs, and dimensions, as their flags write them."""
    shapes = plan.options.get("inputs", {})
    whole = [(name, "x".join(map(str, shape)) or "[]") for name, shape in shapes.items()]
    return [f"{name}={size}" for name, size in (*whole, *plan.dims.items())]


def at_sizes(plan: Plan) -> str:
    sizes = ", ".join(given_sizes(plan))
    return sizes and f", at {sizes}"


TextForm = Callable[[], Sequence[Block]]


def timeline_section(text: TextForm = tuple, title: str = "Memory over the steps") -> Section:
    return Section(title, [View("timeline", text)])


def treemap_section(text: TextForm = tuple) -> Section:
    return Section("What the memory holds", [View("treemap", text)])


def tensors_section(text: TextForm = tuple) -> Section:
    return Section("Tensors", [View("tensors", text)])


def sweep_section(plan: Plan, columns: Mapping[str, str]) -> Section:
    """`columns` maps the titles of those after the peak to the figures that they show."""
    if not (rows := plan.sweep):
        return Section("Sweep", [])
    largest = rows[0].max.name if rows[0].max else None
    names = [n for n in rows[0].dims if len({row.dims[n] for row in rows}) > 1]
    names += [n for n in rows[0].dims if n not in names and rows[0].dims[n] != plan.dims.get(n)]
    if largest and largest not in names:
        names.append(largest)
    if process_figures(rows[0]) and plan.budget:
        columns = {**columns, "required": "required_bytes"}

    def cells(row: Plan) -> list[Cell]:
        values = [row.max.value if row.max and n == largest else row.dims[n] for n in names]
        return [
            *("no limit" if value is None else str(value) for value in values),
            *(qualified(row, getattr(row, key)) for key in ("peak_bytes", *columns.values())),
            Code(row.peak_step.node if row.peak_step else "-"),
            fit_mark(row.fits),
        ]

    head = [*(f"largest {n}" if n == largest else n for n in names), "peak", *columns]
    table = Table([*head, "peak at", "fits"], ">" * len(head) + "<<", list(map(cells, rows)))
    return Section("Sweep", [table])


def at_peak(plan: Plan) -> list[Block]:
    """The node at the peak, and the largest tensors alive there with their modules."""
    if (step := plan.peak_step) is None:
        return []
    usage = plan.usage.unfolded
    alive = [buffer for buffer in usage.trace.alive_at(step.index) if buffer.is_activation]
    scratch = usage.bytes_of(buffer for buffer in alive if buffer.role is Role.SCRATCH)
    alive = [buffer for buffer in alive if buffer.role is not Role.SCRATCH]
    alive.sort(key=lambda buffer: usage.number(buffer.size) or 0, reverse=True)
    rows: list[Sequence[Cell]] = []
    for buffer in alive[:_LARGEST_SHOWN]:
        tensor = _occupant(plan, buffer, step.index)
        shape = tensor.type.known_shape and map(usage.binding.exact, tensor.shape)
        kind = shortened(f"{tensor.dtype}{shape_text(shape)}", 36)
        rows.append((_buffer_size(plan, buffer), kind, Code(label_of(tensor.name, tensor.scope))))
    if rest := alive[_LARGEST_SHOWN:]:
        rows.append((Bytes(usage.bytes_of(rest)), f"{len(rest):,} more", ""))
    if scratch:
        rows.append((Bytes(scratch), "scratch", ""))
    title = f"The peak is at step {step.index:,}, {step.op} {shortened(step.node, 60)}:"
    return [title, Table([], "><<", rows)]


def _buffer_size(plan: Plan, buffer: Buffer) -> Cell:
    """A size that is not known counts as its least in the sums, and must not read as empty."""
    number, declared = plan.usage.number(buffer.size), buffer.tensors[0].type.nbytes
    if declared is not None and plan.usage.binding.exact(buffer.size) is not None:
        return Bytes(number)
    return qualified(plan, number) if number else "not known"


def _occupant(plan: Plan, buffer: Buffer, step: int) -> Tensor:
    """Of the tensors that share a buffer, the latest one produced by this step."""
    steps = plan.usage.unfolded.trace.steps[step + 1 : buffer.last + 1]
    later = {tensor for node in steps for tensor in node.outputs} if buffer.tensors[1:] else ()
    return [tensor for tensor in buffer.tensors if tensor not in later][-1]


def label_of(name: str, module: str) -> str:
    """A tensor by its module, with the part of its name that the module does not already say."""
    return name if name.startswith(module) else f"{module}: {name.rpartition('/')[2]}"
