"""What every result can do: print itself, and write its table and its page."""

from importlib import import_module
from typing import Any

from liverange.ir.files import PathLike, write_text
from liverange.ir.protection import FromFiles, protecting

FORMAT = 1


def as_dict(record: Any) -> dict[str, Any]:
    return {name: getattr(record, name) for name in record.__slots__}


class Result(FromFiles):
    def write_csv(self, path: PathLike) -> None:
        """Write the main table. For a plan, that is its tensors."""
        self._write(path, self._shown("csv"))

    def write_html(self, path: PathLike) -> None:
        """Write the report as one page that works offline."""
        self._write(path, self._shown("html"))

    def __str__(self) -> str:
        return self._shown("text")

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._shown("frame")

    def _write(self, path: PathLike, text: str) -> None:
        with protecting(self):
            write_text(path, text)

    def _shown(self, form: str, *details: str) -> str:
        """The one way up from a result to the reports, which import it."""
        text: str = import_module("liverange.report.forms").shown(self, form, *details)
        return text
