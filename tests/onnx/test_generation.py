"""BeamSearch, GreedySearch and Sampling: their outputs, their subgraphs and their caches."""

import numpy as np
import pytest

import liverange as lr

from support.generators import HEAD_SIZE, HEADS, WIDTH, decoder_only, generator, with_encoder
from support.onnx_text import runtime_shapes

DIMS = {"batch": 4, "seq": 4}
TOKEN_BYTES = 2 * HEADS * HEAD_SIZE * 4
"""Keys and values, in one layer."""


@pytest.mark.parametrize(
    "model",
    [
        generator("GreedySearch", decoder_only(1, 50), 9),
        generator("Sampling", decoder_only(1, 50), 9),
        generator("BeamSearch", decoder_only(2, 50), 9, beams=3, outputs=3),
        generator("BeamSearch", with_encoder(2, 50), 9, beams=3, outputs=2),
        generator("WhisperBeamSearch", with_encoder(1, 50, hears=True), 9, beams=2, outputs=2),
    ],
)
def test_outputs_are_the_runtimes(model):
    plan = lr.plan(model, DIMS)
    shapes = [tuple(tensor.shape) for tensor in plan.tensors if tensor.role == "output"]
    assert shapes == runtime_shapes(model, DIMS)
    assert plan.accuracy == "upper_bound"
    assert eval(plan.peak_formula, dict(DIMS)) == plan.peak_bytes


# The highest live heap of onnxruntime 1.32 with its arena off, by benchmarks/heap_counter.c.
@pytest.mark.parametrize(
    ("model", "seq", "heap"),
    [
        (generator("GreedySearch", decoder_only(2, 4000), 64), 60, 4_222_312),
        (generator("GreedySearch", decoder_only(8, 200), 200), 4, 6_551_792),
        (generator("Sampling", decoder_only(1, 30000), 8), 1, 3_646_016),
        (generator("BeamSearch", decoder_only(2, 4000), 64, 4), 60, 18_013_872),
        (generator("BeamSearch", decoder_only(8, 200), 200, 4, outputs=3), 4, 34_091_952),
        (generator("BeamSearch", with_encoder(4, 200), 8, 4, outputs=2), 500, 21_804_920),
        (generator("BeamSearch", with_encoder(4, 200, hears=True), 200, 4, 2), 8, 15_639_616),
    ],
)
def test_the_peak_is_near_the_measured_heap(model, seq, heap):
    plan = lr.plan(model, {"batch": 4, "seq": seq}, target="onnxruntime")
    assert plan.activation_peak_bytes == pytest.approx(heap, rel=0.01)


@pytest.mark.parametrize(("shares_cache", "copies"), [(False, 2), (True, 1)])
def test_a_cache_is_held_twice_unless_it_is_shared(shares_cache, copies):
    model = generator("GreedySearch", decoder_only(8, 50, shares_cache), 1000)
    cache = 4 * 8 * 1000 * TOKEN_BYTES
    assert lr.plan(model, DIMS).activation_peak_bytes == pytest.approx(copies * cache, rel=0.01)


def test_a_length_that_the_caller_passes_can_be_bound_and_searched():
    model = generator("GreedySearch", decoder_only(2, 50), None)
    plan = lr.plan(model, DIMS, budget="1GiB")
    assert (plan.accuracy, plan.fits) == ("lower_bound", None)
    (warning,) = plan.warnings
    assert "--dim search_max_length=N" in warning and "the data" not in warning
    bound = lr.plan(model, {**DIMS, "search_max_length": 300}, target="plain")
    fixed = lr.plan(generator("GreedySearch", decoder_only(2, 50), 300), DIMS, target="plain")
    assert bound.peak_bytes == fixed.peak_bytes
    found = lr.plan(model, DIMS, target="plain", max="search_max_length", budget=bound.peak_bytes)
    assert found.max.value == 300


def test_the_prompt_must_leave_room():
    model = generator("GreedySearch", decoder_only(1, 50), 20)
    assert lr.plan(model, {"batch": 1}, max="seq", budget="1GiB").max.value == 19


def test_a_decoder_of_an_unknown_layout_makes_a_lower_bound():
    subgraphs = decoder_only(1, 50)
    subgraphs["decoder"].input.add(name="hint")
    plan = lr.plan(generator("GreedySearch", subgraphs, 9), DIMS, budget="1GiB", target="plain")
    assert (plan.accuracy, plan.fits, plan.tensors[-1].shape) == ("lower_bound", None, [4, 9])
    assert plan.weight_bytes > np.float32().nbytes * 3 * WIDTH * WIDTH
    assert "subgraph whose memory is not planned" in plan.warnings[0]
