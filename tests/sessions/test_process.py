"""`required_bytes` and its cures, beside processes that make a session and run it."""

import platform
from itertools import pairwise

import onnx
import pytest

import liverange as lr
from liverange.cli.main import main

from support.networks import Net, transformer
from support.onnx_text import model_of
from support.processes import measure
from support.sessions import planned

MIB = 2**20
pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it needs glibc")


def tied():
    """Loading decides: 60 MB are read in two pieces, transposed and packed."""
    net = Net()
    table = net.weight(30_000, 512)
    x = net.linear(net("Gather", table, net.input("batch", dtype="int64")), 512, 512)
    return net.model(net("MatMul", x, net("Transpose", table))), {"batch": 4}


def wide():
    """The arena decides."""
    net = Net()
    x = net.input("batch", 2048, 16)
    scores = net("MatMul", x, net("Transpose", x, perm=[0, 2, 1]))
    return net.model(net("MatMul", net("Abs", net("Exp", scores)), x)), {"batch": 3}


def in_a_body():
    """A subgraph's weights are copied with their node."""
    model = model_of("""g (float[batch, 1024] x) => (float[batch, 1024] y) <int64 trips = {2}> {
        y = Loop(trips, , x) <body = b (int64 i, bool c, float[batch, 1024] t)
            => (bool go, float[batch, 1024] v) { go = Identity(c)  }> }""")
    net, x = Net(), "t"
    for _ in range(12):
        x = net.linear(x, 1024, 1024, biased=False)
    body = model.graph.node[0].attribute[0].g
    body.node.extend([*net.graph.node, onnx.helper.make_node("Relu", [x], ["v"])])
    body.initializer.extend(net.graph.initializer)
    return model, {"batch": 4}


def stored(build, folder, external=False):
    model, dims = build()
    onnx.save(model, folder / "model.onnx", save_as_external_data=external, location="weights")
    return folder / "model.onnx", dims


@pytest.mark.parametrize(
    ("build", "external"), [(tied, False), (tied, True), (wide, False), (in_a_body, False)]
)
def test_what_a_session_adds_to_its_process(build, external, tmp_path):
    """Without the overhead, which is another in each Python. The runtime's code is 10 MiB of it."""
    path, dims = stored(build, tmp_path, external)
    real = measure(path, dims)
    added = real["peak"] - real["imported"]
    assert added - 20 * MIB <= planned(path, dims, overhead=0).required_bytes <= 1.1 * added


def test_the_arena_and_its_touched_pages(tmp_path):
    path, dims = stored(wide, tmp_path)
    real, plan = measure(path, dims), planned(path, dims)
    assert plan.allocator == "onnxruntime"
    assert plan.reserved_bytes == real["reserved"]
    assert plan.touched_bytes == pytest.approx(real["touched"], rel=0.02)


def test_absent_weights_are_taken_at_the_worse_of_both_ways(tmp_path):
    inline = planned(*stored(tied, tmp_path)).required_bytes
    path, dims = stored(tied, tmp_path, external=True)
    external = planned(path, dims).required_bytes
    (tmp_path / "weights").unlink()
    assert external < inline == planned(path, dims).required_bytes


@pytest.mark.parametrize(
    ("build", "budget", "cure", "settings"),
    [
        (wide, 200, "With enable_mem_pattern = False it fits", {"enable_mem_pattern": False}),
        (tied, 210, "With the weights saved as external data it fits", {}),
    ],
)
def test_the_cure_that_is_offered_works(build, budget, cure, settings, tmp_path, capsys):
    path, dims = stored(build, tmp_path)
    ask = ["--target", "onnxruntime", "--sizes", "fixed", "--budget", f"{budget}MiB"]
    assert main(["analyze", str(path), "--dim", f"batch={dims['batch']}", *ask]) == 1
    assert cure in " ".join(capsys.readouterr().out.split())
    before = measure(path, dims)["peak"]
    after = measure(stored(build, tmp_path, not settings)[0], dims, settings)["peak"]
    assert after < budget * MIB < before


def test_the_largest_batch_leaves_no_smaller_one_that_fails():
    """The arena's doubling makes some batches need more than larger ones."""
    model, ask = transformer(3, scale=3)[0], {"target": "onnxruntime", "sizes": "fixed"}
    rows = lr.plan(model, {"seq": 512}, sweep={"batch": range(1, 12)}, **ask).sweep
    needs = [row.required_bytes for row in rows]
    budget = next(later for need, later in pairwise(needs) if later < need)
    first_failure = next(batch for batch, need in enumerate(needs, 1) if need > budget)
    assert (
        lr.plan(model, {"seq": 512}, budget=budget, max="batch", **ask).max.value
        == first_failure - 1
    )


def test_a_plan_for_the_cpu_does_not_vouch_for_a_gpu():
    plan = lr.plan(*wide(), backend="cpu", device="t4-16gb")
    assert plan.fits is None
    assert "CPU" in plan.warnings[0]
