"""Common accelerators, with the memory that a program can use on each."""

import re
import tomllib
from dataclasses import dataclass
from functools import cache
from importlib import resources

from liverange.ir.errors import UsageError, unknown_name
from liverange.ir.units import parse_size, size_notes


@dataclass(frozen=True)
class Device:
    name: str
    memory_bytes: int
    source: str
    unified: bool = False
    """Whether host and device share this memory."""


@cache
def known_devices() -> dict[str, Device]:
    table = tomllib.loads(resources.files(__package__).joinpath("devices.toml").read_text("utf-8"))
    return {
        name: Device(name, parse_size(row["memory"]), row["source"], row.get("unified", False))
        for name, row in table.items()
    }


def _bare(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.lower())


def find_device(name: str) -> Device:
    """A device by its name, or by its model alone where only one size of it is known."""
    known, key = known_devices(), _bare(str(name))
    matches = [n for n in known if key in (_bare(n), _bare(n.rpartition("-")[0]))]
    if len(matches) != 1:
        raise unknown_name("device", str(name), matches or known)
    return known[matches[0]]


@dataclass(frozen=True)
class Budget:
    """The memory that a peak must fit in, and the device that it comes from, if any."""

    size: int
    device: Device | None = None
    notes: tuple[str, ...] = ()


def find_budget(budget: int | str | None, device: str | None) -> Budget | None:
    if budget is not None and device is not None:
        raise UsageError("give either a budget or a device, not both.")
    if device is not None:
        found = find_device(device)
        return Budget(found.memory_bytes, found)
    return None if budget is None else Budget(parse_size(budget), None, size_notes(budget=budget))
