"""Small pieces of wording that all reports share."""

import unicodedata
from collections.abc import Mapping

from liverange.jobs.devices import Budget
from liverange.support.units import format_size

QUALIFIERS = {"exact": "", "upper_bound": "at most ", "lower_bound": "at least "}
_UNSAFE = ("Cc", "Cf", "Cs", "Zl", "Zp")


def printable(text: str) -> str:
    """Text from a model, with whatever a terminal would act on spelled out."""
    if text.isprintable():
        return text
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in _UNSAFE else c for c in text)


def shortened(text: str, width: int) -> str:
    """Names differ at their ends, so the middle goes."""
    text = printable(text)
    head = (width - 1) // 3
    return text if len(text) <= width else f"{text[:head]}…{text[head + 1 - width :]}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def sentences(*parts: str) -> str:
    return " ".join(filter(None, parts))


def dims_text(dims: Mapping[str, object]) -> str:
    return ", ".join(f"{printable(name)}={printable(str(value))}" for name, value in dims.items())


def budget_text(budget: Budget) -> str:
    size = format_size(budget.size)
    return f"{budget.device.name} ({size})" if budget.device else f"the budget of {size}"
