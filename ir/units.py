"""Sizes and counts as people write and read them."""

import re
from fractions import Fraction

from liverange.ir.errors import UsageError

_PREFIXES = "KMGTPE"
_COUNT = re.compile(r"(\d{1,60}|[1-9]\d{0,2}(?:,\d{3}){1,20})\s*([km]?)", re.ASCII)
_SIZE = re.compile(r"(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(?:e(\d{1,2}))?\s*(?:([kmgtpe])(i?)b|b)?")


def parse_count(text: str) -> int | None:
    """A whole number as people type one: `8192`, `8,192`, or `8k`, where k is 1,024."""
    found = _COUNT.fullmatch(text.strip().lower().replace("_", ""))
    if found is None:
        return None
    return int(found[1].replace(",", "")) * {"": 1, "k": 2**10, "m": 2**20}[found[2]]


def parse_size(size: int | float | str) -> int:
    """Bytes from a number, or from text such as `80GB` (powers of 1000) or `1.5 GiB` (of 1024)."""
    text = str(size).strip().lower().replace("_", "").replace("e+", "e")
    found = _SIZE.fullmatch(text)
    if found is None:
        raise UsageError(
            f"{size!r} is not a size. Write bytes as a bare number, or add a unit: "
            "80GB for 80 * 10^9, 80GiB for 80 * 2^30."
        )
    number, exponent, prefix, binary = found.groups()
    unit = (1024 if binary else 1000) ** (_PREFIXES.index(prefix.upper()) + 1) if prefix else 1
    return int(Fraction(number) * 10 ** int(exponent or 0) * unit)


def format_size(size: int | None) -> str:
    """Bytes in binary units, or a dash for a figure that is not known."""
    if size is None:
        return "-"
    rounded = abs(size) + abs(size) // 204_799  # What would print as 1,024.00 takes the next unit.
    power = min(max(rounded.bit_length() - 1, 0) // 10, len(_PREFIXES))
    if abs(size) >> 100:
        return f"{size >> 60:,} EiB"
    return f"{size / 1024**power:,.2f} {_PREFIXES[power - 1]}iB" if power else f"{size} B"
