"""The small records that a plan has."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from liverange.support.notes import Note


@dataclass(frozen=True, slots=True)
class StepRow:
    index: int
    node: str
    op: str
    live_bytes: int | None
    """Inputs, intermediates, outputs and scratch."""
    resident_bytes: int | None
    """Everything, weights included."""


@dataclass(frozen=True, slots=True)
class Largest:
    name: str
    value: int | None
    """0 if nothing fits, and None if memory sets this dimension no limit."""
    is_certain: bool = True
    """Whether every larger value has been ruled out."""

    def to_dict(self) -> dict[str, Any]:
        doubt = {} if self.is_certain else {"is_certain": False}
        return {"name": self.name, "value": self.value, **doubt}

    def notes(self) -> list[Note]:
        larger = f"{self.name} above {self.value:,}" if self.value else self.name
        note = f"some {larger} may fit: the peak may dip, and there were too many values to try."
        return [] if self.is_certain else [Note("max-uncertain", note, "max")]


@dataclass(frozen=True, slots=True)
class SecondOpinion:
    """The opposite verdict, under other code than the one that was assumed."""

    options: str
    """As on the command line."""
    runs_under: str
    required_bytes: int | None
    fits: bool


class Context(NamedTuple):
    """The longest sequence that a model is made for."""

    tokens: int
    is_learned: bool
    """Whether a table of positions ends there, so that it cannot run at a longer one."""

    def notes(self, dims: Mapping[str, object]) -> list[str]:
        seq = dims.get("seq")
        if isinstance(seq, int) and seq > self.tokens:
            words = f"seq={seq:,} is past the model's own context limit of {self.tokens:,} tokens."
            return [Note("past-context", words, "seq")]
        return []
