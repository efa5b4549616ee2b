"""The onnxruntime target beside that runtime's profiler, and beside heaps measured in it."""

import random

import onnx
import onnxruntime
import pytest

import liverange as lr
from liverange.runtimes.onnxruntime.casts import HALF_KERNELS

from support.onnx_text import model_of
from support.sessions import profiled

# The table of float16 kernels is that of one release on one kind of processor.
KERNELS = onnxruntime.capi._pybind_state.get_all_opkernel_def()
HALF_NOW = {
    (kernel.domain, kernel.op_name)
    for kernel in KERNELS
    if kernel.provider == "CPUExecutionProvider"
    and any("tensor(float16)" in types for types in kernel.type_constraints.values())
}
without_half_arithmetic = pytest.mark.skipif(
    not HALF_NOW.isdisjoint([("", "Add"), ("", "MatMul"), ("", "Exp")]),
    reason="this build computes in float16",
)


def named(model):
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def kernels_run(model, folder):
    return profiled(model, {"n": 4}, folder)


def random_model(rng, dtype, unary, count=16):
    """Nodes with shared inputs, of which some feed an output and some feed nothing."""
    names, lines = ["x", "z"], []
    for index in range(count):
        op = rng.choice([*unary, "Add", "Mul"])
        reads = rng.sample(names[-6:], 1 if op in unary else 2)
        names.append(f"t{index}")
        lines.append(f"{names[-1]} = {op}({', '.join(reads)})")
    outputs = ", ".join(f"{dtype}[4, 4] {name}" for name in rng.sample(names[2:], 2))
    inputs = f"{dtype}[4, 4] x, {dtype}[4, 4] z"
    return named(model_of(f"g ({inputs}) => ({outputs}) {{ {' '.join(lines)} }}"))


@pytest.mark.parametrize("seed", range(20))
def test_the_order_is_the_profilers(seed, tmp_path):
    model = random_model(random.Random(seed), "float", ["Relu", "Exp"])
    ran = [kernel["node"] for kernel in kernels_run(model, tmp_path)]
    assert [step.node for step in lr.plan(model, target="onnxruntime").steps] == ran


def test_what_is_folded_does_not_run(tmp_path):
    model = named(
        model_of("""g (float[2, 2] x) => (float[2, 2] y)
        <float[2, 2] w = {1, 2, 3, 4}, int8[2] q = {1, 2}, float scale = {2}> {
        t = Transpose(w) e = Exp(t) d = DequantizeLinear(q, scale) s = Sub(x, e) y = Sub(s, d) }""")
    )
    ran = [kernel["node"] for kernel in kernels_run(model, tmp_path)]
    assert [step.node for step in lr.plan(model, target="onnxruntime").steps] == ran


@pytest.mark.parametrize(("declared", "folds"), [("4", True), ("n", False)])
def test_a_shape_is_folded_only_if_the_model_fixes_it(declared, folds, tmp_path):
    text = f"""g (float[{declared}, 4] x) => (float[] y) {{
        s = Shape(x) zeros = ConstantOfShape(s) e = Exp(zeros) y = Sub(e, x) }}"""
    model = named(model_of(text))
    model.graph.output[0].type.tensor_type.ClearField("shape")
    ran = [kernel["node"] for kernel in kernels_run(model, tmp_path)]
    plan = lr.plan(model, target="onnxruntime", inputs=None if folds else {"x": [4, 4]})
    assert [step.node for step in plan.steps] == ran
    assert ("s" not in ran) == folds


@without_half_arithmetic
@pytest.mark.parametrize("seed", range(20))
def test_float16_nodes_run_in_the_profilers_dtypes(seed, tmp_path):
    model = random_model(random.Random(seed), "float16", ["Exp", "Round", "Sign"], 10)
    ran = kernels_run(model, tmp_path)
    sizes = {k["node"]: int(k["output_size"]) for k in ran if k["op_name"] != "Cast"}
    planned = {row.name: row.bytes for row in lr.plan(model, target="onnxruntime").tensors}
    assert {name: planned[name] for name in sizes} == sizes


@without_half_arithmetic
def test_the_table_of_float16_kernels():
    if not onnxruntime.__version__.startswith("1.32."):
        pytest.skip("the table is that of 1.32")
    assert {(domain, name) for domain, names in HALF_KERNELS.items() for name in names} >= HALF_NOW


HALF = """g (float16[n] x) => (float16[n] y) <float16[1] w = {0}> { a = Add(x, w) y = Exp(a) }"""


def test_float16_can_need_more_than_float32():
    model = named(model_of(HALF))
    plan = lr.plan(model, {"n": 100}, target="onnxruntime")
    assert [step.op for step in plan.steps] == ["Cast", "Add", "Exp", "Cast"]
    assert (plan.weight_bytes, plan.activation_peak_bytes) == (4, 200 + 400 + 400)
    assert "float32" in plan.warnings[0]
    plan.basis.usage.lifetimes.graph.verify()
    given = lr.plan(model, {"n": 100}, target="onnxruntime", order=["a", "y"])
    assert given.steps == plan.steps


