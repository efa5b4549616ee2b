"""A service, beside real processes: varying sizes, runs at once, a cache, and several models."""

import platform

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import liverange as lr

from support.networks import Net
from support.onnx_text import model_of
from support.processes import measure
from support.sessions import planned

MIB = 2**20
RUNTIME_CODE = 16 * MIB
"""What a session adds to a process that has only imported the runtime. Plans call it overhead."""
with_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it needs glibc")


def attention():
    net = Net()
    x = net.input("batch", "seq", 16)
    scores = net("MatMul", x, net("Transpose", x, perm=[0, 2, 1]))
    return net.model(net("MatMul", net("Abs", net("Exp", scores)), x))


def decoder(layers=4):
    given = ", ".join(f"float[1, past, 2048] past{i}" for i in range(layers))
    results = ", ".join(f"float[1, total, 2048] present{i}" for i in range(layers))
    nodes = " ".join(f"present{i} = Concat<axis = 1>(past{i}, x)" for i in range(layers))
    return model_of(f"g (float[1, 1, 2048] x, {given}) => ({results}) {{ {nodes} }}")


def chunked():
    """Sixteen trips, each of which widens its rows and appends them to a sequence."""
    return model_of("""g (float[16, n, 64] x) => (float[16, n, 1024] y)
        <int64 trips = {16}, int64[2] copies = {1, 16}> {
        empty = SequenceEmpty()
        pieces = Loop(trips, , empty) <body = b (int64 i, bool c, seq(float[n, 1024]) old)
            => (bool go, seq(float[n, 1024]) new) {
            go = Identity(c) row = Gather(x, i) wide = Tile(row, copies) piece = Exp(wide)
            new = SequenceInsert(old, piece) }>
        y = ConcatFromSequence<axis = 0, new_axis = 1>(pieces) }""")


def stored(model, folder, name="model.onnx"):
    onnx.save(model, folder / name)
    return folder / name


def assert_covers(real, plan, fixed, most):
    """The plan is enough and not far above, and that of one request at one size is too low."""
    added = real["peak"] - real["imported"] - RUNTIME_CODE
    assert fixed.required_bytes < added <= plan.required_bytes <= most * (added + RUNTIME_CODE)


@pytest.mark.slow
@with_glibc
def test_smaller_requests_leave_regions_behind(tmp_path):
    path, dims = stored(attention(), tmp_path), {"batch": 1, "seq": 3000}
    earlier = [{"batch": 1, "seq": seq} for seq in (1400, 1400, 2000, 2000, 2800, 2800)]
    plans = (planned(path, dims, overhead=0, sizes=sizes) for sizes in (None, "fixed"))
    assert_covers(measure(path, dims, earlier=earlier), *plans, most=1.4)


@pytest.mark.slow
@with_glibc
def test_runs_at_the_same_time(tmp_path):
    path, dims = stored(attention(), tmp_path), {"batch": 1, "seq": 2500}
    real = measure(path, dims, concurrency=3)  # How far the three overlap is up to the system.
    one, three = (planned(path, dims, overhead=0, concurrency=count) for count in (1, 3))
    assert real["peak"] - real["imported"] - RUNTIME_CODE <= three.required_bytes
    assert three.required_bytes <= 3 * one.required_bytes


@pytest.mark.slow
@with_glibc
def test_a_cache_that_is_fed_back(tmp_path):
    path, fed_back = stored(decoder(), tmp_path), {f"past{i}": f"present{i}" for i in range(4)}
    real = measure(path, {}, earlier=[{"past": 800}] * 200, fed_back=fed_back)
    plans = (planned(path, {"past": 1002}, overhead=0, sizes=sizes) for sizes in (None, "fixed"))
    assert_covers(real, *plans, most=1.7)


def test_an_upsampler_has_no_cache():
    model = model_of("g (float[1, 4, n] x) => (float[1, 4, m] y) { y = Concat<axis = 2>(x, x) }")
    assert "fed back" not in str(lr.plan(model, {"n": 100}, target="onnxruntime"))
    assert "fed back" in str(lr.plan(decoder(), {"past": 100}, target="onnxruntime"))


@pytest.mark.slow
@with_glibc
def test_two_models_in_one_process(tmp_path):
    net = Net()
    second = net.model(net.linear(net.input("batch", "width", 2048), 2048, 4096))
    path, other = stored(attention(), tmp_path), stored(second, tmp_path, "other.onnx")
    dims = {"batch": 1, "seq": 2000}
    real = measure(path, dims | {"width": 500}, beside=str(other))
    both = planned(path, dims | {"width": 500}, overhead=0, beside=other)
    assert_covers(real, both, planned(path, dims, overhead=0), most=1.25)
    with pytest.raises(lr.UsageError, match=r"other\.onnx .* --dim width=N"):
        planned(path, dims, beside=[other])


@pytest.mark.slow
@with_glibc
def test_a_loop_that_appends_to_a_sequence(tmp_path):
    path = stored(chunked(), tmp_path)
    real, plan = measure(path, {"n": 512}), planned(path, {"n": 512})
    assert plan.touched_bytes == pytest.approx(real["touched"], rel=0.05)
    assert plan.activation_peak_bytes == pytest.approx(4 * 16 * 512 * (64 + 2 * 1024), rel=0.01)


