"""`fit` offers only what the framework runs, and keeps the options that are given."""

from dataclasses import replace

import pytest

import liverange as lr
from liverange.support.progress import listening

from support.textbook import TENSORS_ONLY, fit, train

SMALL = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 4096,
}
GPT2 = {"model_type": "gpt2", "n_embd": 64, "n_layer": 2, "n_head": 2, "vocab_size": 4096}
ONE_SEQUENCE = {"devices": 2, "global_batch": 1, "seq": 512, "budget": "8GB"}


def used(found, name):
    return {layout.options.get(name) for layout in found.layouts}


def test_liger_is_offered_only_for_a_family_that_it_patches():
    question = {"framework": "trainer", "cp": 1, **ONE_SEQUENCE}
    assert "liger" in used(fit(SMALL, **question), "loss")
    assert "liger" not in used(fit(GPT2, **question), "loss")
    with pytest.raises(lr.UsageError, match="Liger has no fused loss for gpt2"):
        fit(GPT2, loss="liger", **question)


@pytest.mark.parametrize(
    ("config", "options", "splits"),
    [
        (SMALL, {}, True),
        (SMALL, {"attention": "flash"}, False),
        (SMALL, {"zero": 0}, False),
        (SMALL | {"model_type": "mistral", "sliding_window": 16}, {}, False),
        (SMALL | {"model_type": "bert"}, {}, False),
    ],
)
def test_the_trainer_splits_only_full_causal_sdpa_under_fsdp(config, options, splits):
    found = fit(config, framework="trainer", loss_chunks=1, **options, **ONE_SEQUENCE)
    assert (2 in used(found, "cp")) == splits


def test_a_given_context_split_gets_fsdp():
    assert used(fit(SMALL, framework="trainer", cp=2, **ONE_SEQUENCE), "zero") == {3}


def test_deepspeed_does_not_offload_at_a_given_stage_of_zero_0():
    question = {"framework": "deepspeed", "zero": 0, "seq": 8, "devices": 1, "global_batch": 1}
    question |= {"budget": 12 * train(SMALL).parameters, **TENSORS_ONLY}
    assert fit(SMALL, **question).fits is False
    assert used(fit(SMALL, **question | {"framework": "textbook"}), "offload") >= {"optimizer"}


def test_other_numerics_keep_the_options_that_are_given():
    question = {"seq": 8, "devices": 1, "global_batch": 1, "offload": "none", "dp": 1}
    question |= {"tp": 1, "cp": 1, "pp": 1, "budget": 14 * train(SMALL).parameters}
    question |= TENSORS_ONLY

    def changed(**given):
        return {n for x in fit(SMALL, **question, **given).numerics for n in x.numerics}

    assert changed() == {"precision", "optimizer", "lora", "weights"}
    assert changed(precision="mixed", optimizer="adamw") == {"lora", "weights"}


def test_serving_keeps_a_given_format():
    question = {"serve": True, "batch": 16, "seq": 8192, "device": "l4-24gb", "kernels": "vllm"}
    found = lr.fit("llama-3-8b", weights="bf16", kv_dtype="bf16", devices=2, **question)
    assert found.layouts and not found.numerics


def test_a_smaller_step_is_taken_only_below_what_the_usual_one_requires():
    question = {"batch": 4, "seq": 8192, "set": {"num_hidden_layers": 2}, "allocator": "caching"}
    required = lr.serve("llama-3.2-1b", **question).required_bytes
    for budget, options in ((required, set()), (required - 1, {"chunk"})):
        (best,) = lr.fit("llama-3.2-1b", serve=True, devices=1, budget=budget, **question).layouts
        assert best.options.keys() == options


def test_given_options_that_need_more_devices_are_refused_for_the_whole_table():
    with pytest.raises(lr.UsageError, match="more than --devices 1"):
        lr.fit(SMALL, serve=True, batch=1, seq=8, tp=2, devices=1)


@pytest.mark.parametrize("job", [{"serve": True, "batch": 1}, {"global_batch": 1, "batch": 1}])
def test_a_card_without_bf16_is_named(job):
    def is_named(**options):
        found = lr.fit(SMALL, seq=8, devices=1, **job, **options)
        return any("has no bf16" in note for note in found.warnings)

    assert is_named(device="t4-16gb")
    assert not is_named(device="t4-16gb", precision="fp16") and not is_named(device="l4-24gb")


