"""The largest share of the device that an engine can take with every phase still fitting."""

from collections.abc import Sequence
from dataclasses import replace

from liverange.commands.phases.file import Part, PhaseFile, PhaseSpec, Tenant
from liverange.commands.phases.memory import PhaseMemory
from liverange.commands.phases.tenants import PlannedTenant, plan_tenant


class UtilizationSearch:
    """Plans one engine at whole percentages, with the other tenants as they are."""

    def __init__(self, file: PhaseFile, memory: PhaseMemory, engine: Tenant) -> None:
        self._file, self._memory, self._engine = file, memory, engine
        self._plans: dict[int, PlannedTenant] = {}

    def largest(self, phases: Sequence[PhaseSpec], room: int) -> float | None:
        """None if no pool that fits has room for the engine's own batch."""
        cache = Part(self._engine.name, "kv_cache")
        pooled = [spec.run is self._engine or cache in spec.hold for spec in phases]
        percent = 100
        while percent > 0 and (found := self._at(percent)).plan.fits:
            memory = replace(self._memory, tenants={**self._memory.tenants, cache.tenant: found})
            over = [memory.phase(spec).required_bytes - room for spec in phases]
            if any(size > 0 and not has_pool for size, has_pool in zip(over, pooled)):
                return None
            excess = max((size for size, p in zip(over, pooled) if p), default=0)
            if excess <= 0:
                return percent / 100
            percent -= max(100 * excess // room - 1, 1)  # Short of the mark: pages round down.
        return None

    def _at(self, percent: int) -> PlannedTenant:
        if percent not in self._plans:
            file, share = self._file, percent / 100
            self._plans[percent] = plan_tenant(file, self._engine, file.budget, utilization=share)
        return self._plans[percent]
