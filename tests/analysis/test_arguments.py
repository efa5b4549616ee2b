"""What Python callers pass, rightly or not, and what they do with the results."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import liverange as lr

from support.onnx_text import graph_of

EXAMPLES = Path(__file__).parents[2] / "examples"
CHAIN = "g (float[n] x) => (float[] y) { h = Relu(x) y = Neg(h) }"
MIXED = """g (float[n] x, bool c) => (float[] y, int64[] at) {
    h = com.example.Mystery(x)
    at = NonZero(x)
    y = If(c) <then_branch = a () => (float[] p) { p = Concat<axis = 0>(x, x) },
               else_branch = b () => (float[] q) { q = Relu(x) }> }"""


@pytest.mark.parametrize(
    "wrong",
    [
        {"dims": [2]},
        {"dims": "n=2"},
        {"dims": {0: 2}},
        {"dims": {"n": np.array([2, 3])}},
        {"inputs": [2]},
        {"inputs": {"x": 2}},
        {"inputs": {0: [2]}},
        {"target": ["plain"]},
        {"order": 5},
        {"order": [[1]]},
        {"time_limit": [3]},
        {"time_limit": "soon"},
    ],
)
@pytest.mark.parametrize("function", [lr.plan, lr.compare, lr.pack])
def test_an_argument_of_the_wrong_type(function, wrong):
    with pytest.raises(lr.UsageError):
        function(graph_of(CHAIN), **wrong)


@pytest.mark.parametrize(
    "wrong", [{"max": True}, {"max": ["n"]}, {"sweep": "n"}, {"sweep": {"n": "16"}}]
)
def test_a_search_of_the_wrong_type(wrong):
    with pytest.raises(lr.UsageError):
        lr.plan(graph_of(CHAIN), budget=100, **wrong)


@pytest.mark.parametrize("align", [0, -64, 1.5])
def test_a_target_with_no_alignment(align):
    with pytest.raises(lr.UsageError, match="align"):
        lr.Target("board", align=align)


def test_numpy_values_serve():
    graph = graph_of(CHAIN)
    order = np.array([node.name for node in graph.nodes])
    assert lr.plan(graph, {"n": 3}, align=np.int8(16), order=order).peak_bytes == 16


def test_a_comparison_has_the_names_of_its_json():
    comparison = lr.compare(graph_of(CHAIN), {"n": 3}, budget=100)
    assert [key for key in comparison.to_dict() if not hasattr(comparison, key)] == []


def test_results_and_graphs_survive_a_trip_to_another_process():
    graphs = [graph_of(MIXED), lr.load(EXAMPLES / "low_rank.einsum"), graph_of(CHAIN)]
    results = [
        function(graph, dict.fromkeys(graph.dimensions, 4), target=target)
        for graph in graphs
        for function, target in [(lr.plan, "onnxruntime"), (lr.compare, None), (lr.pack, "plain")]
    ]
    program = """
import pickle, sys, liverange as lr
graph, results = pickle.load(sys.stdin.buffer)
plan = lr.plan(graph, {"n": 0}, target="plain")
pickle.dump((plan, [(result.to_dict(), str(result)) for result in results]), sys.stdout.buffer)"""
    done = subprocess.run(
        [sys.executable, "-c", program],
        input=pickle.dumps((graphs[0], results)),
        stdout=subprocess.PIPE,
        env={**os.environ, "PYTHONHASHSEED": "1"},
    )
    plan, shown = pickle.loads(done.stdout)
    assert shown == [(result.to_dict(), str(result)) for result in results]
    assert plan.to_dict() == lr.plan(graphs[0], {"n": 0}, target="plain").to_dict()
