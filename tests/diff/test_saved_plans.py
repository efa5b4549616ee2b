"""Plans that are saved, loaded and compared, and models that are given as bytes."""

import copy
import io
import json
import pickle
import random
from contextlib import suppress
from pathlib import Path

import onnx
import pytest

import liverange as lr

from support.onnx_text import model_of

EINSUM = Path(__file__).parents[2] / "examples/scores.einsum"
DIMS = {"batch": 2, "seq": 16}
LAYER = """g (float[2, 4] x) => (float[] y) <float[4, 1] w = {1, 2, 3, 4}> { y = MatMul(x, w) }"""


@pytest.mark.parametrize(
    "ask",
    [
        lambda: lr.plan(EINSUM, {"seq": 16}, budget="1MB", max="batch"),
        lambda: lr.plan(EINSUM, sweep={"seq": [1, 2]}),
        lambda: lr.train("tiny", batch=1, seq=8, pp=2, budget=1, set={"vocab_size": "1k"}),
        lambda: lr.serve("tiny", batch=1, seq=8, budget="1MB"),
    ],
)
def test_a_loaded_plan_equals_the_one_that_was_saved(ask, tmp_path):
    plan = ask()
    plan.save(tmp_path / "plan.json")
    loaded = lr.load_plan(tmp_path / "plan.json")
    assert loaded == plan == ask() and len({loaded, plan}) == 1
    assert pickle.loads(pickle.dumps(loaded)) == loaded and loaded.to_dict() == plan.to_dict()
    for name in ("peak_bytes", "required_bytes", "dims", "fits", "tensors", "peak_formula"):
        assert getattr(loaded, name) == getattr(plan, name)
    assert loaded.steps[1].node == plan.steps[1].node and "saved plan" in str(loaded)
    for result, name in ((plan, "first"), (loaded, "second")):
        result.write_csv(tmp_path / name)
    assert (tmp_path / "first").read_text() == (tmp_path / "second").read_text()
    loaded.write_html(tmp_path / "page.html")
    assert plan.tensors[0].name in (tmp_path / "page.html").read_text()


def test_plans_differ_by_more_than_their_peaks():
    plan = lr.plan(EINSUM, DIMS)
    assert plan != lr.plan(EINSUM, DIMS, budget="1GB") and plan != plan.to_dict()
    assert plan != lr.plan(EINSUM, DIMS | {"batch": 3})
    assert lr.plan(EINSUM, DIMS, budget="1G") == lr.plan(EINSUM, DIMS, budget=10**9)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_a_shell_or_a_formatter_saves_it(tmp_path, encoding):
    plan = lr.plan(EINSUM, DIMS)
    found = json.loads(json.dumps(plan.to_dict()), parse_int=float)
    text = json.dumps(found, indent=2, sort_keys=True)
    (tmp_path / "base").write_text(text, encoding, newline="\r\n")
    assert lr.diff(tmp_path / "base", EINSUM).before == plan


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: "", "is empty"),
        (lambda text: text[:300], "not JSON"),
        (lambda text: f"<<<<<<< HEAD\n{text}", "merge conflict"),
        (lambda text: f"[{text}]", "is no plan"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "Upgrade"),
        (lambda text: text.replace('"peak_bytes": ', '"peak_bytes": -'), "peak_bytes is -"),
        (lambda text: text.replace('"buffer"', '"other"'), r"no tensors\[0\].buffer"),
    ],
)
def test_a_damaged_file_names_its_fault(tmp_path, damage, message):
    (tmp_path / "base.json").write_text(damage(json.dumps(lr.plan(EINSUM, DIMS).to_dict())))
    with pytest.raises(lr.FileError, match=message):
        lr.diff(tmp_path / "base.json", EINSUM)


@pytest.mark.parametrize("command", ["plan", "train", "serve"])
def test_no_edit_gives_a_traceback(command):
    model, chance = EINSUM if command == "plan" else "tiny", random.Random(0)
    whole = getattr(lr, command)(model, dims=DIMS, align=8, budget="1GB").to_dict()
    whole["tensors"], whole["steps"] = whole["tensors"][-3:], whole["steps"][:2]
    compared = 0
    for _ in range(120):
        edited = copy.deepcopy(whole)
        tables = [
            edited[key] for key in ("dims", "options", "peak_step", "settings") if key in edited
        ]
        record = chance.choice([edited, edited, edited["tensors"][0], *tables])
        key, value = chance.choice(list(record)), chance.choice([None, "x", -1, 2.5, [[]], {}, ...])
        record[key] = value
        if value is ...:
            del record[key]
        with suppress(lr.LiverangeError):
            found = lr.diff(lr.load_plan(edited), model)
            compared += bool(str(found) and str(found.before) and found.to_dict())
    assert 0 < compared < 120


@pytest.mark.parametrize("wrap", [bytes, bytearray, memoryview, io.BytesIO])
def test_a_model_as_bytes(wrap, tmp_path):
    model = model_of(LAYER)
    data = wrap(model.SerializeToString())
    assert lr.plan(data, target="plain").peak_bytes == 4 * (8 + 4 + 2)
    assert lr.plan(data) == lr.plan(model) and lr.pack(data) == lr.pack(model)
    lr.compare(data, save=tmp_path / "best.onnx")
    assert onnx.load(tmp_path / "best.onnx") == model


@pytest.mark.parametrize("data", [b"", b"model.onnx", model_of(LAYER).SerializeToString()[:40]])
def test_bytes_that_are_no_model(data):
    with pytest.raises(lr.FileError, match="no ONNX model"):
        lr.plan(data)
