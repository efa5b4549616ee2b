"""What the pages of `train` and `serve` say when the job does not fit."""

from liverange.report.html.page import Section
from liverange.report.html.sizes import Sizes
from liverange.report.layouts import remedy_text
from liverange.results.plan import Plan


def remedy_sections(plan: Plan, sizes: Sizes) -> list[Section]:
    """The calculator has a button for the search."""
    if sizes.is_live or plan.best_fit is None:
        return []
    return [Section("How to make it fit", remedy_text(plan.best_fit), fixed=sizes.fixed_note)]
