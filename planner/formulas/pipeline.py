"""Which layers a pipeline stage has, and how many micro-batches are in flight on it."""

from collections.abc import Sequence
from fractions import Fraction

from liverange.formulas.arguments import expect_choice, expect_counts


def layers_in_flight(
    layers: int,
    *,
    pp: int = 1,
    interleave: int = 1,
    microbatches: int | None = None,
    schedule: str = "1f1b",
    stage: int = 0,
) -> Fraction:
    """How many layers' activations a stage holds at most.

    On the first stage of a full pipeline, which is what no `microbatches` stands for, that is `L`
    under 1F1B and `L*(1 + (p-1)/(p*m))` with `m` interleaved chunks (arXiv 2205.05198).
    """
    expect_counts(layers=layers, pp=pp, interleave=interleave)
    expect_choice("schedule", schedule, ("1f1b", "gpipe"))
    expect_counts(0, stage=stage)
    if stage >= pp:
        raise ValueError(f"stage must be from 0 to {pp - 1}, not {stage}.")
    if microbatches is None and schedule == "gpipe":
        raise ValueError("GPipe holds every micro-batch. Give microbatches.")
    count = 2 * pp if microbatches is None else microbatches
    expect_counts(microbatches=count)
    return Fraction(layers * _passes_ahead(pp, interleave, count, schedule, stage), pp * interleave)


def _passes_ahead(pp: int, chunks: int, microbatches: int, schedule: str, stage: int) -> int:
    """Forward passes of a chunk before the stage's first backward pass (arXiv 2104.04473)."""
    if schedule == "gpipe" and pp > 1:
        return microbatches * chunks
    later = pp - stage - 1
    warm_up = later if chunks == 1 else 2 * later + (chunks - 1) * pp
    return min(warm_up + 1, microbatches * chunks)


def stage_layers(layers: int, pp: int, interleave: int, stage: int) -> list[range]:
    """A stage's chunks. Those in the middle of the model take one spare layer each."""
    each, spare = divmod(layers, pp * interleave)
    lean = (pp * interleave - spare + 1) // 2

    def start(chunk: int) -> int:
        return chunk * each + min(max(chunk - lean, 0), spare)

    return [range(start(c), start(c + 1)) for c in range(stage, pp * interleave, pp)]


def fullest_moment(
    sizes: Sequence[int], pp: int, microbatches: int, schedule: str, stage: int
) -> tuple[int, ...]:
    """The micro-batches that each chunk holds when most is held. `sizes` are of one in each."""
    chunks = len(sizes)
    ahead = _passes_ahead(pp, chunks, microbatches, schedule, stage)
    if chunks == 1 or ahead == microbatches * chunks:
        return (ahead // chunks,) * chunks

    def passes(count: int, turn: int) -> int:
        """Of the first `count` passes, those of the chunk whose turn this is. A turn has `pp`."""
        rounds, rest = divmod(count, pp * chunks)
        return rounds * pp + min(max(rest - turn * pp, 0), pp)

    moments = (
        tuple(passes(ahead + done, c) - passes(done, chunks - 1 - c) for c in range(chunks))
        for done in range(min(pp * chunks, microbatches * chunks - ahead + 1))
    )
    return max(moments, key=lambda held: sum(n * size for n, size in zip(held, sizes)))
