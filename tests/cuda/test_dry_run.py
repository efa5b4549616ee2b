"""Plain PyTorch scripts. Each run imports torch, so a script checks several things."""

import json
from pathlib import Path

import liverange as lr
from liverange.cli.main import main

MIB = 2**20


def notes(plan, code):
    return [note for note in plan.warnings if note.code == code]


def line_of(source, text):
    lines = source.lstrip("\n").splitlines()
    return f"train.py:{next(n for n, line in enumerate(lines, 1) if text in line)}"


LOOP = """
import io, itertools, os, sys, torch
assert sys.argv[1:] == ["--steps", "9", "--json"] and __name__ == "__main__"
card = torch.cuda.get_device_properties(0)
assert (card.name, card.major, card.minor) == ("Tesla T4", 7, 5) and card.total_memory < 15 * 2**30
weight = torch.nn.Parameter(torch.empty(2**30, device="cuda"))
optimizer = torch.optim.Adam([weight], fused=True)
for step in itertools.count():
    loss = (weight * 2).sum()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print("step", step, loss.item())
    torch.save({"weight": weight}, "last.pt")
    assert os.path.getsize("last.pt") > 2**32
    assert torch.load("last.pt", "cpu")["weight"].shape == weight.shape
    torch.save(optimizer.state_dict(), buffer := io.BytesIO())
    assert buffer.tell() < 2**20
"""