@pytest.mark.parametrize(
    ("body", "tensors"),
    [
        pytest.param("a = Relu(x) b = Neg(a) y = Abs(b)", 3, id="inputs are held, none in place"),
        pytest.param("a = Flatten(x) y = Neg(a)", 2, id="a view"),
        pytest.param("a = Neg(x) y = Flatten(a)", 3, id="an output is no view"),
        pytest.param("a = Neg(x) y = Identity(a)", 2, id="unless it is an Identity"),
        pytest.param("a = Cast <to = 1> (x) b = Dropout(a) y = Neg(b)", 2, id="no-ops"),
    ],
)
def test_habits(body, tensors):
    model = model_of(f"g (float[16, 16] x) => (float[] y) {{ {body} }}")
    assert lr.plan(model, target="onnxruntime").activation_peak_bytes == tensors * 1024


def scratch_of(call, inputs):
    values = ", ".join(f"{kind} i{index}" for index, kind in enumerate(inputs) if kind)
    reads = ", ".join(f"i{index}" if kind else '""' for index, kind in enumerate(inputs))
    model = model_of(f"g ({values}) => (float[] o0) {{ o0 = {call} ({reads}) }}", 23)
    model.graph.output[0].ClearField("type")
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    plan = lr.plan(model, target="onnxruntime")
    return plan.peak_bytes - plan.total_bytes


X, TOKENS, KEYS = "float[2, 100, 256]", "float[2, 100, 192]", "float[2, 130, 192]"
SCORES, HEADS, GROUPS = "float[2, 6, 100, 100]", "float[2, 6, 100, 32]", "float[2, 2, 130, 32]"
PROJECTED = [TOKENS, "float[192, 576]", "float[576]"]
NBITS = "com.microsoft.MatMulNBits <K = 256, N = 1000, block_size = 32, {}>"


# The highest heap of onnxruntime 1.32 on x86-64 while it ran the one node, less its outputs.
@pytest.mark.parametrize(
    ("call", "inputs", "measured"),
    [
        ("Where", ["bool[2, 6, 100, 100]", SCORES, SCORES], 960_024),
        ("Where", ["bool[2, 1, 100, 100]", "float", SCORES], 560_024),
        ("Sum", [X, X, X], 204_816),
        ("Add", [X, X], 8),
        ("Softmax <axis = 1>", [X], 409_624),
        ("Softmax", [X], 40),
        ("MatMul", [X, "float[256, 1000]"], 8),
        ("LRN <size = 3>", ["float[2, 24, 50, 60]"], 888_056),
        ("GatherND", [X, "int64[9000, 3]"], 72_080),
        ("ScatterND", [X, "int64[9000, 3]", "float[9000]"], 72_016),
        ("ScatterElements", [X, "int64[2, 100, 256]", X], 409_616),
        ("ConvTranspose <group = 4>", ["float[2, 24, 50, 60]", "float[24, 10, 3, 3]"], 1_080_048),
        (
            'LSTM <hidden_size = 128, direction = "bidirectional">',
            ["float[100, 2, 64]", "float[2, 512, 64]", "float[2, 512, 128]"],
            972_840,
        ),
        ("Conv", ["float[2, 64, 500]", "float[32, 64, 3]"], 65_536),
        ("Conv", ["float[2, 64, 50]", "float[320, 64, 3]"], 36_864),
        ("Conv", ["float[2, 64, 500]", "float[32, 64, 1]"], 0),
        ("Attention", [HEADS, GROUPS, GROUPS], 624_016),
        ("Attention <is_causal = 1>", [HEADS, GROUPS, GROUPS], 676_056),
        ("Attention", [HEADS, GROUPS, GROUPS, "bool[2, 1, 100, 130]"], 728_024),
        ("com.microsoft.BiasGelu", [X, "float[256]"], 204_848),
        ("com.microsoft.Attention <num_heads = 6>", PROJECTED, 1_094_432),
        ("com.microsoft.Attention <num_heads = 6, unidirectional = 1>", PROJECTED, 1_174_536),
        (
            "com.microsoft.MultiHeadAttention <num_heads = 6>",
            [TOKENS, KEYS, KEYS, "", "int32[2, 130]"],
            1_330_608,
        ),
        ("com.microsoft.DynamicQuantizeMatMul", [X, "int8[256, 1000]", "float"], 51_216),
        (NBITS.format("accuracy_level = 4"), [X, "uint8[1000, 8, 16]", "float[8000]"], 64_080),
        (NBITS.format("bits = 8"), [X, "uint8[1000, 8, 32]", "float[8000]"], 1_024_048),
    ],
)
def test_scratch(call, inputs, measured):
    assert scratch_of(call, inputs) == pytest.approx(measured, abs=256)


@pytest.mark.parametrize(
    ("attribute", "measured", "tiles"),
    [("softcap = 30.0", 440_120, 0), ("scale = 1.0", 170_040, 41_992)],
)
def test_grouped_attention_holds_its_scores_only_where_it_cannot_use_tiles(
    attribute, measured, tiles
):
    model = model_of(f"""g (float[1, 100, 192] q, float[1, 100, 64] k, float[1, 2, 30, 32] past,
        int32[1] lengths) => (float[] y, float[] keys, float[] values) <int32 total = {{130}}> {{
        y, keys, values = com.microsoft.GroupQueryAttention
        <num_heads = 6, kv_num_heads = 2, {attribute}> (q, k, k, past, past, lengths, total) }}""")
    plan = lr.plan(model, target="onnxruntime")
    assert plan.peak_bytes - plan.total_bytes == pytest.approx(measured - tiles, abs=256)
