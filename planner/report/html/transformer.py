"""What the pages of training and serving share."""

from liverange.frontends.transformer.architecture import Architecture
from liverange.report.html.sizes import Sizes
from liverange.results import Plan
from liverange.scenarios.options import context_notes

_USUAL_SEQ = 2048


def usual_sizes(model: Architecture) -> dict[str, int]:
    return {"seq": min(_USUAL_SEQ, model.context)}


def limit_context(sizes: Sizes, model: Architecture) -> None:
    if model.rotary_dim:
        reason = f"seq is past the model's own context limit of {model.context:,} tokens."
    else:
        reason = f"{model.name} has learned only {model.context:,} positions"
    sizes.limit("seq", model.context, reason, is_advice=bool(model.rotary_dim))


def lasting_notes(plan: Plan, sizes: Sizes, model: Architecture) -> list[str]:
    """The warnings, less the one that comes and goes with the slider."""
    passing = context_notes(model, plan.dims) if "seq" in sizes.sliders else []
    return [note for note in plan.warnings if note not in passing]
