"""A `DryRunPlan`: the plan of a script that was run on the mock GPU."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

from liverange.analysis.trace import Buffer
from liverange.frontends.dry_run.recording import Site
from liverange.ir.tensors import Role, Tensor
from liverange.jobs.verdict import Verdict
from liverange.results.base import as_dict
from liverange.results.plan import Plan
from liverange.support.notes import Note

_KIND_OF_ROLE = {Role.WEIGHT: "weights", Role.GRADIENT: "gradients", Role.OPTIMIZER: "optimizer"}
_KIND_OF_PHASE = {
    **dict.fromkeys(("forward", "evaluation", "generation"), "activations"),
    **dict.fromkeys(("backward", "optimizer"), "temporaries"),
}


@dataclass(frozen=True, slots=True)
class LineAtPeak:
    """What one line of code allocated, of one kind, that is alive at the peak."""

    line: str
    source: str
    within: str
    """The line of a library that it led to, if any."""
    kind: str
    tensors: int
    bytes: int


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DryRunPlan(Plan):
    script: list[str]
    """The script and its arguments."""
    ended_by: str
    """`finished`, `steps` or `time limit`."""
    optimizer_steps: int
    peak_phase: str
    peak_line: str
    peak_optimizer_step: int
    """The step in which the peak falls, from 1. Past `optimizer_steps`, it comes after the last."""
    expandable_required_bytes: int | None
    """What it requires with expandable segments."""
    sites: dict[Tensor, Site] = field(repr=False)

    @cached_property
    def verdict(self) -> Verdict:
        """Where it is open, it names what the run could not know."""
        verdict, graph = self.basis.footprint.judged(), self.basis.graph
        if verdict.reason != "unknown-size":
            return verdict
        return replace(verdict, reason="doubted", causes=cast(Sequence[Note], graph.omissions))

    @cached_property
    def weight_bytes(self) -> int | None:
        """The most at one time, since a script may load, convert and free weights."""
        usage = self.basis.usage
        weights = [buffer for buffer in usage.trace.buffers if buffer.role is Role.WEIGHT]
        return max(usage.timeline(weights) or [0])

    @cached_property
    def peak_by_line(self) -> list[LineAtPeak]:
        """The largest first."""
        usage = self.basis.usage
        alive: Sequence[Buffer] = usage.trace.alive_at(usage.peak_step or 0)
        sizes, counts = Counter[tuple[str, str, str, str]](), Counter[tuple[str, ...]]()
        for buffer, size in zip(alive, usage.sizes(alive)):
            site = self.sites[buffer.tensors[0]]
            kind = _KIND_OF_ROLE.get(buffer.role) or _KIND_OF_PHASE.get(site.phase, "other")
            key = (site.line, site.source, site.within, kind)
            sizes[key] += size
            counts[key] += 1
        return [LineAtPeak(*key, counts[key], size) for key, size in sizes.most_common()]

    @property
    def peak_by_kind(self) -> dict[str, int]:
        sizes = Counter[str]()
        for row in self.peak_by_line:
            sizes[row.kind] += row.bytes
        return dict(sizes.most_common())

    def to_dict(self) -> dict[str, Any]:
        own = {
            "script": self.script,
            "ended_by": self.ended_by,
            "optimizer_steps": self.optimizer_steps,
            "peak_phase": self.peak_phase,
            "peak_line": self.peak_line,
            "peak_optimizer_step": self.peak_optimizer_step,
            "expandable_required_bytes": self.expandable_required_bytes,
            "peak_by_kind": self.peak_by_kind,
            "peak_by_line": list(map(as_dict, self.peak_by_line)),
        }
        return {**super().to_dict(), **own}
