import importlib.util
import sys
from pathlib import Path

import numpy as np
import pytest

import liverange as lr

from support.einsums import run

PATH = Path(__file__).parents[2] / "examples" / "causal_attention.py"
spec = importlib.util.spec_from_file_location("causal_attention", PATH)
example = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(example)

# Each has L >= 3 D, so that a buffer of scores outweighs a layer's three gradients.
SIZES = [(32, 4096, 64), (1, 1000, 8), (7, 192, 64), (3, 33, 5)]


def terms(G, L, D):
    """Bytes of one of Q, K and V, of the scores, of a number a row, and of the mask."""
    return 2 * G * L * D, 2 * G * L * L, 2 * G * L, L * L


@pytest.mark.parametrize("variant", example.VARIANTS)
@pytest.mark.parametrize(("G", "L", "D"), SIZES)
def test_forward_peak_has_its_closed_form(variant, G, L, D):
    part, scores, row, mask = terms(G, L, D)
    expected = {
        "in place": 3 * part + scores + max(mask, part),
        "saves probabilities": 3 * part + scores + max(mask, part),
        "out of place": 3 * part + 2 * scores + max(mask, row),
        "flash": 4 * part + 2 * row,
    }
    assert example.peak_bytes(example.causal_attention(variant), G=G, L=L, D=D) == expected[variant]


@pytest.mark.parametrize("variant", example.VARIANTS)
@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize(("G", "L", "D"), SIZES)
def test_backward_peak_has_its_closed_form(variant, n, G, L, D):
    part, scores, row, mask = terms(G, L, D)
    # The last layer but one still has the mask, and lacks three gradients.
    recomputing = (8 * n - 2) * part + row + (max(mask - 3 * part, 0) if n > 1 else 0)
    expected = {
        "in place": recomputing + 2 * scores,
        "out of place": recomputing + 3 * scores,
        "saves probabilities": (5 * n + 1) * part + (n + 1) * scores + row,
        "flash": 8 * n * part + 2 * row,
    }
    graph = example.causal_attention(variant, backward=True, layers=n)
    graph.verify()
    assert example.peak_bytes(graph, G=G, L=L, D=D) == expected[variant]


def test_in_place_there_is_one_mask_and_one_buffer_of_scores_and_two_more_backwards():
    def buffers(shape, **options):
        plan = lr.plan(example.causal_attention("in place", **options), target="pytorch")
        return len({tensor.buffer for tensor in plan.tensors if tensor.symbolic_shape == shape})

    assert buffers(["L", "L"], backward=True, layers=3) == 1
    assert buffers(["G", "L", "L"]) == 1
    assert buffers(["G", "L", "L"], backward=True) == 1 + 2


def attention(qkv):
    q, k, v = qkv
    weights = np.tril(np.exp(q @ k.transpose(0, 2, 1) / np.sqrt(example.D)))
    return weights / weights.sum(-1, keepdims=True) @ v


@pytest.mark.parametrize("variant", [v for v in example.VARIANTS if v != "flash"])
def test_the_graph_computes_attention_and_its_gradients(variant):
    random = np.random.default_rng(0)
    qkv, d_out = 3 * random.normal(size=(3, 2, 5, 4)), random.normal(size=(2, 5, 4))
    given = {"layer0.qkv": qkv, "layer0.d_out": d_out, "mask": np.tri(5, dtype=bool)}
    out, *gradients = run(example.causal_attention(variant, backward=True), given)
    np.testing.assert_allclose(out, attention(qkv))

    for place in np.ndindex(qkv.shape):
        step = np.zeros_like(qkv)
        step[place] = 1e-6
        slope = np.sum((attention(qkv + step) - attention(qkv - step)) * d_out) / 2e-6
        assert gradients[place[0]][place[1:]] == pytest.approx(slope, abs=1e-6)


def test_the_script_prints_a_row_for_each_variant(capsys):
    example.main()
    rows = capsys.readouterr().out.splitlines()[-4:]
    assert [row[:20].strip() for row in rows] == list(example.VARIANTS)
    assert rows[0].split()[2] == f"{4 * 16 + 1024:,.1f}"
