"""Which page each kind of result gets."""

from liverange.comparison import Comparison
from liverange.ir.progress import report_progress
from liverange.packing import Arena
from liverange.report.html.arena import arena_page
from liverange.report.html.check import check_page
from liverange.report.html.comparison import comparison_page
from liverange.report.html.page import Page
from liverange.report.html.phases import phases_page
from liverange.report.html.plan import plan_page
from liverange.report.html.serving import serving_page
from liverange.report.html.training import training_page
from liverange.results import Plan
from liverange.scenarios.check_result import CrossCheck
from liverange.scenarios.phase_plan import PhasePlan
from liverange.scenarios.serving_plan import ServingPlan
from liverange.scenarios.training_plan import TrainingPlan


def page_of(result: object) -> Page:
    report_progress("Making the page")
    match result:
        case TrainingPlan():
            return training_page(result)
        case ServingPlan():
            return serving_page(result)
        case Plan():
            return plan_page(result)
        case Comparison():
            return comparison_page(result)
        case Arena():
            return arena_page(result)
        case PhasePlan():
            return phases_page(result)
        case CrossCheck():
            return check_page(result)
    raise TypeError(f"there is no page for a {type(result).__name__}")
