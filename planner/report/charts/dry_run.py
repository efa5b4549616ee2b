"""The data of a dry run's page."""

from liverange.report.charts.plan import PlanCharts
from liverange.report.document import Answer
from liverange.report.dry_run import dry_run_answer
from liverange.results.dry_run import DryRunPlan


class DryRunCharts(PlanCharts):
    command = "dry-run"

    def answer(self, plan: DryRunPlan) -> Answer:
        return dry_run_answer(plan)
