"""The report of `fit`, and what `train` and `serve` say of the best layout."""

import shlex
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from liverange.frameworks.launch.snippet import Snippet
from liverange.report.document import (
    Answer,
    Block,
    Bytes,
    Cell,
    Document,
    Figure,
    Flags,
    Mark,
    Section,
    Table,
    View,
)
from liverange.report.layout_chart import layout_chart
from liverange.report.words import budget_text, sentences
from liverange.results.layouts import Costs, Layout, Layouts, Nearest, Remedy
from liverange.results.plan import Plan
from liverange.support.options import flag
from liverange.support.units import format_size

_RANKING = (
    "The cost is the estimated time of a step on H100 nodes, relative to its FLOPs alone. It ranks "
    "the layouts, and is no promise of speed. Bytes are what one device sends in a step."
)
_COSTS = ("cost", "repeated", "bubble", "in node", "between", "to host")


def layouts_report(found: Layouts) -> Document:
    best = found.layouts[0] if found.layouts else found.nearest.layout if found.nearest else None
    label = f"Required by the {'best' if found.layouts else 'nearest'} layout"
    answer = Answer(
        Figure("required_bytes", label, Bytes(best.required_bytes if best else None)),
        [Mark(found.fits, verdict_text(found))],
        sentences(nearest_text(found.nearest) if found.nearest else "", _fewest_text(found)),
        text=(),
    )
    first = {str(place): layout for place, layout in enumerate(found.layouts, 1)}
    others = {f"N{place}": layout for place, layout in enumerate(found.numerics, 1)}
    shown = first | others
    effort = f"Layouts looked at: {found.considered:,}. Planned in full: {found.plans:,}."
    sections = [
        Section("Layouts", _listed(first)),
        Section("With a change to the numerics", _listed(others), has_text_title=True),
        Section("Memory against cost", _chart(found, shown)),
        Section("To run the first layout", found.launch, has_text_title=True),
        Section(
            "To run another layout" if found.launch else "To run a layout",
            _other_launches(found, shown),
        ),
        Section("The search", [effort]),
    ]
    subject = "Training" if found.command == "train" else "Serving"
    kind = f": {budget_text(found.budget)}" if found.budget else " of each kind"
    about = f"{found.question}, on {_at_most(found.devices)}{kind}"
    heading = f"{subject} {found.name}, {about}"
    return Document("fit", found.name, about, heading, answer, (), sections, found.warnings)


def _listed(layouts: Mapping[str, Layout]) -> list[Block]:
    """Beside the costs there is no room for the options, so they get a table of their own."""
    head = ("", "devices", "required", "to spare")
    rows: list[Sequence[Cell]] = [
        (label, f"{x.devices:,}", Bytes(x.required_bytes), Bytes(x.spare_bytes), *_costs(x))
        for label, x in layouts.items()
    ]
    options = [(label, Flags(flags(x.options))) for label, x in layouts.items()]
    if any(layout.costs for layout in layouts.values()):
        return [Table((*head, *_COSTS), ">" * 10, rows), Table([], "><", options)]
    return [Table((*head, "options"), ">>>><", [(*r, o) for r, (_, o) in zip(rows, options)])]


def _other_launches(found: Layouts, layouts: Mapping[str, Layout]) -> list[Block]:
    """Only a page has room for them."""
    others = {
        label: layout for label, layout in layouts.items() if label != "1" or not found.launch
    }
    if not others or (launch_for := found.launch_for) is None:
        return []

    def content() -> list[tuple[str, Flags, Sequence[Snippet]]]:
        return [(label, Flags(flags(x.options)), launch_for(x)) for label, x in others.items()]

    return [View("launches.html", content=content)]


def _costs(layout: Layout) -> list[Cell]:
    if (costs := layout.costs) is None:
        return []
    shares = (costs.repeated_flops_fraction, costs.bubble_fraction)
    sizes = (costs.inside_node_bytes, costs.between_nodes_bytes, costs.to_host_bytes)
    return [
        f"{costs.relative_cost:,.2f}",
        *(f"{share:.1%}" if share else "-" for share in shares),
        *(Bytes(size) if size else "-" for size in sizes),
    ]


