"""The space of training layouts as a tree.

At the top are the recipes, each of which takes one analysis of the passes. Under a recipe are the
grids of stages and replicas, then ZeRO's stages, and then the candidates.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from operator import le
from typing import Any

from liverange.analysis.target import Target
from liverange.commands.layout_search import Branch, Candidate, Choice
from liverange.commands.search_budget import Effort, Limits
from liverange.commands.train.search import costs
from liverange.commands.train.search.lower_bounds import Sharing, at_any_size, lower_bound
from liverange.commands.train.search.profile import Part, Profile, Sized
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
        cost += BY_HAND * self.space.is_by_hand(recipe)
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
        for grid in grids:
            choice, pp, dp = {**recipe, **grid}, grid["pp"], grid["dp"]
            bubble = (pp - 1) * dp / self.space.global_batch / self.space.most_chunks(pp)
            moving = costs.offloaded_seconds(whole) / alone * ("activations" in grid["offload"])
            least_cost = (cost + moving) * (1 + bubble) * self.devices / (width * pp * dp)
            least_cost += BY_HAND * self.space.is_by_hand(choice)
            yield Branch(least_cost, 0, width * pp * dp, partial(self._shardings, profile, choice))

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
            one, sequences = own.at(1, space.seq), space.global_batch // dp
            seconds = costs.least_seconds(one, sharing, self.cluster, batches, sequences, chunks)
            cost = seconds / self._ideal + BY_HAND * space.is_by_hand(choice)
            yield Branch(cost, least, setup.devices, partial(self._batches, own, choice, least))

    def _as_held(self, setup: TrainingSetup) -> Profile:
        """A recipe has several, since FSDP2 changes the dtypes of the passes."""
        if (key := (self.space.model.recipe(setup), setup.recompute)) not in self._shared:
            self.effort.analyses += 1
            report_progress(f"Weighing ways to run a layer: {self.effort.analyses} so far")
            self._shared[key] = Profile(self.space.model, setup, self.target)
        return self._shared[key]

    def _batches(self, profile: Profile, sharding: Choice, least: int) -> Iterator[Branch]:
        space = self.space
        for batch in space.batches(sharding["dp"]):
            microbatches = space.global_batch // (sharding["dp"] * batch)
            sized = profile.at(batch, space.seq)
            for interleave in space.interleaves(sharding["pp"], microbatches):
                choice = {**sharding, "microbatches": microbatches, "interleave": interleave}
                if not (setup := self._checked(choice, 2 + (sharding["pp"] > 1))):
                    continue
                self.leaves += 1
                sharing = Sharing(setup)
                found = costs.step_costs(sized, sharing, self.cluster, self._ideal)
                cost = found.relative_cost + BY_HAND * space.is_by_hand(choice)
                if not self.limits.host_holds(int(sharing.on_host(sized.whole) / setup.pp)):
                    continue
                mesh = tuple(choice[name] for name in (*MESH, "ep"))
                leaf = Candidate(cost, least, setup.devices, choice | {"batch": batch}, mesh, found)
                yield Branch(cost, least, setup.devices, partial(_bounded, leaf, sized, sharing))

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


def _bounded(leaf: Candidate, sized: Sized, sharing: Sharing) -> Iterator[Candidate]:
    """Most candidates are never reached, so their own lower bound waits."""
    yield leaf._replace(lower_bound=max(lower_bound(sized, sharing), leaf.lower_bound))


def _plainness(recipe: Choice) -> tuple[int, tuple[int, ...]]:
    """Those that go in one direction come first, since they give the hints for the others."""
    degrees = _degrees(recipe)
    return sum(degree > 1 for degree in degrees), degrees


def _degrees(recipe: Choice) -> tuple[int, ...]:
    """How far a recipe goes in each of the directions that cost something."""
    splits = (recipe[name] for name in ("tp", "cp", "ep", "loss_chunks"))
    is_whole, is_fused = recipe["expert_tp"] == 1, recipe["loss"] == "liger"
    return (
        *splits,
        1 + _RECOMPUTES.index(recipe["recompute"]),
        1 + is_fused,
        1 + is_whole,
        -is_whole,
    )
