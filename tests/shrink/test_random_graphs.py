"""Rewritten random graphs compute what ONNX Runtime computes for the originals, at any size."""

import random
from copy import deepcopy
from dataclasses import replace

import onnx
import pytest

import liverange as lr
from liverange.analysis.binding import Binding
from liverange.frontends.onnx.writer.prepare import prepare
from liverange.frontends.onnx.writer.rewrite import rewritten
from liverange.ir.regions import Solution
from liverange.transforms.shrink.ladder import Ladder
from liverange.transforms.shrink.problem import Costs, Problem
from liverange.transforms.shrink.spans import find_spans, grown
from liverange.transforms.shrink.timeline import Timeline
from liverange.transforms.shrink.validate import validate

from support.cuttable import expect_same, image_model, session, text_model

ASKED = {"batch": 3, "masks": 3, "h": 61, "w": 47}
OTHERS = [
    {"batch": 2, "masks": 1, "h": 37, "w": 64},
    {"batch": 5, "masks": 5, "h": 24, "w": 13},
    {"batch": 1, "masks": 1, "h": 90, "w": 9},
    *({"batch": 1, "masks": 1, "h": size, "w": size} for size in (1, 2, 3, 7)),
]


def solutions(timeline, rng):
    """Any region in pieces of any length, tiles, and the search's own lowest candidate."""
    spans = [span for each in find_spans(timeline).values() for span in each]
    spans.sort(key=lambda span: span.footprint.nodes * rng.random())
    for span in spans[-3:]:
        if region := grown(timeline, span).region(rng.choice([1, 2, 5])):
            yield Solution((region,))
    by_axis = {(span.start, span.end, span.axis): span for span in spans}
    for first in reversed(spans):
        if first.axis == 2 and (second := by_axis.get((first.start, first.end, 3))):
            outer, inner = (grown(timeline, span).region(4) for span in (first, second))
            if outer and inner and outer.nodes == inner.nodes:
                yield Solution((replace(outer, inner=(inner,)),))
                break
    yield from (candidate.solution for candidate in Ladder(timeline).candidates[-1:])


def allows(graph, dims):
    """ONNX Runtime may crash on an empty tensor, and runs pools on less than a window."""
    binding = Binding(graph, {name: dims[name] for name in graph.dimensions})
    is_filled = all(binding.assumed(tensor.type.size) for n in graph.nodes for tensor in n.writes)
    return is_filled and binding.assumptions_hold


def check(model, seed):
    """Returns the regions that were run in several pieces."""
    prepared = prepare(deepcopy(model))
    graph = lr.load(prepared)
    binding = Binding(graph, {name: ASKED[name] for name in graph.dimensions})
    problem = Problem(graph, binding.assumed, extra_work=3, costs=Costs(dispatch=10))
    before, regions = session(model), []
    for solution in solutions(Timeline(problem), random.Random(seed)):
        validate(graph, solution, binding.assumed)
        saved = rewritten(deepcopy(prepared), graph, replace(solution, order=()))
        onnx.checker.check_model(saved)
        assert (saved.graph.input, saved.graph.output) == (model.graph.input, model.graph.output)
        after = session(saved)
        assert expect_same(before, after, ASKED)
        for dims in OTHERS:
            if allows(graph, dims):
                expect_same(before, after, dims)
        regions += (each for top in solution.regions for each in top.walk() if each.pieces > 1)
    return regions


@pytest.mark.parametrize("make", [image_model, text_model])
@pytest.mark.parametrize(
    "seeds", [range(7), pytest.param(range(7, 30), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_outputs_are_the_same_at_ragged_and_tiny_sizes(make, seeds):
    regions = [region for seed in seeds for region in check(make(seed), seed)]
    assert len(regions) > 2 * len(seeds)
    assert any(region.inner for region in regions)
    assert any(sum(region.halo) for region in regions) == (make is image_model)
