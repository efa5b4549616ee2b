"""Schedules against a simulation in which every stage really waits for its neighbours."""

from collections import Counter
from fractions import Fraction

import pytest

from liverange.transforms.training.pipeline import in_flight, split_layers


def program(stage, stages, chunks, microbatches, schedule):
    """A stage's passes in order, as direction, chunk and micro-batch."""
    size = microbatches if schedule == "gpipe" else stages
    groups = [range(i, min(i + size, microbatches)) for i in range(0, microbatches, size)]
    forwards = [("f", c, m) for group in groups for c in range(chunks) for m in group]
    backwards = [("b", chunks - 1 - c, m) for _, c, m in forwards]
    later = stages - stage - 1
    ahead = later if chunks == 1 else 2 * later + (chunks - 1) * stages
    ahead = len(forwards) if schedule == "gpipe" else ahead
    steady = [step for pair in zip(forwards[ahead:], backwards) for step in pair]
    return forwards[:ahead] + steady + backwards[len(steady) // 2 :]


def simulate(stages, chunks, microbatches, schedule):
    """The ticks taken, and for each stage and chunk what is held before each backward pass."""
    programs = [program(s, stages, chunks, microbatches, schedule) for s in range(stages)]
    held = [Counter() for _ in programs]
    seen = [[[] for _ in range(chunks)] for _ in programs]
    done, last, ticks = set(), stages * chunks - 1, 0
    while any(programs):
        finished = set()
        for stage, steps in ((s, steps) for s, steps in enumerate(programs) if steps):
            way, chunk, batch = steps[0]
            place = chunk * stages + stage
            needs = ("f", place - 1) if way == "f" else ("b", place + 1)
            if 0 <= needs[1] <= last and (*needs, batch) not in done:
                continue
            if way == "b":
                assert ("f", place, batch) in done
                seen[stage][chunk].append(tuple(held[stage][c] for c in range(chunks)))
            held[stage][chunk] += 1 if way == "f" else -1
            finished.add((way, place, batch))
            del steps[0]
        assert finished, "the stages wait for each other"
        done |= finished
        ticks += 1
    return ticks, seen


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])
@pytest.mark.parametrize("chunks", [1, 2, 3, 5])
@pytest.mark.parametrize("stages", [2, 3, 4])
def test_each_chunks_worst_moment_is_the_simulations(stages, chunks, schedule):
    counts = (
        range(1, 12) if chunks == 1 or schedule == "gpipe" else [stages, 2 * stages, 8 * stages]
    )
    for microbatches in counts:
        ticks, seen = simulate(stages, chunks, microbatches, schedule)
        if microbatches >= stages:  # The bubble of arXiv 2104.04473, so this is that schedule.
            assert ticks == 2 * (microbatches * chunks + stages - 1)
        for stage, layers in enumerate(split_layers(2 * stages * chunks + 3, stages, chunks)):
            weights = list(map(len, layers))
            found = in_flight(weights, stage, stages, microbatches, schedule)
            for state, states in zip(found, seen[stage], strict=True):
                loads = {s: sum(n * weight for n, weight in zip(s, weights)) for s in states}
                assert loads[state] == max(loads.values())


@pytest.mark.parametrize(("stages", "chunks"), [(8, 1), (8, 3), (35, 3), (4, 6)])
def test_the_first_stage_holds_what_the_paper_says(stages, chunks):
    """All the model's layers' worth, and more if interleaved (arXiv 2205.05198)."""
    layers_held = max(map(sum, in_flight([1] * chunks, 0, stages, 100 * stages, "1f1b")))
    extra = Fraction(stages - 1, stages * chunks) if chunks > 1 else 0
    assert layers_held == stages * chunks * (1 + extra)


@pytest.mark.parametrize(("stages", "chunks"), [(1, 1), (3, 1), (4, 2)])
def test_layers_are_dealt_in_turn_and_evenly(stages, chunks):
    for layers in range(stages * chunks, 30):
        dealt = [part for turn in zip(*split_layers(layers, stages, chunks)) for part in turn]
        assert [layer for part in dealt for layer in part] == list(range(layers))
        assert max(map(len, dealt)) - min(map(len, dealt)) <= 1
        assert len(dealt[0]) == layers // len(dealt)
