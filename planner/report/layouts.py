"""The layouts that `fit` found, and what `train` and `serve` say of the best of them."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from liverange.frameworks.launch.snippet import Snippet
from liverange.report import text
from liverange.results.layouts import Costs, Layout, Layouts, Nearest, Remedy
from liverange.support.options import flag
from liverange.support.units import format_size

RANKING = (
    "The cost turns these into time at an H100 node's nominal rates, over that of the FLOPs alone. "
    "It is a ranking, and no promise of speed. Bytes are one device's, in a step."
)
TO_RUN = "To run the first layout"
TRAINING_HEAD = ("cost", "repeated", "bubble", "in node", "between", "to host")


def flags(options: Mapping[str, Any]) -> str:
    words = (
        flag(name) + ("" if value is True else f" {shlex.quote(str(value))}")
        for name, value in options.items()
    )
    return " ".join(words) or "no more options"


def devices_text(count: int) -> str:
    return "one device" if count == 1 else f"{count:,} devices"


def subject(found: Layouts) -> str:
    return f"{'Training' if found.command == 'train' else 'Serving'} {found.name}"


def where(found: Layouts) -> str:
    kind = f": {text.budget_text(found.budget)}" if found.budget else " of each kind"
    return f"{'up to ' * (found.devices > 1)}{devices_text(found.devices)}{kind}"


def verdict_text(found: Layouts) -> str:
    if found.fits:
        return f"It fits. The best layout takes {devices_text(found.layouts[0].devices)}."
    if found.layouts:
        return "These layouts may fit. The notes say why that is not settled."
    if found.fits is None:
        return "No layout was found in the time."
    return f"No layout fits on {'up to ' * (found.devices > 1)}{devices_text(found.devices)}."


def cost_cells(costs: Costs | None) -> list[str]:
    if costs is None:
        return []
    shares = (costs.repeated_flops_fraction, costs.bubble_fraction)
    sizes = (costs.inside_node_bytes, costs.between_nodes_bytes, costs.to_host_bytes)
    return [
        f"{costs.relative_cost:,.2f}",
        *(f"{share:.1%}" if share else "-" for share in shares),
        *(format_size(size) if size else "-" for size in sizes),
    ]


def nearest_text(nearest: Nearest) -> str:
    layout, parts = nearest.layout, sorted(nearest.at_peak.items(), key=lambda part: -part[1])
    sizes = ", ".join(f"{format_size(size)} of {name}" for name, size in parts if size)
    return (
        f"The nearest is {format_size(max(-layout.spare_bytes, 1))} over, with "
        f"{flags(layout.options)}. Its peak, at {nearest.where}, has {sizes}."
    )


def fewest_text(found: Layouts) -> str:
    if found.fewest:
        count, options = devices_text(found.fewest.devices), flags(found.fewest.options)
        return f"The fewest that were found to do are {count}, with {options}."
    if found.fits is False and found.ran_out:
        return "Time ran out before the fewest devices that would do were found."
    return "No number of these devices was found that would do." if found.nearest else ""


def effort_text(found: Layouts) -> str:
    return f"Layouts looked at: {found.considered:,}. Planned in full: {found.plans:,}."


def remedy_text(remedy: Remedy | None) -> str:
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


def layouts_text(found: Layouts) -> str:
    shown = [*found.layouts, *found.numerics]
    others = list(_listed(found, found.numerics, "N"))
    return text.sections(
        text.paragraph(f"{subject(found)}, {found.question}, on {where(found)}"),
        text.paragraph(verdict_text(found)),
        list(_listed(found, found.layouts, "")),
        text.paragraph(nearest_text(found.nearest)) if found.nearest else [],
        text.paragraph(fewest_text(found)),
        ["With a change to the numerics:", *others] if others else [],
        text.paragraph(RANKING) if any(layout.costs for layout in shown) else [],
        [TO_RUN + ":"] * bool(found.launch),
        *map(_pasted, found.launch),
        [effort_text(found)],
        text.warning_lines(found.warnings),
    )


def _pasted(snippet: Snippet) -> list[str]:
    """Not wrapped, since it is to be copied."""
    lines = [f"  {text.printable(line)}" for line in snippet.text.splitlines()]
    return [f"{snippet.title}:", *lines, *text.warning_lines(snippet.notes)]


def _listed(found: Layouts, layouts: Sequence[Layout], mark: str) -> Iterator[str]:
    if not layouts:
        return
    head = ("", "devices", "required", "to spare")
    rows = [
        (
            f"{mark}{place}",
            f"{x.devices:,}",
            format_size(x.required_bytes),
            format_size(x.spare_bytes),
        )
        for place, x in enumerate(layouts, 1)
    ]
    if layouts[0].costs is None:
        with_options = ((*row, flags(x.options)) for row, x in zip(rows, layouts))
        yield from text.table([(*head, "options"), *with_options], ">>>><")
        return
    costs = ((*row, *cost_cells(x.costs)) for row, x in zip(rows, layouts))
    yield from text.table([(*head, *TRAINING_HEAD), *costs], ">" * 10)
    yield ""
    for row, layout in zip(rows, layouts):
        yield from text.paragraph(flags(layout.options), f"  {row[0]}  ")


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
