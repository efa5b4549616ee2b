"""A plan on one screen."""

from collections.abc import Mapping, Sequence

from liverange.analysis.binding import dim_flags
from liverange.analysis.growth import leading_terms, ruling_term, takeovers, undominated
from liverange.analysis.peaks import MANY_STEPS, Term
from liverange.analysis.trace import Buffer
from liverange.ir.symbolic.dims import Dim
from liverange.ir.tensors import Role, Tensor, shape_text
from liverange.jobs.runtime import runtime_of
from liverange.report import text
from liverange.report.verdict import ladder_rows, qualified, verdict_text
from liverange.results.plan import Plan
from liverange.support.units import format_size

_LARGEST_SHOWN = 5
_TERMS_SHOWN = 4
_MOST_TERMS = 60
_TAKEOVERS_SHOWN = 2
_LONGEST_FORMULA = 180
SWEPT = {"activations": "activation_peak_bytes"}


def plan_text(plan: Plan) -> str:
    timeline = plan.basis.usage.activation_timeline
    count = len(timeline or plan.basis.usage.lifetimes.steps)
    return text.sections(
        heading(plan, f"{plan.basis.name}, {count:,} step{'s' * (count != 1)}"),
        _figures(plan),
        verdict(plan),
        sweep_table(plan),
        at_peak(plan),
        text.chart(timeline) if timeline and len(timeline) > 1 else [],
        growth(plan),
        text.warning_lines(plan.warnings),
    )


def heading(plan: Plan, subject: str) -> list[str]:
    target = plan.basis.target
    assumes = f": {target.assumes}" if target.assumes else ""
    return [
        *text.paragraph(f"{subject}{at_sizes(plan)}"),
        *text.paragraph(f"Target {target.name}, {plan.order} order{assumes}."),
        *text.paragraph(f"Not counted: {target.leaves_out}."),
    ]


def given_sizes(plan: Plan) -> list[str]:
    """Whole shapes of inputs, and dimensions, as their flags write them."""
    shapes = plan.basis.graph.origin.inputs if plan.basis.graph.origin else {}
    whole = [(name, "x".join(map(str, shape)) or "[]") for name, shape in shapes.items()]
    return [f"{name}={size}" for name, size in (*whole, *plan.dims.items())]


def at_sizes(plan: Plan) -> str:
    sizes = ", ".join(given_sizes(plan))
    return sizes and f", at {text.printable(sizes)}"


def _figures(plan: Plan) -> list[str]:
    if plan.peak_bytes is None:
        return text.table([("Weights", format_size(plan.weight_bytes))], "<>")
    has_scratch = bool(plan.basis.usage.bytes_with_role(Role.SCRATCH))
    unlisted = ", no scratch" if has_scratch else ""  # So it may be below Peak.
    rows = [
        ("Peak", plan.peak_bytes, "weights and all that is alive at the worst step"),
        ("  weights", None, ""),
        ("  activations", plan.activation_peak_bytes, "inputs, intermediates, outputs and scratch"),
        ("Arena", plan.arena_bytes, "the activations at fixed offsets, packed quickly"),
        ("Total", plan.total_bytes, f"weights and every tensor, nothing reused{unlisted}"),
    ]
    cells = [
        (name, format_size(plan.weight_bytes) if size is None else qualified(plan, size), what)
        for name, size, what in rows
        if name != "Arena" or not runtime_of(plan.basis.target).has_own_arena
    ]
    return text.table([*cells[:3], *ladder_rows(plan), *cells[3:]], "<><")


def verdict(plan: Plan) -> list[str]:
    if plan.basis.budget is None or (plan.sweep and plan.peak_bytes is None):
        return []
    largest = "" if plan.max and plan.max.value == 0 else largest_text(plan)
    return text.paragraph(f"{verdict_text(plan)} {largest}")


def largest_text(plan: Plan) -> str:
    if plan.max is None:
        return ""
    name, value = plan.max.name, plan.max.value
    if value is None and plan.accuracy == "lower_bound":
        return f"The sizes that are known set {name} no limit. The others may."
    if value is None:
        return f"Memory sets {name} no limit."
    if not plan.max.is_certain:
        return f"The largest {name} that was found is {value:,}."
    hedge = "at most " if plan.accuracy == "lower_bound" else ""
    hedge = "at least " if plan.accuracy == "upper_bound" else hedge
    return f"The largest {name} is {hedge}{value:,}."


def sweep_table(plan: Plan, columns: Mapping[str, str] = SWEPT) -> list[str]:
    """`columns` maps the titles of those after the peak to the figures that they show."""
    rows = plan.sweep or []
    if not rows:
        return []
    largest = rows[0].max.name if rows[0].max else None
    names = [n for n in rows[0].dims if any(row.dims[n] != plan.dims.get(n) for row in rows)]
    names += [largest] if largest and largest not in names else []
    head = [f"largest {name}" if name == largest else name for name in names]
    cells: list[Sequence[object]] = [
        [*head, "peak", *columns, "peak at", "fits" * bool(plan.basis.budget)]
    ]
    for row in rows:
        values = [row.max.value if row.max and n == largest else row.dims[n] for n in names]
        sizes = (qualified(row, getattr(row, name)) for name in ("peak_bytes", *columns.values()))
        node = text.shortened(row.peak_step.node, 40) if row.peak_step else "-"
        fits = {True: "yes", False: "no", None: ""}[row.fits]
        cells.append([*("no limit" if v is None else v for v in values), *sizes, node, fits])
    return text.table(cells, ">" * (len(names) + len(columns) + 1) + "<<")


