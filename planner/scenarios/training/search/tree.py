"""The space as a tree, which is opened only where a search looks.

A branch promises that no layout under it costs less than `cost`, has a peak below `floor`, or takes
fewer than `devices`. At the top are the recipes, each of which takes one analysis of the passes.
Under a recipe are the grids of stages and replicas, then ZeRO's stages, and then the layouts.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from liverange.ir.errors import UsageError
from liverange.results.layouts import Costs
from liverange.scenarios.training.search import costs
from liverange.scenarios.training.search.floors import Sharing, floor, floor_at_any_size
from liverange.scenarios.training.search.profile import Profile, Sized
from liverange.scenarios.training.search.space import Choice, Space
from liverange.scenarios.training.setup import TrainingSetup
from liverange.targets.target import Target

BY_HAND = 1e6
"""Added to the cost of what a framework has no setting for."""
_RECOMPUTES = ("none", "selective", "full")


class Branch(NamedTuple):
    cost: float
    floor: int
    devices: int
    open: Callable[[], Iterable["Branch | Leaf"]]


class Leaf(NamedTuple):
    cost: float
    floor: int
    devices: int
    choice: Choice
    setup: TrainingSetup
    costs: Costs
    host_floor: int


def best_first(
    roots: Iterable[Branch], key: Callable[[Branch | Leaf], Any], check: Callable[[], None]
) -> Iterator[Leaf]:
    """The leaves in the order of a key, which is None for what is ruled out."""
    heap: list[tuple[Any, int, Branch | Leaf]] = []
    numbers = count()

    def add(nodes: Iterable[Branch | Leaf]) -> None:
        for node in nodes:
            if (rank := key(node)) is not None:
                heapq.heappush(heap, (rank, next(numbers), node))

    add(roots)
    while heap:
        check()
        *_, node = heapq.heappop(heap)
        if key(node) is None:  # A search can rule out more as it goes.
            continue
        if isinstance(node, Leaf):
            yield node
        else:
            add(node.open())


@dataclass(eq=False)
class Tree:
    space: Space
    target: Target
    cluster: costs.Cluster
    devices: int
    """Costs are relative to the FLOPs alone on so many."""
    sequence_seconds: float = 0
    """The time of one sequence's FLOPs, from the first recipe that is opened."""
    leaves: int = 0
    refusal: UsageError | None = None
    """Why the first layout that could not be was refused."""
    _profiles: dict[tuple[Any, ...], Profile | None] = field(default_factory=dict)
    _known_costs: list[tuple[tuple[int, ...], float]] = field(default_factory=list)

    @property
    def omissions(self) -> tuple[str, ...]:
        """What makes every plan of the model a lower bound."""
        return next((p.passes.graph.omissions for p in self._profiles.values() if p), ())

    def roots(self, least: int, most: int) -> list[Branch]:
        recipes = sorted(self.space.recipes(most), key=_degrees)
        return [self._recipe(recipe, 0, least, most) for recipe in recipes]

    def _recipe(self, recipe: Choice, cost: float, least: int, most: int) -> Branch:
        devices = max(recipe["tp"] * recipe["cp"], recipe["ep"])
        opener = partial(self._grids, recipe, cost, least, most)
        return Branch(cost + BY_HAND * self.space.is_by_hand(recipe), 0, devices, opener)

    def _grids(self, recipe: Choice, cost: float, least: int, most: int) -> Iterator[Branch]:
        degrees = _degrees(recipe)
        milder = (c for own, c in self._known_costs if all(map(int.__le__, own, degrees)))
        if (hint := max(milder, default=0)) > cost:  # More of anything costs more, so it can wait.
            yield self._recipe(recipe, hint, least, most)
            return
        grids = list(self.space.grids(recipe, least, most))
        if not grids or (profile := self._profile(recipe)) is None:
            return
        whole = profile.at(1, self.space.seq).whole
        width = recipe["tp"] * recipe["cp"]
        self.sequence_seconds = self.sequence_seconds or whole.flops * width / costs.FLOPS
        cost = self.cluster.passes_seconds(whole, profile.setup) * width / self.sequence_seconds
        self._known_costs.append((degrees, cost))
        for grid in grids:
            choice, pp, dp = {**recipe, **grid}, grid["pp"], grid["dp"]
            bubble = (pp - 1) * dp / self.space.global_batch / self.space.most_chunks(pp)
            least_cost = cost * (1 + bubble) * self.devices / (width * pp * dp)
            least_cost += BY_HAND * self.space.is_by_hand(choice)
            opener = partial(self._shardings, profile, choice, least_cost)
            yield Branch(least_cost, 0, width * pp * dp, opener)

    def _profile(self, recipe: Choice) -> Profile | None:
        if (key := tuple(recipe.values())) not in self._profiles:
            alone = {"pp": 1, "interleave": 1, "dp": recipe["ep"], "offload": ()}
            setup = self._checked({**recipe, **alone})
            self._profiles[key] = Profile(self.space.model, setup, self.target) if setup else None
        return self._profiles[key]

    def _shardings(self, profile: Profile, grid: Choice, cost: float) -> Iterator[Branch]:
        for zero in self.space.zeros(grid):
            choice = {**grid, "zero": zero}
            if not (setup := self._checked({**choice, "interleave": 1, "microbatches": 1})):
                continue
            own = self._as_held(profile, setup)
            smallest, sharing = (
                own.at(self.space.batches(setup.dp)[0], self.space.seq),
                Sharing(setup),
            )
            stepping = costs.host_step_seconds(smallest.whole, sharing) / setup.pp / self._ideal
            least = floor_at_any_size(smallest, sharing)
            opener = partial(self._batches, own, choice, least)
            yield Branch(cost + stepping / 2, least, setup.devices, opener)

    def _as_held(self, profile: Profile, setup: TrainingSetup) -> Profile:
        """FSDP2 changes the dtypes of the passes."""
        model = self.space.model
        if not setup.code.has_fsdp or model.recipe(setup) == model.recipe(profile.setup):
            return profile
        if (key := (model.recipe(setup), setup.recompute)) not in self._profiles:
            self._profiles[key] = Profile(model, setup, self.target)
        return self._profiles[key] or profile

    def _batches(self, profile: Profile, sharding: Choice, least: int) -> Iterator[Branch]:
        space = self.space
        for batch in space.batches(sharding["dp"]):
            microbatches = space.global_batch // (sharding["dp"] * batch)
            sized = profile.at(batch, space.seq)
            for interleave in space.interleaves(sharding["pp"], microbatches):
                choice = {**sharding, "microbatches": microbatches, "interleave": interleave}
                if not (setup := self._checked(choice)):
                    continue
                self.leaves += 1
                sharing = Sharing(setup)
                found = costs.step_costs(sized, sharing, self.cluster, self._ideal)
                cost = found.relative_cost + BY_HAND * space.is_by_hand(choice)
                host = int(sharing.on_host(sized.whole) / setup.pp)
                leaf = Leaf(
                    cost, least, setup.devices, choice | {"batch": batch}, setup, found, host
                )
                yield Branch(cost, least, setup.devices, partial(_with_floor, leaf, sized, sharing))

    @property
    def _ideal(self) -> float:
        return self.sequence_seconds * self.space.global_batch / self.devices

    def _checked(self, choice: Choice) -> TrainingSetup | None:
        try:
            setup = self.space.model.checked(replace(self.space.setup, **choice))
        except UsageError as error:
            self.refusal = self.refusal or error
            return None
        return setup if setup.dp == choice["dp"] else None


def _with_floor(leaf: Leaf, sized: Sized, sharing: Sharing) -> Iterator[Leaf]:
    """Most leaves are never reached, so this waits."""
    yield leaf._replace(floor=max(floor(sized, sharing), leaf.floor))


def _degrees(recipe: Choice) -> tuple[int, ...]:
    """How far a recipe goes in each of the directions that cost something."""
    splits = (recipe[name] for name in ("tp", "cp", "ep"))
    is_whole = recipe["expert_tp"] == 1
    loss = (recipe["loss_chunks"], int(recipe["loss"] == "liger"))
    return *splits, _RECOMPUTES.index(recipe["recompute"]), *loss, int(is_whole), -int(is_whole)
