"""No output costs a file: not an input, a log that is appended to, or a file's privacy."""

import json
import os
import pickle
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import liverange as lr
from liverange.cli.main import main
from liverange.frontends.transformer.config import presets
from liverange.support.files import atomic_file

from support.onnx_text import model_of

EXAMPLES = Path(__file__).parents[2] / "examples"
COMMAND = [sys.executable, "-c", "from liverange.cli.main import main; raise SystemExit(main())"]
BRANCHES = """g (float[512] x, bool c) => (float[512] y) {
    h = Add(x, w)
    y = If(c) <then_branch = a () => (float[512] p) { p = Mul(h, inner) },
               else_branch = b () => (float[512] q) { q = Neg(h) }> }"""
PHASES = """
[tenants.trainer.train]
model = "folder"
batch = 1
seq = 8
[[phases]]
name = "update"
run = "trainer"
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, ones = model_of(BRANCHES), np.ones(512, np.float32)
    model.graph.initializer.append(numpy_helper.from_array(ones, "w"))
    model.graph.node[1].attribute[0].g.initializer.append(numpy_helper.from_array(ones, "inner"))
    onnx.save(model, "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    Path("folder").mkdir()
    Path("folder/config.json").write_text(json.dumps(presets()["tiny"]))
    Path("folder/pytorch_model.bin").write_bytes(b"weights")
    Path("folder/tokenizer.json").write_text("{}")
    Path("run.toml").write_text(PHASES)
    Path("log.csv").write_text("step_time_s,update_time_s\n3,2.5\n3,2.5\n")
    Path("list.csv").write_text("id,lower,upper,size\na,0,1,8\n")
    shutil.copy(EXAMPLES / "scores.einsum", "g.einsum")
    Path("soft.json").symlink_to("w")
    Path("hard.onnx").hardlink_to("inner")
    Path("alias").symlink_to("folder")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        *(f"analyze m.onnx --csv {name}" for name in ("m.onnx", "w", "inner", "folder/../w")),
        *("analyze m.onnx --html soft.json", "analyze g.einsum --html ./g.einsum"),
        *("pack m.onnx --save soft.json", "pack list.csv --save list.csv"),
        *("compare m.onnx --save hard.onnx", "compare m.onnx --save new.onnx --html inner"),
        *("train folder --csv alias/config.json", "serve alias --html folder/config.json"),
        "train folder --csv folder/pytorch_model.bin",
        "pack folder/config.json --save folder/tokenizer.json",
        "check folder --batch 1 --seq 8 --csv new.csv --html folder/config.json",
        *(f"phases run.toml --log log.csv --csv {n}" for n in ("log.csv", "folder/config.json")),
    ],
)
def test_no_command_replaces_what_it_reads_or_refers_to(line, capsys):
    before = contents()
    assert main(line.split()) == 2
    assert "is an input" in capsys.readouterr().err
    assert contents() == before


def test_the_name_of_absent_weights_is_not_taken():
    os.remove("inner")
    assert main(["analyze", "m.onnx", "--csv", "inner"]) == 2
    assert not os.path.exists("inner")


def test_a_compiled_context_is_an_input():
    node = helper.make_node("EPContext", ["x"], ["y"], domain="com.example", embed_mode=0)
    node.attribute.append(helper.make_attribute("ep_cache_context", "log.csv"))
    model = model_of("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    model.graph.node[0].CopyFrom(node)
    onnx.save(model, "context.onnx")
    with pytest.raises(lr.UsageError, match="is an input"):
        lr.plan("context.onnx").write_csv("log.csv")


@pytest.mark.parametrize("second", ["out", "./out", "link"])
def test_two_outputs_cannot_share_a_file(second, capsys):
    Path("link").symlink_to("out")
    assert main(["analyze", "g.einsum", "--csv", "out", "--html", second]) == 2
    assert "two outputs" in capsys.readouterr().err and not os.path.exists("out")


def test_a_table_does_not_replace_the_weights_that_were_just_copied():
    assert main(["compare", "m.onnx", "--save", "folder/best.onnx", "--csv", "folder/w"]) == 2
    assert Path("folder/w").read_bytes() == Path("w").read_bytes()


def test_results_remember_their_inputs_in_python(monkeypatch):
    before, weights = contents(), os.path.abspath("inner")
    graph, comparison = lr.load("m.onnx"), lr.compare("m.onnx")
    writes = [
        (lr.plan(graph).write_csv, weights),
        (pickle.loads(pickle.dumps(lr.plan("m.onnx"))).write_html, weights),
        (comparison.best.write_csv, weights),
        (comparison.save, "../hard.onnx"),
        (lr.pack(lr.plan(graph)).save, "../soft.json"),
        (lr.plan(lr.load("g.einsum")).write_csv, "../g.einsum"),
        (lr.train("folder").write_csv, "config.json"),
        (lr.serve("folder").write_csv, "pytorch_model.bin"),
        (lr.phases("run.toml").write_html, "config.json"),
    ]
    with monkeypatch.context() as patch:
        patch.chdir("folder")
        for write, path in writes:
            with pytest.raises(lr.UsageError, match="is an input"):
                write(path)
    assert contents() == before


def test_what_another_result_read_may_be_written():
    lr.pack("list.csv")
    lr.plan("g.einsum").write_csv("list.csv")
    assert Path("list.csv").read_text().startswith("name,role")
    for _ in range(2):
        assert main(["train", "folder", "--csv", "folder/tensors.csv"]) == 0
        lr.train("folder").save("folder/plan.json")


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/1", "to_stdout", "log.txt"])
def test_a_log_that_is_appended_to_is_kept(name):
    Path("to_stdout").symlink_to("/dev/stdout")
    Path("log.txt").write_text("earlier\n")
    with open("log.txt", "a") as log:
        subprocess.run([*COMMAND, "analyze", "g.einsum", "--csv", name], stdout=log, check=True)
    text = Path("log.txt").read_text()
    assert text.startswith("earlier\nname,role") and "Target static" in text


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_file_keeps_its_mode_and_is_never_more_open(mode):
    Path("t.csv").touch()
    os.chmod("t.csv", mode)
    with atomic_file("t.csv") as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == mode
        file.write(b"new")
    assert stat.S_IMODE(os.stat("t.csv").st_mode) == mode and Path("t.csv").read_text() == "new"


def test_an_interrupted_write_leaves_nothing():
    before = contents()
    with pytest.raises(KeyboardInterrupt), atomic_file("log.csv") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert contents() == before
