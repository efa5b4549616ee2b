"""Every kind of script that liverange prints runs on the dry GPU, and takes what was planned."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import liverange as lr

MIB = 2**20
RUNNER = Path(__file__).parents[2] / "benchmarks" / "script_runs.py"
SMALL = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 2, "vocab_size": 8192}
SMALL |= {"num_attention_heads": 8, "max_position_embeddings": 1024}
GROUPED = {"num_key_value_heads": 4, "head_dim": 64}
ROUTED = GROUPED | {"num_experts_per_tok": 2, "moe_intermediate_size": 256}
LATENT = {"num_key_value_heads": 8, "q_lora_rank": 128, "kv_lora_rank": 64, "v_head_dim": 64}
LATENT |= {"qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "num_experts_per_tok": 2}
GROUPS = {"n_routed_experts": 8, "n_shared_experts": 1, "first_k_dense_replace": 1, "n_group": 1}
GROUPS |= {"topk_group": 1, "moe_intermediate_size": 256}
INDEX = {"index_n_heads": 2, "index_head_dim": 64, "index_topk": 64}
LINEAR = {"linear_num_key_heads": 4, "linear_num_value_heads": 4, "full_attention_interval": 2}
LINEAR |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
SHARED = {"num_experts": 8, "shared_expert_intermediate_size": 256}
MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 64, "n_groups": 2, "ssm_state_size": 16}
MAMBA |= {"hybrid_override_pattern": "M*-", "num_hidden_layers": 3, "chunk_size": 64}
TEXT = {
    "gpt2": {"n_inner": 1536},
    **{name: {} for name in ("bert", "gpt_neox")},
    **dict.fromkeys(("llama", "mistral", "ministral3", "qwen2", "qwen3", "granite"), GROUPED),
    **dict.fromkeys(("smollm3", "olmo2", "olmo3", "phi3", "gemma2", "gemma3_text"), GROUPED),
    "gemma4_text": GROUPED | {"global_head_dim": 64, "hidden_size_per_layer_input": 0},
    **dict.fromkeys(
        ("mixtral", "minimax_m2", "gpt_oss"),
        GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "llama4_text": GROUPED | {"num_local_experts": 4, "intermediate_size_mlp": 1536},
    "qwen3_moe": ROUTED | {"num_experts": 8},
    "glm4_moe": ROUTED | GROUPS,
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), LATENT | GROUPS),
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa"), LATENT | GROUPS | INDEX),
    "qwen3_5_text": GROUPED | LINEAR,
    **dict.fromkeys(("qwen3_next", "qwen3_5_moe_text"), ROUTED | LINEAR | SHARED),
    "nemotron_h": GROUPED | MAMBA,
}
CONFIGS = {name: {"model_type": name, **SMALL, **keys} for name, keys in TEXT.items()}
ROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [8, 12, 12]}
VIT = {"hidden_size": 256, "intermediate_size": 512}
CONFIGS["qwen2_5_vl"] = {
    "model_type": "qwen2_5_vl",
    "text_config": {**SMALL, "num_key_value_heads": 4, "rope_parameters": ROPE},
    "vision_config": VIT | {"depth": 2, "num_heads": 4, "out_hidden_size": 512},
}
CONFIGS["gemma3"] = {
    "model_type": "gemma3",
    "text_config": SMALL | GROUPED,
    "vision_config": VIT | {"num_hidden_layers": 2, "num_attention_heads": 4},
}

QLORA = {"lora": 8, "lora_targets": "all", "weights": "nf4", "recompute": "full"}
FSDP = {"dp": 4, "zero": 3}
KINDS = {
    "trainer": [
        {},
        {"precision": "fp16", "microbatches": 2, "optimizer": "adamw8bit"},
        {"precision": "autocast", "sizes": "fixed", "optimizer_impl": "foreach"},
        {"dp": 2, "recompute": "full"},
        {"eval_batch": 4, "eval_rows": 16},
        {"task": "classification", "lora": 8},
        QLORA,
        QLORA | {"weights": "int8"},
        QLORA | FSDP,
        FSDP | {"microbatches": 2},
        FSDP | {"microbatches": 2, "sync_each_batch": True, "recompute": "full"},
    ],
    "trl": [
        {},
        {"precision": "bf16", "lora": 8, "eval_batch": 4, "eval_rows": 8},
        {"task": "dpo", "precision": "bf16"},
        {"task": "dpo", "lora": 8},
        QLORA,
        FSDP,
        FSDP | {"lora": 8},
    ],
    "pytorch": [
        {"precision": "fp16", "microbatches": 2, "dp": 2},
        {"lora": 8, "recompute": "full"},
        FSDP | {"precision": "mixed"},
    ],
    "deepspeed": [
        {"dp": 2, "precision": "bf16"},
        {"dp": 4, "zero": 1, "microbatches": 2},
        {"dp": 4, "zero": 2, "reduce_bucket_size": 2**21, "overlap_comm": True},
        {"dp": 4, "zero": 2, "offload": "optimizer"},
        {"dp": 2, "zero": 3},
        {"dp": 2, "zero": 3, "lora": 8, "offload": "optimizer,parameters"},
    ],
}
TARGETS = ("q,k,v,o,up,down,gate", "q,v", "q,o,gate,up,down")


def job(family, options):
    words = " ".join(f"{name}={value}" for name, value in options.items())
    sizes = {"batch": 4, "seq": 512}
    return {"name": f"{family} {words}", "config": CONFIGS[family], "options": sizes | options}


def for_family(index, family):
    """With adapters, since their names differ by family. The frameworks take turns."""
    has_trl = family not in ("bert", "llama4_text")
    names = ("trainer", "trl", "pytorch") if has_trl else ("trainer", "pytorch")
    framework, targets = names[index % len(names)], TARGETS[index // 2 % len(TARGETS)]
    return job(family, {"framework": framework, "lora": 8, "lora_targets": targets})


JOBS = [
    *(job("llama", {"framework": name, **kind}) for name in KINDS for kind in KINDS[name]),
    *(for_family(index, family) for index, family in enumerate(CONFIGS)),
    job("bert", {"framework": "trainer", "task": "classification", "precision": "autocast"}),
    job("gpt2", {"framework": "pytorch", "precision": "autocast", "batch": 2, "seq": 16}),
    job("qwen2_5_vl", {"framework": "trl"}),
    job("gemma3", {"framework": "trainer"}),
]


@pytest.fixture(scope="module")
def runs(mock_variables, tmp_path_factory):
    """Two processes take half of the jobs each."""
    folder, started = tmp_path_factory.mktemp("snippets"), []
    for half in range(2):
        (folder / f"{half}.json").write_text(json.dumps(JOBS[half::2]))
        with (folder / f"{half}.out").open("w") as output:
            command = [sys.executable, RUNNER, f"{half}.json"]
            variables = {"OMP_NUM_THREADS": "1", **os.environ, **mock_variables}
            started.append(subprocess.Popen(command, cwd=folder, env=variables, stdout=output))
    assert [process.wait(900) for process in started] == [0, 0]
    lines = [line for path in folder.glob("*.out") for line in path.read_text().splitlines()]
    return {run["name"]: run for run in map(json.loads, lines)}


@pytest.mark.parametrize("job", JOBS, ids=[job["name"] for job in JOBS])
def test_a_script_runs_within_its_plan(job, runs):
    run = runs[job["name"]]
    assert "error" not in run, run["error"]
    assert run["unexpressed"] == []
    plan = lr.train(job["config"], **job["options"], device="a100-80gb", overhead=0)
    assert plan.trained_parameters == run["trained"]
    # The run has cuBLAS's two workspaces too, and blocks that were too small to split.
    assert plan.peak_bytes == pytest.approx(run["allocated"] - 16 * MIB, rel=0.06, abs=16 * MIB)
    # In models this small a stray block is a large share. benchmarks/ has models of real widths.
    assert run["least"] <= plan.required_bytes + 64 * MIB
