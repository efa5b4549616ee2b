"""Forward passes as tenants, shared weights, and the timed parts of a phase."""

import csv

import pytest

import liverange as lr

SIZES = {"batch": 4, "seq": 64}
TINY = {"model": "tiny", **SIZES}
# tiny has a width of 64, 2 of 4 heads for keys, a feed-forward width of 176 and 512 tokens.
LAYER = 2 * (64 * (64 + 32 + 32 + 64) + 3 * 64 * 176 + 2 * 64)
OUTSIDE = 2 * (2 * 512 * 64 + 64)
LOGITS = 4 * 64 * 512


def plan(reference, trainer=(), hold=(), kind="forward", **keywords):
    tenants = {"ref": {kind: reference}, "trainer": {"train": TINY | dict(trainer)}}
    phases = [{"name": "score", "run": "ref"}, {"name": "learn", "run": "trainer", "hold": hold}]
    return lr.phases({"tenants": tenants, "phases": phases}, **keywords)


def tenant(step, name="ref"):
    return next(found for found in step.to_dict()["tenants"] if found["name"] == name)


def test_a_forward_tenant_is_the_pass_that_analyze_plans():
    step, alone = plan(TINY | {"output": "logits"}), lr.plan("tiny", SIZES)
    assert step.phases[0].device_bytes == alone.peak_bytes
    assert tenant(step)["parts"] == {"weights": alone.weight_bytes}
    assert "kv_cache" not in {tensor.role for tensor in step.tenants["ref"].tensors}
    assert step.handoffs[0].to_host == ["ref.weights"]


def test_log_probabilities_hold_the_logits_in_bf16_and_twice_in_fp32():
    def activations(**options):
        wide = {"set": {"vocab_size": 51200}}
        return plan(TINY | wide | options).tenants["ref"].activation_peak_bytes / (100 * LOGITS)

    assert activations() == pytest.approx(2 + 4 + 4, rel=0.01)
    assert activations(loss_chunks=4) == pytest.approx(10 / 4, rel=0.01)
    assert activations(output="logits") == pytest.approx(2, rel=0.01)
    assert activations(output="last") < 0.1


def test_sharded_weights_are_gathered_two_layers_at_a_time():
    deep = TINY | {"set": {"num_hidden_layers": 8}}
    whole, sharded = plan(deep), plan(deep | {"dp": 4, "zero": 3})
    weights = 8 * LAYER + OUTSIDE
    assert tenant(sharded)["parts"]["weights"] == pytest.approx(weights / 4, abs=2048)
    saved = whole.phases[0].device_bytes - sharded.phases[0].device_bytes
    assert saved == pytest.approx(weights * 3 / 4 - 2 * LAYER - OUTSIDE, abs=2048)


def test_shared_weights_count_once_and_stay_while_the_reference_runs():
    lora = {"lora": 4, "precision": "bf16"}
    own, shared = plan(TINY, lora), plan({"shares": "trainer", **SIZES}, lora, ["ref.weights"])
    trainer, alone = shared.tenants["trainer"], own.tenants["ref"]
    score, learn = shared.phases
    assert score.hold == ["trainer.weights"]
    assert score.device_bytes == trainer.parameter_bytes + alone.peak_bytes - alone.weight_bytes
    assert score.host_bytes == trainer.optimizer_bytes
    assert (learn.device_bytes, learn.host_bytes) == (trainer.peak_bytes, 0)
    assert learn.required_bytes == trainer.required_bytes  # There is one process.
    assert [moved for h in shared.handoffs for moved in h.to_host] == ["trainer.optimizer"]
    assert (tenant(shared)["shares"], tenant(shared)["peak_bytes"]) == (
        "trainer",
        score.device_bytes,
    )
    assert "trainer's" in str(shared)
    assert not [note for note in shared.warnings if "frozen" in note]


@pytest.mark.parametrize(
    "trainer",
    [
        {"weights": "nf4", "framework": "trainer"},
        {"precision": "autocast"},
        {"tp": 2, "kernels": "megatron", "sequence_parallel": True},
        {"pp": 2, "microbatches": 2},
    ],
)
def test_a_reference_has_its_owners_format_and_splits(trainer):
    step = plan({"shares": "trainer", **SIZES}, {"lora": 1, **trainer})
    theirs = step.tenants["trainer"].parameter_bytes
    assert step.tenants["ref"].weight_bytes == pytest.approx(theirs, rel=0.05)


