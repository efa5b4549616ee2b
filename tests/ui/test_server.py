"""What the calculator's server takes and refuses. tests/browser has the page itself."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import threading
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest

import liverange as lr
from liverange.cli.main import main
from liverange.commands.serve.serve import ServeOptions
from liverange.commands.train.train import TrainOptions
from liverange.support.option_kinds import Choice, Kind
from liverange.support.options import option
from liverange.support.progress import report_progress
from liverange.support.units import format_size, parse_size
from liverange.ui import form
from liverange.ui.server import MAX_FILE_BYTES, MAX_REQUEST_BYTES
from liverange.ui.worker import Worker

from support.calculator import JSON, ask, request, running, send_file, use_command
from support.onnx_text import model_of
from support.pages import EXAMPLES, LLAMA

TINY = {"mode": "train", "model": "tiny", "seq": "32"}
PASTED = {"mode": "serve", "model": "config.json", "config": json.dumps(LLAMA)}
TENSORS_ONLY = {"allocator": "none", "overhead": "0"}
BODY = json.dumps({"asker": "test", "serial": 10**9, "settings": TINY})


@pytest.fixture(scope="module")
def port():
    with running() as server:
        yield server.port


def fields_of(mode):
    found = form.form_json(form.modes()[mode])
    groups = [("", found["in_view"]), *found["groups"]]
    return {field["name"]: (title, field) for title, fields in groups for field in fields}


@pytest.mark.parametrize(("mode", "options"), [("train", TrainOptions), ("serve", ServeOptions)])
def test_the_form_has_every_option_but_those_that_run_code_or_read_files(mode, options):
    tracing = {"trace", "backend", "checkpoint", "freeze"}
    files = {"deepspeed_config", "accelerate_config"}
    assert fields_of(mode).keys() == options.declared().keys() - tracing - files


def test_a_new_option_appears_by_itself_unless_it_names_a_file(monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class Grown(TrainOptions):
        swap_space: str = option("none", Choice(("none", "disk")), "Where to swap.")
        log: str | None = option(None, Kind(metavar="FILE"), "A log to read.")

    monkeypatch.setattr(form, "TrainOptions", Grown)
    title, field = fields_of("train")["swap_space"]
    assert (title, field["label"], field["flag"]) == ("More", "Swap space", "--swap-space")
    assert (field["control"], field["choices"][1]) == ("select", ("disk", "disk"))
    assert "log" not in fields_of("train")


@pytest.mark.parametrize(
    "settings",
    [
        TINY | {"device": "t4-16gb", "tp": "2", "sequence_parallel": "true", "batch": "3"},
        TINY | {"lora": "4", "lora_targets": "q,up", "set.hidden_size": "128", "budget": "1 GiB"},
        TINY | {"set": "vocab_size=1k num_hidden_layers=5", "optimizer": "adamw_torch_fused"},
        {"mode": "serve", "model": "gpt2", "kv_dtype": "fp8", "fp32_gradients": " "},
    ],
)
def test_the_command_that_is_shown_gives_the_same_answer(port, settings, capsys):
    answer = ask(port, settings)["answer"]
    main([*shlex.split(answer["command"])[1:], "--json"])
    printed = json.loads(capsys.readouterr().out)
    shown = answer["data"]["answers"][""]
    sizes = {row["key"]: int(row["bytes"]) for row in shown["bars"]}
    assert sizes == {key: printed[key] for key in {*sizes, "reserved_bytes", "required_bytes"}}
    assert (shown["verdict"] or {}).get("fits") == printed.get("fits")


@pytest.mark.parametrize(
    ("changes", "field", "words"),
    [
        ({"batch": "many"}, "batch", "whole number"),
        ({"budget": "lots"}, "budget", "lots"),
        ({"tp": "3", "pp": "2"}, "tp", "These would work: 1, 2"),
        ({"lora_targets": "q"}, "lora_targets", "Add --lora"),
        ({"set.hidden_size": "wide"}, "set.hidden_size", "must be a number"),
        ({"sweep": "batch"}, "sweep", "is not written like"),
        ({"model": "gpt2", "seq": "4096"}, "seq", "learned only 1,024"),
        ({"model": "config.json", "config": "{"}, "config", "is not JSON"),
        ({"model": "config.json", "config": "[]"}, "config", "no JSON object"),
        ({"save": "out.txt"}, "save", "unknown option"),
        ({"trace": "true"}, "trace", "unknown option"),
        ({"mode": "pack"}, "", "unknown mode"),
    ],
)
def test_a_mistake_is_laid_at_its_field(port, changes, field, words):
    errors = ask(port, TINY | changes)["errors"]
    assert list(errors) == [field]
    assert words in errors[field]


@pytest.mark.parametrize(
    "settings",
    [
        TINY
        | {
            "budget": "5MiB",
            **TENSORS_ONLY,
            "dp": "2",
            "batch": "8",
            "recompute": "none",
            "max": "seq",
        },
        TINY
        | {
            "budget": "5MiB",
            **TENSORS_ONLY,
            "devices": "4",
            "global_batch": "8",
            "host_budget": "0",
        },
        {
            "mode": "serve",
            "model": "tiny",
            "batch": "8",
            "seq": "512",
            "budget": "4MiB",
            **TENSORS_ONLY,
            "devices": "4",
        },
    ],
)
def test_a_search_is_the_commands_and_each_layout_plans_as_it_says(port, settings, capsys):
    found = ask(port, settings, "/fit")["layouts"]
    assert main([*shlex.split(found["command"])[1:], "--json"]) == 0
    printed, (_, listed) = json.loads(capsys.readouterr().out)["layouts"], found["lists"][0]
    assert found["best"] == listed[0]["settings"]
    assert [int(x["required"]) for x in listed] == [x["required_bytes"] for x in printed]
    for layout in listed:
        data = ask(port, layout["settings"])["answer"]["data"]["answers"][""]
        assert data["verdict"]["fits"] is True
        # With no allocator and no overhead, the peak is all that is required.
        spare = format_size(parse_size(settings["budget"]) - int(layout["required"]))
        assert f"with {spare} to spare" in data["verdict"]["text"]


def test_a_search_keeps_the_devices_and_the_global_batch_unless_told(port):
    now = TINY | {
        "budget": "9MiB",
        **TENSORS_ONLY,
        "dp": "2",
        "tp": "2",
        "batch": "3",
        "microbatches": "5",
    }
    assert ask(port, now, "/fit")["layouts"]["in_force"] == {"devices": "4", "global_batch": "30"}
    assert list(ask(port, now | {"devices": "0"}, "/fit")["errors"]) == ["devices"]
    assert "something to fit in" in ask(port, TINY, "/fit")["errors"][""]


def test_only_its_own_host_and_origin_are_answered(port):
    def status(method, path, **headers):
        return request(port, method, path, BODY if method == "POST" else None, JSON | headers)[0]

    posts = [("POST", path) for path in ("/answer", "/page", "/fit", "/file")]
    for method, path in (("GET", "/"), *posts):
        for host in (f"example.com:{port}", f"127.0.0.1.example.com:{port}", "localhost", ""):
            assert status(method, path, Host=host) == 403
        for origin in ("http://example.com", "null", f"http://127.0.0.1:{port + 1}"):
            assert status(method, path, Origin=origin) == 403
    own = f"localhost:{port}"
    assert status("GET", "/", Host=own, Origin=f"http://{own}") == 200
    assert status("POST", "/answer", **{"Content-Type": "text/plain"}) == 415
    assert status("OPTIONS", "/answer") == status("GET", "/../pyproject.toml") == 404


def test_it_listens_on_the_loopback_alone(monkeypatch):
    bound, create = [], socket.create_server
    monkeypatch.setattr(socket, "create_server", lambda at: bound.append(at) or create(at))
    with running():
        assert bound == [("127.0.0.1", 0)]


def test_a_request_past_the_limit_is_refused_before_it_is_read(port):
    for path, kind, limit in (
        ("/answer", "application/json", MAX_REQUEST_BYTES),
        ("/file", "application/octet-stream", MAX_FILE_BYTES),
    ):
        with socket.create_connection(("127.0.0.1", port)) as connection:
            head = f"Host: 127.0.0.1:{port}\r\nContent-Type: {kind}\r\nContent-Length: {limit + 1}"
            connection.sendall(f"POST {path} HTTP/1.1\r\n{head}\r\n\r\n".encode())
            assert b" 413 " in connection.recv(100)


@pytest.mark.parametrize("body", ["", "[]", "{}", "[" * 10**5, BODY.replace('"32"', "32")])
def test_a_malformed_request_is_refused(port, body):
    assert request(port, "POST", "/answer", body)[0] == 400


def test_no_file_or_code_or_hub_id_that_a_request_names_is_used(port, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("liverange.frontends.transformer.hub.repository", pytest.fail)
    Path("tiny").mkdir()
    for path in ("mine.json", "config.json", "tiny/config.json"):
        Path(path).write_text(json.dumps(LLAMA))
    Path("mine.py").write_text("open('ran', 'w')\ndef model(): ...")
    for name in ("mine.json", str(tmp_path / "mine.json"), "mine.py:model", "someone/model", "."):
        assert "unknown preset" in ask(port, TINY | {"model": name})["errors"]["model"]
    assert "paste" in ask(port, TINY | {"model": "config.json"})["errors"]["config"]
    assert f"{lr.train(LLAMA).parameters:,}" not in ask(port, TINY)["answer"]["subtitle"]
    graph = {"mode": "analyze", "file": str(EXAMPLES / "encoder.onnx")}
    assert "no longer loaded" in ask(port, graph)["errors"]["file"]
    remote = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    for settings in (PASTED | {"config": json.dumps(remote)}, TINY | {"set.model_type": "mamba9"}):
        assert "runs no model's code" in str(ask(port, settings)["errors"])
    key = send_file(port, "../mine.py:model", Path("mine.py").read_bytes())
    assert "/" not in ask(port, {"mode": "analyze", "file": key})["errors"]["file"].split()[0]
    assert not Path("ran").exists()


def test_a_file_that_is_sent_cannot_refer_to_another(port, tmp_path, monkeypatch):
    """With its external shape read, this model's sizes would be known."""
    monkeypatch.chdir(tmp_path)
    model = model_of("g (float[1] x) => (float[?] y) { y = Expand(x, shape) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([999]), "shape"))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    assert lr.plan("m.onnx").accuracy == "exact"
    key = send_file(port, "m.onnx", Path("m.onnx").read_bytes())
    assert ask(port, {"mode": "analyze", "file": key})["tensors"]["qualifier"] == "at least "


@pytest.mark.parametrize("name", ["encoder.onnx", "low_rank.einsum"])
def test_a_graph_that_is_sent_saves_the_commands_own_page(port, name, tmp_path, monkeypatch):
    settings = {"mode": "analyze", "file": send_file(port, name, (EXAMPLES / name).read_bytes())}
    line = shlex.split(ask(port, settings)["answer"]["command"])[1:]
    monkeypatch.chdir(EXAMPLES)
    assert main([*line, "--html", str(tmp_path / "page.html")]) == 0
    assert ask(port, settings, "/page")["page"] == (tmp_path / "page.html").read_text("utf-8")


def test_few_files_are_kept_and_none_after_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with running() as server:
        for index in range(7):
            send_file(server.port, "m.onnx", bytes([index]))
        assert len([*tmp_path.rglob("m.onnx")]) == 4
    assert [*tmp_path.iterdir()] == []


def test_the_model_of_the_command_line_is_the_one_it_starts_with(tmp_path):
    (config := tmp_path / "mine.json").write_text(json.dumps(LLAMA))
    for given, start in (
        (config, {"mode": "serve", "model": str(config)}),
        (EXAMPLES / "encoder.onnx", None),
    ):
        with running(str(given)) as server:
            settings = start or {"mode": "analyze", "file": str(given)}
            assert str(given) in request(server.port, "GET", "/")[1]
            assert str(given) in ask(server.port, settings)["answer"]["command"]


def test_a_newer_request_ends_a_slow_one_and_an_overtaken_one_never_runs():
    worker, started, heard = Worker(), threading.Event(), []

    def endless(_):
        started.set()
        while True:
            report_progress("Still at it")

    slow = threading.Thread(target=lambda: heard.extend(worker.stream("page", 1, endless)))
    slow.start()
    started.wait()
    quick = [*worker.stream("page", 3, lambda asker: asker.send(answer=3))]
    slow.join()
    assert quick == [{"answer": 3}, {"done": True}]
    assert all(message == {"progress": "Still at it"} for message in heard)
    assert [*worker.stream("page", 2, endless)] == []
    assert [*worker.stream("another", 1, lambda _: None)] == [{"done": True}]
    worker.close()


def test_a_fault_is_told_and_the_next_request_is_answered():
    worker = Worker()
    (told,) = worker.stream("page", 1, lambda _: 1 // 0)
    assert "ZeroDivisionError" in told["errors"][""]
    assert [*worker.stream("page", 2, lambda _: None)] == [{"done": True}]
    worker.close()


def test_the_command_serves_until_it_is_told_to_end():
    assert use_command(Path(sys.executable).with_name("liverange")) == 0


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="Windows has no such signal")
def test_no_copy_of_a_file_outlives_a_closed_terminal(tmp_path):
    line = [Path(sys.executable).with_name("liverange"), "ui", "--port", "0", "--no-open"]
    started = {
        "stdout": subprocess.PIPE,
        "text": True,
        "env": os.environ | {"TMPDIR": str(tmp_path)},
    }
    as_in_a_terminal = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)
    with subprocess.Popen(line, preexec_fn=as_in_a_terminal, **started) as process:
        try:
            send_file(int(re.search(r":(\d+)/", process.stdout.readline())[1]), "m.onnx", b"0")
            assert [*tmp_path.rglob("m.onnx")] != []
        finally:
            process.send_signal(signal.SIGHUP)
    assert [*tmp_path.iterdir()] == []


def test_the_command_refuses_a_taken_port_and_a_bad_model(port, capsys):
    for line, words in (
        (["--port", str(port)], "Choose another --port"),
        (["lama-3-8b", "--port", "0"], "Did you mean"),
        (["mine.py:model", "--port", "0"], "runs no model's code"),
    ):
        assert main(["ui", *line, "--no-open"]) == 2
        assert words in capsys.readouterr().err
