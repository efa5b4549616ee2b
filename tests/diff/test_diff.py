"""`diff` as a gate. Each figure is worked out from the model's two matrices."""

import csv
import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import liverange as lr
from liverange.cli.main import main
from liverange.frontends.transformer.config import presets

from support.onnx_text import model_of

HERE = Path(__file__).parent
DIMS = "--dim batch=10 --target plain"


def mlp(width, batch="batch", last="Relu"):
    model = model_of(f"""g (float[{batch}, 4] x) => (float[] y) {{
        h = MatMul(x, w) z = MatMul(h, v) y = {last}(z) }}""")
    for node, module, shape in zip(model.graph.node, ("up", "down"), ((4, width), (width, 4))):
        node.name, node.input[1] = f"/{module}/MatMul", f"{module}.weight"
        weight = numpy_helper.from_array(np.ones(shape, np.float32), node.input[1])
        model.graph.initializer.append(weight)
    return model


def peak(width, batch=10):
    """Both weights, with x and h."""
    return 4 * (2 * 4 * width + batch * 4 + batch * width)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")
    onnx.save(mlp(100), "small.onnx")
    onnx.save(mlp(110), "large.onnx")

    def call(line):
        line, _, saved = line.partition(" > ")
        status = main(shlex.split(line))
        out, err = capsys.readouterr()
        if saved:
            Path(saved).write_text(out)
        return status, json.loads(out) if "--json" in line and out else " ".join(
            (out + err).split()
        )

    return call


def test_which_modules_and_tensors_grew(run):
    status, found = run(f"diff small.onnx large.onnx {DIMS} --json --csv t.csv --html t.html")
    assert status == 1 and found["within_tolerance"] is False
    assert found["peak_bytes"] == {"before": peak(100), "after": peak(110)}
    assert [(row["module"], row["peak_bytes"]) for row in found["modules"]] == [
        ("up", {"before": 4 * (400 + 1000), "after": 4 * (440 + 1100)}),
        ("down", {"before": 4 * 400, "after": 4 * 440}),
    ]
    grown = {
        row["name"]: row["bytes"]["after"] - row["bytes"]["before"] for row in found["tensors"]
    }
    assert grown == {"h": 400, "up.weight": 160, "down.weight": 160}
    rows = [(r["kind"], r["name"], r["growth"]) for r in csv.DictReader(open("t.csv"))]  # noqa: SIM115
    assert {("figure", "peak_bytes", "720"), ("tensor", "h", "400")} <= set(rows)
    assert "up.weight" in Path("t.html").read_text()
    text = run(f"diff small.onnx large.onnx {DIMS}")[1]
    assert "+720 B +9.8%" in text and "+400 B up: h float32[10, 100→110]" in text


@pytest.mark.parametrize(
    ("tolerance", "status"),
    [  # It grows by 720 of 7,360 bytes, which is 9.783%.
        *(("9.78%", 1), ("9.79%", 0), ("0.09", 1), ("0.1", 0), ("719B", 1), ("720B", 0), ("0", 1)),
        *(("5", 2), ("-1%", 2), ("nan", 2), ("'5 %'", 1)),
    ],
)
def test_the_tolerance(run, tolerance, status):
    assert run(f"diff small.onnx large.onnx {DIMS} --tolerance {tolerance}")[0] == status


def test_a_saved_plan_on_either_side_sets_the_question(run):
    run(f"analyze small.onnx {DIMS} --json > base")
    assert run("diff base small.onnx --json")[1]["modules"] == []
    assert run("diff base large.onnx --json")[1]["peak_bytes"]["after"] == peak(110)
    status, found = run("diff large.onnx base --json")
    assert status == 0 and found["peak_bytes"] == {"before": peak(110), "after": peak(100)}
    status, found = run("diff base small.onnx --dim batch=20 --json")
    assert found["peak_bytes"]["after"] == peak(100, 20) and "10 to 20" in found["warnings"][0]


def test_a_dimension_that_was_renamed_keeps_its_size():
    saved = lr.load_plan(lr.plan(mlp(100), {"batch": 10}, target="plain").to_dict())
    assert lr.diff(saved, mlp(110, batch="rows")).peak_bytes.after == peak(110)


@pytest.mark.parametrize(
    "question",
    [
        "analyze small.onnx --input x=3x4 --align 4k --order dfs",
        "analyze small.onnx --max batch --budget 1MB --target onnxruntime",
        "analyze tiny --dim batch=1 --dim seq=8 --set vocab_size=1k",
        "train tiny --batch 1 --seq 8 --framework trainer --precision mixed --lora 2",
        "train tiny --batch 1 --seq 8 --pp 2 --microbatches 4 --allocator expandable --overhead 1G",
        "train tiny --batch 16 --seq 256 --recompute auto --budget 24MB",
        "serve tiny --batch 1 --seq 8 --dim new_tokens=2 --weights int8 --kv-dtype fp8",
        "serve tiny --batch 1 --seq 8 --kernels vllm --utilization 0.5 --device t4",
    ],
)
def test_a_model_never_differs_from_its_own_plan(run, question):
    run(f"{question} --json > base.json")
    found = lr.diff("base.json", question.split()[1])
    assert found.before.tensors == found.after.tensors and not found.modules and not found.tensors
    assert found.figures["required_bytes"].growth == 0