def test_a_reference_on_sharded_weights_gathers_them():
    whole = plan({"shares": "trainer", **SIZES}, {"lora": 1})
    sharded = plan({"shares": "trainer", **SIZES}, {"lora": 1, "dp": 2, "zero": 3})
    own = [
        s.phases[0].device_bytes - s.tenants["trainer"].parameter_bytes for s in (sharded, whole)
    ]
    assert own[0] - own[1] == pytest.approx(2 * LAYER + OUTSIDE, abs=2048)


def test_an_engine_can_share_and_a_fully_trained_owner_is_noted():
    step, alone = plan({"shares": "trainer", **SIZES}, kind="serve"), lr.serve("tiny", **SIZES)
    assert step.phases[0].device_bytes == pytest.approx(alone.peak_bytes, abs=2048)
    assert tenant(step)["parts"] == {"weights": 0, "kv_cache": alone.kv_cache_bytes}
    assert [note for note in step.warnings if "trainer has no frozen weights" in note]


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("forward", {"shares": "traner"}, "Did you mean 'trainer'"),
        ("forward", {"shares": "ref"}, "no weights of its own"),
        ("forward", {"shares": "trainer", "model": "gpt2"}, "so is model"),
        ("forward", {"share": "trainer"}, "Did you mean 'shares'"),
        ("forward", {"model": "tiny", "kv_dtype": "fp8"}, "unknown key 'kv_dtype'"),
        ("forward", {"model": "tiny", "output": "last", "loss_chunks": 2}, "logprobs"),
        ("serve", {"shares": "trainer"}, "cannot run on trainer's shards"),
        ("train", {"shares": "trainer"}, "a trainer owns its weights"),
    ],
)
def test_bad_tenants_are_refused(kind, options, words):
    with pytest.raises(lr.UsageError, match=words):
        plan(SIZES | options, {"dp": 2, "zero": 3}, kind=kind)


@pytest.fixture
def timed(tmp_path):
    def timed(extra, rows, timers=()):
        lines = [f"train_time_s,train_end_time_s,step_time_s,{extra}", *rows]
        (tmp_path / "log.csv").write_text("\n".join(lines))
        phases = [{"name": "train", "run": "t", "timers": timers}, {"name": "train end"}]
        file = {"tenants": {"t": {"train": TINY}}, "phases": phases}
        return lr.phases(file, log=tmp_path / "log.csv")

    return timed


def test_timed_parts_are_shown_within_their_phase(timed, tmp_path):
    columns = "logprobs_time_s,Train/Update Time (s),train_end_sync_time_s,eval_time_s"
    rows = ["10,2,13,1,6,1,9", "20,2,23,4,,1,9", "30,2,33,5,8,1,9", "99,,99,99,99,99,99"]
    step = timed(columns, rows, ["logprobs"])
    found = step.to_dict()
    assert [p["timers"] for p in found["phases"]] == [{"logprobs": 4, "update": 7}, {"sync": 1}]
    assert (found["other_timers"], found["untimed_seconds"]) == ({"eval": 9}, 1)
    assert found["log"]["used"] == 3
    text = " ".join(str(step).split())
    assert "runs t logprobs 4.00 s within train, 20.0% of it" in text
    assert "Timers of no phase: eval 9.00 s" in text
    step.write_html(tmp_path / "page.html")
    assert 'width: 20.00%" title="logprobs 4.00 s, within train"' in (
        tmp_path / "page.html"
    ).read_text("utf-8")
    step.write_csv(tmp_path / "rows.csv")
    with open(tmp_path / "rows.csv") as file:
        timers = {r["name"]: r["seconds"] for r in csv.DictReader(file) if r["kind"] == "timer"}
    assert float(timers["train.logprobs"]) == 4


def test_a_column_that_is_no_duration_fails_no_log(timed):
    step = timed("train_start_time_s", ["10,2,13,12:30:05", "10,2,13,1790000000"])
    assert (step.phases[0].timers, step.step_seconds) == ({}, 13)


def test_parts_longer_than_their_phase_are_noted(timed):
    assert "some overlap" in timed("train_a_time_s,train_b_time_s", ["10,2,13,8,8"]).warnings[0]


@pytest.mark.parametrize(
    ("timers", "words"),
    [(["logprob"], "nearest is logprobs_time_s"), (["train end"], "is a phase"), ([3], "a list")],
)
def test_bad_timers_are_refused(timed, timers, words):
    with pytest.raises(lr.LiverangeError, match=words):
        timed("logprobs_time_s", ["10,2,13,1"], timers)