@pytest.mark.slow
@with_glibc
def test_nodes_that_share_a_weight_share_its_packed_copy(tmp_path):
    nodes = " ".join(f"t{i + 1} = MatMul(t{i}, w)" for i in range(12))
    model = model_of(f"g (float[4, 2048] t0) => (float[4, 2048] t12) {{ {nodes} }}")
    values = np.random.default_rng(0).random((2048, 2048), np.float32)
    model.graph.initializer.append(numpy_helper.from_array(values, "w"))
    # How many dropped copies stay in the heap varies from run to run, unless each is mapped.
    mapped = {"MALLOC_MMAP_THRESHOLD_": "65536"}
    real = measure(path := stored(model, tmp_path), {}, variables=mapped)
    added = real["peak"] - real["imported"]
    assert added < 4 * values.nbytes + RUNTIME_CODE
    assert added - RUNTIME_CODE <= planned(path, overhead=0).required_bytes < 12 * values.nbytes


def test_a_limit_brings_the_runtime_that_the_model_is_deployed_on():
    model, dims = attention(), {"batch": 1, "seq": 2048}
    assert (
        lr.plan(model, dims).target == lr.pack(model, dims, budget="1GiB").plan.target == "static"
    )
    plan = lr.plan(model, dims, budget="64MiB")
    assert (plan.target, plan.fits) == ("onnxruntime", False)
    assert plan.second_opinion is None  # No runtime runs the static plan, which would fit.
    assert lr.plan(model, dims, budget=lr.plan(model, dims, budget=1).required_bytes).fits


def test_on_a_gpu_weights_stay_in_float16_and_cudnn_has_a_workspace():
    net = Net(dtype="float16")
    model = net.model(net("Relu", net("Conv", net.input(1, 16, 64, 64), net.weight(32, 16, 1, 1))))
    plan = lr.plan(model, device="t4-16gb")
    x, weight, y = 2 * 16 * 64 * 64, 2 * 32 * 16, 2 * 32 * 64 * 64
    assert [step.op for step in plan.steps] == ["Conv", "Relu"]
    assert plan.peak_bytes == 2 * (x + weight + y)
    assert plan.fits and "CUDA" in plan.runs_under
    assert lr.plan(model, backend="cuda").required_bytes == plan.required_bytes
    assert lr.plan(model, device="mi300x").fits is None


def test_a_kernel_whose_scratch_is_unknown_leaves_the_verdict_open():
    model = model_of("g (float[4] x) => (float[4] y) { y = com.example.Mystery(x) }")
    assert lr.plan(model, budget="1GiB").fits is None


@pytest.mark.parametrize("option", [{"concurrency": 2}, {"beside": [attention()]}])
def test_another_runtime_refuses_what_it_cannot_plan(option):
    with pytest.raises(lr.UsageError, match="planned only for onnxruntime"):
        lr.plan(attention(), target="static", **option)


def test_a_saved_plan_is_compared_under_the_sizes_that_it_had(tmp_path):
    path, saved = stored(attention(), tmp_path), tmp_path / "plan.json"
    plan = lr.plan(
        path, {"batch": 1, "seq": 3000}, target="onnxruntime", concurrency=2, beside=path
    )
    plan.save(saved)
    assert lr.diff(saved, path).after.required_bytes == plan.required_bytes
    fixed = lr.plan(path, plan.dims, target="onnxruntime", sizes="fixed")
    fixed.save(saved)
    saved.write_text(saved.read_text().replace('"given"', '"unheard_of"'))  # As in release 0.1.
    assert lr.diff(saved, path).after.required_bytes == fixed.required_bytes


def test_the_sizes_that_matter_are_named_first():
    model = model_of("""g (float[4] a, float[1000, 1000] b) => (int64[] few, int64[] many) {
        [small] few = NonZero(a) [large] many = NonZero(b) }""")
    (note,) = lr.plan(model).warnings
    assert "--dim large_size=N. 1 more is bounded and small." in note


@pytest.mark.slow
@with_glibc
def test_weights_that_a_body_packs_stay_until_all_are_packed(tmp_path):
    sizes = [(256, 1024), (1024, 1024), (1024, 1024), (1024, 256)] * 8
    nodes = " ".join(f"t{i + 1} = MatMul(t{i}, w{i})" for i in range(len(sizes)))
    model = model_of(f"""g (float[4, 256] x) => (float[4, 256] y) {{
        trips = Constant<value = int64 {{2}}>()
        y = Loop(trips, , x) <body = b (int64 i, bool c, float[4, 256] t0)
            => (bool going, float[4, 256] t{len(sizes)}) {{ going = Identity(c) {nodes} }}> }}""")
    for index, shape in enumerate(sizes):
        values = np.random.default_rng(index).random(shape, np.float32)
        model.graph.initializer.append(numpy_helper.from_array(values, f"w{index}"))
    real = measure(path := stored(model, tmp_path), {})
    plan = planned(path, overhead=0)
    assert real["peak"] - real["imported"] - RUNTIME_CODE <= plan.required_bytes
    assert plan.required_bytes >= 2 * plan.weight_bytes
