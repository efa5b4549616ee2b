"""The figures of a runtime that gives its own account of its memory, as TFLite Micro does."""

from liverange.frameworks.launch.snippet import Snippet
from liverange.report.document import Bytes, Figure, Section
from liverange.results.plan import Plan


def own_figures(plan: Plan) -> list[Figure]:
    """What it requires comes first. There are none under any other runtime."""
    if not plan.footprint.is_known:
        return []
    process = plan.footprint.fullest
    return [
        Figure(
            part.key,
            part.label if part.is_total else f"  {part.label}",
            Bytes(part.size, "at least " if not index and any(process.doubts()) else ""),
            f"{part.size:,} bytes, {part.what}" if part.is_total else part.what,
        )
        for index, part in enumerate(process.parts())
    ]


def declaration_section(plan: Plan) -> Section:
    if not plan.footprint.is_known or not (process := plan.footprint.fullest).declaration:
        return Section("In your firmware", [])
    return Section(
        "In your firmware", [Snippet("Declare", process.declaration), *process.remarks()]
    )
