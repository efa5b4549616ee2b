"""Data-dependent code: what the tracer answers when a model reads a tensor's values.

| The value comes from         | A branch on it                   | Its number            |
|------------------------------|----------------------------------|-----------------------|
| constants and sizes          | is worked out                    | is worked out         |
| integer or boolean inputs    | follows the example, with a note | the same              |
| float inputs                 | goes both ways, in several runs  | follows the example   |
| weights or random numbers    | goes both ways, in several runs  | is refused, by line   |

A float from `.item()` may be logged or multiplied with, since neither changes a size.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from liverange.frontends.torch import source_locations
from liverange.frontends.torch.fake_tensor import Handle, Source
from liverange.frontends.torch.source_locations import here
from liverange.frontends.torch.values import MOST_BYTES, TooLarge, evaluate, for_real
from liverange.support.errors import LimitError, UsageError
from liverange.support.notes import Note
from liverange.support.units import format_size

_HIGHEST_DRAW = 1 - 2**-24
_MOST_VISITS = 1000
_REMEDY = "Make it depend on shapes alone for the plan, at its worst case."
_NOTES = {
    "data-dependent-size": "data decides a size at {}. It is taken at its most.",
    "follows-example": "the model reads its inputs' values at {}. The plan follows the example's, "
    "and other values may need more.",
    "random-branch": "a random number decides at {}. The plan takes the highest draw, with which "
    "LayerDrop skips no layer.",
}


class Answers:
    """Answers one run's reads of values. `path` decides the first branches, the rest are False."""

    def __init__(
        self,
        path: Sequence[bool] = (),
        checks: Mapping[str, bool] | None = None,
        follows_masks: bool = False,
    ) -> None:
        self._path, self._checks = path, checks or {}
        self.follows_masks = follows_masks
        """Whether a mask from integer inputs selects what the example's does, and not all."""
        self.bounded_a_mask = False
        self.taken: dict[str, bool] = {}
        self._latest: tuple[str, object] = "", None
        self._visits = Counter[str]()
        self.bounds: dict[str, None] = {}
        self._followed: dict[str, None] = {}
        self._drawn: dict[str, None] = {}

    def values(self, handle: Handle) -> Any:
        source = handle.store.source
        if source is Source.UNKNOWN and 0 not in handle.layout.shape:
            _refuse()
        if source >= Source.INTEGERS:
            self._followed[here()] = None
        try:
            found = evaluate(handle, _HIGHEST_DRAW)
        except TooLarge:
            raise LimitError(
                f"{here()} reads values that take more than {format_size(MOST_BYTES)} to "
                "work out, which is the limit. Choose smaller dimensions."
            ) from None
        with for_real():
            if source is Source.DRAW and not found.equal(evaluate(handle)):
                self._drawn[here()] = None
        return found

    def scalar(self, handle: Handle, wanted: type | None) -> Any:
        dtype, count = handle.layout.dtype, math.prod(handle.layout.shape)
        if count != 1:
            raise RuntimeError(f"a tensor with {count} elements cannot be taken as one value")
        if handle.store.source >= Source.FLOATS:
            if wanted is bool or str(dtype) == "torch.bool":
                return self.branch()
            if wanted is None and dtype.is_floating_point:
                return Opaque(self.branch)
        found = self.values(handle)
        with for_real():
            return found.item()

    def skips_initialiser(self, handle: Handle) -> bool:
        return False

    def take_upper_bound(self) -> None:
        self.bounds[here()] = None

    def branch(self) -> bool:
        place = here()
        self._visits[place] += 1
        if self._visits[place] > _MOST_VISITS:
            raise UsageError(f"the loop at {place} ends on values, which a plan lacks. {_REMEDY}")
        if place in self._checks:
            return self._checks[place]
        self._latest, count = (place, source_locations.function()), len(self.taken)
        return self.taken.setdefault(place, count < len(self._path) and self._path[count])

    def failed_check(self, error: Exception) -> str | None:
        """The line, if it is one like `if x.isnan().any(): raise`, which a good run passes."""
        place, function = self._latest
        return place if function and source_locations.function(error) is function else None

    def notes(self) -> list[str]:
        places = {
            "data-dependent-size": self.bounds,
            "follows-example": self._followed,
            "random-branch": self._drawn,
        }
        return [Note(code, _NOTES[code].format(listed([*at]))) for code, at in places.items() if at]


def cond(
    test: Any, then: Callable[..., Any], otherwise: Callable[..., Any], operands: Any = ()
) -> Any:
    """`torch.cond`, as the branch that it is."""
    return then(*operands) if test else otherwise(*operands)


def listed(lines: Sequence[str]) -> str:
    more = len(lines) - 1
    return lines[0] + (f" and {more} more line{'s' * (more > 1)}" if more else "")


def _refuse(*_: Any) -> NoReturn:
    raise UsageError(
        f"{here()} needs a value that depends on the weights or the data, which a plan "
        f"does not have. {_REMEDY}"
    )


class Opaque(float):
    """A float that is not known. Arithmetic keeps it so, and a comparison is a branch."""

    _branch: Callable[[], bool]

    def __new__(cls, branch: Callable[[], bool]) -> "Opaque":
        made = super().__new__(cls, math.nan)
        made._branch = branch
        return made

    def _same(self, other: Any = 0) -> Any:
        return self if isinstance(other, int | float) else NotImplemented

    def _compared(self, other: Any = 0) -> Any:
        return self._branch() if isinstance(other, int | float) else NotImplemented

    __hash__ = float.__hash__


for _name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]:
    setattr(Opaque, f"__{_name}__", Opaque._same)
    setattr(Opaque, f"__r{_name}__", Opaque._same)
for _names, _method in (
    ("neg pos abs", Opaque._same),
    ("lt le gt ge eq ne bool", Opaque._compared),
    ("int trunc floor ceil", _refuse),
):
    for _name in _names.split():
        setattr(Opaque, f"__{_name}__", _method)
