"""Pipeline schedules in plain integers: which layers a stage has, and what waits on it."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

SCHEDULES = ("1f1b", "gpipe")


def split_layers(layers: int, stages: int, interleave: int) -> list[list[range]]:
    """Each stage's chunks of layers. Spare layers go to the middle: the ends have more to hold."""
    count = stages * interleave
    each, spare = divmod(layers, count)
    first = (count - spare + 1) // 2
    edges = accumulate((each + (first <= i < first + spare) for i in range(count)), initial=0)
    chunks = [range(start, stop) for start, stop in pairwise(edges)]
    return [chunks[stage::stages] for stage in range(stages)]


def in_flight(
    chunks: Sequence[int], stage: int, stages: int, microbatches: int, schedule: str
) -> list[tuple[int, ...]]:
    """For each chunk, the micro-batches that every chunk holds at its worst backward pass.

    `chunks` has the weight of one micro-batch in each. The counts include the micro-batch that is
    being worked on.
    """
    if schedule == "gpipe":  # The later chunks have been emptied by then.
        count = len(chunks)
        return [(microbatches,) * (i + 1) + (0,) * (count - i - 1) for i in range(count)]
    if len(chunks) == 1:
        return [(min(stages - stage, microbatches),)]

    def weight(state: tuple[int, ...]) -> tuple[int, int]:
        return sum(held * size for held, size in zip(state, chunks)), state[0]

    worst = [(0,) * len(chunks)] * len(chunks)
    for chunk, state in _distinct(len(chunks), stage, stages, min(microbatches, 5 * stages)):
        worst[chunk] = max(worst[chunk], state, key=weight)
    return worst


def turns(
    chunks: int, stage: int, stages: int, microbatches: int, schedule: str
) -> Iterator[tuple[int, int, bool]]:
    """A step's passes, as a chunk, a micro-batch and whether it goes backward.

    Once the pipeline is full every round is like the last, so only a few are given.
    """
    if schedule == "gpipe":
        count = microbatches
        yield from ((c, m, False) for c in range(chunks) for m in range(count))
        yield from ((c, m, True) for c in reversed(range(chunks)) for m in range(count))
        return
    enough, warm_up = stages - stage + 1, stages - stage - 1
    if chunks > 1:
        enough, warm_up = 3 * stages, 2 * warm_up + (chunks - 1) * stages
    total, group = min(microbatches, enough) * chunks, stages if chunks > 1 else 1

    def turn(step: int) -> tuple[int, int]:
        return step // group % chunks, step // (group * chunks) * group + step % group

    for step in range(total + (warm_up := min(warm_up, total))):
        if step < total:
            yield *turn(step), False
        if step >= warm_up:
            chunk, microbatch = turn(step - warm_up)
            yield chunks - 1 - chunk, microbatch, True


@lru_cache(4096)
def _distinct(*schedule: int) -> list[tuple[int, tuple[int, ...]]]:
    return list(dict.fromkeys(_interleaved(*schedule)))


def _interleaved(
    chunks: int, stage: int, stages: int, microbatches: int
) -> Iterator[tuple[int, tuple[int, ...]]]:
    """The state before each backward pass of Megatron-LM's schedule (arXiv 2104.04473).

    It repeats after the warm-up, so a few rounds show all that many would.
    """
    total = min(microbatches, 5 * stages) * chunks
    warm_up = min(2 * (stages - stage - 1) + (chunks - 1) * stages, total)
    held = [0] * chunks
    for step in range(total + warm_up):
        if step < total:
            held[step // stages % chunks] += 1
        if step >= warm_up:
            chunk = chunks - 1 - (step - warm_up) // stages % chunks
            yield chunk, tuple(held)
            held[chunk] -= 1
