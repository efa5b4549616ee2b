"""Training as a problem for the layout search: its candidates, and how one is planned."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import median_high

from liverange.analysis.saved_activations import by_category
from liverange.commands.layout_search import (
    PATIENCE,
    Candidate,
    Choice,
    Evaluation,
    LayoutProblem,
    Node,
)
from liverange.commands.train.run import TrainingRun
from liverange.commands.train.search.tree import Tree
from liverange.support.errors import UsageError
from liverange.support.progress import reported_as


@dataclass(eq=False)
class TrainingProblem(LayoutProblem):
    trees: Sequence[Tree]
    """One for each framework. They share the devices, the limits and the effort."""
    _misses: list[int] = field(default_factory=list)
    """For each plan that failed, by how much its lower bound was too low at least."""

    def __post_init__(self) -> None:
        self.effort, self.limits = self.trees[0].effort, self.trees[0].limits

    def roots(self, least: int, most: int) -> Iterable[Node]:
        return (root for tree in self.trees for root in tree.roots(least, most))

    def tree_of(self, choice: Choice) -> Tree:
        own = (tree for tree in self.trees if tree.space.setup.framework == choice.get("framework"))
        return next(own, self.trees[0])

    def may_fit(self, node: Node) -> bool:
        return node.lower_bound <= self._room(node)

    def is_unlikely(self, candidate: Candidate) -> bool:
        miss = median_high(self._misses) if len(self._misses) > PATIENCE else 0
        return candidate.lower_bound + miss > self._room(candidate)

    def evaluations(self, candidate: Candidate) -> Iterator[Evaluation]:
        room = self._room(candidate)
        if found := self.leanest(candidate, room):
            yield found
            self._misses.append(room - candidate.lower_bound + 1)  # Its allocator needs more.

    def leanest(self, candidate: Candidate, most: int | None) -> Evaluation | None:
        tree, choice = self.tree_of(candidate.choice), candidate.choice
        self.effort.spend()
        limit, usages = self.limits.on(candidate.devices), []
        run = TrainingRun(
            tree.space.model, tree.space.setup_of(choice), tree.target, None, 0, limit
        )
        try:
            with reported_as(f"Planning layout {self.effort.plans} of the {tree.leaves:,} so far"):
                for stage, usage in run.quickly({"batch": choice["batch"], "seq": tree.space.seq}):
                    if most is not None and (usage.peak or 0) > most:
                        self._misses.append((usage.peak or 0) - candidate.lower_bound)
                        return None
                    usages.append((stage, usage))
        except UsageError as error:  # Such as a model that cannot be cut there.
            tree.refusal = tree.refusal or error
            return None
        host = max(usage.host_peak or 0 for _, usage in usages)
        if not self.limits.host_holds(host):
            return None
        fullest = max((usage for _, usage in usages), key=lambda usage: usage.peak or 0)
        options, at_peak = tree.space.options(choice), partial(by_category, fullest)
        return Evaluation(options, run.footprint(usages), fullest, at_peak, host)

    def other_numerics(self) -> Iterator[tuple[Choice, LayoutProblem]]:
        """Their costs are on the same scale as this one's."""
        changes = [(change, tree) for tree in self.trees for change in tree.space.other_numerics()]
        by_change: dict[tuple[tuple[str, object], ...], list[Tree]] = defaultdict(list)
        for change, tree in changes:
            changed = replace(tree.space, setup=replace(tree.space.setup, **change))
            by_change[tuple(change.items())].append(replace(tree, space=changed))
        return ((dict(change), TrainingProblem(trees)) for change, trees in by_change.items())

    def _room(self, node: Node) -> int:
        return self.limits.on(node.devices).for_tensors
