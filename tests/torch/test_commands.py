"""FILE.py:FUNCTION on the command line."""

import json
from pathlib import Path

import pytest

from support import torch_models

MODEL = f"{torch_models.__file__}:stack"


@pytest.mark.parametrize("command", ["analyze", "compare", "pack", "train"])
def test_every_command_takes_a_function_and_writes_its_page(run, command):
    status, shown, _ = run(
        command, MODEL, "--dim", "seq=24", "--time-limit", 0.2, "--html", "a.html"
    )
    assert status == 0 and "torch_models.py:stack" in shown and "seq=24" in shown
    assert "blocks.3" in Path("a.html").read_text("utf-8")


def test_a_sweep_and_a_saved_plan(run):
    status, shown, _ = run("train", MODEL, "--sweep", "batch=1,2,4", "--backend", "cpu", "--json")
    peaks = [row["peak_bytes"] for row in json.loads(shown)["sweep"]]
    assert status == 0 and peaks == sorted(peaks) and len(peaks) == 3
    Path("plan.json").write_text(
        run("train", MODEL, "--backend", "cpu", "--freeze", "head", "--json")[1]
    )
    status, shown, _ = run("diff", "plan.json", MODEL, "--json")
    assert status == 0 and len(set(json.loads(shown)["peak_bytes"].values())) == 1


@pytest.mark.parametrize(
    ("code", "name", "cause"),
    [
        ("def make(): pass", "model", "unknown function"),
        ("def make(): return 1", "make", "must return (module, inputs)"),
        ("def make(batch): pass", "make", "no default for 'batch'"),
        ("def make(:", "make", "SyntaxError"),
        ("import no_such_thing", "make", "model.py:1"),
        ("def make():\n    raise SystemExit(3)", "make", "model.py:2"),
    ],
)
def test_a_mistake_in_the_file_gets_its_cause(run, code, name, cause):
    Path("model.py").write_text(code)
    status, _, error = run("analyze", f"model.py:{name}")
    assert status == 2 and cause in error


def test_what_the_model_prints_stays_out_of_the_json(run):
    body = " print('b')\n return torch.nn.ReLU(), (torch.ones(2),)"
    Path("model.py").write_text(f"import torch\nprint('a')\ndef make():\n{body}")
    assert json.loads(run("analyze", "model.py:make", "--json")[1])["peak_bytes"] == 16


@pytest.mark.parametrize("command", ["analyze", "train"])
def test_a_page_has_sliders_only_with_a_formula(run, command):
    for name, has_formula in (("stack", True), ("chunked", False)):
        run(command, f"{torch_models.__file__}:{name}", "--html", "a.html")
        assert ("the page has no sliders" not in Path("a.html").read_text("utf-8")) == has_formula


def test_a_page_of_serving_makes_no_claim_about_what_was_not_searched(run):
    Path("config.json").write_text(json.dumps(torch_models.config("falcon")))
    sizes = "--batch", 2, "--seq", 16
    assert run("serve", "config.json", *sizes, "--budget", "1GB", "--html", "a.html")[0] == 0
    assert "no sequence fits" not in Path("a.html").read_text("utf-8")


def test_fit_shares_a_traced_models_global_batch_among_the_devices(run):
    asked = ("--devices", 2, "--global-batch", 8, "--budget", "8GB", "--json")
    status, out, _ = run("fit", MODEL, *asked)
    best = json.loads(out)["layouts"][0]["options"]
    assert status == 0
    assert best.get("dp", 1) * best["batch"] * best.get("microbatches", 1) == 8
