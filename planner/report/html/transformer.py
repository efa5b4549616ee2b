"""What the pages of training and serving share."""

from liverange.report.html.sizes import Sizes
from liverange.results.plan import Plan


def limit_context(sizes: Sizes, plan: Plan) -> None:
    if (context := plan.basis.context) is None:
        return
    reason = f"seq is past the model's own context limit of {context.tokens:,} tokens."
    if context.is_learned:
        reason = f"{plan.basis.name} has learned only {context.tokens:,} positions"
    sizes.limit("seq", context.tokens, reason, is_advice=not context.is_learned)


def lasting_notes(plan: Plan, sizes: Sizes) -> list[str]:
    """The warnings, less the one that comes and goes with the slider."""
    context = plan.basis.context
    passing = context.notes(plan.dims) if context and "seq" in sizes.sliders else []
    return [note for note in plan.warnings if note not in passing]
