"""What ordinary scripts do beyond a plain loop. tests/cuda holds the same to real runs."""

import pytest

import liverange as lr
from liverange.frameworks.config_files.options import options_from_files
from liverange.frontends.transformer.config import presets
from liverange.support.errors import UsageError

GIB = 2**30
HIDDEN, VOCAB, LAYERS = 2048, 128_256, 2
SMALL = {"set": {"num_hidden_layers": LAYERS}, "batch": 2, "seq": 512}


def step(model="llama-3.2-1b", **options):
    return lr.train(model, **SMALL | options)


def test_padding_saves_a_mask_and_keys_and_values_for_every_head():
    padded, full = step(), step(sizes="fixed")
    mask, repeated = 2 * 512 * 512, 2 * 2 * 512 * (32 - 8) * 64
    assert padded.saved_bytes - full.saved_bytes == LAYERS * 2 * (mask + repeated)
    assert step(framework="megatron").settings["sizes"] == "fixed"


def test_varying_lengths_need_what_a_real_run_of_them_did():
    """24 steps of the Trainer at log-normal lengths ran in no less than 21.46 GiB."""
    job = {"batch": 4, "seq": 1024, "device": "a100-80gb", "overhead": 0}
    plan = lr.train("llama-3.2-1b", **job)
    assert plan.peak_bytes == pytest.approx(19.99 * GIB, rel=0.003)
    assert plan.required_bytes - plan.allowance_bytes >= 21.46 * GIB


def test_trl_loads_fp32_weights_and_holds_no_logits():
    """SFTTrainer allocated 29.47 GiB."""
    plan = lr.train("qwen2.5-7b", framework="trl", lora=16, batch=1, seq=998, device="rtx4090-24gb")
    assert plan.fits is False
    assert plan.peak_bytes == pytest.approx(29.47 * GIB, rel=0.003)


def test_trl_pads_to_128_tokens_on_an_h100():
    plans = [step(framework="trl", seq=n, device="h100-80gb") for n in (385, 512)]
    assert plans[0].saved_bytes == plans[1].saved_bytes


@pytest.mark.parametrize("sharding", [{}, {"dp": 2, "zero": 3}, {"dp": 2, "zero": 2}])
def test_dpo_has_a_reference_model_unless_adapters_are_trained(sharding):
    def weights(**options):
        return step(precision="bf16", loss="tiled", **sharding, **options).parameter_bytes

    shards = 2 if sharding.get("zero") == 3 else 1
    assert weights(task="dpo") - weights() == 2 * step().parameters // shards
    assert weights(task="dpo", lora=8) == weights(lora=8)


def test_dpo_runs_two_sequences_for_a_pair():
    pairs, plain = step(task="dpo", batch=1), step(framework="trl")
    assert pairs.settings["framework"] == "trl"
    assert pairs.saved_bytes == pytest.approx(plain.saved_bytes, abs=64)


def test_a_classifiers_config_is_planned_with_its_own_head():
    config = presets()["bert-base"] | {"architectures": ["BertForSequenceClassification"]}
    plan = lr.train(config | {"id2label": dict.fromkeys("012")}, batch=2, seq=64)
    assert plan.parameters == 109_482_240 + 3 * (768 + 1)  # BertModel, with its pooler.
    assert not [note for note in plan.warnings if "language model" in note]
    assert lr.train(config, batch=2, seq=64, task="lm").parameters == 109_514_298


def test_an_evaluation_holds_three_copies_of_its_logits():
    """In bf16, in fp32, and their log-softmax."""
    plan = step(lora=8, eval_batch=8)
    logits = (2 + 4 + 4) * 8 * 512 * VOCAB
    assert plan.peak_phase == "evaluation"
    assert sum(plan.at_peak.values()) == plan.peak_bytes == plan.evaluation.peak_bytes
    assert plan.peak_bytes - plan.parameter_bytes == pytest.approx(logits, rel=0.01)


