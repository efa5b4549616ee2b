"""Each kind of result as text, as a table and as a page. A module is imported when it is needed."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from liverange.report.csv_table import csv_text
from liverange.results.base import Result
from liverange.support.progress import report_progress

_REPORTS = {
    "Plan": ("summary.plan_text", "csv_table.tensor_table", "html.plan.plan_page"),
    "TrainingPlan": (
        "training.training_text",
        "csv_table.tensor_table",
        "html.training.training_page",
    ),
    "ServingPlan": ("serving.serving_text", "csv_table.tensor_table", "html.serving.serving_page"),
    "Comparison": (
        "comparison.comparison_text",
        "comparison.order_table",
        "html.comparison.comparison_page",
    ),
    "Arena": ("arena.arena_text", "arena.buffer_table", "html.arena.arena_page"),
    "PhasePlan": ("phases.phases_text", "phases.phase_table", "html.phases.phases_page"),
    "Layouts": ("layouts.layouts_text", "layouts.layout_table", "html.layouts.layouts_page"),
    "Diff": ("diff.diff_text", "diff.diff_table", "html.diff.diff_page"),
    "SavedPlan": ("diff.saved_text", "csv_table.tensor_table", "html.diff.saved_page"),
    "CrossCheck": ("check.check_text", "check.check_table", "html.check.check_page"),
}
_TEXT, _TABLE, _PAGE = range(3)
_FRAME_STYLE = "width:100%;height:760px;border:1px solid #8884;border-radius:6px;resize:vertical"


def _function(path: str) -> Callable[..., Any]:
    module, _, name = path.rpartition(".")
    found: Callable[..., Any] = getattr(import_module(f"liverange.report.{module}"), name)
    return found


def report(result: Result, form: int, **options: object) -> Any:
    kind = next(kind.__name__ for kind in type(result).__mro__ if kind.__name__ in _REPORTS)
    return _function(_REPORTS[kind][form])(result, **options)


def live_page(result: Result, early: Callable[[Any], None]) -> Any:
    """The `Page` for the calculator: without sliders, and with what is slow left for later."""
    return report(result, _PAGE, live=early)


def shown(result: Result, form: str, *details: str) -> str:
    if form == "text":
        return str(report(result, _TEXT))
    if form == "csv":
        return csv_text(report(result, _TABLE))
    if form == "header":
        return str(_function("c_header.c_header")(result, *details))
    report_progress("Making the page")
    page = str(_function("html.render.render")(report(result, _PAGE), str(result)))
    if form == "html":
        return page
    from html import escape

    # In a frame of its own, the page and a notebook cannot touch each other.
    return (
        f'<iframe title="liverange report" sandbox="allow-scripts" style="{_FRAME_STYLE}" '
        f'srcdoc="{escape(page)}"></iframe>'
    )
