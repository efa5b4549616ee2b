"""The result of `fit`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from liverange.frameworks.launch.snippet import Snippet
from liverange.jobs.devices import Budget
from liverange.results.base import FORMAT, Result, as_dict


@dataclass(frozen=True, slots=True)
class Costs:
    """Of one training step. Bytes are those of one device on the slowest stage."""

    repeated_flops_fraction: float
    bubble_fraction: float
    """The share of a pipeline's time that its stages wait, unequal stages included."""
    inside_node_bytes: int
    between_nodes_bytes: int
    to_host_bytes: int
    """Moved in both directions."""
    relative_cost: float
    """All of them as time, over that of the FLOPs alone on all the devices. It only ranks."""


@dataclass(frozen=True, slots=True)
class Layout:
    options: Mapping[str, Any]
    """The keywords of `train` or `serve` that give this plan, beside the question's own."""
    devices: int
    peak_bytes: int
    required_bytes: int
    spare_bytes: int
    """Below 0 if it does not fit. With a pool, the part of that which the sequences leave."""
    fits: bool | None = True
    """None where `train` or `serve` would leave the verdict open."""
    doubts: Sequence[str] = ()
    """Why they would, unless the plan is a lower bound."""
    host_bytes: int = 0
    costs: Costs | None = None
    numerics: Mapping[str, Any] = field(default_factory=dict)
    """Those of the options that change the results."""

    def to_dict(self) -> dict[str, Any]:
        lists: dict[str, Any] = {"options": dict(self.options), "numerics": dict(self.numerics)}
        lists["doubts"] = list(self.doubts)
        return as_dict(self) | lists | {"costs": self.costs and as_dict(self.costs)}


@dataclass(frozen=True, slots=True)
class Nearest:
    """The layout of the lowest peak, where none fits."""

    layout: Layout
    at_peak: Mapping[str, int]
    """Bytes by category."""
    where: str
    """The operator at the peak."""

    def to_dict(self) -> dict[str, Any]:
        return self.layout.to_dict() | {"at_peak": dict(self.at_peak), "peak_node": self.where}


@dataclass(frozen=True, slots=True)
class Remedy:
    """What a short search offers a plan that does not fit."""

    layout: Layout | None
    is_complete: bool
    """Whether all that would have been better has been ruled out."""
    devices: int
    """The plan's own. A layout that serves may take more."""

    def to_dict(self) -> dict[str, Any]:
        return {"layout": self.layout and self.layout.to_dict(), "is_complete": self.is_complete}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Layouts(Result):
    name: str
    command: str
    """`train` or `serve`."""
    question: str
    """In words."""
    budget: Budget | None
    """None where each device in the table was tried."""
    devices: int
    layouts: Sequence[Layout]
    """Those that fit, the best first."""
    numerics: Sequence[Layout] = ()
    """For each change to the numerics that helps, its best layout."""
    nearest: Nearest | None = None
    fewest: Layout | None = None
    """If none fits: one on the fewest devices that were found to do."""
    is_complete: bool = True
    """False if time ran out before the list of layouts was settled."""
    ran_out: bool = False
    """Whether it ran out at all, perhaps only in the search for `nearest` or `fewest`."""
    plans: int = 0
    """How many layouts were planned."""
    considered: int = 0
    """How many were looked at one by one. Others were ruled out in groups."""
    launch: Sequence[Snippet] = ()
    """What to paste to run the first layout."""
    launch_for: Callable[[Layout], Sequence[Snippet]] | None = None
    """The same for any layout."""
    warnings: Sequence[str] = ()

    @property
    def fits(self) -> bool | None:
        if self.layouts:
            return self.layouts[0].fits
        return False if self.is_complete else None

    @property
    def best(self) -> Layout | None:
        """The first that fits, or else the nearest."""
        return self.layouts[0] if self.layouts else self.nearest.layout if self.nearest else None

    @property
    def budget_bytes(self) -> int | None:
        return self.budget.size if self.budget else None

    def to_dict(self) -> dict[str, Any]:
        plain = ("command", "devices", "budget_bytes", "fits", "is_complete", "plans", "considered")
        return {
            "format": FORMAT,
            "model": self.name,
            **{name: getattr(self, name) for name in plain},
            "layouts": [layout.to_dict() for layout in self.layouts],
            "numerics": [layout.to_dict() for layout in self.numerics],
            "nearest": self.nearest and self.nearest.to_dict(),
            "fewest": self.fewest and self.fewest.to_dict(),
            "launch": [as_dict(part) | {"notes": list(part.notes)} for part in self.launch],
            "warnings": list(self.warnings),
        }
