"""The origin of a graph that was traced from a run of PyTorch code.

The code may take other branches at other sizes. So the graph's formulas only guide a search, and
the figures at given sizes come from the graph that `reload` gives for them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from liverange.ir.symbolic.dims import Dim
from liverange.support.errors import UsageError

if TYPE_CHECKING:
    from liverange.ir.graph import Graph


@dataclass(frozen=True, eq=False)
class TracedOrigin:
    path: Path | None
    backend: str
    example: Mapping[str, int]
    """The model's dimensions, with values at which it runs."""
    sizes: Mapping[str, int] | None
    """The only ones for which the graph holds, or None if it has formulas."""
    at: Callable[[Mapping[str, int]], "Graph"]
    step: Callable[[str], int]
    """The model takes only multiples of this for a dimension, as a UNet does for a side."""
    inputs: Mapping[str, Sequence[int]] = field(default_factory=dict)

    @property
    def dims(self) -> Mapping[str, Dim]:
        return self.sizes or {}

    def reload(self, dims: Mapping[str, Dim], inputs: Mapping[str, Sequence[int]]) -> "Graph":
        """Raises a `ShapeError` if the model does not run at these sizes."""
        if inputs:
            raise UsageError(
                "a PyTorch model's inputs are its example's. Bind dimensions instead.",
                option="inputs",
            )
        sizes = {name: dims.get(name, value) for name, value in self.example.items()}
        for name, size in sizes.items():
            if not isinstance(size, int) or size < 1:
                raise UsageError(
                    f"dimension {name!r} must be a whole number, 1 or more.", option="dims"
                )
        return self.at({name: size for name, size in sizes.items() if isinstance(size, int)})
