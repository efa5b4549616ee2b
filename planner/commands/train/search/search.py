"""Three questions of a space: what fits at least cost, what comes nearest, and what it takes."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

from liverange.analysis.saved_activations import by_category
from liverange.analysis.usage import Usage
from liverange.commands.search_budget import MOST_DEVICES, Effort, Limits
from liverange.commands.train.run import TrainingRun
from liverange.commands.train.search.space import MESH, Space
from liverange.commands.train.search.tree import Branch, Leaf, Tree, best_first
from liverange.commands.train.stages import Stage
from liverange.jobs.footprint import Footprint
from liverange.results.layouts import Layout, Nearest
from liverange.support.errors import UsageError
from liverange.support.progress import reported_as

_DEAREST = 2.0
"""No layout is listed that costs more than so many times the best."""
_LEANER = 0.85
"""A mesh is listed again only with a floor below this share of its last."""
_PATIENCE = 24
"""Plans that may fail before the search turns to layouts with more room, or stops its list."""
_TRIES_A_COUNT = 4

_Usages = list[tuple[Stage, Usage]]


@dataclass(eq=False)
class Search:
    tree: Tree
    limits: Limits
    _misses: list[int] = field(default_factory=list)
    """For each plan that failed, by how much its floor was too low at least."""

    @property
    def effort(self) -> Effort:
        return self.tree.effort

    def over(self, space: Space) -> "Search":
        """The same search of another space, with costs on the same scale."""
        tree = self.tree
        other = Tree(
            space, tree.target, tree.cluster, tree.devices, tree.effort, tree.sequence_seconds
        )
        return Search(other, self.limits)

    def cheapest(self, most: int) -> Iterator[Layout]:
        """Layouts that fit, from the least cost up. If none is given, none in the space fits."""
        listed: dict[tuple[int, ...], int] = {}
        dearest, deferred, misses = float("inf"), list[Leaf](), 0

        def cost(node: Branch | Leaf) -> float | None:
            return node.cost if node.cost <= dearest and self._may_fit(node) else None

        leaves = best_first(self.tree.roots(1, self.tree.devices), cost, self.effort.check)
        for leaf in chain(self._roomy_first(leaves, deferred), deferred):
            mesh = tuple(leaf.choice[name] for name in (*MESH, "ep"))
            if leaf.cost > dearest or leaf.floor > _LEANER * listed.get(mesh, float("inf")):
                continue
            plans, layout = self.effort.plans, self._fitting(leaf)
            if layout:
                listed[mesh], dearest = leaf.floor, min(dearest, _DEAREST * leaf.cost)
            yield from [layout] if layout else []
            misses += bool(listed) and not layout and self.effort.plans > plans
            if (most := most - bool(layout)) == 0 or misses > _PATIENCE:
                return

    def _roomy_first(self, leaves: Iterator[Leaf], deferred: list[Leaf]) -> Iterator[Leaf]:
        """Where floors keep proving too low, the layouts that barely pass theirs can wait."""
        for leaf in leaves:
            misses = sorted(self._misses) if len(self._misses) > _PATIENCE else [0]
            if leaf.floor + misses[len(misses) // 2] > self.limits.on(leaf.devices).for_tensors:
                deferred.append(leaf)
            else:
                yield leaf

    def nearest(self) -> Nearest | None:
        """The layout of the lowest peak, among those with the lowest floors."""
        best: tuple[int, float, Leaf, _Usages] | None = None

        def floor(node: Branch | Leaf) -> tuple[int, float] | None:
            is_out = (best and node.floor >= best[0]) or not self._has_host_room(node)
            return None if is_out else (node.floor, node.cost)

        leaves = best_first(self.tree.roots(1, self.tree.devices), floor, self.effort.check)
        for _, leaf in zip(range(_PATIENCE), leaves):
            if (usages := self._planned(leaf, best[0] if best else None)) is not None:
                found = (max(usage.peak or 0 for _, usage in usages), leaf.cost, leaf, usages)
                best = min(best or found, found, key=lambda found: found[:2])
        if best is None:
            return None
        leaf, usages = best[2:]
        fullest = max((usage for _, usage in usages), key=lambda usage: usage.peak or 0)
        layout = self._layout(leaf, usages, self._run(leaf).footprint(usages))
        return Nearest(layout, by_category(fullest), fullest.trace.name_at(fullest.peak_step or 0))

    def on_more_devices(self) -> Layout | None:
        """At each number of devices, from the fewest up, those with the lowest floors are tried."""
        tries, least = Counter[int](), self.tree.devices + 1

        def devices(node: Branch | Leaf) -> tuple[int, int, float] | None:
            is_spent = isinstance(node, Leaf) and tries[node.devices] >= _TRIES_A_COUNT
            is_out = is_spent or not self._may_fit(node)
            return None if is_out else (node.devices, node.floor, node.cost)

        while least <= MOST_DEVICES:
            roots = self.tree.roots(least, 2 * (least - 1))
            for leaf in best_first(roots, devices, self.effort.check):
                tries[leaf.devices] += 1
                if layout := self._fitting(leaf):
                    return layout
            least = 2 * least - 1
        return None

    def _may_fit(self, node: Branch | Leaf) -> bool:
        limit = self.limits.on(node.devices)
        return node.floor <= limit.for_tensors and self._has_host_room(node)

    def _has_host_room(self, node: Branch | Leaf) -> bool:
        return not isinstance(node, Leaf) or self.limits.host_holds(node.host_floor)

    def _run(self, leaf: Leaf) -> TrainingRun:
        limit = self.limits.on(leaf.devices)
        return TrainingRun(self.tree.space.model, leaf.setup, self.tree.target, None, 0, limit)

    def _planned(self, leaf: Leaf, most: int | None) -> _Usages | None:
        """Every distinct stage, unless one of them has a higher peak than `most`."""
        self.effort.spend()
        progress = f"Planning layout {self.effort.plans} of the {self.tree.leaves:,} so far"
        sizes, usages = {"batch": leaf.choice["batch"], "seq": self.tree.space.seq}, _Usages()
        try:
            with reported_as(progress):
                for stage, usage in self._run(leaf).quickly(sizes):
                    if most is not None and (usage.peak or 0) > most:
                        self._misses.append((usage.peak or 0) - leaf.floor)
                        return None
                    usages.append((stage, usage))
        except UsageError as error:  # Such as a model that cannot be cut there.
            self.tree.refusal = self.tree.refusal or error
            return None
        return usages if self.limits.host_holds(_host_bytes(usages)) else None

    def _fitting(self, leaf: Leaf) -> Layout | None:
        run = self._run(leaf)
        most = run.limit.for_tensors
        if leaf.floor > most or (usages := self._planned(leaf, most)) is None:
            return None
        footprints = map(run.footprint(usages).under, self.limits.with_each_allocator(run.limit))
        if footprint := next((each for each in footprints if each.fits is not False), None):
            return self._layout(leaf, usages, footprint)
        self._misses.append(most - leaf.floor + 1)
        return None

    def _layout(self, leaf: Leaf, usages: _Usages, footprint: Footprint) -> Layout:
        options = self.tree.space.options(leaf.choice) | self.limits.options_for(footprint.limit)
        peak = max(usage.peak or 0 for _, usage in usages)
        return Layout(
            options=options,
            devices=leaf.devices,
            peak_bytes=peak,
            required_bytes=footprint.required or 0,
            spare_bytes=footprint.judged().spare or 0,
            host_bytes=_host_bytes(usages),
            costs=leaf.costs,
        )


def _host_bytes(usages: _Usages) -> int:
    return max(usage.host_peak or 0 for _, usage in usages)
