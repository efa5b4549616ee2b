"""The map of an arena."""

from liverange.report.charts.base import Charts
from liverange.report.document import Json
from liverange.report.words import printable
from liverange.results.arena import Arena


class ArenaCharts(Charts):
    result: Arena

    def view(self, name: str) -> Json:
        return {"arena": _arena_json(self.result)} if name == "arena" else {}


def _arena_json(arena: Arena) -> Json:
    buffers, capacity = arena.buffers, arena.capacity_bytes
    return {
        "name": [printable(buffer.id) for buffer in buffers],
        "tensors": [[printable(t) for t in b.tensors if t != b.id] for b in buffers],
        "lower": [str(buffer.lower) for buffer in buffers],
        "length": [str(buffer.upper - buffer.lower) for buffer in buffers],
        "size": [str(buffer.size) for buffer in buffers],
        "offset": [str(buffer.offset) for buffer in buffers],
        "height": str(arena.arena_bytes),
        "bound": str(arena.lower_bound_bytes),
        "capacity": None if capacity is None else str(capacity),
    }
