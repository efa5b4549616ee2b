"""Formulas, the largest value, and sizes and branches that data decides."""

import random

import pytest
import torch
from torch import nn

import liverange as lr

from support import torch_models as models
from support.torch_models import Lambda
from support.torch_runs import forward_peak


@pytest.mark.parametrize("make", [models.stack, models.convolutions])
def test_a_formula_holds_at_sizes_that_it_was_not_made_from(make):
    plan, chance = lr.plan(make, backend="cpu"), random.Random(0)
    for _ in range(6):
        dims = {
            name: chance.randint(2, 9) if name == "batch" else chance.randint(20, 99)
            for name in plan.dims
        }
        assert eval(plan.peak_formula, dims.copy()) == forward_peak(*make(**dims))


def padded(seq=40):
    return Lambda(lambda x: nn.functional.pad(x, (0, -len(x) % 256)) * 2), (torch.zeros(seq),)


def test_a_size_that_is_constant_near_the_example_is_not_taken_for_constant():
    plan = lr.plan(padded, {"seq": 1000})
    assert plan.peak_bytes == 4 * (1000 + 2 * 1024)
    assert plan.peak_formula is None or eval(plan.peak_formula, {"seq": 257}) == 4 * (257 + 2 * 512)


def windowed(seq=16):
    return Lambda(lambda x: torch.outer(x, x) if len(x) > 4096 else x * 2), (torch.zeros(seq),)


def test_other_operators_at_a_far_size_leave_no_formula():
    near, far = (lr.plan(windowed, {"seq": seq}) for seq in (100, 5000))
    assert near.peak_formula is None and any("no formula" in note for note in near.warnings)
    assert (near.peak_bytes, far.peak_bytes) == (800, 4 * (5000 + 5000**2))


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [(models.stack, "batch", 23), (models.unet, "size", 52), (models.chunked, "seq", 45)],
)
def test_the_largest_value_is_the_one_whose_real_peak_is_the_budget(make, name, value):
    budget = forward_peak(*make(**{name: value}))
    assert lr.plan(make, backend="cpu", max=name, budget=budget).max.value == value
    assert lr.plan(make, backend="cpu", max=name, budget=budget - 1).max.value < value


def test_a_table_of_positions_limits_the_largest_value():
    def positions(seq=8):
        return Lambda(lambda x, table: table(torch.arange(len(x))), nn.Embedding(100, 4)), (
            torch.zeros(seq),
        )

    plan = lr.plan(positions, max="seq", budget="1GB")
    assert plan.max.value == 100 and any("row 100" in note for note in plan.warnings)


def test_a_size_at_which_the_model_fails_names_the_line():
    with pytest.raises(
        lr.ShapeError, match=r"size=30.*torch_models.py:\d+ \(`return up\(torch.cat"
    ):
        lr.plan(models.unet, {"size": 30})


def plan_of(forward, x=None):
    return lr.plan(Lambda(forward), inputs=(torch.zeros(2, 128) if x is None else x,))


@pytest.mark.parametrize(
    ("select", "made"),
    [
        (lambda x: x[x > 0], 256 + 1024),
        (lambda x: x.masked_select(x[0] > 0), 128 + 1024),
        (lambda x: x.nonzero(), 256 * 2 * 8),
        (lambda x: x.unique(), 1024),
    ],
)
def test_a_size_that_data_decides_is_taken_at_its_most(select, made):
    plan = plan_of(select)
    assert (plan.accuracy, plan.peak_bytes) == ("upper_bound", 1024 + made)
    assert any("test_sizes.py" in note for note in plan.warnings)


def test_a_mask_of_constants_is_exact():
    plan = plan_of(lambda x: x[:, torch.arange(128) % 4 == 0].repeat(1, 100))
    assert (plan.accuracy, plan.peak_bytes) == ("exact", 1024 + 256 + 25_600)


def test_a_branch_on_data_takes_the_way_that_needs_most():
    plan = plan_of(lambda x: x.repeat(10, 1) if x.max().item() > 1 else x * 2)
    assert (plan.accuracy, plan.peak_bytes) == ("upper_bound", 11 * 1024)
    assert plan.peak_formula is None and any("test_sizes.py" in note for note in plan.warnings)


def test_a_check_or_a_logged_value_changes_nothing():
    def forward(x):
        assert x.isfinite().all(), f"{x.max().item():.2f}"
        return x.repeat(10, 1) * x.sum().item()

    plan = plan_of(forward)
    assert (plan.accuracy, plan.peak_bytes) == ("exact", 21 * 1024)


def test_integer_inputs_are_followed_and_the_plan_says_so():
    plan = plan_of(lambda grid: torch.zeros(int(grid.prod())), torch.tensor([30, 40]))
    assert plan.peak_bytes == 16 + 4 * 1200
    assert any("follows the example" in note for note in plan.warnings)


def loop(x, linear):
    while linear(x).norm() > 1 or True:
        pass


@pytest.mark.parametrize(
    ("forward", "cause"),
    [(lambda x, f: torch.zeros(int(f(x).sum())), "needs a value"), (loop, "the loop at")],
)
def test_what_has_no_bound_is_refused_with_its_line(forward, cause):
    with pytest.raises(lr.UsageError, match=rf"{cause}") as refusal:
        lr.plan(Lambda(forward, nn.Linear(4, 4)), inputs=torch.zeros(2, 4))
    assert "test_sizes.py:" in str(refusal.value)


def test_a_branch_that_trains_nothing_gives_way_to_one_that_does():
    def forward(x, gate, expert):
        chosen, result = gate(x)[:, 0] > 0, torch.zeros_like(x)
        if chosen.any():
            result[chosen] = expert(x[chosen])
        return result.sum()

    plan = lr.train(Lambda(forward, nn.Linear(8, 1), nn.Linear(8, 8)), inputs=torch.zeros(4, 8))
    assert (plan.accuracy, plan.gradient_bytes) == ("upper_bound", 4 * (8 * 8 + 8))


def test_a_formula_says_so_if_it_fails_below_the_example():
    plan = lr.plan(lambda seq=8000: windowed(seq))
    assert eval(plan.peak_formula, {"seq": 5000}) == 4 * (5000 + 5000**2)
    assert any("from seq=8000 up" in note for note in plan.warnings)
    assert lr.plan(models.stack).warnings == []


def test_a_kernels_own_complaint_is_passed_on():
    with pytest.raises(lr.ShapeError, match=r"\[2, 5\] X \[4, 4\]"):
        lr.plan(nn.Linear(4, 4), inputs=torch.zeros(2, 5))
