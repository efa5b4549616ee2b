"""An offline plan: offsets of our own, which the runtime takes in the place of its planner's.

Scratch cannot be in such a plan. We leave a gap for it, which the runtime's planner then finds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from liverange.frontends.tflite.model import Model, Operator
from liverange.runtimes.tflite_micro import head
from liverange.runtimes.tflite_micro.arena import lay_out, requests_of
from liverange.runtimes.tflite_micro.builds import ALIGNMENT, Build, aligned
from liverange.runtimes.tflite_micro.kernels import find_kernel
from liverange.runtimes.tflite_micro.sharing import Group, groupings, unshared
from liverange.solvers.arena.problem import Packing
from liverange.solvers.arena.solve import quick_pack, search_packing
from liverange.support.notes import Note

_KEEP_OUTPUTS = ("CIRCULAR_BUFFER", "SignalFramer", "SignalStacker")
"""These do not write all of their first output at every invocation."""


@dataclass(frozen=True)
class OfflinePlan:
    model: Model
    """With the plan in it, unless `notes` say why it stays as it was."""
    groups: list[Group]
    packing: Packing
    operators: list[Operator | None]
    """What starts at each step of the groups' blocks."""
    notes: tuple[Note, ...] = ()


def required(model: Model, builds: Sequence[Build]) -> int:
    return max(lay_out(model, build).size for build in builds)


def plan_offline(
    model: Model,
    builds: Sequence[Build],
    overlaps_pads: bool = False,
    time_limit: float = 0,
    limit: int | None = None,
) -> OfflinePlan:
    """The lowest head that is found, with room for the scratch of any of the builds.

    The search ends when the whole arena is within `limit`.
    """
    if why := obstacle(model, builds[0]):
        return _as_it_is(model, builds, why)
    bare = replace(model, offsets=None)
    timeline = head.timeline(bare, {op: _scratch(op, builds) for op in model.operators()})
    layouts = [lay_out(bare, build) for build in builds]
    capacity = limit and max(limit - max(aligned(each.tail_bytes) for each in layouts), 0)
    groups, packing = _lowest(groupings(bare, timeline, overlaps_pads), capacity, time_limit)
    offsets = {
        tensor: start + offset
        for group, start in zip(groups, packing.offsets)
        for tensor, offset in group.members.items()
    }
    planned = replace(model, offsets=offsets)
    before = max(each.size for each in layouts)
    if required(planned, builds) > (required(model, builds) if model.offsets else before):
        return _as_it_is(model, builds, "no plan was found that beats it")
    return OfflinePlan(planned, groups, packing, timeline.operators[1:])


def _lowest(
    choices: list[list[Group]], capacity: int | None, time_limit: float
) -> tuple[list[Group], Packing]:
    """Of several ways to share bytes, the one that packs lowest."""
    found: list[tuple[list[Group], Packing]] = []
    for groups in sorted(choices, key=_most_alive):
        if any(packing.height <= max(_most_alive(groups), capacity or 0) for _, packing in found):
            break
        blocks, seconds = [group.block for group in groups], time_limit / 2 ** (len(found) + 1)
        if seconds:
            found.append((groups, search_packing(blocks, ALIGNMENT, capacity, seconds)))
        else:
            found.append((groups, quick_pack(blocks, ALIGNMENT)))
    return min(found, key=lambda pair: pair[1].height)


def _most_alive(groups: Sequence[Group]) -> int:
    blocks = [group.block for group in groups]
    alive = most = 0
    for _, change in sorted(e for b in blocks for e in ((b.lower, b.size), (b.upper, -b.size))):
        alive += change
        most = max(most, alive)
    return most


def _scratch(operator: Operator, builds: Sequence[Build]) -> list[int]:
    most = max(sum(map(aligned, requests_of(operator, build).scratch)) for build in builds)
    return [most] if most else []


def obstacle(model: Model, build: Build) -> str:
    """Why other offsets could change the model's results."""
    for op in model.operators():
        if op.name in _KEEP_OUTPUTS and not op.outputs[0].is_variable:
            return f"the output of {op.name} keeps what earlier invocations left in its place"
        if model.offsets and not find_kernel(op, build):
            return (
                f"{op.name!r:.80} may rely on the offsets that the file has, as an NPU's code does"
            )
    return ""


def _as_it_is(model: Model, builds: Sequence[Build], why: str) -> OfflinePlan:
    layout = max((lay_out(model, build) for build in builds), key=lambda each: each.size)
    buffers = [buffer for buffer in layout.timeline.buffers if buffer.last != head.NEVER]
    groups = [unshared(buffer) for buffer in buffers]
    offsets = tuple(buffer.offset or 0 for buffer in buffers)
    packing = Packing(offsets, layout.head, min(_most_alive(groups), layout.head))
    note = Note("layout-kept", f"the arena keeps its layout, since {why}.")
    return OfflinePlan(model, groups, packing, layout.timeline.operators[1:], (note,))
