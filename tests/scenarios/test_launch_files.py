"""DeepSpeed's and Accelerate's configs, read as options."""

import json
from pathlib import Path

import pytest

import liverange as lr
from liverange.cli.main import main
from liverange.frameworks.config_files.options import options_from_files

EXAMPLES = Path(__file__).parents[2] / "examples"
BF16 = {"bf16": {"enabled": True}}
CPU = {"device": "cpu", "pin_memory": True}


def deepspeed(config, **given):
    return options_from_files(BF16 | config, None, given)


def accelerate(kind, processes=8, given=None, **sections):
    config = {"distributed_type": kind, "num_processes": processes, "mixed_precision": "bf16"}
    return options_from_files(None, config | sections, given)


def test_a_deepspeed_file_plans_as_its_options_do():
    plan = lr.train("tiny", deepspeed_config=EXAMPLES / "ds_config.json", dp=4, seq=64)
    options = {"framework": "deepspeed", "zero": 3, "offload": "optimizer", "microbatches": 4}
    assert plan == lr.train("tiny", batch=1, dp=4, seq=64, **options)
    assert not [w for w in plan.warnings if "not followed" in w]


def test_an_accelerate_file_plans_as_its_options_do(capsys):
    file = str(EXAMPLES / "accelerate.yaml")
    assert main(["train", "tiny", "--accelerate-config", file, "--seq", "64", "--json"]) == 0
    same = lr.train("tiny", seq=64, framework="trainer", zero=3, dp=8, recompute="full")
    found, given = json.loads(capsys.readouterr().out), {"options": None}
    assert found | given == json.loads(json.dumps(same.to_dict() | given))


def test_given_options_win_in_any_spelling_and_the_rest_follows_them():
    zero = {"stage": 3, "offload_param": CPU, "offload_optimizer": CPU}
    config = BF16 | {"zero_optimization": zero, "train_micro_batch_size_per_gpu": 8}
    plan = lr.train("tiny", deepspeed_config=config, zero="stage2", dims={"batch": 2, "seq": 8})
    assert (plan.settings["zero"], plan.settings["offload"]) == (2, ["optimizer"])
    assert plan.dims["batch"] == 2
    assert [w for w in plan.warnings if "--zero 3" in w and "--batch 8" in w]
    assert [w for w in plan.warnings if "offload_param.device=cpu" in w]


def test_auto_is_left_to_the_options():
    keys = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    config = dict.fromkeys(keys, "auto") | {"fp16": {"enabled": "auto", "loss_scale": 0}}
    config["zero_optimization"] = {"stage": 2}
    assert options_from_files(config, None) == ({"framework": "deepspeed", "zero": 2}, [])


@pytest.mark.parametrize(
    ("micro", "steps", "given", "expected"),
    [
        (2, 4, {}, (2, 4, 8)),
        (2, None, {"dp": 16}, (2, 2, 16)),
        (None, 4, {"dp": 2}, (8, 4, 2)),
        (None, None, {"dp": 8}, (8, 1, 8)),
        (None, None, {"dp": 8, "batch": 1}, (1, 8, 8)),
        (2, 4, {"batch": 1}, (1, 4, 8)),
    ],
)
def test_the_global_batch_gives_the_factor_that_is_missing(micro, steps, given, expected):
    config = {"train_micro_batch_size_per_gpu": micro, "gradient_accumulation_steps": steps}
    options = deepspeed(config | {"train_batch_size": 64}, **given)[0] | given
    assert tuple(options.get(name, 1) for name in ("batch", "microbatches", "dp")) == expected


def test_a_global_batch_that_cannot_be_met_is_named():
    _, notes = deepspeed({"train_batch_size": 64, "train_micro_batch_size_per_gpu": 2}, dp=3)
    assert "the global batch is 6" in notes[0]