def _chart(found: Layouts, layouts: Mapping[str, Layout]) -> list[Block]:
    blocks: list[Block] = [_RANKING] if any(layout.costs for layout in layouts.values()) else []
    if layouts and found.budget:
        caption = "Further left is cheaper, and lower requires less memory."
        if found.numerics:
            caption += " An N changes the numerics."
        points = partial(layout_chart, layouts, found.budget)
        blocks.append(View("layouts.html", caption=caption, content=points))
    return blocks


def flags(options: Mapping[str, Any]) -> str:
    words = (
        flag(name) + ("" if value is True else f" {shlex.quote(str(value))}")
        for name, value in options.items()
    )
    return " ".join(words) or "no more options"


def devices_text(count: int) -> str:
    return "one device" if count == 1 else f"{count:,} devices"


def _at_most(count: int) -> str:
    return f"up to {devices_text(count)}" if count > 1 else devices_text(count)


def verdict_text(found: Layouts) -> str:
    if found.fits:
        return f"It fits. The best layout takes {devices_text(found.layouts[0].devices)}."
    if found.layouts:
        return "These layouts may fit. The notes say why that is not settled."
    if found.fits is None:
        return "No layout was found in the time."
    return f"No layout fits on {_at_most(found.devices)}."


def nearest_text(nearest: Nearest) -> str:
    layout, parts = nearest.layout, sorted(nearest.at_peak.items(), key=lambda part: -part[1])
    sizes = ", ".join(f"{format_size(size)} of {name}" for name, size in parts if size)
    return (
        f"The nearest is {format_size(max(-layout.spare_bytes, 1))} over, with "
        f"{flags(layout.options)}. Its peak, at {nearest.where}, has {sizes}."
    )


def _fewest_text(found: Layouts) -> str:
    if found.fewest:
        count, options = devices_text(found.fewest.devices), flags(found.fewest.options)
        return f"The fewest that were found to do are {count}, with {options}."
    if found.fits is False and found.ran_out:
        return "Time ran out before the fewest devices that would do were found."
    return "No number of these devices was found that would do." if found.nearest else ""


def remedy_section(plan: Plan) -> Section:
    def advice() -> list[Block]:
        return [_remedy_text(plan.best_fit)]

    return Section("How to make it fit", advice, place="closing", is_for_planned_dims=True)


def _remedy_text(remedy: Remedy | None) -> str:
    if remedy is None:
        return ""
    layout, own = remedy.layout, devices_text(remedy.devices)
    if layout is None and remedy.is_complete:
        return (
            f"No combination fits on {own}. liverange fit gives the fewest devices that would do."
        )
    if layout is None:
        return f"A short search found nothing that fits on {own}. liverange fit searches further."
    how = f"{flags(layout.options)}, which leaves {format_size(layout.spare_bytes)}"
    if layout.host_bytes:
        how += f", and takes {format_size(layout.host_bytes)} of the host for each device"
    if layout.devices > remedy.devices:
        return f"No combination fits on {own}. It fits on {layout.devices:,}, with {how}."
    if layout.numerics:
        return f"On {own} it fits only with a change to the numerics: {how}."
    best = "The best combination" if remedy.is_complete else "A combination"
    return f"{best} that fits on {own} is {how}. liverange fit has others."


def layout_table(found: Layouts) -> list[Sequence[object]]:
    figures = ("devices", "peak_bytes", "required_bytes", "spare_bytes", "host_bytes")
    costs = Costs.__slots__
    rows: list[Sequence[object]] = [("options", "changes_numerics", *figures, *costs)]
    for x in (*found.layouts, *found.numerics):
        own = (getattr(x, name) for name in figures)
        rows.append(
            (flags(x.options), bool(x.numerics), *own, *(getattr(x.costs, n, None) for n in costs))
        )
    return rows
