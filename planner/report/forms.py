"""Each kind of result as text, as CSV and as a page. A module is imported when it is needed."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any, NamedTuple

from liverange.report import text
from liverange.report.csv_table import csv_text
from liverange.report.document import Document
from liverange.results.base import Result
from liverange.support.progress import report_progress


class _Report(NamedTuple):
    """Paths within this package."""

    document: str
    csv: str = "csv_table.tensor_table"
    charts: str = "charts.base.Charts"


_REPORTS = {
    "Plan": _Report("plan.plan_report", charts="charts.plan.PlanCharts"),
    "TrainingPlan": _Report("training.training_report", charts="charts.training.TrainingCharts"),
    "ServingPlan": _Report("serving.serving_report", charts="charts.serving.ServingCharts"),
    "DryRunPlan": _Report("dry_run.dry_run_report", charts="charts.dry_run.DryRunCharts"),
    "Comparison": _Report(
        "comparison.comparison_report", "comparison.order_table", "charts.comparison.OrderCharts"
    ),
    "Arena": _Report("arena.arena_report", "arena.buffer_table", "charts.arena.ArenaCharts"),
    "Shrunk": _Report("shrink.shrink_report", "shrink.rewrite_table"),
    "PhasePlan": _Report("phases.phases_report", "phases.phase_table"),
    "Layouts": _Report("layouts.layouts_report", "layouts.layout_table"),
    "Diff": _Report("diff.diff_report", "diff.diff_table"),
    "SavedPlan": _Report("diff.saved_report"),
    "CrossCheck": _Report("check.check_report", "check.check_table"),
}
_FRAME_STYLE = "width:100%;height:760px;border:1px solid #8884;border-radius:6px;resize:vertical"


def _imported(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(import_module(f"liverange.report.{module}"), name)


def _report(result: Result) -> _Report:
    return next(_REPORTS[k.__name__] for k in type(result).__mro__ if k.__name__ in _REPORTS)


def document_of(result: Result) -> Document:
    document: Document = _imported(_report(result).document)(result)
    return document


def charts_of(result: Result, chosen: Mapping[str, int], is_live: bool = False) -> Any:
    return _imported(_report(result).charts)(result, chosen, is_live)


def shown(result: Result, form: str, *details: str) -> str:
    if form == "text":
        return text.render(document_of(result))
    if form == "csv":
        return csv_text(_imported(_report(result).csv)(result))
    if form == "header":
        return str(_imported("c_header.c_header")(result, *details))
    report_progress("Making the page")
    filled, chosen = result.with_numbers()
    page = str(
        _imported("html.render")(document_of(filled), charts_of(filled, chosen), str(result))
    )
    if form == "html":
        return page
    from html import escape

    # In a frame of its own, the page and a notebook cannot touch each other.
    return (
        f'<iframe title="liverange report" sandbox="allow-scripts" style="{_FRAME_STYLE}" '
        f'srcdoc="{escape(page)}"></iframe>'
    )
