"""A value as people type it gives the answer of its plain spelling, or says how it was read."""

import json
import shlex
import shutil
from pathlib import Path

import onnx
import pytest

import liverange as lr
from liverange.cli.main import main

from support.onnx_text import model_of

EXAMPLES = Path(__file__).parents[2] / "examples"
TRAIN, SERVE = "train tiny --batch 1 --seq 8", "serve tiny --batch 1 --seq 8"
GRAPH = "g.einsum --dim batch=1 --dim seq=8"


@pytest.fixture
def ask(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(EXAMPLES / "scores.einsum", "g.einsum")

    def call(line):
        status = main([*shlex.split(line), "--json"])
        out, err = capsys.readouterr()
        if status >= 2:
            return err
        answer = json.loads(out)
        answer.get("options", {}).pop("given", None)  # It records the words as they were typed.
        return answer | {"said": err}

    return call


@pytest.mark.parametrize(
    ("command", "typed", "plain"),
    [
        (f"analyze {GRAPH}", "--target ORT --order DFS", "--target onnxruntime --order dfs"),
        (f"compare {GRAPH}", "--order BFS --time_limit 1s", "--order bfs --time-limit 1"),
        (f"pack {GRAPH}", "--align 4K --capacity 512Mi", "--align 4096 --capacity 536870912"),
        ("analyze g.einsum", "--dim batch=1.5k --dim seq=8,192", "--dim batch=1536 --dim seq=8192"),
        ("analyze g.einsum --dim batch=1", "--dim seq=batch+1k", "--dim seq=1025"),
        (f"analyze {GRAPH}", "--Budget '24564 MiB'", "--budget 24564MiB"),
        *(
            ("analyze g.einsum --dim batch=1", f"--sweep seq={typed}", "--sweep seq=512,4096,8192")
            for typed in ("512,4k,8K", "512,4,096,8,192", "'512, 4,096, 8,192'", "'512 4k 8k'")
        ),
        (TRAIN, "--set vocab_size=4k", "--set vocab_size=4096"),
        (TRAIN, "--set vocab_size=8,192", "--set vocab_size=8192"),
        (TRAIN, "--precision torch.bfloat16 --kernels HF", "--precision bf16"),
        (TRAIN, "--precision bf16-mixed --recompute True", "--precision autocast --recompute full"),
        (TRAIN, "--optimizer adamw_torch_fused", "--optimizer-impl fused"),
        (TRAIN, "--optimizer adamw_torch_fused --optimizer-impl for-loop", "--optimizer-impl loop"),
        (TRAIN, "--optimizer paged_adamw_8bit", "--optimizer paged_adamw8bit"),
        (
            TRAIN,
            "--dp 2 --zero ZeRO-3 --framework DeepSpeed",
            "--dp 2 --zero 3 --framework deepspeed",
        ),
        (TRAIN, "--allocator expandable_segments", "--allocator expandable"),
        (f"{TRAIN} --lora 2", """--lora-targets '["q_proj", "value"]'""", "--lora-targets q,v"),
        (f"{TRAIN} --lora 2", "--lora-dropout 5%", "--lora-dropout 0.05"),
        (SERVE, "--weights 8bit --kv-dtype fp8_e5m2", "--weights int8 --kv-dtype fp8"),
        (f"{SERVE} --budget 1Gi", "--utilization 90% --chunk 2k", "--utilization 0.9 --chunk 2048"),
    ],
)
def test_the_same_answer(ask, command, typed, plain):
    answer = ask(f"{command} {plain}")
    assert isinstance(answer, dict) and ask(f"{command} {typed}") == answer


@pytest.mark.parametrize(
    "line",
    [
        *(f"{command} --budget" for command in (f"analyze {GRAPH}", f"compare {GRAPH}", TRAIN)),
        *(f"{command} --overhead" for command in (f"pack {GRAPH}", SERVE, TRAIN)),
        *(f"pack {GRAPH} --capacity", f"{SERVE} --utilization 0.5 --budget"),
        f"phases {EXAMPLES}/colocated.toml --budget",
    ],
)
def test_a_bare_prefix_is_decimal_and_says_so(ask, line):
    typed, plain = ask(f"{line} 24G"), ask(f"{line} 24GB")
    (note,) = (note for note in typed.pop("warnings") if note not in plain["warnings"])
    assert "24,000,000,000 bytes" in note and "24GiB" in note
    assert typed == {key: value for key, value in plain.items() if key != "warnings"}


@pytest.mark.parametrize("command", [TRAIN, SERVE, f"analyze {GRAPH}", f"pack {GRAPH}"])
def test_an_overhead_without_a_unit_is_questioned(ask, command):
    for typed, is_asked in (("2", True), ("0.5", True), ("0", False), ("2KiB", False)):
        notes = ask(f"{command} --overhead {typed}")["warnings"]
        assert any(f"--overhead {typed}GiB" in note for note in notes) == is_asked


def test_commas_in_a_sweep_part_values_as_they_always_did(ask):
    swept = ask("analyze g.einsum --dim batch=1 --sweep seq=64,128,256")
    assert [row["dims"]["seq"] for row in swept["sweep"]] == [64, 128, 256] and not swept["said"]
    swept = ask("analyze g.einsum --dim batch=1 --sweep seq=8,192")
    assert len(swept["sweep"]) == 2 and "For one, write 8192" in swept["said"]


@pytest.mark.parametrize("shape", ["1x4,096", "1,4,096", "'[1, 4096]'", "1X4k"])
def test_a_shape(ask, shape):
    onnx.save(model_of("g (float[a, b] x) => (float[] y) { y = Neg(x) }"), "m.onnx")
    assert ask(f"analyze m.onnx --input x={shape}")["tensors"][0]["shape"] == [1, 4096]


@pytest.mark.parametrize(
    "flags",
    [
        *("--seq 8.192", "--seq 1.1k", "--seq 8,19", "--zero -1", "--lora 2 --lora-dropout nan"),
        *("--set attention_dropout=nan", "--set attention_dropout=2", "--sweep seq=1,024,024"),
    ],
)
def test_what_is_unclear_or_impossible_is_refused(ask, flags):
    assert "Error: " in ask(f"train tiny {flags}")


def test_a_phase_file_takes_the_same_spellings():
    def phases(host, **tenant):
        tenants = {"t": {"train": {"model": "tiny", "batch": 1, **tenant}}}
        file = {"host_budget": host, "tenants": tenants, "phases": [{"name": "a", "run": "t"}]}
        return lr.phases(file)

    typed = phases("1G", seq="1k", precision="BFloat16", fp32_gradients="true")
    plain = phases(10**9, seq=1024, precision="bf16", fp32_gradients=True)
    assert typed.to_dict() | {"warnings": []} == plain.to_dict() | {"warnings": []}
    assert "host budget 1G is read as 1,000,000,000" in typed.warnings[0]


def test_a_percentage_without_its_sign_is_not_guessed(ask):
    assert "write 90%" in ask(f"{SERVE} --budget 1GB --utilization 90")
