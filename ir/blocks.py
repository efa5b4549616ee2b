"""The blocks that a frontend declares in a graph, such as a transformer's layers.

Models repeat themselves, so a graph may be *folded*: of 32 equal layers it has `layers.0`,
`layers.1` and `layers.31`, and says that `layers.1` stands for the 30 in the middle. The first and
the last are kept because their neighbours differ. Transforms treat a folded graph as any other,
and the analysis writes the repetitions out.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

_LONGEST_PERIOD = 8
_FEWEST_PERIODS = 4


@dataclass(frozen=True)
class Repeat:
    """Identical groups of consecutive blocks. The graph keeps the first, second and last group."""

    periods: tuple[tuple[str, ...], ...]

    @property
    def copies(self) -> int:
        """How many groups the second one represents."""
        return len(self.periods) - 2

    @property
    def built(self) -> tuple[tuple[str, ...], ...]:
        return self.periods[0], self.periods[1], self.periods[-1]


@dataclass(frozen=True)
class Blocks:
    """A block is a module. It has the nodes and tensors whose scope is within it."""

    names: tuple[str, ...] = ()
    """Those that the graph has, in the order that they run."""
    repeats: tuple[Repeat, ...] = ()

    @staticmethod
    def folded(names: Sequence[str], kinds: Sequence[Hashable]) -> "Blocks":
        """Fold runs of repeated blocks. Blocks of equal kind must have equal nodes."""
        repeats, start = [], 0
        while start < len(names):
            period, count = _longest_run(kinds, start)
            if count >= _FEWEST_PERIODS:
                firsts = range(start, start + period * count, period)
                repeats.append(Repeat(tuple(tuple(names[i : i + period]) for i in firsts)))
            start += period * count if count >= _FEWEST_PERIODS else 1
        absent = {name for repeat in repeats for period in repeat.periods[2:-1] for name in period}
        return Blocks(tuple(name for name in names if name not in absent), tuple(repeats))

    @property
    def all_names(self) -> list[str]:
        """With those that are folded away."""
        absent = {r.periods[-1][0]: r.periods[2:-1] for r in self.repeats}
        return [n for name in self.names for part in (*absent.get(name, ()), (name,)) for n in part]

    def of(self, scope: str) -> str:
        """The block that a module lies within, or "" if it is outside all of them."""
        found = self._by_scope.get(scope)
        if found is None:
            found = self._by_scope[scope] = self.of(scope.rpartition(".")[0])
        return found

    def copies(self, scope: str) -> int:
        """How many modules of the unfolded model this one represents."""
        return self._copies.get(self.of(scope), 1)

    @cached_property
    def _by_scope(self) -> dict[str, str]:
        absent = (name for repeat in self.repeats for period in repeat.periods for name in period)
        return {name: name for name in ("", *self.names, *absent)}

    @cached_property
    def _copies(self) -> dict[str, int]:
        return {name: repeat.copies for repeat in self.repeats for name in repeat.periods[1]}

    def __add__(self, other: "Blocks") -> "Blocks":
        return Blocks(self.names + other.names, self.repeats + other.repeats)


def _longest_run(kinds: Sequence[Hashable], start: int) -> tuple[int, int]:
    """The repeating pattern from here that folds most blocks away, and its count."""
    runs = []
    for period in range(1, _LONGEST_PERIOD + 1):
        end = start + period
        while end < len(kinds) and kinds[end] == kinds[end - period]:
            end += 1
        runs.append((period, (end - start) // period))
    return max(runs, key=lambda run: run[0] * (run[1] - 3))
