"""What `fit` finds for any problem: the layouts that fit, or else what comes nearest."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from liverange.commands.layout_search import LayoutProblem, cheapest, nearest, on_more_devices
from liverange.results.layouts import Layout
from liverange.support.errors import UsageError

LISTED = 5


def searched(
    problem: LayoutProblem,
    devices: int,
    other_numerics: Callable[[Layout | None], Iterable[Layout]],
    why_none: Callable[[], UsageError],
) -> dict[str, Any]:
    """The fields of `Layouts` that the search gives. `other_numerics` is given the best layout."""
    effort, layouts, numerics = problem.effort, list[Layout](), list[Layout]()
    found: dict[str, Any] = {"devices": devices, "layouts": layouts, "numerics": numerics}
    with effort.lasting():
        layouts.extend(islice(cheapest(problem, devices), LISTED))
    layouts.sort(key=lambda layout: layout.fits is None)  # Those that surely fit come first.
    found["is_complete"] = not (effort.ran_out or (layouts and effort.hurried))
    with effort.lasting():
        if not layouts and not found.setdefault("nearest", nearest(problem, devices)):
            raise why_none()
        numerics.extend(other_numerics(layouts[0] if layouts else None))
        found["fewest"] = None if layouts else on_more_devices(problem, devices)
    return found | {"ran_out": effort.ran_out, "plans": effort.plans}
