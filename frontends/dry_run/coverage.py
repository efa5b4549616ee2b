"""What a run that was stopped early did not see, and whether that leaves its verdict open."""

from collections.abc import Iterator

from liverange.frontends.dry_run.recording import Effect, Ending, Finding, Recording, Step
from liverange.support.units import format_size

_LEAST_GROWTH = 2**16
"""Less than this a step is a list of losses, which takes a million steps to matter."""
_REPLAYED_SETTINGS = ("", "backend:native", "expandable_segments:true", "expandable_segments:false")


def coverage(recording: Recording) -> Iterator[Finding]:
    if recording.is_distributed:
        text = "This is rank 0. The other ranks are taken to have batches and tensors of its sizes."
        yield Finding("one-rank", text)
    settings = recording.allocator_settings.replace(" ", "").split(",")
    if others := [setting for setting in settings if setting.lower() not in _REPLAYED_SETTINGS]:
        text = f"The allocator's setting {others[0]} is not replayed, and changes what it reserves."
        yield Finding("allocator-setting", text, Effect.MAY_BE_LOW)
    if recording.ending is not Ending.FINISHED:
        yield from _unseen(recording)


def _unseen(recording: Recording) -> Iterator[Finding]:
    steps, is_late = recording.optimizer_steps, recording.ending is Ending.TIME_LIMIT
    option = "time_limit" if is_late else "steps"
    count = f"{steps:,} optimizer step{'' if steps == 1 else 's'}"
    stopped = f"The script was stopped {'at the time limit, ' if is_late else ''}after {count}."
    if steps < 2:
        text = f"{stopped} A job's peak often comes in its second step, or later."
        yield Finding("stopped-early", text, Effect.MAY_BE_LOW, option)
        return
    phases = {allocation.site.phase for allocation in recording.allocations}
    unseen = [] if "evaluation" in phases else ["a later evaluation"]
    unseen += [] if recording.saw_longest_batch else ["longer batches"]
    such = f", such as {' or '.join(unseen)}," if unseen else ""
    yield Finding("stopped", f"{stopped} What it does later{such} was not seen.", option=option)
    later = recording.steps[1:steps]
    kinds = len({_sizes(step, recording) for step in later})
    if not recording.saw_longest_batch and (kinds > 3 or kinds == len(later) > 2):
        text = "Its tensors' sizes differ from step to step, so a later batch may need more."
        yield Finding("varying-sizes", text, Effect.MAY_BE_LOW, option)
    growth = [sum(map(recording.change, step.events)) for step in later[-4:]]
    if len(growth) >= 2 and min(growth) >= _LEAST_GROWTH:
        text = f"Each step keeps at least {format_size(min(growth))} more than the one before."
        yield Finding("growing", text, Effect.MAY_BE_LOW, option)


def _sizes(step: Step, recording: Recording) -> frozenset[int]:
    """At one length there can be three kinds: a usual step, an epoch's last, and one after it."""
    made = (recording.allocations[e] for e in step.events if e is not None and e >= 0)
    return frozenset(each.size for each in made if each.site.phase == "forward")
