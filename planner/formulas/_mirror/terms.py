"""A published formula's figure, and the named terms by which real kernels differ from it."""

import math
from collections import defaultdict
from dataclasses import dataclass
from fractions import Fraction


class Terms:
    """Signed bytes by cause."""

    def __init__(self) -> None:
        self._bytes: dict[str, int | Fraction] = defaultdict(int)

    def add(self, what: str, size: int | Fraction) -> None:
        self._bytes[what] += size

    def include(self, other: "Terms", times: int = 1) -> None:
        for what, size in other._bytes.items():
            self.add(what, size * times)

    def whole(self) -> dict[str, int]:
        """In whole bytes. Each term passes its fraction on, so the sum is the sum rounded down."""
        result, carried = {}, Fraction(0)
        for what, size in self._bytes.items():
            if size:
                result[what] = math.floor(size + carried)
                carried += size - result[what]
        return {what: size for what, size in result.items() if size}

    @property
    def total(self) -> int:
        return math.floor(sum(self._bytes.values()))


@dataclass(frozen=True)
class Estimate:
    formula: int
    """Rounded up, as the terms are rounded down: their exact sum is a whole number."""
    terms: Terms

    @property
    def total(self) -> int:
        return self.formula + self.terms.total
