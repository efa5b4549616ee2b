"""What every result can do: print itself, and write its table and its page."""

import json
from functools import cached_property
from importlib import import_module
from typing import Any, Self

from liverange.support.files import PathLike, write_text
from liverange.support.options import Call
from liverange.support.protection import InputFiles, protecting

FORMAT = 1
_REMARKS = ("warnings", "options")
"""Keys that tell how a question was put, and so do not make two answers differ."""


def as_dict(record: Any) -> dict[str, Any]:
    return {name: getattr(record, name) for name in record.__slots__}


class Result:
    @cached_property
    def input_files(self) -> InputFiles:
        """The files that it was made from, which no output may replace."""
        return InputFiles()

    @cached_property
    def call(self) -> Call | None:
        return None

    def with_numbers(self) -> tuple[Self, dict[str, int]]:
        """For a page: itself with a value for every dimension, and the values that were chosen."""
        return self, {}

    def to_dict(self) -> dict[str, Any]:
        raise NotImplementedError

    def write_csv(self, path: PathLike) -> None:
        """Write the main table. For a plan, that is its tensors."""
        self._write(path, self._shown("csv"))

    def write_html(self, path: PathLike) -> None:
        """Write the report as one page that works offline."""
        self._write(path, self._shown("html"))

    def __eq__(self, other: object) -> bool:
        """Results are equal if their JSON is, so a plan equals the one that is loaded from it."""
        if not isinstance(other, Result):
            return NotImplemented
        return self is other or (hash(self) == hash(other) and self._facts() == other._facts())

    def __hash__(self) -> int:
        return hash(getattr(self, "peak_bytes", None) or 0)

    def __str__(self) -> str:
        return self._shown("text")

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._shown("frame")

    def _facts(self) -> dict[str, Any]:
        return {key: value for key, value in self.to_dict().items() if key not in _REMARKS}

    def _write_json(self, path: PathLike) -> None:
        self._write(path, json.dumps(self.to_dict()) + "\n")

    def _write(self, path: PathLike, text: str) -> None:
        with protecting(self):
            write_text(path, text)

    def _shown(self, form: str, *details: str) -> str:
        """The one way up from a result to the reports, which import it."""
        text: str = import_module("liverange.report.forms").shown(self, form, *details)
        return text
