"""`--recompute auto` for a model that can checkpoint only whole modules: the fewest that fit."""

from collections import Counter
from collections.abc import Callable, Sequence

from liverange.analysis.usage import Usage
from liverange.ir.blocks import Blocks
from liverange.results.training import CurvePoint, Recomputed, StageUsage
from liverange.support.bisection import bisect_last
from liverange.support.progress import report_progress
from liverange.transforms.training.recompute import repeated_fraction

Attempt = Callable[[Sequence[str]], tuple[StageUsage, bool]]
"""Plans the step with these modules checkpointed, and says whether it fits."""


class AutoCheckpoint:
    """The modules that save most go first, and a bisection finds how many it takes."""

    def __init__(self, modules: Sequence[str], attempt: Attempt) -> None:
        self._modules, self._attempt = modules, attempt
        plain, fits = attempt(())
        self._order = _by_saving(plain, modules)
        self._tried: dict[int, Usage] = {0: plain.usage}
        self.chosen = [] if fits else self._order[: self._fewest()]

    def recomputed(self) -> list[Recomputed]:
        chosen = {index: name for index, name in enumerate(self._modules) if name in self.chosen}
        return [Recomputed(list(chosen), list(chosen.values()))] if chosen else []

    def curve(self) -> list[CurvePoint]:
        usages = (self._tried[count] for count in sorted(self._tried))
        return [
            CurvePoint(repeated_fraction(u.lifetimes.graph, u.number) or 0.0, u.peak or 0)
            for u in usages
        ]

    def _fewest(self) -> int:
        """If none are enough, the count with the lowest peak."""
        if self._fails(len(self._modules)):
            return min(self._tried, key=lambda count: self._tried[count].peak or 0)
        return bisect_last(self._fails, 0, len(self._modules) - 1) + 1

    def _fails(self, count: int) -> bool:
        report_progress(f"Choosing what to checkpoint: {count} of {len(self._modules)} modules")
        stage, fits = self._attempt(self._order[:count])
        self._tried[count] = stage.usage
        return not fits


def _by_saving(stage: StageUsage, modules: Sequence[str]) -> list[str]:
    block_of, saved = Blocks(tuple(modules)).of, Counter[str]()
    for buffer, module in stage.saved:
        saved[block_of(module)] += stage.usage.number(buffer.size) or 0
    return sorted(modules, key=lambda name: -saved[name])
