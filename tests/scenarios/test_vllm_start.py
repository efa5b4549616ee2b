"""A plan fits only if vLLM starts, and a user's own `vllm serve` line is understood."""

import json
import re
import shlex

import pytest

import liverange as lr
from liverange.cli.main import main

SERVER = {"kernels": "vllm", "device": "h100-80gb", "batch": 1, "seq": 512}
SHALLOW = {"set": {"num_hidden_layers": 6}}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def codes(plan):
    return [cause.code for cause in plan.verdict.causes]


@pytest.mark.parametrize(
    ("preset", "options", "code"),
    [
        ("qwen3.5-27b", {"utilization": 0.9}, "too-few-blocks"),
        ("gemma-4-31b", {"chunk": 2048, **SHALLOW}, "step-below-item"),
        ("tiny", {"chunk": 64, "max_seqs": 128}, "step-below-sequences"),
        ("tiny", {"device": "t4", "precision": "bf16"}, "no-bf16"),
        ("tiny", {"device": "t4", "kv_dtype": "fp8"}, "cache-format"),
        ("gemma-2-2b", {"precision": "fp16", **SHALLOW}, "no-fp16"),
        ("tiny", {"device": "l4", "utilization": 0.99, "vllm_version": "0.32"}, "share-not-free"),
        (
            "qwen3-30b-a3b",
            {"tp": 4, "vllm_version": "0.32", "set": {"quantization_config": BLOCKS}},
            "split-block",
        ),
    ],
)
def test_a_failed_check_names_the_flag_that_cures_it(preset, options, code):
    plan = lr.serve(preset, **SERVER | options)
    assert (plan.fits, codes(plan)) == (False, [code])
    name, value = re.search(r"Add --([\w-]+) (\w+(?:\.\d+)?)", plan.verdict.causes[0]).groups()
    assert lr.serve(preset, **SERVER | options | {name.replace("-", "_"): value}).fits


def test_the_verdict_prints_the_check():
    words = " ".join(str(lr.serve("tiny", **SERVER | {"block_size": 8})).split())
    assert "Does not start: vLLM's attention kernels need a --block-size" in words


def test_a_length_is_held_to_the_models_own():
    asked = SERVER | {"seq": 200, "set": {"max_position_embeddings": 100}}
    assert codes(lr.serve("tiny", **asked)) == ["past-context"]
    assert lr.serve("tiny", max="seq", **asked | {"seq": None}).max.value == 100
    with pytest.raises(lr.UsageError, match="above the model's own 100"):
        lr.fit("tiny", serve=True, **asked)
    asked["set"]["rope_scaling"] = {"rope_type": "linear", "factor": 2}
    assert lr.serve("tiny", **asked).fits


def test_without_a_length_one_of_the_models_own_must_fit():
    # 131,072 tokens take 16 GiB, beside 15 GiB of weights.
    assert codes(lr.serve("llama-3.1-8b", kernels="vllm", device="l4")) == ["no-whole-sequence"]


@pytest.mark.parametrize(
    ("preset", "options", "expected"),
    [
        ("gemma-4-31b", {"device": "a100-80gb", **SHALLOW}, "--max-num-batched-tokens 2496"),
        ("tiny", {"device": "t4"}, "--dtype float16"),
        ("qwen3.5-27b", {"utilization": 0.9, "devices": 1}, "--max-num-seqs 1 "),
    ],
)
def test_fit_prints_a_line_that_starts(preset, options, expected):
    found = lr.fit(preset, serve=True, **SERVER | {"devices": 1} | options)
    flags = found.launch[0].text.partition('"$MODEL"')[2]
    assert expected in flags
    assert lr.serve(preset, device=(SERVER | options)["device"], vllm_args=flags).fits


def test_a_pasted_line_is_the_plan_of_our_own_options(capsys, tmp_path):
    line = (
        "serve mixtral-8x7b -tp 2 --enable-expert-parallel --port 8000 --max_model_len=4K "
        "--api-key hunter2 --gpu-memory-utilization 0.85 --max-num-seqs 16 --dtype half "
        "--kv-cache-dtype fp8_e4m3 --max-num-batched-tokens 1k --enforce-eager "
        """--hf-overrides '{"num_hidden_layers": 2}' --device l40s --json"""
    )
    assert main([*shlex.split(line), "--html", str(page := tmp_path / "plan.html")]) == 0
    own = {"tp": 2, "ep": 2, "seq": 4096, "utilization": 0.85, "max_seqs": 16, "chunk": 1000}
    own |= {"precision": "fp16", "kv_dtype": "fp8", "enforce_eager": True, "device": "l40s"}
    plan = lr.serve("mixtral-8x7b", **SERVER | own, set={"num_hidden_layers": 2})
    shown = capsys.readouterr().out
    assert (
        json.loads(shown)["settings"] == plan.settings and "hunter2" not in shown + page.read_text()
    )
    assert json.loads(shown)["kv_capacity_tokens"] == plan.kv_capacity_tokens


def test_a_flag_that_is_not_followed_is_named():
    def plan(flags):
        return lr.serve("tiny", device="l4", vllm_args=f"--max-model-len 64 {flags}")

    more, less = plan("--enable-lora"), plan("--no-enable-prefix-caching")
    assert (more.fits, less.fits) == (None, True)
    assert "--enable-lora" in more.verdict.causes[0]
    assert any("--no-enable-prefix-caching" in note for note in less.warnings)


@pytest.mark.parametrize("flags", ["--max-model-len many", "--hf-overrides [", "8 --tp", "-q '"])
def test_a_line_that_cannot_be_read_is_an_error(flags):
    with pytest.raises(lr.UsageError):
        lr.serve("tiny", vllm_args=flags)


def test_a_slip_in_one_of_our_flags_is_not_taken_for_one_of_vllms(capsys):
    assert main(["serve", "tiny", "--btach", "2"]) == 2
    assert "--batch" in capsys.readouterr().err


def test_a_tower_that_cannot_be_profiled_leaves_the_verdict_open():
    text = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 64, "vocab_size": 64}
    config = {"model_type": "unheard_of", "text_config": text, "vision_config": {"depth": 2}}
    asked = SERVER | {"set": {"vision_parameters": 1000}}
    assert codes(lr.serve(config, **asked)) == ["tower-not-profiled"]
    assert lr.serve(config, language_model_only=True, **asked).fits
