"""A phase file, read and checked: the tenants of a device, and the phases of one step."""

import os
import re
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from liverange.commands.phases.key_paths import KeyPaths, Keys
from liverange.commands.phases.step_log import MAX_SECONDS, timer_name
from liverange.commands.phases.step_log_formats import STEP_TIME
from liverange.jobs.devices import Budget, find_budget
from liverange.support.errors import FileError, LimitError, UsageError, unknown_name
from liverange.support.files import PathLike, read_text
from liverange.support.tables import column_name
from liverange.support.units import parse_size, size_notes

MAX_FILE_BYTES = 2**20
MAX_TENANTS = 16
MAX_PHASES = 200
PARTS = {
    "serve": ("weights", "kv_cache"),
    "train": ("weights", "gradients", "optimizer"),
    "forward": ("weights",),
}

_TOP_KEYS = ("device", "budget", "host_budget", "unified", "bandwidth", "tenants", "phases")
_PHASE_KEYS = ("name", "run", "hold", "seconds", "timers")
_SLOWEST_LINK = 10**6

Value = TypeVar("Value")


class Part(NamedTuple):
    tenant: str
    name: str

    def __str__(self) -> str:
        return f"{self.tenant}.{self.name}"


@dataclass(frozen=True)
class Tenant:
    name: str
    kind: str
    """`serve`, `train` or `forward`."""
    options: Mapping[str, Any]
    """As they are written, `model` among them."""
    shares: str | None = None
    """The tenant whose weights it runs on, in place of its own."""

    @property
    def weights(self) -> Part:
        return Part(self.shares or self.name, "weights")

    @property
    def parts(self) -> list[Part]:
        return [Part(self.name, name) for name in PARTS[self.kind]]

    @property
    def keys(self) -> Keys:
        return ("tenants", self.name, self.kind)


@dataclass(frozen=True)
class PhaseSpec:
    """A phase as the file states it."""

    name: str
    run: Tenant | None
    hold: frozenset[Part]
    seconds: float | None
    timers: tuple[str, ...] = ()
    """Of a log, which lie within it."""


@dataclass(frozen=True)
class PhaseFile:
    key_paths: KeyPaths
    folder: Path
    """Where the paths in it start."""
    budget: Budget | None
    host_budget: int | None
    unified: bool | None
    bandwidth: int | None
    tenants: Mapping[str, Tenant]
    phases: tuple[PhaseSpec, ...]
    notes: tuple[str, ...] = ()


def read_phase_file(file: PathLike | Mapping[str, Any]) -> PhaseFile:
    if isinstance(file, Mapping):
        return _Reader(KeyPaths("the phases")).file(file, Path())
    if not isinstance(file, str | os.PathLike):
        raise UsageError(f"a {type(file).__name__} is no phase file. Give a path or a dict.")
    text = read_text(file, MAX_FILE_BYTES)
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise FileError(f"{file} is not TOML: {error}. Correct it there.") from None
    return _Reader(KeyPaths(os.fspath(file))).file(table, Path(file).parent)


def parse_bandwidth(rate: object) -> int:
    """Bytes a second, from a number or from text such as `25GB/s`."""
    example = "Write bytes a second, such as 25GB/s."
    text = re.sub(r"\s*/\s*s(ec)?$", "", str(rate).strip())
    if re.search(r"(b|bps|bits?|\d\s*[KMGTkmgt])$", text):
        raise UsageError(f"the bandwidth {rate!r} may be in bits. {example}")
    try:
        size = parse_size(text)
    except UsageError:
        size = 0
    if size < _SLOWEST_LINK:
        raise UsageError(f"{rate!r} is not a bandwidth of 1MB/s or more. {example}")
    return size


