"""How memory grows with the dimensions, as formulas. A page has sliders for that."""

from liverange.analysis.binding import dim_flags
from liverange.analysis.growth import leading_terms, ruling_term, takeovers, undominated
from liverange.analysis.peaks import MANY_STEPS, Term
from liverange.ir.symbolic.dims import Dim
from liverange.report.document import Block, Lines
from liverange.report.text import paragraph
from liverange.report.words import shortened
from liverange.results.plan import Plan

_TERMS_SHOWN = 4
_MOST_TERMS = 60
_TAKEOVERS_SHOWN = 2
_LONGEST_FORMULA = 180


def growth(plan: Plan, activations_only: bool = True) -> list[Block]:
    """The formula: whole while a dimension is open, and otherwise the term that is largest here."""
    binding, lifetimes = plan.usage.binding, plan.usage.lifetimes
    terms = lifetimes.activation_terms if activations_only else lifetimes.peak_terms
    if not plan.is_symbolic or all(isinstance(term.size, int) for term in terms):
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
        hint = f"For figures, add {dim_flags(still_open)}" if still_open else ""
        return [*_highest_of(f"{what}, {unit}", sizes, is_all=len(ranked) == len(terms)), hint]
    lines: list[Block] = [f"{what} here, {unit}: {_formula(shown(ruling_term(terms, binding)))}"]
    starts: dict[Term, list[str]] = {}
    for name, value, term in takeovers(terms, binding):
        starts.setdefault(term, []).append(f"{name}={value:,}")
    for term, places in list(starts.items())[:_TAKEOVERS_SHOWN]:
        node = shortened(lifetimes.trace.name_at(term.step), 40)
        where = " or ".join(places)
        lines.append(f"From {where}, {node} takes over: {_formula(shown(term))}")
    return lines


def _highest_of(title: str, sizes: list[Dim], is_all: bool) -> list[Block]:
    """Of many terms, most are the largest only at unusual sizes. Those are left to the JSON."""
    if is_all and len(sizes) == 1:
        return [f"{title}: {_formula(sizes[0])}"]
    others = "" if is_all and len(sizes) <= _TERMS_SHOWN else ", and of others that --json has"
    formulas = dict.fromkeys(map(_formula, sizes[:_TERMS_SHOWN]))
    lines = [line for formula in formulas for line in paragraph(formula, "  ")]
    return [f"{title}, the highest of these{others}:", Lines(lines)]


def _formula(size: Dim) -> str:
    formula = str(size)
    return formula if len(formula) <= _LONGEST_FORMULA else "a long formula, which --json has"
