"""Tables as CSV, in which a name from a model never becomes a spreadsheet's formula."""

import csv
import io
from collections.abc import Iterable, Sequence

from liverange.ir.files import PathLike, write_text
from liverange.ir.tensors import shape_text
from liverange.results import Plan, TensorPlan


def inert(cell: object) -> object:
    """Text that a spreadsheet would evaluate gets the apostrophe that marks it as text."""
    if isinstance(cell, str) and (cell.lstrip()[:1] in tuple("=+-@") or cell[:1] in tuple("\t\r")):
        return f"'{cell}"
    return cell


def write_csv(path: PathLike, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(header)
    writer.writerows([inert(cell) for cell in row] for row in rows)
    write_text(path, text.getvalue())


def write_tensor_table(plan: Plan, path: PathLike) -> None:
    columns = TensorPlan.__slots__
    rows = ([getattr(tensor, column) for column in columns] for tensor in plan.tensors)
    cells = ([shape_text(cell) if isinstance(cell, list) else cell for cell in row] for row in rows)
    write_csv(path, columns, cells)
