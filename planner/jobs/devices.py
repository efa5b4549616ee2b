"""Common accelerators, with the memory that a program can use on each."""

import pkgutil
import re
import tomllib
from dataclasses import dataclass
from functools import cache
from typing import Any

from liverange.support.errors import UsageError
from liverange.support.units import parse_size, size_notes

_SIZE = re.compile(r"\b(\d+) ?gi?b\b")
_NO_MODEL = re.compile(
    r"\b(nvidia|geforce|tesla|amd|instinct|oam|sxm\d?|pcie|hbm\de?|generation|blackwell"
    r"|workstation|server|edition|max q|rtx(?= ?a\d))"
)
_AS_LISTED = re.compile(r"^\s*GPU \d+: | \(UUID: [^)]*\)\s*$")
"""What `nvidia-smi -L` has around a name."""


@dataclass(frozen=True)
class Device:
    name: str
    memory_bytes: int
    source: str
    nvlink: bool = False
    """Whether such cards are usually joined by NVLink, or by a link like it."""
    unified: bool = False
    """Whether host and device share this memory."""
    capability: float | None = None
    """Its CUDA compute capability, which decides the kernels. None for another maker's."""
    cuda_name: str = ""

    @property
    def has_bf16(self) -> bool:
        return self.capability is None or self.capability >= 8


@cache
def _table() -> dict[str, Any]:
    return tomllib.loads((pkgutil.get_data(__name__, "devices.toml") or b"").decode())


@cache
def known_devices() -> dict[str, Device]:
    return {
        name: Device(
            name,
            parse_size(row["memory"]),
            row["source"],
            row.get("nvlink", False),
            row.get("unified", False),
            row.get("capability"),
            row.get("cuda_name", name),
        )
        for name, row in _table().items()
    }


def _model_and_size(name: str) -> tuple[str, str | None]:
    """`NVIDIA A100-SXM4-80GB` and `a100-80gb` both give a100 and 80."""
    words = re.sub(r"[\W_]+", " ", name.lower())
    size = _SIZE.search(words)
    return _NO_MODEL.sub("", _SIZE.sub("", words)).replace(" ", ""), size[1] if size else None


def _either(names: list[str]) -> str:
    return " or ".join(map(repr, names))


def find_device(name: str) -> Device:
    """A device by our name or by nvidia-smi's. The size may be left out where there is one."""
    name, known = _AS_LISTED.sub("", str(name)), known_devices()
    bare = re.sub(r"[\s_-]+", "", name.lower())
    if found := next((n for n in known if n.replace("-", "") == bare), None):
        return known[found]
    model, size = _model_and_size(name)
    sizes = {own: n for n in known for kind, own in [_model_and_size(n)] if kind == model}
    if size in sizes:
        return known[sizes[size]]
    names = list(sizes.values())
    if size is None and len(names) == 1 and not _table()[names[0]].get("other_sizes"):
        return known[names[0]]
    if size is None and len(names) > 1:
        raise UsageError(f"{name} has several sizes. Did you mean {_either(names)}?", "device")
    # A name that is spelt alike may be a card of twice the memory, so none such is offered.
    near = [n for n in known if n in names or n.replace("-", "") in (f"{bare}gb", f"{bare}b")]
    hint = f"Did you mean {_either(near)}?" if near else f"Known: {', '.join(known)}."
    raise UsageError(
        f"unknown device {name!r:.60}. For any card, give its memory with --budget. {hint}",
        "device",
    )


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