class _Reader:
    def __init__(self, key_paths: KeyPaths) -> None:
        self._key_paths = key_paths

    def file(self, table: Mapping[str, Any], folder: Path) -> PhaseFile:
        at = self._key_paths.at
        self._expect_keys(table, _TOP_KEYS)
        with at("device" if "device" in table else "budget"):
            budget = find_budget(table.get("budget"), table.get("device"))
        with at("host_budget"):
            host = parse_size(table["host_budget"]) if "host_budget" in table else None
        with at("unified"):
            unified = (
                _typed(table["unified"], bool, "true or false") if "unified" in table else None
            )
        with at("bandwidth"):
            bandwidth = parse_bandwidth(table["bandwidth"]) if "bandwidth" in table else None
        tenants = self._tenants(table.get("tenants"))
        phases = self._phases(table.get("phases"), tenants)
        stated = (budget, host, unified, bandwidth, tenants, phases)
        notes = size_notes(host_budget=table.get("host_budget"))
        return PhaseFile(self._key_paths, folder, *stated, notes)

    def _expect_keys(
        self, table: Mapping[str, Any], valid: Collection[str], *keys: str | int
    ) -> None:
        if (key := next((str(key) for key in table if key not in valid), None)) is not None:
            error = unknown_name("key", key, valid)
            if key in _TOP_KEYS:
                error = UsageError(f"{key} is for the whole file. Move it above the first table.")
            raise self._key_paths.error_at(error, *keys, key)

    def _tenants(self, table: object) -> dict[str, Tenant]:
        with self._key_paths.at("tenants"):
            if not table or not isinstance(table, Mapping):
                raise UsageError("the file needs tenants. Add a table like [tenants.engine.serve].")
            if len(table) > MAX_TENANTS:
                raise LimitError(f"a file may have up to {MAX_TENANTS} tenants. Remove some.")
        tenants = {str(name): self._tenant(str(name), kinds) for name, kinds in table.items()}
        return {name: self._sharing(tenant, tenants) for name, tenant in tenants.items()}

    def _sharing(self, tenant: Tenant, tenants: Mapping[str, Tenant]) -> Tenant:
        if "shares" not in tenant.options:
            return tenant
        options = dict(tenant.options)
        with self._key_paths.at(*tenant.keys, "shares"):
            name = _typed(options.pop("shares"), str, "the name of one tenant")
            owner = _tenant_named(
                name if name in tenants else name.removesuffix(".weights"), tenants
            )
            if tenant.kind == "train":
                raise UsageError(
                    f'a trainer owns its weights. Give the other shares = "{tenant.name}".'
                )
            if "shares" in owner.options:
                raise UsageError(f"{owner.name} has no weights of its own. Name the one that has.")
        return replace(tenant, options=options, shares=owner.name)

    def _tenant(self, name: str, kinds: object) -> Tenant:
        with self._key_paths.at("tenants", name):
            if not isinstance(kinds, Mapping) or len(kinds) != 1 or "model" in kinds:
                raise UsageError(
                    f"a tenant is one plan. Write [tenants.{name}.serve], or train or forward."
                )
        ((kind, options),) = kinds.items()
        with self._key_paths.at("tenants", name, str(kind)):
            if kind not in PARTS:
                raise unknown_name("kind of tenant", str(kind), PARTS)
            if not isinstance(options, Mapping):
                raise UsageError(f'{kind} must be a table. Write model = "llama-3-8b" under it.')
        return Tenant(name, kind, options)

    def _phases(self, tables: object, tenants: Mapping[str, Tenant]) -> tuple[PhaseSpec, ...]:
        with self._key_paths.at("phases"):
            if not tables or not isinstance(tables, list | tuple):
                raise UsageError("the file needs phases. Add a [[phases]] table for each.")
            if len(tables) > MAX_PHASES:
                raise LimitError(f"a file may have up to {MAX_PHASES} phases. Merge some.")
        phases: list[PhaseSpec] = []
        for index, table in enumerate(tables):
            with self._key_paths.at("phases", index):
                _typed(table, dict, "a table")
            self._expect_keys(table, _PHASE_KEYS, "phases", index)
            with self._key_paths.at("phases", index, "name"):
                name = _phase_name(table.get("name"), [spec.name for spec in phases])
            with self._key_paths.at("phases", index, "run"):
                run = _tenant_named(table["run"], tenants) if "run" in table else None
            with self._key_paths.at("phases", index, "hold"):
                hold = _held_parts(table.get("hold", []), tenants)
            with self._key_paths.at("phases", index, "seconds"):
                seconds = _seconds(table["seconds"]) if "seconds" in table else None
            with self._key_paths.at("phases", index, "timers"):
                timers = _timers(table.get("timers", []))
            borrowed = {run.weights} if run and run.shares else set()
            phases.append(PhaseSpec(name, run, hold | borrowed, seconds, timers))
        self._expect_timers_within(phases)
        return tuple(phases)

    def _expect_timers_within(self, phases: list[PhaseSpec]) -> None:
        whole = {STEP_TIME, *(timer_name(spec.name) for spec in phases)}
        for index, spec in enumerate(phases):
            if name := next((name for name in spec.timers if timer_name(name) in whole), None):
                error = UsageError(
                    f"{name!r} is a phase or the step, not a part of one. Remove it."
                )
                raise self._key_paths.error_at(error, "phases", index, "timers")


def _typed(value: object, kind: type[Value], what: str) -> Value:
    if not isinstance(value, kind):
        raise UsageError(f"this must be {what}, not {value!r:.60}.")
    return value


def _phase_name(name: object, earlier: list[str]) -> str:
    if not isinstance(name, str) or not column_name(name):
        raise UsageError('a phase needs a name. Add name = "rollout".')
    if timer_name(name) == STEP_TIME:
        raise UsageError(f"a log's {STEP_TIME} is the whole step. Give this phase another name.")
    if timer_name(name) in map(timer_name, earlier):
        raise UsageError(f"an earlier phase is also named {name!r}. Give each its own name.")
    return name


def _tenant_named(name: object, tenants: Mapping[str, Tenant]) -> Tenant:
    name = _typed(name, str, "the name of one tenant")
    if name not in tenants:
        raise unknown_name("tenant", name, tenants)
    return tenants[name]


def _held_parts(given: object, tenants: Mapping[str, Tenant]) -> frozenset[Part]:
    parts = set()
    for entry in given if isinstance(given, list | tuple) else [given]:
        text = _typed(entry, str, 'a list like ["trainer.weights"]').strip()
        owner, dot, name = text.rpartition(".")
        tenant = _tenant_named(owner if dot and text not in tenants else text, tenants)
        if tenant.name == text:
            raise UsageError(f"name a part of {text!r}: {', '.join(map(str, tenant.parts))}.")
        if name not in PARTS[tenant.kind]:
            raise unknown_name(f"part of {tenant.name}:", name, PARTS[tenant.kind])
        parts.add(tenant.weights if name == "weights" else Part(tenant.name, name))
    return frozenset(parts)


def _timers(given: object) -> tuple[str, ...]:
    names = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(name, str) and column_name(name) for name in names):
        raise UsageError(f'this must be a list like ["logprobs"], not {given!r:.60}.')
    return tuple(dict.fromkeys(str(name).removesuffix("_time_s") for name in names))


def _seconds(value: object) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or not 0 <= value <= MAX_SECONDS
    ):
        raise UsageError(f"this must be a number of seconds from 0 to 10^9, not {value!r:.60}.")
    return float(value)
