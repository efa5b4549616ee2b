"""Exported programs, in memory and as .pt2 files."""

import json
import zipfile

import pytest
import torch
from torch import nn

import liverange as lr

from support import torch_models as models
from support.torch_runs import forward_peak, training_peak


@pytest.fixture(scope="module")
def program():
    model, inputs = models.stack()
    model.head.weight = model.embedding.weight
    axes = {0: torch.export.Dim("batch", max=64), 1: torch.export.Dim("seq")}
    return torch.export.export(model, inputs, dynamic_shapes=[axes])


@pytest.fixture(scope="module")
def saved(program, tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "model.pt2"
    torch.export.save(program, path)
    return path


def rewritten(saved, path, change):
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return path


def test_a_program_and_its_file_need_what_running_the_program_does(program, saved):
    module, dims = program.module(), {"batch": 5, "tokens_dim1": 40}
    module.train = module.eval = lambda: module
    real = forward_peak(module, (models.tokens(5, 40),))
    for model in (program, saved):
        plan = lr.plan(model, dims, backend="cpu")
        assert plan.peak_bytes == eval(plan.peak_formula, dims.copy()) == real
        assert "blocks.3.mlp.1" in {tensor.module for tensor in plan.tensors}
    trained = lr.train(saved, dims=dims, backend="cpu")
    assert trained.peak_bytes == pytest.approx(
        training_peak(module, (models.tokens(5, 40),)), rel=0.003
    )


def test_its_range_holds(saved):
    assert lr.plan(saved, max="batch", budget="1GB").max.value == 64
    with pytest.raises(lr.ShapeError, match="to 64, not 65"):
        lr.plan(saved, {"batch": 65})


def test_derived_dimensions_and_control_flow():
    class Model(nn.Module):
        def forward(self, x, y):
            with torch.no_grad():
                both = torch.cat([x, y])
            return torch.cond(
                x.sum() > 0, lambda z: z.repeat(8).view(8, -1).sum(0), torch.sin, (both,)
            )

    count = torch.export.Dim("count")
    inputs, axes = (torch.zeros(4), torch.zeros(9)), [{0: count}, {0: 2 * count + 1}]
    plan = lr.plan(torch.export.export(Model(), inputs, dynamic_shapes=axes), {"batch": 100})
    assert (plan.accuracy, plan.peak_bytes) == ("upper_bound", 4 * 301 * (1 + 1 + 8 + 1) + 1)


def test_only_the_json_is_read(saved, tmp_path):
    bare = rewritten(saved, tmp_path / "bare.pt2", lambda name, data: data * name.endswith(".json"))
    assert lr.plan(bare).peak_bytes == lr.plan(saved).peak_bytes


@pytest.mark.parametrize("target", ["builtins.print", "torch.ops.aten.save.default"])
def test_a_file_can_name_nothing_but_operators(saved, tmp_path, target):
    def change(name, data):
        if not name.endswith("models/model.json"):
            return data
        program = json.loads(data)
        program["graph_module"]["graph"]["nodes"][0]["target"] = target
        return json.dumps(program)

    with pytest.raises(lr.UsageError, match=target):
        lr.plan(rewritten(saved, tmp_path / "odd.pt2", change))


def test_a_file_that_is_cut_short(saved, tmp_path):
    (tmp_path / "cut.pt2").write_bytes(saved.read_bytes()[:5000])
    with pytest.raises(lr.FileError, match="cut short"):
        lr.plan(tmp_path / "cut.pt2")


@pytest.mark.parametrize("options", [{"recompute": "full"}, {"checkpoint": "blocks.1"}])
def test_recomputation_is_refused_with_a_remedy_that_works(saved, options):
    with pytest.raises(lr.UsageError, match=rf"--{next(iter(options))} .*FILE.py:FUNCTION"):
        lr.train(saved, **options)
