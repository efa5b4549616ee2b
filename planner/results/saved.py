"""A plan that was read back from its JSON."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from liverange.results.base import Result
from liverange.results.tensor_table import TensorPlan
from liverange.support.files import PathLike

_RECORDS = ("max", "peak_step")
_OPTIONAL = ("fits", "max", "sweep", "allocator", "options", "peak_step")


@dataclass(frozen=True, eq=False, repr=False)
class SavedPlan(Result):
    """It has the attributes of the plan that was saved, and equals it, but has no graph.

    A figure that the saving version did not have is None.
    """

    name: str
    _json: Mapping[str, Any]

    @cached_property
    def tensors(self) -> list[TensorPlan]:
        rows = self._json.get("tensors", ())
        return [TensorPlan(*map(row.get, TensorPlan.__slots__)) for row in rows]

    def to_dict(self) -> dict[str, Any]:
        """The JSON that it was read from."""
        return copy.deepcopy(dict(self._json))

    def save(self, path: PathLike) -> None:
        """Write the JSON, for `load_plan` and `diff`."""
        self._write_json(path)

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_") or not (
            key in self._json or key in _OPTIONAL or key.endswith("_bytes")
        ):
            raise AttributeError(f"a saved plan has no {key!r}")
        value = copy.deepcopy(self._json.get(key))
        if isinstance(value, list):
            return [SimpleNamespace(**row) if isinstance(row, dict) else row for row in value]
        return SimpleNamespace(**value) if key in _RECORDS and isinstance(value, dict) else value

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self._json})