def test_an_order_and_a_target_of_ones_own_apply():
    forked = model_of("g (float[9] x) => (float[] a, float[] b) { a = Neg(x) b = ReduceSum(x) }")
    nodes = [node.name for node in lr.load(forked).nodes][::-1]
    own = lr.plan(forked, order=nodes, target=lr.Target("npu", align=16))
    assert lr.diff(own, forked).after == own
    assert lr.diff(own, mlp(4, batch=1)).after.order == "file"


@pytest.mark.parametrize("model", ["scores", "train", "serve"])
def test_plans_that_the_first_release_saved(model):
    source = HERE.parents[1] / "examples/scores.einsum" if model == "scores" else "tiny"
    found = lr.diff(HERE / f"{model}_0.1.json", source)
    assert found.peak_bytes.growth == 0 and "reserved_bytes" not in found.figures
    assert "earlier version" in found.warnings[0]


def test_an_old_plan_of_a_format_that_only_a_config_can_name():
    saved = lr.serve("gpt-oss-20b", batch=1, seq=8, set={"num_hidden_layers": 2}).to_dict()
    del saved["options"]
    assert saved["settings"]["weights"] == "mxfp4"
    assert lr.diff(saved, "gpt-oss-20b", set={"num_hidden_layers": 2}).peak_bytes.growth == 0


def test_a_config_that_lost_its_quantisation_is_seen():
    quantised = presets()["tiny"] | {"quantization_config": {"quant_method": "fp8"}}
    saved = lr.serve(quantised, batch=1, seq=8).to_dict()
    assert lr.diff(saved, "tiny").after == lr.serve("tiny", batch=1, seq=8)


def test_two_configs_in_training(run):
    Path("deep.json").write_text(json.dumps(presets()["tiny"] | {"num_hidden_layers": 3}))
    found = run("diff tiny deep.json --train --batch 1 --seq 8 --precision fp32 --json")[1]
    layer = 2 * 64 * 64 + 2 * 32 * 64 + 3 * 176 * 64 + 2 * 64
    state = found["optimizer_bytes"]
    assert state["after"] - state["before"] == 8 * layer and "reserved_bytes" in found
    assert found["modules"][0]["module"].startswith("layers.2.")


def test_renumbered_tensors_are_no_change():
    def chain(first):
        a, b = f"val_{first}", f"val_{first + 1}"
        return model_of(f"""g (float[64] x) => (float[] y) {{
            {a} = Concat<axis = 0>(x, x)  {b} = ReduceSum({a})  y = Neg({b}) }}""")

    assert lr.diff(chain(1), chain(2)).tensors == []


def test_strict_fails_what_could_hide_growth(run):
    onnx.save(mlp(100, last="com.example.Unknown"), "opaque.onnx")
    run("serve tiny --batch 1 --seq 8 --utilization 0.5 --budget 1GB --json > pool.json")
    for line in (f"diff small.onnx opaque.onnx {DIMS}", "diff pool.json tiny"):
        assert run(f"{line} --json")[1]["within_tolerance"] is None
        assert (run(line)[0], run(f"{line} --strict")[0]) == (0, 1)
    line = f"diff small.onnx large.onnx {DIMS} --tolerance 50%"
    assert run(f"{line} --strict")[0] == 0
    status, said = run(f"{line} --budget {peak(100)} --strict")
    assert status == 1 and "no longer fits" in said


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("small.onnx large.onnx", "--dim batch=N"),
        ("open.json small.onnx --dim batch=1", "no peak to compare"),
        ("base.json small.onnx --dim bach=1", "Did you mean 'batch'"),
        ("base.json base.json --target static", "changes nothing"),
        ("base.json tiny --train", "Leave out --train"),
        ("tiny tiny --lora 4", "Add --train"),
        ("base.json small.onnx --csv base.json", "is an input"),
        ("arena.json small.onnx", "is from `pack`"),
        ("summary.json small.onnx", "again with --json"),
    ],
)
def test_mistakes(run, line, message):
    run(f"analyze small.onnx {DIMS} --json > base.json")
    run(f"analyze small.onnx {DIMS} > summary.json")
    run("analyze small.onnx --json > open.json")
    run(f"pack small.onnx {DIMS} --json > arena.json")
    status, said = run(f"diff {line}")
    assert status == 2 and message in said


def test_a_saved_plan_is_no_model(run):
    run(f"analyze small.onnx {DIMS} --json > base.json")
    status, said = run("analyze base.json")
    assert status == 2 and "is a saved plan" in said