def test_a_combination_names_the_replicas_that_the_experts_implied():
    config = SMALL | {"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 1}
    question = {"ep": 2, "batch": 8, "seq": 256, "kernels": "megatron", **TENSORS_ONLY}
    question["budget"] = train(config, **question).peak_bytes - 1
    layout = train(config, **question).best_fit.layout
    plan = train(config, **question | layout.options)
    assert (plan.settings["ep"], plan.settings["dp"]) == (1, 2)
    assert plan.peak_bytes == layout.peak_bytes


def test_files_give_the_devices_without_a_batch_and_no_note_about_ranks():
    question = {"seq": 8, "budget": "8GB"}
    launcher = {"distributed_type": "MULTI_GPU", "num_processes": 2, "mixed_precision": "bf16"}
    assert lr.fit(SMALL, accelerate_config=launcher, global_batch=2, **question).devices == 2
    settings = {"train_batch_size": 4, "bf16": {"enabled": True}}
    found = lr.fit(SMALL, deepspeed_config=settings, devices=2, **question)
    assert not any("one rank" in note for note in found.warnings)
    assert "tp" not in found.layouts[0].options
    assert any("your own learning rate" in note for note in found.launch[0].notes)


def test_a_search_that_ran_out_does_not_say_that_no_number_would_do():
    found = fit(SMALL, devices=1, global_batch=1, seq=8, budget=1, tp=1, cp=1, pp=1)
    assert "No number of these devices" in str(found)
    assert "Time ran out before the fewest" in str(replace(found, ran_out=True))


def test_progress_is_of_the_search_and_not_of_one_plans_parts():
    said = []
    with listening(said.append):
        fit(SMALL, **ONE_SEQUENCE)
    assert {text.split()[0] for text in said if text} == {"Weighing", "Planning"}


def test_qlora_is_offered_16_bits_for_what_is_not_quantised():
    question = {"framework": "trainer", "lora": 4, "weights": "nf4", "offload": "none", "seq": 8}
    question |= {"zero": 0, "devices": 1, "global_batch": 1, **TENSORS_ONLY}
    embeddings_in_fp32 = 2 * 4096 * 64 * 4
    found = fit(SMALL, budget=embeddings_in_fp32, cp=1, dp=1, **question)
    assert found.fits is False
    assert [layout.numerics for layout in found.numerics] == [{"unquantised": "bf16"}]


def test_the_table_names_the_devices_that_there_was_no_time_for():
    found = lr.fit(SMALL, serve=True, batch=1, seq=8, time_limit=0)
    assert found.warnings[0].startswith("no time was left for") and "l4-24gb" in found.warnings[0]


def test_auto_does_not_say_that_nothing_fits_above_a_combination_that_does():
    question = {"batch": 8, "seq": 512, "set": {"vocab_size": 64}, **TENSORS_ONLY}
    budget = train(SMALL, recompute="full", **question).peak_bytes // 4
    words = " ".join(str(train(SMALL, recompute="auto", budget=budget, **question)).split())
    assert "Recomputation is not enough" in words and "combination that fits" in words


def test_with_no_framework_each_layout_names_one_that_runs_it():
    question = {"seq": 64, "budget": "8GB"}
    found = lr.fit(SMALL, devices=2, global_batch=2, **question)
    assert used(found, "framework") <= {"trainer", "deepspeed", "megatron"}
    for layout in found.layouts:
        assert lr.train(SMALL, **question, **layout.options).required_bytes == layout.required_bytes
    only = {"tp": 2}, {"zero": 2}
    names = [
        used(lr.fit(SMALL, devices=2, global_batch=2, **question, **x), "framework") for x in only
    ]
    assert names == [{"megatron"}, {"deepspeed"}]
    with pytest.raises(lr.UsageError, match="--framework textbook"):
        lr.fit(SMALL, devices=2, global_batch=2, tp=2, lora=4, **question)


def test_megatron_is_found_where_only_a_split_model_fits():
    question = {"seq": 8, "devices": 2, "global_batch": 1, "cp": 1, "offload": "none"}
    least = lr.train(SMALL, framework="trainer", precision="mixed", batch=1, seq=8).peak_bytes
    found = lr.fit(SMALL, precision="mixed", budget=int(0.7 * least), **question, **TENSORS_ONLY)
    assert used(found, "framework") == {"megatron"}


@pytest.mark.parametrize("job", [{"framework": "trainer"}, {"framework": "trl"}, {"task": "dpo"}])
def test_fsdp_with_accumulation_keeps_its_gradients_sharded(job):
    question = {"seq": 64, "budget": "8GB", "zero": 3, "batch": 1, "dp": 2, **job}
    found = lr.fit(SMALL, devices=2, global_batch=8, **question)
    best = found.layouts[0]
    assert best.options["sync_each_batch"] and "sync_each_batch" in found.launch[0].text
    assert lr.train(SMALL, **question | best.options).required_bytes == best.required_bytes
