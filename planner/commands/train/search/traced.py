"""Training a traced model as a problem for the layout search.

Its layers cannot be split, so a candidate is a number of replicas, a stage of ZeRO and whether it
is checkpointed. Each is planned from its largest micro-batch down.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import Any

from liverange.analysis.saved_activations import by_category
from liverange.commands.layout_search import Candidate, Choice, Evaluation, LayoutProblem, Node
from liverange.commands.search_budget import Effort, Limits
from liverange.commands.train.run import TrainingRun
from liverange.commands.transformers import divisors
from liverange.support.errors import UsageError
from liverange.support.progress import reported_as

_RECOMPUTED, _A_ZERO_STAGE = 1 / 3, 0.02
"""They only rank. Checkpointing repeats the forward pass, and each stage of ZeRO sends more."""


@dataclass(eq=False)
class TracedProblem(LayoutProblem):
    run: TrainingRun
    fixed: Collection[str]
    sizes: Mapping[str, int]
    """With `batch`, if it is given."""
    global_batch: int
    limits: Limits
    effort: Effort

    def roots(self, least: int, most: int) -> Iterator[Candidate]:
        replicas = self._values("dp", divisors(self.global_batch))
        recomputes = self._values(
            "recompute", ["none", "full"] if self._can_checkpoint else ["none"]
        )
        for dp, recompute in product(replicas, recomputes):
            zeros = self.run.setup.code.offers.zeros if dp > 1 else [0]
            for zero in (
                self._values("zero", zeros) if least <= dp <= most and self._batches(dp) else ()
            ):
                self.considered += 1
                choice = {"dp": dp, "zero": zero, "recompute": recompute}
                cost = (1 + _RECOMPUTED * (recompute != "none") + _A_ZERO_STAGE * zero) / dp
                bound = self._parameters // (dp if zero == 3 else 1)  # At least a byte each.
                yield Candidate(cost, bound, dp, choice, tuple(choice.values()))

    def may_fit(self, node: Node) -> bool:
        return node.lower_bound <= self.limits.on(node.devices).for_tensors

    def evaluations(self, candidate: Candidate) -> Iterator[Evaluation]:
        """If the smallest micro-batch has no room, none has."""
        room, batches = (
            self.limits.on(candidate.devices).for_tensors,
            self._batches(candidate.devices),
        )
        if least := self.leanest(candidate, room):
            yield from filter(None, (self._planned(candidate, b, room) for b in batches[:0:-1]))
            yield least

    def leanest(self, candidate: Candidate, most: int | None) -> Evaluation | None:
        return self._planned(candidate, self._batches(candidate.devices)[0], most)

    def other_numerics(self) -> Iterator[tuple[Choice, LayoutProblem]]:
        if self.run.setup.optimizer == "adamw" and "optimizer" not in self.fixed:
            setup = replace(self.run.setup, optimizer="adamw8bit")
            yield {"optimizer": setup.optimizer}, replace(self, run=replace(self.run, setup=setup))

    @property
    def _can_checkpoint(self) -> bool:
        return bool(self.run.model.checkpointable)

    @cached_property
    def _parameters(self) -> int:
        program = self.run.model.passes(self.run.setup, range(1), True).program
        return sum(map(program.count, program.parameters))

    def _values(self, name: str, searched: Iterable[Any]) -> Iterable[Any]:
        return [getattr(self.run.setup, name)] if name in self.fixed else searched

    def _batches(self, dp: int) -> list[int]:
        own, rest = divmod(self.global_batch, dp)
        sizes = (
            size for size in divisors(own) if not rest and self.sizes.get("batch", size) == size
        )
        return [
            size for size in sizes if own // size in self._values("microbatches", [own // size])
        ]

    def _planned(self, candidate: Candidate, batch: int, most: int | None) -> Evaluation | None:
        self.effort.spend()
        own, count = self.run.setup, self.global_batch // (candidate.devices * batch)
        changes = {**candidate.choice, "microbatches": count}
        if changes["zero"] == 3 and count > 1:
            changes |= {n: v for n, v in own.code.offers.free.items() if n not in self.fixed}
        try:
            setup = self.run.model.checked(replace(own, **changes))
            run = replace(self.run, setup=setup, limit=self.limits.on(candidate.devices))
            with reported_as(f"Planning layout {self.effort.plans}"):
                ((_, usage),) = usages = list(run.quickly({**self.sizes, "batch": batch}))
        except UsageError as error:
            self.refusal = self.refusal or error
            return None
        if most is not None and (usage.peak or 0) > most:
            return None
        options = {name: value for name, value in changes.items() if getattr(own, name) != value}
        named = {} if "framework" in self.fixed else {"framework": own.framework}
        options = {**named, "batch": batch, **options}
        return Evaluation(options, run.footprint(usages), usage, partial(by_category, usage))
