"""`shrink` as a user meets it: limits, files as they come, and what it says."""

import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import liverange as lr
from liverange.cli.main import main
from liverange.commands.shrink import onnx_model
from liverange.support.progress import listening

from support.cuttable import Maker, expect_same, session

DIMS = {"batch": 2, "h": 1024}
SCORES = 2 * 1024 * 1024 * 4


def attention(opset=17, between="Relu"):
    m = Maker(0, opset)
    x = m.input("x", ["batch", "h", 64])
    queries = m.op("MatMul", x, m.weight(64, 64))
    scores = m.op("MatMul", queries, m.op("Transpose", x, perm=[0, 2, 1]))
    weights = m.op("Softmax", m.op(between, scores), axis=2)
    model = m.model({m.op("MatMul", weights, x): 3})
    helper.set_model_props(model, {"licence": "none"})
    return model


@pytest.fixture
def paths(tmp_path):
    (tmp_path / "out").mkdir()
    onnx.save(attention(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx", tmp_path / "out" / "small.onnx"


def expect_same_at_any_size(before, after):
    old, new = session(before), session(after)
    for batch, length in ((2, 1024), (3, 333), (1, 1)):
        assert expect_same(old, new, {"batch": batch, "h": length})


@pytest.mark.parametrize("opset", [9, 11, 17])
def test_the_saved_model_is_smaller_equal_and_keeps_its_interface(paths, opset):
    source, saved = paths
    onnx.save(attention(opset), source)
    original = source.read_bytes()
    found = lr.shrink(source, DIMS, save=saved)
    assert found.peak_bytes.before > 2 * SCORES and found.peak_bytes.after < SCORES
    assert found.required_bytes.after == lr.plan(saved, DIMS, target="onnxruntime").required_bytes
    assert found.proof.difference < 1e-5 and found.rewrites[0].kind == "chunks"
    old, new = onnx.load(source), onnx.load(saved)
    onnx.checker.check_model(new, full_check=True)
    assert (new.graph.input, new.graph.output) == (old.graph.input, old.graph.output)
    assert new.metadata_props == old.metadata_props and source.read_bytes() == original
    expect_same_at_any_size(source, saved)


def test_the_hint_of_analyze_makes_the_model_fit(paths, capsys, monkeypatch):
    monkeypatch.chdir(paths[0].parent)
    budget = lr.plan(paths[0], DIMS, target="onnxruntime").required_bytes - SCORES
    question = ["--input", "x=2x1024x64", "--target", "onnxruntime", "--budget", str(budget)]
    assert main(["analyze", "model.onnx", *question]) == 1
    printed = capsys.readouterr().out.replace("\\\n", "")
    hint = next(line for line in printed.splitlines() if "liverange shrink" in line)
    assert main([*shlex.split(hint)[1:], "--html", "page.html"]) == 0
    assert "chunks of" in capsys.readouterr().out
    assert main(["analyze", "model.small.onnx", *question]) == 0
    expect_same_at_any_size(paths[0], "model.small.onnx")


def test_a_limit_out_of_reach_saves_the_best_and_says_why(paths, capsys):
    words = ["--dim", "batch=2", "--dim", "h=1024", "--budget", "1MiB", "--json"]
    assert main(["shrink", str(paths[0]), *words, "--save", str(paths[1])]) == 1
    said = json.loads(capsys.readouterr().out)
    assert said["fits"] is False and paths[1].exists()
    assert said["required_bytes"]["after"] < said["required_bytes"]["before"]
    assert "512.00 KiB for outputs" in said["obstacles"][0]


def test_a_model_that_fits_or_cannot_be_cut_is_copied(paths):
    source, saved = paths
    assert not lr.shrink(source, DIMS, budget="1GiB", save=saved).rewrites
    assert saved.read_bytes() == source.read_bytes()
    m = Maker(0)
    quantised = m.op("DynamicQuantizeLinear", m.input("x", ["batch", "h", 512]), count=3)
    onnx.save(m.model({m.op("DequantizeLinear", *quantised): 3}), source)
    assert "the model is unchanged" in " ".join(str(lr.shrink(source, DIMS, save=saved)).split())
    assert saved.read_bytes() == source.read_bytes()


def test_external_data_goes_along_and_may_be_absent(paths):
    source, saved = paths
    onnx.save(attention(), source, save_as_external_data=True, location="weights.bin")
    assert lr.shrink(source, DIMS, save=saved).proof
    expect_same_at_any_size(source, saved)
    (source.parent / "weights.bin").unlink()
    found = lr.shrink(source, DIMS, save=source.with_name("other.onnx"))
    assert found.rewrites and found.proof is None
    assert {"missing-external-data", "not-compared"} <= {note.code for note in found.notes}


def test_functions_and_branches_are_kept_working(paths):
    source, saved = paths
    model = attention(between="Twice")
    next(node for node in model.graph.node if node.op_type == "Twice").domain = "local"
    double = [helper.make_node("Add", ["a", "a"], ["b"])]
    model.functions.append(
        helper.make_function("local", "Twice", ["a"], ["b"], double, model.opset_import)
    )
    model.opset_import.append(helper.make_opsetid("local", 1))
    result = model.graph.output[0].name

    def branch(kind):
        output = helper.make_tensor_value_info(kind, 1, None)
        return helper.make_graph([helper.make_node(kind, [result], [kind])], kind, [], [output])

    branches = {"then_branch": branch("Neg"), "else_branch": branch("Abs")}
    model.graph.node.append(helper.make_node("ReduceMax", ["x"], ["top"], keepdims=0))
    model.graph.node.append(helper.make_node("Cast", ["top"], ["flag"], to=9))
    model.graph.node.append(helper.make_node("If", ["flag"], ["y"], **branches))
    model.graph.output[0].name = "y"
    onnx.save(model, source)
    assert lr.shrink(source, DIMS, save=saved).rewrites
    expect_same_at_any_size(source, saved)


def test_what_is_cheap_and_waits_long_is_made_again(paths):
    m = Maker(0)
    x = m.input("x", ["batch", "h", 1])

    def whole(value):  # It reduces over every axis, so nothing around it can be cut.
        return m.op("DequantizeLinear", *m.op("DynamicQuantizeLinear", value, count=3))

    wide = m.op("Mul", x, m.weight(512))
    narrow = m.with_axes("ReduceSum", whole(wide), [2])
    narrow = m.with_axes("ReduceSum", whole(m.op("Mul", narrow, m.weight(768))), [2])
    onnx.save(m.model({m.op("ReduceMax", m.op("Mul", wide, narrow), axes=[0, 1, 2]): 3}), paths[0])
    found = lr.shrink(paths[0], DIMS, save=paths[1])
    assert "recompute" in [rewrite.kind for rewrite in found.rewrites] and found.extra_work > 0
    expect_same_at_any_size(*paths)
    assert lr.shrink(paths[0], DIMS, extra_work="0%").extra_work == 0


def test_a_model_that_computes_something_else_is_not_saved(paths, monkeypatch):
    honest = onnx_model.rewritten

    def faulty(*args):
        model = honest(*args)
        weight = next(t for t in model.graph.initializer if list(t.dims) == [64, 64])
        weight.raw_data = np.ones((64, 64), np.float32).tobytes()
        return model

    monkeypatch.setattr(onnx_model, "rewritten", faulty)
    monkeypatch.setattr("liverange.frontends.onnx.writer.weights._SMALL_BYTES", 0)
    paths[1].write_bytes(b"earlier")
    with pytest.raises(lr.GraphError, match="differs by"):
        lr.shrink(paths[0], DIMS, save=paths[1])
    assert [path.read_bytes() for path in paths[1].parent.iterdir()] == [b"earlier"]


def test_ctrl_c_gives_the_best_so_far(paths):
    def interrupt(text):
        if text == "Planning candidate 1":
            raise KeyboardInterrupt

    with listening(interrupt):
        found = lr.shrink(paths[0], DIMS, save=paths[1])
    assert [note.code for note in found.notes] == ["cut-short"]
    assert paths[1].read_bytes() == paths[0].read_bytes()


def test_a_result_can_be_saved_later(paths):
    found = lr.shrink(paths[0], DIMS)
    assert found.save(paths[1]).required_bytes == found.required_bytes
    expect_same_at_any_size(*paths)


def test_mistakes_name_their_remedy(paths):
    with pytest.raises(lr.UsageError, match="--dim h="):
        lr.shrink(paths[0], {"batch": 2})
    with pytest.raises(lr.UsageError, match="is an input"):
        lr.shrink(paths[0], DIMS, save=paths[0])
    with pytest.raises(lr.UsageError, match="Leave --target out"):
        lr.shrink(paths[0], DIMS, target="static")
    with pytest.raises(lr.UsageError, match="Export it to ONNX"):
        lr.shrink("gpt2", {"batch": 1, "seq": 8})


@pytest.mark.slow
def test_a_budget_that_one_sample_meets_is_met_by_the_batch():
    """This export builds its mask in the middle of the first attention block."""
    model = Path(__file__).parents[2] / "examples/encoder.onnx"
    assert lr.plan(model, {"batch": 1, "seq": 512}, budget="1GiB").fits
    assert lr.shrink(model, {"batch": 8, "seq": 512}, budget="1GiB").fits
