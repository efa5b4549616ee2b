"""FILE.py:FUNCTION runs in a process of its own. Each costs an import of torch, so tests share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import liverange as lr
from liverange.frontends.torch import process

MODULE = """import os, pickle, shutil, torch
from torch import nn
{top}
def make(batch=2, width={width}):
    model, x = nn.Linear(16, width), torch.zeros(batch, 16)
    {body}
    return model, (x,)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, top="", body=(), width=8):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(MODULE.format(top=top, body="\n    ".join(body), width=width))
    return f"{path}:make"


def weights(width, itemsize=4):
    return itemsize * (16 + 1) * width


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_two_checkouts_each_import_their_own_sibling_and_nothing_leaks():
    top = "from sizes import WIDTH\nos.chdir(os.path.dirname(__file__))"
    old = write("old/m.py", top + "\ntorch.set_default_dtype(torch.float16)", width="WIDTH")
    new = write("new/m.py", top, ["open('labels.csv').read()", "os.chdir('..')"], "WIDTH")
    Path("old/sizes.py").write_text("WIDTH = 8")
    Path("new/sizes.py").write_text("WIDTH = 32")
    Path("new/labels.csv").write_text("cat,dog")
    here, found = os.getcwd(), lr.diff(old, new)
    assert found.figures["weight_bytes"] == (weights(8, 2), weights(32))
    assert os.getcwd() == here and torch.get_default_dtype() is torch.float32
    for read in ("new/sizes.py", "new/labels.csv"):
        with pytest.raises(lr.UsageError, match="is an input"):
            found.after.write_csv(read)


def test_no_way_of_saving_changes_a_file():
    for name in ("a.pt", "b.pt", "c.pt", "d.safetensors", "e.pkl", "old.pt", "runs/f.pt", "log"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("weeks of training")
    saves = [
        "state = model.state_dict()",
        "save(state, 'a.pt'); torch.save(state, 'new.pt')",
        "with open('b.pt', 'wb') as file: torch.save(state, file)",
        "with open('new.tmp', 'wb') as file: torch.save(state, file)",
        "os.replace('new.tmp', 'c.pt'); model.load_state_dict(torch.load('c.pt'))",
        "save_file(state, 'd.safetensors'); save_file(state, 'new.safetensors')",
        "with open('e.pkl', 'wb') as file: pickle.dump(model, file)",
        "with open('new.pkl', 'wb') as file: pickle.dump(model, file)",
        "if os.path.exists('old.pt'): os.remove('old.pt')",
        "shutil.rmtree('runs'); print('built', file=open('log', 'a'))",
    ]
    top = "from torch import save\nfrom safetensors.torch import save_file"
    model = write("m.py", top, saves)
    before = contents()
    assert lr.plan(model).weight_bytes == weights(8)
    assert contents() == before


def test_code_for_a_gpu_loads_its_checkpoint_and_keeps_its_output_out_of_the_json():
    torch.save({"state": torch.nn.Linear(16, 24).state_dict(), "width": torch.tensor(24)}, "ck.pt")
    top = "torch.set_default_device('cuda')\nscale = torch.ones(1).cuda()\nos.system('echo noise')"
    body = [
        "saved = torch.load('ck.pt', map_location='cuda')",
        "with torch.device('cuda'): model = nn.Linear(16, int(saved['width']))",
        "model.load_state_dict(saved['state']); torch.cuda.synchronize()",
        "model, x = model.double(), x.double()",
    ]
    command = [sys.executable, "-c", "from liverange.cli.start import start; start()"]
    done = subprocess.run(
        [*command, "train", write("m.py", top, body), "--json"], capture_output=True
    )
    plan = json.loads(done.stdout)
    assert b"noise" in done.stderr and plan["settings"]["precision"] == "fp64"
    assert (plan["parameter_bytes"], plan["optimizer_bytes"]) == (weights(24, 8), weights(24, 16))


def test_a_default_that_changed_is_seen_and_a_given_size_is_kept():
    saved = lr.train(write("a.py"), batch=4).to_dict()
    found = lr.diff(saved, write("b.py", width=64))
    assert found.after.dims == {"batch": 4, "width": 64} and found.within_tolerance is False


def test_a_plan_outlives_its_process_unless_its_file_has_changed(monkeypatch):
    monkeypatch.setattr(process, "MAX_RUNNING", 1)
    first, second = lr.load(write("a.py")), lr.load(write("b.py"))
    assert lr.plan(first, {"width": 5}).weight_bytes == weights(5)
    write("b.py", width=9)
    with pytest.raises(lr.FileError, match="has changed since"):
        lr.plan(second, {"width": 5})


def test_a_process_that_dies_is_an_error():
    with pytest.raises(lr.FileError, match=r"ended its process \(status 7\)"):
        lr.plan(write("m.py", body=["os._exit(7)"]))


def test_a_function_in_this_process_saves_nothing_and_leaves_the_default_dtype():
    def make():
        torch.set_default_dtype(torch.float16)
        torch.save((model := torch.nn.Linear(16, 8)).state_dict(), "ck.pt")
        return model, (torch.zeros(2, 16),)

    Path("ck.pt").write_text("kept")
    assert lr.plan(make).weight_bytes == weights(8, 2)
    assert Path("ck.pt").read_text() == "kept" and torch.get_default_dtype() is torch.float32
