"""The page of `check`: each row as a sum from the formula to the graph."""

from liverange.report import check as words
from liverange.report import text
from liverange.report.html.page import Answer, Bytes, Figure, Mark, Page, Section
from liverange.report.html.plan import assumptions
from liverange.results.check import CrossCheck
from liverange.results.training import TrainingPlan


def check_page(result: CrossCheck) -> Page:
    plan, stages = result.plan, result.plan.settings["pp"]
    subject = "training" if isinstance(plan, TrainingPlan) else "serving"
    settings = plan.basis.described
    dims = text.dims_text({name: plan.dims[name] for name in ("batch", "seq")})
    unexplained = sum(abs(row.unexplained_bytes) for row in result.rows)
    answer = Answer(
        Figure("unexplained_bytes", f"Unexplained at {dims}", Bytes(unexplained)),
        [Mark(result.agrees, words.verdict_text(result, stages))],
        figures=[
            Figure("peak_bytes", "Peak", Bytes(plan.peak_bytes), "of the plan that is checked")
        ],
    )
    rows = [(words.row_label(row, stages > 1), row) for row in result.rows]
    lead = f"Under each row are the named terms by which the graph differs from the {result.peer}."
    title = f"The graph beside {words.peer_text(result)}"
    fixed = ("Dimensions", f"{dims}. The check holds for these, so there are no sliders.")
    return Page(
        "check",
        plan.basis.name,
        subject,
        answer,
        [fixed, *assumptions(plan, settings)],
        result.warnings,
        [Section(title, lead, template="check.html", content=(result.peer.capitalize(), rows))],
    )
