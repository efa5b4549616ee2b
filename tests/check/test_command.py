"""`liverange check`: its output, its refusals, and that it catches a wrong graph."""

import csv
import json

import pytest

from liverange.cli.main import main
from liverange.frontends.transformer.blocks import attention
from liverange.frontends.transformer.blocks.base import Kept
from liverange.frontends.transformer.blocks.feed_forward import Dense
from liverange.frontends.transformer.net import Net
from liverange.ir.ops.layout import Copy
from liverange.transforms.training import optimizer

TINY = ["check", "tiny", "--batch", "2", "--seq", "16", "--set", "num_hidden_layers=4"]
TRAINING = [
    "parameters",
    "gradients",
    "optimizer",
    "optimizer_step",
    "layer_activations",
    "other_activations",
]
SERVING = ["weights", "kv_cache", "prefill_activations"]


def answer(capsys, *options):
    status = main([*TINY, *options, "--json"])
    return status, json.loads(capsys.readouterr().out)


def failed(result):
    return [row["name"] for row in result["rows"] if row["unexplained_bytes"]]


@pytest.mark.parametrize(("options", "names"), [([], TRAINING), (["--serve"], SERVING)])
def test_the_json_has_the_rows_and_they_add_up(capsys, options, names):
    status, result = answer(capsys, *options)
    assert (status, result["agrees"]) == (0, True)
    assert [row["name"] for row in result["rows"]] == names
    for row in result["rows"]:
        named = sum(difference["bytes"] for difference in row["differences"])
        assert row["formula_bytes"] + named == row["graph_bytes"] > 0


def test_a_pipeline_shows_its_last_stage_too(capsys):
    names = [row["name"] for row in answer(capsys, "--pp", "2")[1]["rows"]]
    assert names == TRAINING + [f"stage_1.{name}" for name in TRAINING]


def test_the_largest_batch_is_checked(capsys):
    assert main(["check", "tiny", "--seq", "16", "--max", "batch", "--budget", "1GB"]) == 0
    assert "agree to the byte" in capsys.readouterr().out


def test_the_csv_adds_up(tmp_path):
    assert main([*TINY, "--csv", str(tmp_path / "check.csv")]) == 0
    lines = list(csv.DictReader((tmp_path / "check.csv").read_text().splitlines()))
    *terms, graph = (line for line in lines if line["row"] == "layer_activations")
    assert graph["kind"] == "graph"
    assert sum(int(line["bytes"]) for line in terms) == int(graph["bytes"])


def plant_a_saved_tensor(monkeypatch, in_layer):
    """A tanh after the feed-forward block keeps its result."""
    honest = Dense.forward

    def planted(block, net, x):
        y = honest(block, net, x)
        return net.apply("Tanh", y) if net.scope.startswith(f"layers.{in_layer}.") else y

    monkeypatch.setattr(Dense, "forward", planted)


def test_one_more_saved_tensor_is_caught(capsys, monkeypatch):
    plant_a_saved_tensor(monkeypatch, in_layer=0)
    assert main([*TINY, "--set", "hidden_size=64"]) == 1
    shown = capsys.readouterr().out
    assert "UNEXPLAINED" in shown
    assert f"+{2 * 16 * 64 * 2:,} B" in shown
    assert "disagree in layer_activations" in shown


def test_an_error_on_a_middle_stage_is_caught(capsys, monkeypatch):
    plant_a_saved_tensor(monkeypatch, in_layer=2)
    status, result = answer(capsys, "--pp", "4")
    assert (status, failed(result)) == (1, ["stage_2.layer_activations"])


def test_an_optimizer_without_its_temporaries_is_caught(capsys, monkeypatch):
    def fused(builder, _, entries):
        for entry in entries:
            optimizer._update(builder, entry, entry.grad)

    monkeypatch.setattr(optimizer, "_all_at_once", fused)
    status, result = answer(capsys)
    assert (status, failed(result)) == (1, ["optimizer_step"])


def test_weights_that_are_not_sharded_are_caught(capsys, monkeypatch):
    monkeypatch.setattr(Net, "part", lambda net, size: size)
    status, result = answer(capsys, "--tp", "2")
    assert (status, failed(result)) == (1, TRAINING[:5])


def test_a_cache_that_ignores_its_window_is_caught(capsys, monkeypatch):
    honest = attention.through_cache
    monkeypatch.setattr(attention, "through_cache", lambda *given: honest(*given[:3], Kept()))
    windowed = ("--set", "model_type=mistral", "--set", "sliding_window=4")
    status, result = answer(capsys, "--serve", *windowed, "--set", "num_key_value_heads=2")
    assert status == 1
    assert "kv_cache" in failed(result)


def test_a_needless_copy_in_prefill_is_caught(capsys, monkeypatch):
    honest = Dense.forward

    def planted(block, net, x):
        copy, y = net.apply(Copy(), x), honest(block, net, x)
        net.hold(copy)
        return y

    monkeypatch.setattr(Dense, "forward", planted)
    status, result = answer(capsys, "--serve")
    assert (status, failed(result)) == (1, ["prefill_activations"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([*TINY, "--recompute", "auto", "--budget", "1GB"], "no closed form"),
        (["check", "tiny", "--batch", "1"], "Add --seq N"),
        (["check", "tiny", "--batch", "1", "--dim", "seq=0"], "at least 1"),
        ([*TINY, "--chunk", "8"], "Add --serve"),
        ([*TINY, "--serve", "--zero", "0"], "Leave out --serve"),
        ([*TINY, "--serve", "--dim", "new_tokens=1"], "--dim new_tokens"),
        ([*TINY, "--target", "static"], "--target"),
        ([*TINY, "--order", "best"], "--order"),
        ([*TINY, "--sweep", "seq=1,2"], "--sweep"),
        ([*TINY, "--tp", "3"], "These would work"),
    ],
)
def test_what_has_no_closed_form_is_refused(capsys, words, message):
    assert main(words) == 2
    captured = capsys.readouterr()
    assert message in captured.err
    assert not captured.out
