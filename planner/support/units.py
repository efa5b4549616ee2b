"""Sizes and counts as people write and read them."""

import math
import re
from fractions import Fraction

from liverange.support.errors import UsageError
from liverange.support.notes import Note

_PREFIXES = "KMGTPE"
_GROUPED = r"[1-9]\d{0,2}(?:,\d{3}){1,20}"
_COUNT = re.compile(rf"(\d{{1,60}}|{_GROUPED})(\.\d{{1,9}})?\s*([km]?)", re.ASCII)
_SIZE = re.compile(
    rf"(\d{{1,30}}(?:\.\d{{0,30}})?|\.\d{{1,30}}|{_GROUPED}(?:\.\d{{1,30}})?)(?:e(\d{{1,2}}))?"
    r"\s*(?:([kmgtp]|e(?=i|b))(i?))?(b|bytes?)?"
)


def parse_count(text: str) -> int | None:
    """A whole number as people type one: `8192`, `8,192`, or `8k`, where k is 1,024."""
    found = _COUNT.fullmatch(text.strip().lower().replace("_", ""))
    if found is None or (found[2] and not found[3]):  # `8.192` is a thousand times more to some.
        return None
    count = Fraction(found[1].replace(",", "") + (found[2] or ""))
    count *= {"": 1, "k": 2**10, "m": 2**20}[found[3]]
    return int(count) if count.denominator == 1 else None


def parse_number(text: str) -> float:
    """`0.9`, `90%` or a count. Anything else is not a number."""
    text = text.strip()
    try:
        if (count := parse_count(text)) is not None:
            return float(count)
        return float(f"{text[:-1].strip()}e-2" if text.endswith("%") else text)
    except ValueError:
        return math.nan


def _size_parts(size: int | float | str) -> re.Match[str]:
    found = _SIZE.fullmatch(str(size).strip().lower().replace("_", "").replace("e+", "e"))
    if found is None:
        raise UsageError(
            f"{size!r:.60} is not a size. Write bytes as a bare number, or add a unit: "
            "80GB for 80 * 10^9, 80GiB for 80 * 2^30."
        )
    return found


def parse_size(size: int | float | str) -> int:
    """Bytes from a number, or from text: `80GB` or `80G` in powers of 1000, `1.5Gi` of 1024."""
    number, exponent, prefix, binary, _ = _size_parts(size).groups()
    unit = (1024 if binary else 1000) ** (_PREFIXES.index(prefix.upper()) + 1) if prefix else 1
    return int(Fraction(number.replace(",", "")) * 10 ** int(exponent or 0) * unit)


def size_notes(**sizes: int | float | str | None) -> tuple[str, ...]:
    """How each size was read, where it could have been meant otherwise."""
    notes = []
    for name, size in ((name, size) for name, size in sizes.items() if size is not None):
        number, exponent, prefix, binary, ending = _size_parts(size).groups()
        read = f"the {name.replace('_', ' ')} {size} is read as {parse_size(size):,} bytes"
        if prefix and not (binary or ending):
            meant = f"{number}{f'e{exponent}' if exponent else ''}{prefix.upper()}iB"
            text = f"{read}, in powers of 1000. For powers of 1024, write {meant}."
            notes.append(Note("decimal-unit", text, name))
        elif prefix and number.count(",") == 1 and "." not in number:
            notes.append(Note("grouped-digits", f"{read}: its comma groups thousands.", name))
    return tuple(notes)


def lacks_unit(size: int | float | str) -> bool:
    return not any(_size_parts(size).groups()[2:])


def format_size(size: int | None) -> str:
    """Bytes in binary units, or a dash for a figure that is not known."""
    if size is None:
        return "-"
    rounded = abs(size) + abs(size) // 204_799  # What would print as 1,024.00 takes the next unit.
    power = min(max(rounded.bit_length() - 1, 0) // 10, len(_PREFIXES))
    if abs(size) >> 100:
        return f"{size >> 60:,} EiB"
    return f"{size / 1024**power:,.2f} {_PREFIXES[power - 1]}iB" if power else f"{size} B"
