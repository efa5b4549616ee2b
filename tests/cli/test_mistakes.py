"""Slips that people make at the command line, and unusual places for its output."""

import io
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from liverange.cli.main import main

from support.onnx_text import model_of

EXAMPLES = Path(__file__).parents[2] / "examples"
COMMAND = [sys.executable, "-c", "from liverange.cli.main import main; raise SystemExit(main())"]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = model_of("g (float[batch, seq] x) => (float[] y) { h = Relu(x) y = Neg(h) }")
    onnx.save(model, "m.onnx")

    def call(line):
        status = main(line.split(" "))
        return status, *(" ".join(text.split()) for text in capsys.readouterr())

    return call


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--save best.onnx --csv absent/t.csv", "folder does not exist"),
        ("--save best.onnx --html .", "it is a folder"),
        ("--csv ", "no name for an output"),
        ("--csv -", "no name for an output"),
        ("--save table.csv", "would hold an ONNX model"),
    ],
)
def test_a_bad_output_is_refused_before_any_is_written(run, flags, message):
    status, _, error = run(f"compare m.onnx --input x=2x2 {flags}")
    assert status == 2 and message in error
    assert os.listdir() == ["m.onnx"]


@pytest.mark.parametrize(
    ("example", "name", "message"),
    [
        ("scores.einsum", "scores.txt", "End its name in .einsum"),
        ("colocated.toml", "run.toml", "liverange phases"),
        ("colocated_steps.csv", "rows.csv", "liverange pack"),
        ("export_encoder.py", "model.py", "a Python program"),
    ],
)
def test_a_file_for_another_command(run, example, name, message):
    Path(name).write_bytes((EXAMPLES / example).read_bytes())
    status, _, error = run(f"analyze {name}")
    assert status == 2 and message in error


def test_input_shapes_are_shown_and_cannot_be_set_again(run):
    assert "m.onnx, 2 steps, at x=2x3 " in run("analyze m.onnx --input x=2x3")[1]
    assert "at x=2x3 " in run("compare m.onnx --input x=2x3")[1]
    run("pack m.onnx --input x=2x3 --save m.h")
    assert "x=2x3" in Path("m.h").read_text()
    for flags in ("--dim batch=4", "--max batch --budget 1MB"):
        assert "--input has fixed" in run(f"analyze m.onnx --input x=2x3 {flags}")[2]


def test_a_sweep_names_the_flag_that_it_lacks(run):
    assert run("analyze m.onnx --sweep batch=1,2")[1].endswith("add --dim seq=N")
    assert "add --dim" not in run("analyze m.onnx --sweep batch=1,2 --dim seq=1")[1]


def test_a_sweep_shows_the_largest_of_a_dimension_that_has_a_value(run):
    flags = "--target plain --dim batch=1 --max batch --budget 8000 --sweep seq=10,20"
    out = run(f"analyze m.onnx {flags}")[1]
    # Two tensors of 4 * batch * seq bytes are alive at once.
    assert "largest batch" in out and " 10 100 " in out and " 20 50 " in out


def test_the_chart_in_an_encoding_without_blocks(run, monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr(sys, "stdout", stream)
    assert main(["analyze", "m.onnx", "--input", "x=2x3"]) == 0
    assert b"0 |####" in stream.buffer.getvalue() and b"?" not in stream.buffer.getvalue()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_not_taken_for_a_model_that_does_not_fit():
    with open("/dev/full", "w") as full:
        command = [*COMMAND, "analyze", EXAMPLES / "scores.einsum"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2
    assert done.stderr.startswith("Error: cannot write") and done.stderr.count("\n") == 1


def test_a_closed_pipe_keeps_the_verdict():
    reading, writing = os.pipe()
    os.close(reading)
    command = [*COMMAND, "analyze", EXAMPLES / "scores.einsum", "--budget", "1"]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (1, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize(
    ("words", "status"),
    [
        *(("--help > /dev/full", 2), ("--version > /dev/full", 2), ("oops 2> /dev/full", 2)),
        *(("train tiny > /dev/full 2>&1", 2), ("train --nonsense 2> /dev/full", 2)),
        *(("train tiny >&- 2>&-", 0), ("train tiny --budget 1 >&-", 1)),
        ("train tiny --csv /dev/stdout | true", 0),
    ],
)
def test_streams_that_take_nothing(words, status):
    done = subprocess.run(f"{shlex.join(COMMAND)} {words}", shell=True, capture_output=True)
    assert done.returncode == status and done.stderr.count(b"\n") <= (status == 2)


@pytest.mark.parametrize(
    "module", ["signal", "click", "liverange.ir.symbolic.dims", "google.protobuf"]
)
def test_ctrl_c_during_an_import_is_quiet(module):
    program = f"""if True:
        import os, sys
        class Interrupting:
            def find_spec(self, name, *_):
                if name == {module!r}:
                    os.kill(os.getpid(), 2)
        sys.modules.pop("signal", None)
        sys.meta_path.insert(0, Interrupting())
        from liverange.cli.start import start
        sys.exit(start())"""
    done = subprocess.run(
        [sys.executable, "-c", program, "analyze", EXAMPLES / "encoder.onnx"],
        capture_output=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert (done.returncode, done.stdout, done.stderr) == (130, b"", b"")


@pytest.mark.parametrize(
    ("line", "usual", "strict", "reason"),
    [
        ("analyze m.onnx --input x=2x2 --budget 100MB", 0, 0, ""),
        ("analyze m.onnx --input x=2x2 --budget 1", 1, 1, ""),
        ("analyze m.onnx --dim batch=2 --budget 100MB", 0, 1, "not settled"),
        ("analyze m.onnx --input x=2x2", 0, 1, "Add --budget"),
        ("analyze m.onnx --dim seq=8 --max batch --budget 100MB", 0, 0, ""),
        ("analyze m.onnx --dim seq=8 --sweep batch=1,2 --budget 100MB", 0, 0, ""),
        ("analyze m.onnx --dim seq=8 --sweep batch=1,100m --budget 100MB", 0, 1, "a row"),
        ("pack m.onnx --input x=2x2 --capacity 1MB", 0, 0, ""),
        ("pack m.onnx --capacity 1MB", 0, 1, "not settled"),
        ("compare m.onnx --budget 100MB", 0, 1, "not settled"),
        ("train tiny --budget 1GB", 0, 1, "not settled"),
        ("check tiny --batch 1 --seq 8 --budget 1GB", 0, 0, ""),
    ],
)
def test_strict_passes_only_what_is_known_to_fit(run, line, usual, strict, reason):
    assert run(line)[0] == usual
    status, out, error = run(f"{line} --strict")
    assert status == strict and out and reason in error and bool(reason) == bool(error)