@pytest.mark.parametrize(
    ("config", "precision"),
    [
        ({"fp16": {"enabled": True}}, "fp16"),
        ({"bfloat16": {"enabled": "true"}}, "mixed"),
        ({"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, "autocast"),
        ({"bf16": {"enabled": False}}, "fp32"),
        ({}, "fp32"),
    ],
)
def test_deepspeed_is_in_fp32_unless_told_otherwise(config, precision):
    options, _ = options_from_files({"train_batch_size": 1} | config, None)
    assert options["precision"] == precision


def test_what_is_not_followed_is_named_and_nothing_else():
    zero = {
        "stage": 3,
        "reduce_bucket_size": "auto",
        "sub_group_size": 1e9,
        "zero_quantized_weights": True,
        "zero_quantized_gradients": False,
        "contiguous_gradients": False,
        "offload_optimizer": {"device": "nvme", "nvme_path": "/mnt"},
        "offload_param": {"device": "none", "buffer_count": 9},
    }
    config = {
        "zero_optimization": zero,
        "optimizer": {"type": "Lamb", "params": {"lr": 0.1}},
        "scheduler": {"type": "WarmupLR"},
        "hybrid_engine": {"enabled": False, "max_out_tokens": 512},
        "next_years_feature": 7,
    }
    options, [note] = deepspeed(config)
    named = [pair.partition("=")[0] for pair in note.partition(": ")[2].split(", ")]
    assert [key.removeprefix("zero_optimization.") for key in named] == [
        "zero_quantized_weights",
        "contiguous_gradients",
        "offload_optimizer.device",
        "optimizer.type",
        "next_years_feature",
    ]
    assert options["offload"] == ("optimizer",)


def test_deepspeeds_checkpointing_section_does_not_turn_recomputation_on():
    options, notes = deepspeed({"activation_checkpointing": {"partition_activations": False}})
    assert "recompute" not in options
    assert "--recompute full" in notes[0]


def test_accelerates_own_deepspeed_keys():
    keys = {"zero_stage": 3, "offload_param_device": "cpu", "gradient_accumulation_steps": 2}
    options, notes = accelerate("DEEPSPEED", deepspeed_config=keys)
    expected = {"zero": 3, "offload": ("parameters",), "microbatches": 2, "dp": 8}
    assert (options, notes) == ({"framework": "deepspeed"} | expected, [])
    assert accelerate("DEEPSPEED", deepspeed_config={})[0]["zero"] == 2


def test_a_deepspeed_file_that_accelerate_names_is_read_and_never_replaced(tmp_path):
    inner = tmp_path / "Zero.json"
    inner.write_text(json.dumps(BF16 | {"train_batch_size": 8, "zero_optimization": {"stage": 1}}))
    outer = tmp_path / "launch.yaml"
    outer.write_text(
        "distributed_type: DEEPSPEED\nnum_processes: 4\n"
        "deepspeed_config:\n  deepspeed_config_file: Zero.json\n"
    )
    plan = lr.train("tiny", accelerate_config=outer, seq=8)
    assert (plan.settings["zero"], plan.settings["dp"], plan.dims["batch"]) == (1, 4, 2)
    with pytest.raises(lr.LiverangeError):
        plan.write_csv(inner)
    inner.unlink()
    with pytest.raises(lr.FileError, match="--deepspeed-config"):
        lr.train("tiny", accelerate_config=outer)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"fsdp_version": 2}, {"zero": 3, "dp": 8}),
        ({"version": 2, "offload_params": True}, {"offload": ("optimizer", "parameters")}),
        ({"fsdp_version": 2, "fsdp_reshard_after_forward": False}, {"zero": 2}),
        ({"fsdp_sharding_strategy": 2}, {"zero": 2, "precision": "mixed"}),
        ({"fsdp_sharding_strategy": "HYBRID_SHARD"}, {"zero": 3, "dp": 4}),
        ({"fsdp_reshard_after_forward": "NO_SHARD"}, {"zero": 0}),
    ],
)
def test_fsdp(keys, expected):
    options, _ = accelerate("FSDP", num_machines=2, fsdp_config=keys)
    assert options.items() >= expected.items()


