"""The options of `train`, on a traced model."""

import functools

import pytest
import torch
from torch import nn

import liverange as lr

from support import torch_models as models
from support.torch_runs import training_peak

SIZES = {"batch": 6, "seq": 48}


def planned(**options):
    return lr.train(models.stack, **SIZES, backend="cpu", **options)


def near(peak):
    return pytest.approx(peak, rel=0.003)


def wrapped(names):
    model, inputs = models.stack(**SIZES)
    for module in map(model.get_submodule, names):
        module.forward = functools.partial(
            torch.utils.checkpoint.checkpoint, module.forward, use_reentrant=False
        )
    return model, inputs


def test_precisions():
    model, inputs = models.stack(**SIZES)
    assert planned(precision="autocast").peak_bytes == near(
        training_peak(model, inputs, autocast=True)
    )
    assert planned(precision="bf16").peak_bytes == near(training_peak(model.bfloat16(), inputs))
    assert lr.train(model, inputs=inputs).settings["precision"] == "bf16"
    mixed = planned(precision="mixed")
    assert (mixed.parameter_bytes, mixed.optimizer_bytes) == (
        2 * mixed.parameters,
        12 * mixed.parameters,
    )


def test_accumulation():
    assert planned(microbatches=3).peak_bytes == near(training_peak(*models.stack(**SIZES), 3))


def test_frozen_parameters():
    model, inputs = models.stack(**SIZES)
    for module in (model.embedding, *model.blocks[:2]):
        module.requires_grad_(False)
    plan = planned(freeze="embedding,blocks.[01]")
    assert plan.trained_parameters == sum(p.numel() for p in model.parameters() if p.requires_grad)
    assert plan.peak_bytes == near(training_peak(model, inputs))
    assert lr.train(model, inputs=inputs, backend="cpu").peak_bytes == plan.peak_bytes


@pytest.mark.parametrize(
    ("options", "name"),
    [({"recompute": "full"}, "blocks.{}"), ({"checkpoint": "*.mlp"}, "blocks.{}.mlp")],
)
def test_recomputation_is_torchs_own_checkpoint(options, name):
    real = training_peak(*wrapped(map(name.format, range(6))))
    assert planned(**options).peak_bytes == near(real)


def test_transformers_layers_are_checkpointed_by_their_own_switch():
    model, inputs = models.llama(**SIZES)
    plan = lr.train(model, inputs=inputs, backend="cpu", recompute="full")
    assert not model.is_activation_checkpointing
    model.activation_checkpointing_enable({"use_reentrant": False})
    assert plan.peak_bytes == near(training_peak(model, inputs))


def test_auto_names_the_fewest_modules_that_meet_the_budget():
    three, two = (training_peak(*wrapped(f"blocks.{i}" for i in range(n))) for n in (3, 2))
    plan = planned(recompute="auto", budget=(three + two) // 2)
    assert plan.fits and plan.recomputed[0].modules == ["blocks.0", "blocks.1", "blocks.2"]
    assert plan.peak_bytes == near(three)
    assert "blocks.0, blocks.1, blocks.2" in str(plan)


@pytest.mark.parametrize(("framework", "stages"), [("textbook", (0, 2, 3)), ("pytorch", (0, 3))])
def test_data_parallelism_gives_what_it_gives_a_built_in_family(framework, stages):
    keys = models.config("llama", hidden_size=512, intermediate_size=2048, vocab_size=4000)
    for zero in stages:
        options = {"batch": 2, "seq": 64, "dp": 4, "zero": zero, "framework": framework}
        options["sizes"] = "fixed"  # A trace is of a full batch.
        built, traced = (lr.train(keys, trace=trace, **options) for trace in (False, True))
        assert traced.optimizer_bytes == built.optimizer_bytes
        assert traced.peak_bytes == pytest.approx(built.peak_bytes, rel=0.01)


def test_a_model_without_a_loss_gets_a_sum_and_a_note():
    plan = lr.train(nn.Linear(8, 8), inputs=torch.zeros(2, 8), budget=100)
    assert any("sum of its first output" in note for note in plan.warnings)
    assert [each.options for each in plan.suggestions if "recompute" in each.options] == []


@pytest.mark.parametrize(
    "options",
    [{"tp": 2}, {"lora": 8}, {"loss_chunks": 2}, {"attention": "eager"}, {"recompute": "selective"},
     {"recompute": "full"}, {"framework": "megatron"}, {"checkpoint": "nothing"}, {"cp": 2},
     {"offload": "optimizer"}],
)  # fmt: skip
def test_an_option_that_cannot_apply_is_refused_by_name(options):
    with pytest.raises(lr.UsageError, match=f"--{next(iter(options)).replace('_', '-')}"):
        lr.train(nn.Linear(8, 8), inputs=torch.zeros(2, 8), **options)