def test_compute_metrics_ends_with_all_logits_twice():
    plan = step(lora=8, eval_rows=80)
    assert plan.evaluation.batch == 8
    assert plan.peak_bytes - plan.parameter_bytes == pytest.approx(2 * 80 * 512 * VOCAB * 4, 0.001)


def test_the_summary_names_an_evaluation_batch_that_fits():
    plan = step(lora=8, budget="5GiB")
    assert (plan.fits, plan.largest_eval_batch) == (True, 4)
    assert "per_device_eval_batch_size=4" in str(plan)
    assert [step(lora=8, budget="5GiB", eval_batch=n).fits for n in (4, 8)] == [True, False]


def test_the_trainer_keeps_whole_gradients_between_micro_batches():
    job = {"dp": 8, "zero": 3, "microbatches": 2, "seq": 2048}
    plan, cured = step(**job), step(**job, sync_each_batch=True)
    assert plan.at_peak["gradients"] == 2 * plan.parameters
    assert cured.at_peak["gradients"] == 4 * plan.parameters // 8
    assert step(**job, framework="pytorch").at_peak["gradients"] == 2 * plan.parameters // 8


def test_the_trainer_keeps_an_embeddings_state_in_fp32():
    own, plain = (step(optimizer="adamw8bit", framework=f) for f in ("trainer", "pytorch"))
    assert own.optimizer_bytes - plain.optimizer_bytes == 2 * (4 - 1 - 4 / 256) * VOCAB * HIDDEN


def test_tied_gradients_are_summed_in_place_only_under_autocast():
    """The head's and the embedding's, and without a cast a third tensor for their sum."""
    job = {"framework": "pytorch", "optimizer_impl": "fused", "seq": 8}
    for precision, size, copies in (("autocast", 4, 1), ("bf16", 2, 2)):
        plan = step(**job, precision=precision)
        extra = plan.peak_bytes - 4 * size * plan.parameters
        assert extra == pytest.approx(copies * size * VOCAB * HIDDEN, rel=0.001)


def test_peft_puts_adapters_on_routed_experts():
    """peft 0.22 counts as many."""
    plan = lr.train("qwen3-30b-a3b", lora=16, lora_targets="all", batch=1, seq=64)
    assert plan.trained_parameters == 996_507_648


def test_deepspeeds_buckets_follow_its_file():
    def peak(**zero):
        config = {"bf16": {"enabled": True}, "zero_optimization": {"stage": 2, **zero}}
        return step(deepspeed_config=config, dp=8, lora=8, seq=64).peak_bytes

    assert peak() - peak(reduce_bucket_size=4e8) == 2 * 10**8
    assert peak(overlap_comm=True) - peak() == 2 * 5 * 10**8
    assert peak(reduce_bucket_size="auto") == peak(reduce_bucket_size=HIDDEN**2)


@pytest.mark.parametrize("ids", ["0,1,2,3", [0, 1, 2, 3], "[0, 1, 2, 3]"])
def test_accelerate_takes_every_listed_device(ids):
    options, _ = options_from_files(None, {"distributed_type": "MULTI_GPU", "gpu_ids": ids})
    assert options["dp"] == 4


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("granite-3.3-2b", {"loss": "liger"}, "Liger has no fused loss"),
        ("bert-base", {"framework": "trl"}, "Use --framework trainer"),
        ("bert-base", {"task": "dpo"}, "causal"),
        ("mixtral-8x7b", {"lora": 8, "lora_targets": "gate"}, "both or neither"),
        ("mixtral-8x7b", {"lora": 8, "lora_targets": "all", "lora_dropout": 0.1}, "no dropout"),
        ("tiny", {"framework": "trainer", "overlap_comm": True}, "DeepSpeed's"),
        ("tiny", {"framework": "pytorch", "eval_rows": 8}, "Add --eval-batch"),
    ],
)
def test_what_would_not_run_is_refused(model, options, words):
    with pytest.raises(UsageError, match=words):
        step(model, **options)