def test_the_processes_are_divided_among_the_splits():
    sizes = {"dp_replicate": 2, "dp_shard": 4, "tp": 2, "cp": 2}
    section = {f"parallelism_config_{name}_size": size for name, size in sizes.items()}
    options, _ = accelerate("FSDP", 32, parallelism_config=section)
    assert (options["tp"], options["cp"], options["dp"]) == (2, 2, 4)
    assert accelerate("MULTI_GPU", given={"tp": 2})[0]["dp"] == 4
    with pytest.raises(lr.UsageError, match="8 processes"):
        accelerate("MULTI_GPU", given={"pp": 3})


def test_megatron():
    keys = {"tp_degree": 2, "pp_degree": 2, "use_distributed_optimizer": True}
    section = {f"megatron_lm_{key}": value for key, value in keys.items()}
    options, _ = accelerate("MEGATRON_LM", megatron_lm_config=section)
    assert options == {"framework": "megatron", "tp": 2, "pp": 2, "zero": 1, "dp": 2}


def test_accelerate_names_what_is_not_followed():
    sections = {"dynamo_config": {"dynamo_backend": "INDUCTOR"}, "mixed_precision": "fp8"}
    _, notes = accelerate("FSDP", fsdp_config={"fsdp_auto_wrap_policy": "NO_WRAP"}, **sections)
    for key in ("dynamo_backend=INDUCTOR", "mixed_precision=fp8", "wrap_policy=NO_WRAP", "FSDP1"):
        assert key in " ".join(notes)


def test_check_takes_the_files_layout():
    result = lr.check("tiny", accelerate_config=EXAMPLES / "accelerate.yaml", batch=1, seq=32)
    assert result.agrees
    assert (result.plan.settings["zero"], result.plan.settings["dp"]) == (3, 8)
    assert "--framework trainer" in result.warnings[0]


def test_files_as_people_save_them(tmp_path):
    file = tmp_path / "ds.json"
    text = '{\r\n// Ours.\r\n"bf16": {"enabled": true,},\r\n"zero_optimization": {"stage": 2},\r\n}'
    file.write_bytes(text.encode("utf-16"))
    expected = {"framework": "deepspeed", "zero": 2, "precision": "mixed"}
    assert options_from_files(file, None) == (expected, [])
    file.write_text("\ufeffdistributed_type: NO # One.\nmixed_precision: no\n", "utf-8")
    assert options_from_files(None, file)[0] == {"framework": "trainer", "dp": 1}


@pytest.mark.parametrize(
    ("keyword", "text", "words"),
    [
        ("deepspeed_config", "", "no settings"),
        ("deepspeed_config", '{"bf16": {"enabled": tr', "cannot be read"),
        ("deepspeed_config", '{"model_type": "llama"}', "none of DeepSpeed's keys"),
        ("deepspeed_config", "distributed_type: FSDP\n", "--accelerate-config"),
        ("deepspeed_config", '{"zero_optimization": {"stage": 4}}', "zero_optimization.stage"),
        ("deepspeed_config", '{"train_batch_size": [1]}', "train_batch_size must"),
        ("deepspeed_config", '{"fp16": {"enabled": true}, "bf16": {"enabled": true}}', "both"),
        ("deepspeed_config", '{"bf16": {}, "bf16": {}}', "twice"),
        ("accelerate_config", "a: [1\n", "line 2"),
        ("accelerate_config", "distributed_type: FSPD\n", "'fspd' is unknown"),
        ("accelerate_config", "- 1\n", "no settings"),
        ("accelerate_config", '{"zero_optimization": {"stage": 1}}', "--deepspeed-config"),
        ("accelerate_config", "distributed_type: FSDP\nnum_processes: many\n", "num_processes"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, keyword, text, words):
    (tmp_path / "file").write_text(text)
    with pytest.raises(lr.LiverangeError, match=words):
        lr.train("tiny", **{keyword: tmp_path / "file"})