def at_peak(plan: Plan) -> list[str]:
    """The node at the peak, and the largest tensors alive there with their modules."""
    if (step := plan.peak_step) is None:
        return []
    usage = plan.basis.usage.unfolded
    alive = [buffer for buffer in usage.trace.alive_at(step.index) if buffer.is_activation]
    scratch = usage.bytes_of(buffer for buffer in alive if buffer.role is Role.SCRATCH)
    alive = [buffer for buffer in alive if buffer.role is not Role.SCRATCH]
    alive.sort(key=lambda buffer: usage.number(buffer.size) or 0, reverse=True)
    room = text.page_width() - 44
    rows = []
    for buffer in alive[:_LARGEST_SHOWN]:
        tensor = _occupant(plan, buffer, step.index)
        shape = tensor.type.known_shape and map(usage.binding.exact, tensor.shape)
        kind = text.shortened(f"{tensor.dtype}{shape_text(shape)}", 36)
        rows.append((_buffer_size(plan, buffer), kind, _label(tensor, room)))
    if rest := alive[_LARGEST_SHOWN:]:
        rows.append((format_size(usage.bytes_of(rest)), f"{len(rest):,} more", ""))
    if scratch:
        rows.append((format_size(scratch), "scratch", ""))
    title = f"The peak is at step {step.index:,}, {step.op} {text.shortened(step.node, 60)}:"
    return [text.printable(title), *text.table(rows, "><<")]


def _buffer_size(plan: Plan, buffer: Buffer) -> str:
    """A size that is not known counts as its least in the sums, and must not read as empty."""
    usage, declared = plan.basis.usage, buffer.tensors[0].type.nbytes
    number = usage.number(buffer.size)
    if declared is not None and usage.binding.exact(buffer.size) is not None:
        return format_size(number)
    return qualified(plan, number) if number else "not known"


def _occupant(plan: Plan, buffer: Buffer, step: int) -> Tensor:
    """Of the tensors that share a buffer, the latest one made by this step."""
    steps = plan.basis.usage.unfolded.trace.steps[step + 1 : buffer.last + 1]
    later = {tensor for node in steps for tensor in node.outputs} if buffer.tensors[1:] else ()
    return [tensor for tensor in buffer.tensors if tensor not in later][-1]


def _label(tensor: Tensor, width: int) -> str:
    """A tensor by its module, with the part of its name that the module does not already say."""
    if not tensor.scope or tensor.name.startswith(tensor.scope):
        return text.shortened(tensor.name, width)
    return text.shortened(f"{tensor.scope}: {tensor.name.rpartition('/')[2]}", width)


def growth(plan: Plan, activations_only: bool = True) -> list[str]:
    """The formula: whole while a dimension is open, and otherwise the term that rules here."""
    binding, lifetimes = plan.basis.usage.binding, plan.basis.usage.lifetimes
    terms = lifetimes.activation_terms if activations_only else lifetimes.peak_terms
    if not plan.basis.is_symbolic or all(isinstance(term.size, int) for term in terms):
        return []
    is_padded = lifetimes.storage.target.align > 1
    what = "Activations" if activations_only else "The peak"
    unit = "in bytes before alignment" if is_padded else "in bytes"
    unit += ", as far as sizes are known" if plan.accuracy == "lower_bound" else ""

    def shown(term: Term) -> Dim:
        is_plain = not is_padded or term.step == MANY_STEPS
        return term.size if is_plain else lifetimes.unpadded(term.step, activations_only)

    if plan.peak_bytes is None:
        ranked = dict.fromkeys([*leading_terms(terms, binding), *terms[:_MOST_TERMS]])
        sizes = undominated([binding.substitute(shown(term)) for term in ranked])
        still_open = plan.sweep[0].unbound_dims if plan.sweep else binding.open
        hint = text.paragraph(f"For figures, add {dim_flags(still_open)}")
        lines = _highest_of(f"{what}, {unit}", sizes, is_all=len(ranked) == len(terms))
        return [*lines, *(hint if still_open else [])]
    lines = text.paragraph(f"{what} here, {unit}: {_formula(shown(ruling_term(terms, binding)))}")
    starts: dict[Term, list[str]] = {}
    for name, value, term in takeovers(terms, binding):
        starts.setdefault(term, []).append(f"{name}={value:,}")
    for term, places in list(starts.items())[:_TAKEOVERS_SHOWN]:
        node = text.shortened(lifetimes.trace.name_at(term.step), 40)
        where = " or ".join(places)
        lines += text.paragraph(f"From {where}, {node} takes over: {_formula(shown(term))}")
    return lines


def _highest_of(title: str, sizes: list[Dim], is_all: bool) -> list[str]:
    """Of many terms, most rule only at odd sizes. Those are left to the JSON."""
    if is_all and len(sizes) == 1:
        return text.paragraph(f"{title}: {_formula(sizes[0])}")
    others = "" if is_all and len(sizes) <= _TERMS_SHOWN else ", and of others that --json has"
    formulas = dict.fromkeys(map(_formula, sizes[:_TERMS_SHOWN]))
    lines = text.paragraph(f"{title}, the highest of these{others}:")
    return lines + [line for formula in formulas for line in text.paragraph(formula, "  ")]


def _formula(size: Dim) -> str:
    formula = str(size)
    return formula if len(formula) <= _LONGEST_FORMULA else "a long formula, which --json has"
