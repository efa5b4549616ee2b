"""The one decision of whether something fits: it does if what it requires is within the limit.

Plans, searches, arenas, phases and pages all ask `judge`, so they cannot disagree.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from liverange.analysis.binding import Accuracy
from liverange.support.notes import Note

Reason = Literal[
    "fits",
    "no-limit",  # There is nothing to fit in.
    "over",  # It requires more than the limit.
    "worst-case-over",  # The same, but the data decides and the worst case was taken.
    "never",  # A dimension has no value, and no value of it would fit.
    "refused",  # A check fails that is not about the total, such as a server's at start-up.
    "unknown-size",  # A dimension has no value, or a size has no bound.
    "doubted",  # Some memory is neither counted nor bounded.
]


class Demand:
    """What must fit. A subclass works its figures out only as far as a verdict needs them."""

    def __init__(self, required: int | None, accuracy: Accuracy = "exact", at_least: int = 0):
        self._required, self.accuracy, self.at_least = required, accuracy, at_least

    @property
    def required(self) -> int | None:
        """None while a dimension has no value. `at_least` then holds at every value."""
        return self._required

    @property
    def is_known(self) -> bool:
        return self.required is not None

    def exceeds(self, limit: int) -> bool:
        """While it is not known: whether it certainly does at every value of the dimensions."""
        return (self.at_least if self.required is None else self.required) > limit

    def refusals(self) -> Sequence[Note]:
        return ()

    def doubts(self) -> Sequence[Note]:
        return ()


@dataclass(frozen=True)
class Verdict:
    fits: bool | None
    """None without a limit, and where what is known does not settle it."""
    reason: Reason
    demand: Demand
    limit: int | None
    causes: Sequence[Note] = ()
    """The checks that fail if it is `refused`, and what is left out if it is `doubted`."""

    @property
    def spare(self) -> int | None:
        """Below 0 by as much as it is over."""
        if self.limit is None or self.demand.required is None:
            return None
        return self.limit - self.demand.required


def judge(
    demand: Demand, limit: int | None, refusals: Sequence[Note] = (), doubts: Sequence[Note] = ()
) -> Verdict:
    """`refusals` and `doubts` are the caller's own, beside those of the demand."""

    def verdict(fits: bool | None, reason: Reason, causes: Sequence[Note] = ()) -> Verdict:
        return Verdict(fits, reason, demand, limit, causes)

    if failed := [*refusals, *(() if limit is None else demand.refusals())]:
        return verdict(False, "refused", failed)
    if limit is None:
        return verdict(None, "no-limit")
    if demand.exceeds(limit):
        if not demand.is_known:
            return verdict(False, "never")
        return verdict(False, "worst-case-over" if demand.accuracy == "upper_bound" else "over")
    if not demand.is_known or demand.accuracy == "lower_bound":
        return verdict(None, "unknown-size")
    if left_out := [*doubts, *demand.doubts()]:
        return verdict(None, "doubted", left_out)
    return verdict(True, "fits")
