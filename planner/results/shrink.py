"""The result of `shrink`."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from liverange.results.base import FORMAT, Result
from liverange.results.plan import Plan
from liverange.support.files import PathLike
from liverange.support.protection import protecting


@dataclass(frozen=True)
class Change:
    """A figure of the model as it was, and as it is saved."""

    before: int
    after: int


@dataclass(frozen=True)
class Rewrite:
    """One thing that was done to the model. The fields from `axis` on are a region's."""

    kind: Literal["chunks", "strips", "recompute", "order", "offsets"]
    module: str = ""
    nodes: int = 0
    first_node: str = ""
    last_node: str = ""
    tensor: str = ""
    """What it makes last. The axis and the lengths are this tensor's."""
    axis: int | None = None
    dimension: str | None = None
    """The name or the formula of the axis's length, if that is dynamic."""
    length: int | None = None
    chunk: int | None = None
    halo: int | None = None
    """On both sides together."""
    pieces: int | None = None
    depth: int = 0
    """How many of the regions before it in the list it lies within."""


@dataclass(frozen=True)
class Proof:
    """What came of running the model before and after, on random inputs."""

    difference: float
    """The largest that any output had, as a share of its largest value."""
    shapes: list[dict[str, list[int]]]
    """The input shapes of each run."""


@dataclass(frozen=True, eq=False, repr=False)
class Shrunk(Result):
    """A model before and after. `after` is the plan of the saved file, read back from disk."""

    before: Plan
    after: Plan
    path: Path | None
    write: Callable[[Path], "Shrunk"]
    rewrites: list[Rewrite] = field(default_factory=list)
    extra_work: float = 0
    """The FLOPs that were added, as a share of the model's."""
    proof: Proof | None = None
    """None if the two were not run. A warning then says why, unless nothing was changed."""
    obstacles: list[str] = field(default_factory=list)
    """If it does not fit, or nothing helped: what keeps the memory from being lower."""
    candidates: int = 0
    """How many were planned."""
    notes: list[str] = field(default_factory=list)

    @property
    def plans(self) -> dict[str, Plan]:
        return {"before": self.before, "after": self.after}

    @property
    def required_bytes(self) -> Change:
        return Change(self.before.required_bytes or 0, self.after.required_bytes or 0)

    @property
    def peak_bytes(self) -> Change:
        return Change(self.before.peak_bytes or 0, self.after.peak_bytes or 0)

    @property
    def budget_bytes(self) -> int | None:
        return self.after.budget_bytes

    @property
    def fits(self) -> bool | None:
        return self.after.fits

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys([*self.before.warnings, *self.notes]))

    def save(self, path: PathLike) -> "Shrunk":
        """Write and prove the model. Returns this result with the figures of that file."""
        with protecting(self):
            saved = self.write(Path(path))
        saved.input_files.update(self.input_files)
        return saved

    def to_dict(self) -> dict[str, Any]:
        """The JSON of this result."""
        return {
            "format": FORMAT,
            "target": self.after.target,
            "dims": self.before.dims,
            "accuracy": self.after.accuracy,
            "saved": self.path and str(self.path),
            "required_bytes": asdict(self.required_bytes),
            "peak_bytes": asdict(self.peak_bytes),
            "budget_bytes": self.budget_bytes,
            "fits": self.fits,
            "rewrites": list(map(asdict, self.rewrites)),
            "extra_work": self.extra_work,
            "proof": self.proof and asdict(self.proof),
            "obstacles": self.obstacles,
            "candidates": self.candidates,
            "warnings": self.warnings,
        }
