"""`liverange analyze` as people and scripts use it."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import liverange as lr
from liverange.cli.main import main

from support.onnx_text import model_of

ENCODER = Path(__file__).parents[2] / "examples" / "encoder.onnx"
LAYER = """g (float[batch, 4] x) => (float[] y) <float[4, 1] w = {1, 2, 3, 4}> {
    h = MatMul(x, w) y = Relu(h) }"""
HOSTILE = [
    "=cmd|' /C calc'!A0",
    *("+1", "-1", "@SUM(A1)", "\t=1", " =1"),
    *("\x1b[2J\x1b]0;title\x07", "line\nbreak\r", "\u202eright to left", "\x9b31m"),
    *('comma, "quote"', "[bold]名前[/bold] {0} %s"),
]


@pytest.fixture(autouse=True)
def page_width(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")


@pytest.fixture
def layer(tmp_path):
    onnx.save(model_of(LAYER), tmp_path / "layer.onnx")
    return tmp_path / "layer.onnx"


@pytest.fixture
def run(capsys):
    def call(*args):
        status = main(["analyze", *map(str, args)])
        return status, *capsys.readouterr()

    return call


def test_the_json(run, layer):
    status, out, err = run(layer, "--dim", "batch=10", "--target", "plain", "--json")
    plan = json.loads(out)
    assert (status, err, plan["format"], plan["accuracy"]) == (0, "", 1, "exact")
    sizes = [plan[f"{key}_bytes"] for key in ("weight", "activation_peak", "peak", "total")]
    assert sizes == [16, 160 + 40, 16 + 200, 16 + 160 + 40 + 40]
    assert plan["activation_peak_formula"] == "20*batch"
    assert (plan["peak_step"]["index"], plan["peak_step"]["op"]) == (0, "MatMul")
    assert [step["live_bytes"] for step in plan["steps"]] == [200, 80]
    assert (
        plan["tensors"][-1].items()
        >= {
            "name": "y",
            "role": "output",
            "dtype": "float32",
            "bytes": 40,
            "shape": [10, 1],
            "symbolic_shape": ["batch", 1],
            "first_step": 1,
            "last_step": 1,
        }.items()
    )
    assert plan == lr.plan(layer, {"batch": 10}, target="plain").to_dict()


def test_an_open_dimension_is_no_error(run, layer):
    status, out, _ = run(layer)
    assert status == 0
    assert "20*batch" in out
    assert "--dim batch=N" in out
    assert json.loads(run(layer, "--json")[1])["peak_bytes"] is None


@pytest.mark.parametrize(
    ("options", "status", "says"),
    [
        ("--dim batch=10 --budget 216", 0, "Fits in the budget of 216 B, with 0 B to spare."),
        ("--dim batch=10 --budget 215", 1, "Does not fit in the budget of 215 B: 1 B over."),
        ("--dim batch=10 --device h100-80gb", 0, "Fits in h100-80gb (79.19 GiB)"),
        ("--input x=10x4 --budget 215", 1, "1 B over"),
        ("--max batch --budget 235", 0, "The largest batch is 10."),
        ("--max batch --budget 35", 1, "No batch that the model allows fits"),
        ("--budget 15", 1, "the weights alone are larger"),
        ("--budget 1GB", 0, "is not known"),
    ],
)
def test_the_verdict_and_its_status(run, layer, options, status, says):
    found, out, _ = run(layer, "--target", "plain", *options.split())
    assert found == status
    assert says in out


def test_a_sweep(run, layer):
    options = (layer, "--target", "plain", "--sweep", "batch=1,10,50", "--budget", 216)
    rows = json.loads(run(*options, "--json")[1])["sweep"]
    assert [(row["dims"]["batch"], row["peak_bytes"], row["fits"]) for row in rows] == [
        *((1, 36, True), (10, 216, True), (50, 1016, False))
    ]
    lines = [line.split() for line in run(*options)[1].splitlines()]
    assert [line[-1] for line in lines if line[:1] in (["10"], ["50"])] == ["yes", "no"]


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ("--dim bacth=1", "Did you mean 'batch'"),
        ("--sweep Batch=1", "Did you mean 'batch'"),
        ("--max btch --budget 1GB", "Did you mean 'batch'"),
        ("--target onnxrt", "Did you mean 'onnxruntime'"),
        ("--device h100-80", "Did you mean 'h100-80gb'"),
        ("--order fiel", "Did you mean 'file'"),
        ("--input xx=1x4", "Did you mean 'x'"),
        ("--budgt 1", "--budget"),
        ("--dim batch", "batch=8"),
        ("--dim batch=", "batch=8"),
        ("--dim batch=1 --dim batch=2", "twice"),
        ("--dim batch=-1", "from 0 to"),
        ("--dim batch=__import__('os')", "Give a whole number"),
        ("--sweep batch=1,,2", "batch=1,2,4"),
        ("--input x=2x-4", "2x3x224x224"),
        ("--input x=2x5", "shape conflict"),
        ("--budget 80Q", "80GiB"),
        ("--align 0", "--align must"),
        ("--max batch", "--budget"),
    ],
)
def test_bad_usage_gets_one_message(run, layer, options, says):
    status, out, err = run(layer, "--json", *options.split())
    assert (status, out, err.count("Error")) == (2, "", 1)
    assert says in err


def test_a_misspelt_command(capsys):
    assert main(["analyse"]) == 2
    assert "Did you mean 'analyze'" in capsys.readouterr().err


def test_files_that_cannot_be_used(run, layer, tmp_path):
    before = layer.read_bytes()
    assert run(tmp_path / "absent.onnx")[:2] == (2, "")
    assert run(layer, "--csv", tmp_path / "absent" / "table.csv")[:2] == (2, "")
    assert run(layer, "--csv", layer)[:2] == (2, "")
    assert (list(tmp_path.iterdir()), layer.read_bytes()) == ([layer], before)


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--dim batch=8 --dim seq=512 --device t4-16gb",
        "--dim batch=8 --dim seq=64 --target onnxruntime",
        "--sweep seq=128,512 --max batch --device t4-16gb",
    ],
)
def test_a_real_model_fits_one_screen(run, options):
    status, out, _ = run(ENCODER, *options.split())
    lines = out.splitlines()
    assert status == 0
    assert len(lines) <= 30
    assert max(map(len, lines)) <= 100


@pytest.fixture(params=HOSTILE, ids=ascii)
def hostile(request, tmp_path):
    """A model in which every name that can be chosen is this one."""
    name, model = request.param, model_of(LAYER)
    model.graph.node[0].name = model.graph.node[0].output[0] = model.graph.node[1].input[0] = name
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = f"{name}!"
    onnx.save(model, tmp_path / "names.onnx")
    return name, tmp_path / "names.onnx"


def test_names_stay_text_in_a_terminal(run, hostile):
    name, path = hostile
    (dimension,) = lr.load(path).dimensions
    calls = [(), ("--dim", f"{dimension}=3"), ("--sweep", f"{dimension}=1,2"), ("--dim", "x=1")]
    for options, status in zip(calls, (0, 0, 0, 2)):
        found, out, err = run(path, *options)
        assert found == status, err
        assert (out + err).replace("\n", "").isprintable()
    assert not name.isprintable() or name in run(path, "--input", "x=3x4")[1]


def test_names_stay_text_in_a_csv_and_whole_in_the_json(run, hostile, tmp_path):
    name, path = hostile
    out = run(path, "--input", "x=3x4", "--csv", tmp_path / "table.csv", "--json")[1]
    assert json.loads(out)["tensors"][2]["name"] == name
    with open(tmp_path / "table.csv", newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert (len(rows), rows[2]["name"].removeprefix("'"), rows[2]["bytes"]) == (4, name, "12")
    assert not [c for row in rows for c in row.values() if c.lstrip().startswith(tuple("=+-@"))]


def python(code, *args, **environment):
    command = [sys.executable, "-c", f"import sys; from liverange.cli.main import main; {code}"]
    return subprocess.run(
        [*command, *map(str, args)], capture_output=True, text=True, env=os.environ | environment
    )


def test_help_comes_without_the_heavy_libraries():
    heavy = "{'onnx', 'numpy', 'networkx', 'jinja2'}"
    done = python(f"main(['-h']); main(['analyze', '-h']); print({heavy} & set(sys.modules))")
    assert "--sweep" in done.stdout
    assert done.stdout.endswith("set()\n")


def test_a_terminal_without_unicode(layer):
    done = python(
        "sys.exit(main())", "analyze", layer, "--dim", "batch=2", PYTHONIOENCODING="ascii"
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "The peak is at step 0" in done.stdout
