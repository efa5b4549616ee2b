"""`--recompute auto`: the least repeated work with which a stage fits its budget."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate, groupby

from liverange.analysis.usage import Usage
from liverange.commands.train.stages import Stage
from liverange.ir.graph import Graph
from liverange.results.training import CurvePoint, Recomputed
from liverange.support.bisection import last_true
from liverange.support.progress import report_progress
from liverange.transforms.training.min_cut import Choice, choices
from liverange.transforms.training.recompute import repeated_fraction
from liverange.transforms.training.step import TrainingStep


class AutoRecompute:
    """Takes the cheapest choices first. Each candidate's peak comes from planning its graph."""

    def __init__(
        self, stage: Stage, measure: Callable[[Graph], Usage], fits: Callable[[Usage], bool]
    ) -> None:
        self._stage, self._measure, self._fits = stage, measure, fits
        all_saved = measure(stage.step_without({}).graph)
        self._tried = {0: (all_saved.peak or 0, fits(all_saved))}
        self._number = number = all_saved.number
        found = (choices(chunk.graph, lambda size: number(size) or 0) for chunk in stage.chunks)
        self._choices: list[Choice] = sorted((c for cs in found for c in cs), key=lambda c: c.price)
        runs = (len(list(run)) for _, run in groupby(self._choices, lambda c: c.price))
        self._levels = list(accumulate(runs, initial=0))
        self._taken = self._fewest()
        self.step = self._step(self._taken)

    def curve(self) -> list[CurvePoint]:
        """Memory against extra work, at the choice made and at each price that helps."""
        points: list[CurvePoint] = []
        for count in sorted({*self._levels, self._taken}):
            is_notable = not points or self._peak(count) < 0.995 * points[-1].peak_bytes
            if is_notable or count == self._taken:
                fraction = repeated_fraction(self._step(count).graph, self._number)
                points.append(CurvePoint(fraction or 0.0, self._peak(count)))
        return points

    def recomputed(self) -> list[Recomputed]:
        layers: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for choice in self._in_force(self._taken):
            nodes = (n for chunk in self._stage.chunks for n in chunk.graph.nodes)
            repeated = (
                n for n in nodes if not n.op.view and not choice.dropped.isdisjoint(n.writes)
            )
            modules = (
                n.scope.removeprefix(choice.layer).lstrip(".") or "residual" for n in repeated
            )
            layers[tuple(dict.fromkeys(modules))].append(int(choice.layer.rpartition(".")[2]))
        return sorted(
            (Recomputed(sorted(found), list(m)) for m, found in layers.items()),
            key=lambda r: r.layers,
        )

    def _fewest(self) -> int:
        """How many choices it takes to fit, or failing that to get as low as it can."""
        fitting = self._first(lambda count: self._try(count)[1])
        if fitting is not None:
            return fitting
        lowest = min(map(self._peak, self._levels))
        return self._first(lambda count: self._peak(count) <= lowest) or 0

    def _first(self, is_enough: Callable[[int], bool]) -> int | None:
        before = -1
        for level in self._levels:
            if is_enough(level):
                return last_true(lambda count: not is_enough(count), before, level - 1) + 1
            before = level
        return None

    def _in_force(self, count: int) -> Sequence[Choice]:
        return list({choice.layer: choice for choice in self._choices[:count]}.values())

    def _step(self, count: int) -> TrainingStep:
        dropped = (tensor for choice in self._in_force(count) for tensor in choice.dropped)
        return self._stage.step_without({tensor: tensor for tensor in dropped})

    def _peak(self, count: int) -> int:
        return self._try(count)[0]

    def _try(self, count: int) -> tuple[int, bool]:
        if count not in self._tried:
            report_progress(f"Choosing what to recompute: {len(self._tried)} plans tried")
            usage = self._measure(self._step(count).graph)
            self._tried[count] = usage.peak or 0, self._fits(usage)
        return self._tried[count]