def test_an_endless_loop_on_a_card_that_is_too_small(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(LOOP.lstrip("\n"))
    Path("last.pt").write_text("weeks of training")
    options = ["--device", "t4-16gb", "--steps", "4", "--json"]
    assert main(["dry-run", *options, "-m", "train", "--steps", "9", "--json"]) == 1
    out, err = capsys.readouterr()
    plan = json.loads(out)
    assert [line.split()[1] for line in err.splitlines()] == ["0", "1", "2", "3"]
    assert Path("last.pt").read_text() == "weeks of training"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["last.pt", "train.py"]
    # The weight, two moments, and either the product or the gradient.
    assert plan["peak_bytes"] // MIB == 4 * 4096
    assert (plan["fits"], plan["ended_by"], plan["optimizer_steps"]) == (False, "steps", 4)
    sizes = {(row["line"], row["kind"]): row["bytes"] // MIB for row in plan["peak_by_line"]}
    assert sizes[line_of(LOOP, "optimizer.step"), "optimizer"] == 2 * 4096
    assert sizes[line_of(LOOP, "Parameter"), "weights"] == 4096


VALUES = """
import torch, torch.nn.functional as F

def sample(device):
    lengths = torch.tensor([3, 700, 41], device=device)
    mask = torch.arange(1000, device=device) < lengths[:, None]
    labels = torch.full((3, 1000), 5, device=device).masked_fill_(~mask, -100)
    labels[0, 1] += 2
    pieces = torch.empty(3, dtype=torch.long, device=device)
    for i in range(3):
        pieces[i] = lengths[i] // 2
    x = torch.ones(3, 1000, 512, device=device, requires_grad=True)
    x[labels != -100].sum().backward()
    return [
        x[mask].shape, F.pad(mask.sum(1).cumsum(0), (1, 0)).tolist(), int(lengths.max()),
        labels.unique().tolist(), torch.bincount(lengths % 3).tolist(), bool(mask.all()),
        torch.repeat_interleave(pieces).shape, (2 ** (lengths % 5)).tolist(),
        F.one_hot(lengths).shape, lengths.argsort().tolist(),
        (mask.float().mean() * 3000).round().item(), torch.equal(mask, labels > 0),
    ]

assert sample("cuda") == sample("cpu"), sample("cuda")
scaler, model = torch.amp.GradScaler("cuda"), torch.nn.Linear(4, 4).cuda()
optimizer, right = torch.optim.SGD(model.parameters()), 0
out = model(torch.ones(2, 4).cuda())
assert torch.isfinite(out).all() and not out.isnan().any()
right += (out.argmax(1) == 0).sum().item()
scaler.scale(out.sum()).backward(), scaler.step(optimizer), scaler.update()
print(right / 2, out, scaler.get_scale())
"""


def test_masks_and_counts_are_those_of_the_cpu(dry_run):
    plan, _ = dry_run(VALUES, device="l4-24gb")
    assert (plan.fits, plan.accuracy, plan.optimizer_steps, plan.warnings) == (True, "exact", 1, [])


UNKNOWN = """
import torch
x = torch.empty(4096, 1024, device="cuda")
scores = torch.nn.Linear(1024, 8).cuda()(x)
kept = x[scores[:, 0] > 0]
assert len(kept) == 4096
chosen = scores.topk(2).indices
shares = [len(torch.where(chosen == expert)[0]) for expert in range(8)]
assert shares == [1024] * 8
if scores.mean() > 0:
    torch.empty(2**40, device="cuda")
small = torch.nn.Linear(2, 2).cuda()(torch.ones(1, 2).cuda())
torch.empty(small.argmax().item(), device="cuda")
torch.nn.LSTM(4, 4).cuda()(torch.ones(3, 1, 4).cuda())
torch.fft.rfft(x)
"""


def test_what_arithmetic_decides_is_the_worst_case_or_leaves_the_verdict_open(dry_run):
    plan, _ = dry_run(UNKNOWN, device="a100-80gb")
    assert plan.fits is None
    (worst,) = notes(plan, "worst-case")
    assert f"{line_of(UNKNOWN, 'kept =')}," in worst
    lines = [note.split()[1].rstrip(",") for note in notes(plan, "unknown-value")]
    assert lines == [line_of(UNKNOWN, text) for text in ("torch.where", "mean()", "argmax")]
    assert len(notes(plan, "unknown-workspace")) == 2


CONVOLUTIONS = """
import torch
from torch import nn
torch.backends.cudnn.enabled = torch.backends.cudnn.benchmark = True
for layer, shape in [
    (nn.Conv1d(4, 6, 3, stride=2, dilation=2, groups=2), (2, 4, 19)),
    (nn.ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1), (2, 4, 5, 7)),
    (nn.Sequential(nn.Conv3d(2, 3, (1, 2, 3), padding=1), nn.BatchNorm3d(3)), (2, 2, 4, 5, 6)),
]:
    expected = layer(torch.ones(shape)).shape
    out = layer.cuda()(torch.ones(shape, device="cuda", requires_grad=True))
    out.sum().backward()
    assert out.shape == expected
with torch.no_grad():
    nn.Conv2d(64, 128, 3, padding=1).cuda()(torch.empty(1, 64, 1024, 1024, device="cuda"))
"""


def test_a_convolution_has_a_workspace_of_its_input_and_output(dry_run):
    plan, _ = dry_run(CONVOLUTIONS)
    assert plan.peak_bytes // MIB == 2 * (256 + 512)


COMPILED = """
import torch, triton, triton.language as tl

@triton.jit
def fill(out, N: tl.constexpr):
    tl.store(out + tl.arange(0, N), 7)

@torch.compile
def chain(x):
    return ((x + 1) * (x + 2) * (x + 3)).sin()

chain(torch.empty(2**26, device="cuda"))
counts = torch.zeros(4, dtype=torch.long, device="cuda")
fill[(1,)](counts, 4)
torch.empty(counts[0], device="cuda")
"""


def test_compiled_code_has_no_temporaries_and_triton_writes_unknown_values(dry_run):
    plan, _ = dry_run(COMPILED, device="h100-80gb")
    assert plan.peak_bytes == 2 * 256 * MIB
    (unknown,) = notes(plan, "unknown-value")
    assert line_of(COMPILED, "counts[0]") in unknown


RANKS = """
import os, torch, torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import fully_shard

def main(rank):
    dist.init_process_group("nccl")
    assert (rank, dist.get_world_size(), torch.cuda.device_count()) == (0, 8, 8)
    small = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).cuda(), device_ids=[0],
        find_unused_parameters=True)
    small(torch.ones(2, 8).cuda()).sum().backward()
    small = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).cuda())
    assert torch.ones(3).pin_memory().is_pinned() and not torch.ones(3).is_pinned()
    small.register_comm_hook(None, default_hooks.fp16_compress_hook)
    small(torch.ones(2, 8).cuda()).sum().backward()
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, bias=False) for _ in range(16)))
    for module in (*model, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters())
    while True:
        model(torch.ones(2, 4096).cuda()).sum().backward()
        optimizer.step(), optimizer.zero_grad()

torch.multiprocessing.spawn(main, nprocs=int(os.environ["WORLD_SIZE"]))
"""


def test_one_rank_of_ddp_and_fsdp_holds_its_share(dry_run):
    plan, _ = dry_run(RANKS, devices=8, steps=3, device="a100-80gb")
    sizes = plan.peak_by_kind
    assert (sizes["weights"] // MIB, sizes["optimizer"] // MIB) == (16 * 64 // 8, 2 * 16 * 64 // 8)
    assert plan.fits is True
    assert plan.overhead_bytes > 2**31  # With NCCL's buffers.


def test_the_time_limit_leaves_the_verdict_open_and_diff_runs_the_script_again(dry_run):
    source = "import sys, time, torch\nx = torch.ones(int(sys.argv[1])).cuda()\ntime.sleep(1000)"
    plan, _ = dry_run(source, "9", time_limit=2, budget="8GiB")
    assert (plan.ended_by, plan.fits, plan.peak_bytes) == ("time limit", None, 36)
    plan.save("before.json")
    Path("train.py").write_text(source.replace(".cuda()", ".double().cuda()"))
    found = lr.diff("before.json", "train.py")
    assert (found.after.peak_bytes, found.after.budget_bytes) == (72, 8 * 2**30)
