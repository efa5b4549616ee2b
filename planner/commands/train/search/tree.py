"""The space of training layouts as a tree.

At the top are the recipes, each of which takes one analysis of the passes. Under a recipe are the
grids of stages and replicas, then offloading with ZeRO's stages, then the micro-batches, and last
the losses, since most layouts are ruled out whatever their head takes.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from math import prod
from operator import le
from typing import Any

from liverange.analysis.target import Target
from liverange.commands.layout_search import Branch, Candidate, Choice
from liverange.commands.search_budget import Effort, Limits
from liverange.commands.train.search import costs
from liverange.commands.train.search.lower_bounds import (
    Sharing,
    at_any_size,
    lower_bound,
    with_any_loss,
)
from liverange.commands.train.search.profile import Part, Profile
from liverange.commands.train.search.space import MESH, Space
from liverange.frameworks.training_setup import TrainingSetup
from liverange.support.errors import UsageError
from liverange.support.progress import report_progress

BY_HAND = 1e6
"""Added to the cost of what a framework has no setting for."""
_PUT_OFF = 1e3
"""Added to that of a new split, once half of the effort is spent."""
_RECOMPUTES = ("none", "selective", "full")


@dataclass(eq=False)
class Tree:
    space: Space
    target: Target
    cluster: costs.Cluster
    devices: int
    """Costs are relative to the FLOPs alone on so many."""
    effort: Effort
    limits: Limits
    handicap: float = 0
    """Added to its costs, so that a more usual framework comes first unless this is cheaper."""
    _shared: dict[Hashable, Profile] = field(default_factory=dict)
    """The profiles so far, also of the same search with other numerics."""
    sequence_seconds: float = 0
    """The time of one sequence's FLOPs, from the first recipe that is opened."""
    leaves: int = field(default=0, init=False)
    refusal: UsageError | None = field(default=None, init=False)
    """Why a layout could not be: the first of those that came furthest."""
    _refused_at: int = field(default=0, init=False)
    _profiles: dict[tuple[Any, ...], Profile | None] = field(default_factory=dict, init=False)
    _least_state: int = field(default=0, init=False)
    """What all devices together keep of the state, with as much on the host as can be."""
    _known_costs: dict[tuple[int, ...], float] = field(default_factory=dict, init=False)

    @property
    def omissions(self) -> tuple[str, ...]:
        """What makes every plan of the model a lower bound."""
        return next((p.passes.graph.omissions for p in self._profiles.values() if p), ())

    def roots(self, least: int, most: int) -> list[Branch]:
        recipes = sorted(self.space.recipes(most), key=_plainness)
        return [self._recipe(recipe, 0, least, most) for recipe in recipes]

    def _recipe(self, recipe: Choice, cost: float, least: int, most: int) -> Branch:
        devices = max(recipe["tp"] * recipe["cp"], recipe["ep"])
        opener = partial(self._grids, recipe, cost, least, most)
        return Branch(cost, self._least_state // most, devices, opener)

    def _grids(self, recipe: Choice, cost: float, least: int, most: int) -> Iterator[Branch]:
        degrees = _degrees(recipe)
        if (hint := self._hint(degrees)) > cost:
            yield self._recipe(recipe, hint, least, most)
            return
        if self.effort.is_pressed and cost < _PUT_OFF and not self._has_split(recipe):
            self.effort.hurried = True
            yield self._recipe(recipe, cost + _PUT_OFF, least, most)
            return
        grids = list(self.space.grids(recipe, least, most))
        if not grids or (profile := self._profile(recipe)) is None:
            return
        whole, width = profile.at(1, self.space.seq).whole, recipe["tp"] * recipe["cp"]
        self.sequence_seconds = self.sequence_seconds or whole.flops * width / costs.FLOPS
        self._least_state = self._least_state or self._kept_state(recipe, whole)
        alone = self.sequence_seconds / width
        cost = self._known_costs[degrees] = (
            self.cluster.passes_seconds(whole, profile.setup) / alone
        )
        moving = costs.offloaded_seconds(whole) / alone
        for grid in grids:
            pp, dp = grid["pp"], grid["dp"]
            bubble = (pp - 1) * dp / self.space.global_batch / self.space.most_chunks(pp)
            scale = (1 + bubble) * self.devices / (width * pp * dp)
            opener = partial(
                self._offloads, profile, {**recipe, **grid}, cost * scale, moving * scale
            )
            yield Branch(cost * scale, 0, width * pp * dp, opener)

    def _offloads(
        self, profile: Profile, grid: Choice, cost: float, moving: float
    ) -> Iterator[Branch]:
        """`moving` is what it costs to offload the activations."""
        devices = prod(grid[name] for name in MESH)
        for away in self.space.offloads:
            choice = {**grid, "offload": away}
            own = cost + moving * ("activations" in away) + BY_HAND * self.space.is_by_hand(choice)
            yield Branch(own, 0, devices, partial(self._shardings, profile, choice))

    def _kept_state(self, recipe: Choice, whole: Part) -> int:
        grids = ({**recipe, "dp": recipe["ep"], "offload": away} for away in self.space.offloads)
        choices = ({**grid, "zero": zero} for grid in grids for zero in self.space.zeros(grid))
        setups = [
            self._checked({**choice, "pp": 1, "interleave": 1, "microbatches": 1})
            for choice in choices
        ]
        return int(min((Sharing(s).on_device(whole)[1] for s in setups if s), default=0))

    def _has_split(self, recipe: Choice) -> bool:
        """Whether it splits the layers as the question does, or as one that has been analysed."""
        setups = (
            self.space.setup,
            *(profile.setup for profile in self._profiles.values() if profile),
        )
        return any(
            all(getattr(s, name) == recipe[name] for name in ("tp", "cp", "ep")) for s in setups
        )

    def _hint(self, degrees: tuple[int, ...]) -> float:
        """A recipe costs what a milder one does, and more for each direction that it adds to that.

        So most recipes can wait without being analysed.
        """
        known = self._known_costs
        if not known:
            return 0
        mildest, usual = next(iter(known.items()))
        hint = usual
        for axis, degree in enumerate(degrees):
            hint += known.get((*mildest[:axis], degree, *mildest[axis + 1 :]), usual) - usual
        milder = (cost for own, cost in known.items() if all(map(le, own, degrees)))
        return max(hint, max(milder, default=0))

    def _profile(self, recipe: Choice) -> Profile | None:
        if (key := tuple(recipe.values())) not in self._profiles:
            alone = {"pp": 1, "interleave": 1, "dp": recipe["ep"], "offload": ()}
            setup = self._checked({**recipe, **alone})
            self._profiles[key] = self._as_held(setup) if setup else None
        return self._profiles[key]

    def _shardings(self, profile: Profile, grid: Choice) -> Iterator[Branch]:
        space, dp = self.space, grid["dp"]
        batches, chunks = space.batches(dp), space.most_chunks(grid["pp"])
        for zero in space.zeros(grid):
            choice = {**grid, "zero": zero}
            if not (setup := self._checked({**choice, "interleave": 1, "microbatches": 1}, 1)):
                continue
            own, sharing = self._as_held(setup) if setup.has_fsdp else profile, Sharing(setup)
            least = at_any_size(own.at(batches[0], space.seq), sharing)
            seconds = costs.least_seconds(
                own.at(1, space.seq), sharing, self.cluster, space.global_batch // dp
            )
            cost = self._cost(min(seconds(batch, chunks) for batch in batches), choice)
            yield Branch(
                cost,
                least,
                setup.devices,
                partial(self._batches, own, sharing, choice, seconds, least),
            )

    def _cost(self, seconds: float, choice: Choice) -> float:
        return seconds / self._ideal + BY_HAND * self.space.is_by_hand(choice) + self.handicap

    def _as_held(self, setup: TrainingSetup) -> Profile:
        """A recipe has several, since FSDP2 changes the dtypes of the passes."""
        if (key := (self.space.model.recipe(setup), setup.recompute)) not in self._shared:
            self.effort.analyses += 1
            report_progress(f"Weighing ways to run a layer: {self.effort.analyses} so far")
            self._shared[key] = Profile(self.space.model, setup, self.target)
        return self._shared[key]

    def _batches(
        self,
        profile: Profile,
        sharing: Sharing,
        sharding: Choice,
        seconds: Callable[[int, int], float],
        least: int,
    ) -> Iterator[Branch]:
        space, devices = self.space, sharing.setup.devices
        for batch in space.batches(sharding["dp"]):
            count = space.global_batch // (sharding["dp"] * batch)
            for chunks in space.interleaves(sharding["pp"], count):
                choice = {
                    **sharding,
                    **space.accumulating(sharing.setup, count),
                    "interleave": chunks,
                    "batch": batch,
                }
                cost = self._cost(seconds(batch, chunks), choice)
                yield Branch(
                    cost,
                    least,
                    devices,
                    partial(self._losses, profile, sharing, choice, cost, least),
                )

    def _losses(
        self, profile: Profile, sharing: Sharing, choice: Choice, cost: float, least: int
    ) -> Iterator[Branch]:
        space, setup, sized = self.space, sharing.setup, profile.at(choice["batch"], self.space.seq)
        if setup.pp * choice["interleave"] <= space.model.depth:
            least = max(
                least, with_any_loss(sized, sharing, choice["microbatches"], choice["interleave"])
            )
        self.leaves += 1
        if self.limits.host_holds(int(sharing.on_host(sized.whole) / setup.pp)):
            for own in ({**choice, **loss} for loss in space.losses(setup.tp)):
                by_hand = BY_HAND * (space.is_by_hand(own) - space.is_by_hand(choice))
                yield Branch(
                    cost + by_hand, least, setup.devices, partial(self._candidate, own, least)
                )

    def _candidate(self, choice: Choice, least: int) -> Iterator[Candidate]:
        if setup := self._checked(choice, 2 + (choice["pp"] > 1)):
            sized, sharing = (
                self._as_held(setup).at(choice["batch"], self.space.seq),
                Sharing(setup),
            )
            found = costs.step_costs(sized, sharing, self.cluster, self._ideal)
            cost = self._cost(found.relative_cost * self._ideal, choice)
            bound, mesh = lower_bound(sized, sharing), tuple(choice[name] for name in (*MESH, "ep"))
            yield Candidate(
                cost, max(least, bound), setup.devices, choice, (setup.framework, mesh), found
            )

    @property
    def _ideal(self) -> float:
        return self.sequence_seconds * self.space.global_batch / self.devices

    def _checked(self, choice: Choice, depth: int = 0) -> TrainingSetup | None:
        try:
            setup = self.space.setup_of(choice)
        except UsageError as error:
            if depth > self._refused_at or not self.refusal:
                self.refusal, self._refused_at = error, depth
            return None
        return setup if setup.dp == choice["dp"] else None


def _plainness(recipe: Choice) -> tuple[int, tuple[int, ...]]:
    """Those that go in one direction come first, since they give the hints for the others."""
    degrees = _degrees(recipe)
    return sum(degree > 1 for degree in degrees), degrees


def _degrees(recipe: Choice) -> tuple[int, ...]:
    """How far a recipe goes in each of the directions that cost something."""
    splits, is_whole = (recipe[name] for name in ("tp", "cp", "ep")), recipe["expert_tp"] == 1
    return (*splits, 1 + _RECOMPUTES.index(recipe["recompute"]), 1 + is_whole, -is_whole)
