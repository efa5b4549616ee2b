"""Tables as CSV, in which a name from a model never becomes a spreadsheet's formula."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence

from liverange.ir.tensors import shape_text
from liverange.results.plan import Plan
from liverange.results.tensor_table import TensorPlan


def inert(cell: object) -> object:
    """Text that a spreadsheet would evaluate gets the apostrophe that marks it as text."""
    if isinstance(cell, str) and (cell.lstrip()[:1] in tuple("=+-@") or cell[:1] in tuple("\t\r")):
        return f"'{cell}"
    return cell


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([inert(cell) for cell in row] for row in rows)
    return text.getvalue()


def tensor_table(plan: Plan) -> Iterator[Sequence[object]]:
    yield (columns := TensorPlan.__slots__)
    for tensor in plan.tensors:
        cells = (getattr(tensor, column) for column in columns)
        yield [shape_text(cell) if isinstance(cell, list) else cell for cell in cells]
