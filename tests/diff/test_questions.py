"""`diff` asks of a model what the saved plan's command would, and judges what it requires."""

import json
from pathlib import Path

import pytest

import liverange as lr
from liverange.frontends.transformer.config import presets

HERE = Path(__file__).parent
SIZES = {"batch": 1, "seq": 64}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def deepspeed(path, stage, batch):
    zero = {"zero_optimization": {"stage": stage}, "bf16": {"enabled": True}}
    Path(path).write_text(json.dumps(zero | {"train_micro_batch_size_per_gpu": batch}))
    return {"deepspeed_config": path, "seq": 64, "dp": 2}


def earlier(plan):
    """As a version saved it that did not record what was given."""
    saved = plan.to_dict()
    del saved["options"]["given"]
    return saved


@pytest.mark.parametrize(("save", "sizes"), [(lr.TrainingPlan.to_dict, None), (earlier, "fixed")])
def test_a_new_config_file_replaces_what_the_old_one_said(save, sizes):
    saved = save(lr.train("tiny", **deepspeed("old.json", 3, 1)))
    expected = lr.train("tiny", sizes=sizes, **deepspeed("new.json", 1, 8))
    found = lr.diff(saved, "tiny", deepspeed_config="new.json")
    assert found.after.peak_bytes == expected.peak_bytes and found.within_tolerance is False
    assert (found.after.settings["zero"], found.after.dims["batch"]) == (1, 8)


def test_the_plans_own_config_file_is_read_again_or_else_its_settings_apply():
    saved = lr.train("tiny", **deepspeed("ds.json", 3, 2)).to_dict()
    deepspeed("ds.json", 3, 8)
    assert lr.diff(saved, "tiny").after.dims["batch"] == 8
    Path("ds.json").unlink()
    found = lr.diff(saved, "tiny")
    assert found.peak_bytes.growth == 0 and found.after.settings == saved["settings"]
    assert "config-file-absent" in [getattr(note, "code", None) for note in found.warnings]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"kernels": "vllm", "device": "l4-24gb"}, {"device": "h100-80gb"}),
        ({}, {"weights": "fp32"}),
        ({"chunk": 32, "dims": {"new_tokens": 1}}, {}),
    ],
)
def test_settings_follow_the_options_of_now(before, after):
    found = lr.diff(lr.serve("tiny", **SIZES, **before).to_dict(), "tiny", **after)
    assert found.after == lr.serve("tiny", **SIZES, **before | after)


def test_the_size_that_was_found_is_kept():
    plan = lr.train("tiny", seq=64, max="batch", budget="50MB", allocator="none", overhead=0)
    wider = presets()["tiny"] | {"vocab_size": 4096}
    found = lr.diff(plan.to_dict(), wider, tolerance="10GB")
    assert found.after.dims["batch"] == plan.max.value and found.failures == ["fits"]
    assert found.within_tolerance is False


def test_required_memory_is_judged_where_the_peak_is_the_same():
    saved = lr.serve("tiny", **SIZES, overhead="1GB").to_dict()
    found = lr.diff(saved, "tiny", overhead="1.1GB", tolerance="5%")
    assert found.peak_bytes.growth == 0 and found.failures == ["required_bytes"]
    assert lr.diff(saved, "tiny", overhead="1.1GB", tolerance="10%").within_tolerance


def test_an_earlier_plan_is_compared_under_the_defaults_that_it_had():
    saved = json.loads((HERE / "train_0.1.json").read_text())
    saved |= {"options": {}, "budget_bytes": saved["peak_bytes"], "fits": True}
    found = lr.diff(saved, "tiny")
    assert found.after.settings["framework"] == "textbook" and found.peak_bytes.growth == 0
    assert found.after.fits and found.within_tolerance  # Its budget was for the tensors alone.


def test_an_earlier_plan_does_not_fail_for_what_is_counted_since():
    saved = earlier(lr.serve("tiny", **SIZES, device="t4"))
    saved["required_bytes"] //= 2
    assert lr.diff(saved, "tiny").within_tolerance


@pytest.mark.parametrize("given", [{"target": "evil.py:make"}, {"max": "batch"}, {"model": "x"}])
def test_a_saved_plan_names_no_code_and_no_other_question(given):
    saved = lr.serve("tiny", **SIZES).to_dict()
    saved["options"]["given"] |= given
    with pytest.raises(lr.UsageError, match="has no setting"):
        lr.diff(saved, "tiny")


def test_an_earlier_plan_for_onnx_runtime_had_fixed_sizes():
    model, dims = HERE.parents[1] / "examples/encoder.onnx", {"batch": 2, "seq": 16}
    fixed = lr.plan(model, dims, target="onnxruntime", sizes="fixed")
    saved = fixed.to_dict() | {"options": {}}
    after = lr.diff(saved, model).after
    assert after.options["given"]["sizes"] == "fixed" and after == fixed
