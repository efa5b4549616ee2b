"""What nodes carry within them: weights in attributes, compiled models and subgraphs."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import liverange as lr

from support.onnx_text import model_of
from support.operators import node_model

LINEAR = {"coefficients": [0.5] * 600, "intercepts": [0.0] * 3, "targets": 3}


def with_output(model, shape=None):
    name = model.graph.node[-1].output[0]
    model.graph.output.append(helper.make_tensor_value_info(name, 1, shape))
    return model


@pytest.mark.parametrize(
    ("target", "want"), [("plain", 2412), ("onnxruntime", 2412), ("static", 2496)]
)
def test_a_linear_models_coefficients_are_weights(target, want):
    model = with_output(node_model("ai.onnx.ml.LinearRegressor", "float[n,200]", **LINEAR))
    plan = lr.plan(model, {"n": 1}, target=target)
    assert (plan.weight_bytes, plan.accuracy) == (want, "exact")


def test_a_forest_does_not_fit_in_less_than_its_nodes():
    ids = list(range(9000))
    lists = ("nodeids", "treeids", "featureids", "truenodeids", "falsenodeids")
    attrs = {f"nodes_{name}": ids for name in lists}
    attrs |= {"nodes_values": [0.5] * 9000, "nodes_modes": ["LEAF"] * 9000, "n_targets": 1}
    model = with_output(node_model("ai.onnx.ml.TreeEnsembleRegressor", "float[1,4]", **attrs))
    plan = lr.plan(model, target="plain", budget="256KiB")
    assert (plan.weight_bytes, plan.fits) == (9000 * (5 * 8 + 4 + 4), False)


def test_equal_nodes_each_have_their_weights_and_settings_are_none():
    kernel = numpy_helper.from_array(np.ones((8, 8), np.float32))
    model = model_of("g (float[8] x) => (float[8] c) <float[8] a, float[8] b> {}")
    for source, result in ("xa", "xb", "xc"):
        attrs = {"domain": "com.example", "kernel": kernel, "pads": [1, 1], "mode": "fast"}
        model.graph.node.append(helper.make_node("Dense", [source], [result], result, **attrs))
    assert lr.plan(model, target="plain").weight_bytes == 3 * 256


def test_weights_of_a_node_in_a_loop_count_once():
    model = model_of(
        """g (float[n, 2] x) => (float[] y) <int64 trips = {5}> {
        y = Loop(trips, , x) <body = b (int64 i, bool c, float[] s) => (bool d, float[] t) {
            d = Identity(c)
            u = ai.onnx.ml.Scaler<offset = [0.0, 1.0], scale = [2.0, 3.0]>(s)
            t = Concat<axis = 0>(u, x) }> }"""
    )
    assert lr.plan(model, {"n": 1}, target="plain").weight_bytes == 8 + 16


def compiled(context, **attrs):
    node = node_model("com.microsoft.EPContext", "float[1,8]", ep_cache_context=context, **attrs)
    return with_output(node, [1, 4])


@pytest.mark.parametrize("size", [5000, 3 * 2**20])
def test_a_compiled_model_is_weights_and_a_lower_bound(tmp_path, size):
    model = compiled(b"\xff" * size, embed_mode=1)
    onnx.save(model, tmp_path / "model.onnx")
    for source in (model, tmp_path / "model.onnx"):
        plan = lr.plan(source, target="plain", budget="1GiB")
        assert (plan.weight_bytes, plan.accuracy, plan.fits) == (size, "lower_bound", None)


def test_a_compiled_model_in_a_file_of_its_own(tmp_path):
    onnx.save(compiled("engine.bin", embed_mode=0), tmp_path / "model.onnx")
    assert "not in the model's folder" in " ".join(lr.plan(tmp_path / "model.onnx").warnings)
    (tmp_path / "engine.bin").write_bytes(bytes(7000))
    assert lr.plan(tmp_path / "model.onnx", target="plain").weight_bytes == 7000


def test_a_subgraph_that_is_not_planned_makes_a_lower_bound():
    text = """g (float[8] x) => (float[8] y) {
        y = com.example.Twice <body = b (float[8] a) => (float[8] c) { c = Neg(a) }> (x) }"""
    plan = lr.plan(model_of(text), budget="1GiB")
    assert (plan.accuracy, plan.fits) == ("lower_bound", None)


@pytest.mark.parametrize(
    "rest",
    [
        "y = Neg(w)",
        "s = Shape(w) y = ConstantOfShape(s)",
        "k = Cast<to = 7>(w) y = Reshape(x, k)",
    ],
)
def test_the_data_is_not_blamed_for_an_unknown_operator(rest):
    for declared in ("", "<float[?] w>", f'<float["{"Min(" * 40}"] w>'):
        text = f"g (float[8] x) => (float[] y) {declared} {{ w = com.example.Warp(x) {rest} }}"
        notes = " ".join(lr.plan(model_of(text)).warnings)
        assert "unknown operator" in notes and "the data" not in notes
        assert all(len(word) < 60 for word in notes.split())


def test_sizes_of_nodes_with_long_names_have_short_ones_that_differ():
    model = model_of("g (float[8] x) => (int64[] a, int64[] b) { a = NonZero(x) b = NonZero(x) }")
    for node, stem in zip(model.graph.node, "ab"):
        node.name = f"/{stem}{'/StatefulPartitionedCall' * 8}/NonZero"
    first, second = lr.load(model).symbols
    assert max(len(first), len(second)) <= 40 and "NonZero" in first
    assert lr.plan(model, {first: 1, second: 2}, target="plain").peak_bytes == 32 + 8 + 16
    whole = {f"{stem}{'_StatefulPartitionedCall' * 8}_NonZero_size": 1 for stem in "ab"}
    assert lr.plan(model, whole, target="plain").dims == {first: 1, second: 1}
