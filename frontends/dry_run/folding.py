"""Shortens a recording without changing its peak, so that a long run is planned quickly."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

from liverange.frontends.dry_run.recording import Event, Recording

_LONG_STEP = 20_000
_MANY_EVENTS = 100_000
_LEAST_ITERATIONS = 4
_SMALL = 2**20
"""Requests up to this size have a pool of their own, so they leave no holes among the others."""
_SHORT_LIFE = 200


class _Part(NamedTuple):
    step: int
    events: list[Event]
    context: int
    """Two parts are alike only if this is equal too."""


def folded_steps(recording: Recording) -> Iterator[tuple[int, list[Event]]]:
    """The number and the events of each step that is kept."""
    steps = (_Part(number, *step) for number, step in enumerate(recording.steps))
    distinct = _without_repeats(steps, recording)
    iterations = (part for step in distinct for part in _iterations(step, recording))
    kept: dict[int, list[Event]] = {}
    for part in _without_repeats(iterations, recording):
        kept.setdefault(part.step, []).extend(part.events)
    for number, events in kept.items():
        yield number, _thinned(events, recording) if len(events) > _MANY_EVENTS else events


def _without_repeats(parts: Iterable[_Part], recording: Recording) -> Iterator[_Part]:
    """A part goes if it only repeats the two before it, and frees as much as it makes.

    A step's context is what the allocator then held, so one that took a new segment stays. What a
    dropped part leaves alive is replaced by its counterpart in the last one that was kept.
    """
    replaced: dict[int, int] = {}
    earlier: list[object] = []
    for part in parts:
        made = [event for event in part.events if event is not None and event >= 0]
        freed = [~event for event in part.events if event is not None and event < 0]
        start, count = min(made, default=0), len(made)
        form = part.context, [_relative(event, start, recording) for event in part.events]
        is_steady = len(freed) == count and min(freed, default=start) >= start - count
        if is_steady and earlier == [form, form]:
            replaced.update({new: replaced.get(new - count, new - count) for new in made})
        else:
            events = [e if e is None or e >= 0 else ~replaced.get(~e, ~e) for e in part.events]
            yield part._replace(events=events)
        earlier = [*earlier[-1:], form]


def _relative(event: Event, start: int, recording: Recording) -> object:
    if event is None:
        return None
    return recording.allocations[event] if event >= 0 else ~event - start


def _iterations(step: _Part, recording: Recording) -> list[_Part]:
    """A long step, cut where its loop over micro-batches or denoising steps comes round.

    Many allocations occur once in each iteration, so theirs is the most common count.
    """
    events = step.events
    made = [(i, recording.allocations[e]) for i, e in enumerate(events) if e is not None and e >= 0]
    counts = Counter(allocation for _, allocation in made) if len(events) > _LONG_STEP else {}
    usual = Counter(count for count in counts.values() if count >= _LEAST_ITERATIONS)
    cuts = []
    if usual:
        iterations = usual.most_common(1)[0][0]
        first = next(allocation for allocation, count in counts.items() if count == iterations)
        cuts = [index for index, allocation in made if allocation == first]
    spans = pairwise([0, *cuts, len(events)])
    return [_Part(step.step, events[start:end], step.step) for start, end in spans]


def _thinned(events: list[Event], recording: Recording) -> list[Event]:
    """Generation makes millions of small temporaries. Only those alive at the peak are kept."""
    live = list(accumulate(map(recording.change, events)))
    peak = live.index(max(live))
    made: dict[int, int] = {}
    dropped = set[Event]()
    for index, event in enumerate(events):
        if event is not None and event >= 0:
            made[event] = index
        elif event is not None and (first := made.pop(~event, None)) is not None:
            is_slight = index - first < _SHORT_LIFE and recording.allocations[~event].size <= _SMALL
            if is_slight and not first <= peak < index:
                dropped.update((event, ~event))
    return [event for event in events if event not in dropped]
