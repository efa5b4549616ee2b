import json
import random
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import liverange as lr
from liverange.cli.main import main

from support.onnx_text import model_of


def wired_model(seed):
    """Blocks of mixed widths that each read two earlier ones, stored level by level."""
    rng, values = random.Random(seed), np.random.default_rng(seed)
    graph = onnx.GraphProto(name="wired")
    levels, unread = {"x": 0}, {}

    def op(kind, *inputs, **attributes):
        name = f"{kind}_{len(graph.node)}"
        graph.node.append(helper.make_node(kind, inputs, [name], name, **attributes))
        levels[name] = 1 + max(levels.get(source, 0) for source in inputs)
        return name

    def linear(x, rows, columns):
        weight = values.normal(size=(rows, columns)).astype(np.float32)
        graph.initializer.append(numpy_helper.from_array(weight, f"w{len(graph.initializer)}"))
        return op("MatMul", x, graph.initializer[-1].name)

    blocks = ["x"]
    for _ in range(12):
        first, second, width = rng.choice(blocks), rng.choice(blocks), rng.choice([16, 64, 256])
        blocks.append(linear(op("Tanh", linear(op("Add", first, second), 8, width)), width, 8))
        unread = {name: 0 for name in (*unread, blocks[-1]) if name not in (first, second)}
    graph.output.append(helper.make_tensor_value_info(op("Sum", *unread), 1, ["batch", 8]))
    graph.input.append(helper.make_tensor_value_info("x", 1, ["batch", 8]))
    graph.node.sort(key=lambda node: levels[node.name])
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])


def run(path, settings=""):
    """The outputs, and the nodes in the order of the runtime's profile."""
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, f"{path}.profile"
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if settings:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        exec(settings, {"options": options, "onnxruntime": onnxruntime})
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    outputs = session.run(None, {"x": np.linspace(-1, 1, 32, dtype=np.float32).reshape(4, 8)})
    names = [event["name"] for event in json.loads(Path(session.end_profiling()).read_text())]
    return outputs, [n.removesuffix("_kernel_time") for n in names if n.endswith("_kernel_time")]


@pytest.mark.parametrize(("seed", "target"), [(0, "plain"), (1, "static")])
def test_onnxruntime_follows_the_plan_with_the_printed_settings(seed, target, tmp_path, capsys):
    (tmp_path / "new").mkdir()
    before, after = tmp_path / "model.onnx", tmp_path / "new" / "best.onnx"
    onnx.save(wired_model(seed), before, save_as_external_data=True, location="weights.bin")
    options = ["--dim", "batch=4", "--target", target, "--save", str(after)]
    assert main(["compare", str(before), *options]) == 0
    printed = map(str.strip, capsys.readouterr().out.splitlines())
    settings = "\n".join(line for line in printed if line.startswith("options."))

    found = lr.compare(before, {"batch": 4}, target=target)
    planned = [step.node for step in found.best.steps]
    assert found.peak_bytes < found.plans["file"].peak_bytes
    assert lr.plan(after, {"batch": 4}, target=target, order="file").peak_bytes == found.peak_bytes

    outputs, order = run(after, settings)
    assert order == planned
    saved = lr.compare(before, {"batch": 4}, target=target, save=after)
    assert saved.warnings[-1].code == "order-not-followed"
    assert run(after)[1] != planned
    np.testing.assert_array_equal(outputs, run(before)[0])


def test_a_default_session_runs_the_steered_order(tmp_path):
    before, after = tmp_path / "model.onnx", tmp_path / "best.onnx"
    onnx.save(wired_model(3), before)
    found = lr.compare(before, {"batch": 4096}, target="onnxruntime", save=after)
    required = found.to_dict()["steered"]["required_bytes"]
    assert required["after"] < required["before"]
    assert lr.plan(after, {"batch": 4096}, target="onnxruntime").required_bytes == required["after"]
    assert "A default ONNX Runtime session runs that file" in str(found)

    outputs, order = run(after, "pass")
    assert order != run(before, "pass")[1]
    assert [name.partition("/")[0] for name in order] == [s.node for s in found.steered.steps]
    np.testing.assert_array_equal(outputs, run(before, "pass")[0])


def test_folded_and_dead_nodes_are_saved_too_and_folding_is_noted(tmp_path):
    model = model_of("""g (float[2] x) => (float[2] y) <float[2] w = {1, 2}> {
        [dead] d = Abs(x)  [fold] f = Neg(w)  [use] y = Mul(x, f) }""")
    found = lr.compare(model, target="static", save=tmp_path / "out.onnx")
    assert [node.name for node in onnx.load(tmp_path / "out.onnx").graph.node] == [
        *("dead", "fold", "use")
    ]
    assert "folds 1 of the nodes into weights, first 'fold'" in found.warnings[0]


def test_an_order_that_a_function_prevents_is_noted(tmp_path):
    model = model_of("""g (float[16] x) => (float[1] y) { y = local.Both(x) }
        <domain: "local", opset_import: ["" : 18]> Both (x) => (y) {
            a = Concat<axis = 0>(x, x, x, x)  b = Concat<axis = 0>(x, x, x, x)
            c = ReduceSum(a)  d = ReduceMax(b)  y = Add(c, d) }""")
    found = lr.compare(model, target="plain", save=tmp_path / "out.onnx")
    assert f"peaks at {64 + 256 + 256} bytes, not {64 + 4 + 256}" in found.warnings[0]
    assert onnx.load(tmp_path / "out.onnx") == model
