"""Files as they really are: their dimensions, order, weights, declared shapes and faults."""

import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from liverange.frontends.onnx.importer import load_onnx
from liverange.ir.symbolic.dims import symbol
from liverange.ir.tensors import Role
from liverange.support.errors import (
    FileError,
    GraphError,
    LimitError,
    LiverangeError,
    ShapeError,
    UsageError,
)

from support.onnx_text import (
    assert_like_runtime,
    graph_of,
    model_of,
    output_shapes,
    runtime_shapes,
    tensors_of,
)

ENCODER = Path(__file__).parents[2] / "examples" / "encoder.onnx"
N = symbol("n")


def with_inputs(*shapes, **options):
    values = [helper.make_tensor_value_info(f"x{i}", 1, shape) for i, shape in enumerate(shapes)]
    return load_onnx(helper.make_model(helper.make_graph([], "g", values, values)), **options)


def input_shapes(graph):
    return [tensor.type.known_shape for tensor in graph.inputs]


def test_each_placeholder_is_its_own_dimension():
    graph = with_inputs([-1, None, "?", "?"], ["None", "None", "", "unk__1"], ["unk__1", "3"])
    unnamed = [f"x0_dim{axis}" for axis in range(4)] + [f"x1_dim{axis}" for axis in range(3)]
    assert graph.dimensions == [*unnamed, "unk__1"]
    assert graph.inputs[2].shape == (symbol("unk__1"), 3)


@pytest.mark.parametrize(
    ("name", "size"),
    [("n + 1", 12), ("floor(n/2)", 5), ("((n - 1)//4) + 1", 3), ("n*n", 121), ("Max(n, 20)", 20)],
)
def test_a_dimension_that_is_an_expression_is_computed(name, size):
    graph = with_inputs([name], ["n"])
    assert graph.dimensions == ["n"]
    assert output_shapes(graph, {"n": 11})[0] == (size,)
    assert input_shapes(graph.origin.reload({"n": 11}, {}))[0] == (size,)


def test_an_expression_may_bring_its_own_symbol():
    graph = with_inputs(["32*h", "h + 1"])
    assert output_shapes(graph, {"h": 2}) == [(64, 3)]


@pytest.mark.parametrize(
    "name", ["batch size", "seq-len", "dim-0", "a.b.0", "lambda", "N", "批", "H*W", "exit(3)", "(("]
)
def test_any_other_name_is_a_plain_symbol(name):
    assert with_inputs([name]).dimensions == [name]


def test_zero_is_dynamic_for_a_batch_or_an_image():
    assert with_inputs([0, 3]).dimensions == ["x0_dim0"]
    assert with_inputs([1, 3, 0, 0]).dimensions == ["x0_dim2", "x0_dim3"]
    cache = with_inputs([1, 0, 8], [1, 1, 8])
    assert input_shapes(cache)[0] == (1, 0, 8)
    assert "taken as empty" in cache.warnings[0]


def test_a_given_shape_overrides_and_other_inputs_follow():
    graph = with_inputs(["batch", 1], ["batch", "seq"], None, inputs={"x0": [4, 9], "x2": [5]})
    assert input_shapes(graph) == [(4, 9), (4, symbol("seq")), (5,)]
    assert input_shapes(graph.origin.reload({"seq": 0}, {})) == [(4, 9), (4, 0), (5,)]


def test_an_input_without_a_shape_says_how_to_give_one():
    graph = with_inputs(None)
    assert graph.inputs[0].type.nbytes is None
    assert "--input x0=" in graph.warnings[0]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x00": [1]}, "Did you mean 'x0'"),
        ({"x0": [1, 2]}, "takes 1 size"),
        ({"x0": [-1]}, "whole"),
    ],
)
def test_a_wrong_input_shape_is_refused(inputs, message):
    with pytest.raises(UsageError, match=message):
        with_inputs(["n"], inputs=inputs)


@pytest.mark.parametrize("seed", range(20))
def test_an_unsorted_file_is_sorted_stably(seed):
    rng = random.Random(seed)
    nodes = []
    for index in range(30):
        sources = rng.choices(["x", *(node.name for node in nodes)], k=2)
        nodes.append(helper.make_node("Add", sources, [f"t{index}"], f"t{index}"))
    rng.shuffle(nodes)
    model = model_of("g (float[2] x) => () {}")
    model.graph.node.extend(nodes)

    expected = []
    for _ in nodes:
        ready = (n for n in nodes if n.name not in expected and {*n.input} <= {"x", *expected})
        expected.append(next(ready).name)
    assert [node.name for node in load_onnx(model).nodes] == expected


def test_weights_in_every_form():
    model = model_of(
        """g (float[n, 6] x, int64[3] listed) => (float[] a, float[] b, float[] c)
        <int64[3] listed = {0, 2, 3}> {
            literal = Constant<value_ints = [-1, 3]>()
            a = Reshape(x, listed)
            b = Reshape(x, literal)
            c = Reshape(x, sparse) }"""
    )
    values = numpy_helper.from_array(np.array([1, 6]), "sparse")
    indices = numpy_helper.from_array(np.array([1, 2]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [3]))
    graph = load_onnx(model)
    assert [tensor.shape for tensor in graph.outputs] == [(N, 2, 3), (2 * N, 3), (N, 1, 6)]
    weights = {name for name, tensor in tensors_of(graph).items() if tensor.role is Role.WEIGHT}
    assert weights == {"listed", "literal", "sparse"}


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "?", "i1", "u1", "i2", "i4", "i8", "u8"])
def test_small_values_are_decoded_as_onnx_encodes_them(dtype, raw):
    array = np.array([[-3, 0], [1, 100]]).astype(dtype)
    number = helper.np_dtype_to_tensor_dtype(array.dtype)
    model = model_of("g () => (float[] w) {}")
    model.graph.initializer.append(helper.make_tensor("w", number, array.shape, array, raw=raw))
    assert list(load_onnx(model).outputs[0].type.value) == array.ravel().tolist()


def test_a_usual_model_is_read_without_importing_onnx_which_still_works_after():
    script = f"""if True:
        import sys
        from liverange.frontends.onnx.importer import load_onnx
        graph = load_onnx({str(ENCODER)!r})
        assert "onnx" not in sys.modules
        import onnx
        assert graph.origin.model == onnx.load(graph.origin.path, load_external_data=False)
        assert isinstance(graph.origin.model, onnx.onnx_ml_pb2.ModelProto)"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_shape_in_external_data_is_read_if_it_is_there(tmp_path):
    model = model_of("g (float[n, 6] x) => (float[] y) { y = Reshape(x, shape) }")
    model.graph.initializer.append(numpy_helper.from_array(np.array([-1, 2]), "shape"))
    path = tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
    assert load_onnx(path).outputs[0].shape == (3 * N, 2)
    (tmp_path / "data").unlink()
    graph = load_onnx(path)
    assert any(found.unknown for found in graph.symbols.values())
    assert "'shape' are not in the file" in graph.warnings[0]


def test_stale_declared_shapes_are_inferred_again():
    graph = graph_of("g (float[n, 8] x) => (float[1, 8] y) { y = Relu(x) }")
    assert graph.outputs[0].shape == (N, 8)
    assert "'y' is declared [1, 8] and is [n, 8]" in graph.warnings[0]


CUSTOM = """g (float[%s, 8] x) => (float[] y) <float[%s, 8] a, float[%s, 20] b> {
    a = Relu(x)
    [warp] b = com.example.Warp(a)
    y = Relu(b) }"""


def test_an_unknown_operator_uses_declared_shapes():
    graph = graph_of(CUSTOM % ("n", "n", '"2*n"'))
    assert graph.outputs[0].shape == (2 * N, 20)
    assert "com.example.Warp at node 'warp'" in graph.warnings[0]


def test_a_declared_name_that_no_input_has_is_an_unknown_of_that_node():
    (rows,) = graph_of(CUSTOM % ("n", "n", "rows")).outputs[0].shape[0].symbols
    assert (rows.name, rows.unknown.node, rows.unknown.bound) == ("rows", "warp", None)


@pytest.mark.parametrize(("batch", "inputs"), [("n", {}), ("1", {"x": [4, 8]})])
def test_stale_shapes_are_not_used_for_an_unknown_operator(batch, inputs):
    graph = graph_of(CUSTOM % (batch, "1", "1"), inputs=inputs)
    assert graph.outputs[0].type.nbytes is None
    assert "stale" in graph.warnings[0]


def test_nodes_get_unique_names_and_their_modules():
    model = model_of("g (float[n] x) => () {}")
    names = ["", "", "same", "same", "same#2", "/m/dec.0/dec.0.1/Relu_1", "node_relu"]
    for index, name in enumerate(names):
        model.graph.node.append(helper.make_node("Relu", ["x"], [f"y{index}"], name))
    namespace = ": Net/layer1: torch.nn.Sequential/layer1.0: Block/relu: aten.relu.default"
    model.graph.node[-1].metadata_props.add(key="namespace", value=namespace)
    nodes = load_onnx(model).nodes
    assert len({node.name for node in nodes}) == len(names)
    assert [node.scope for node in nodes[-3:]] == ["", "m.dec.0.1", "layer1.0"]


def test_names_that_are_not_utf8():
    model = model_of("g (float[QQ] QQ) => (float[] QQy) { [QQn] QQy = Relu(QQ) }")
    graph = load_onnx(onnx.load_from_string(model.SerializeToString().replace(b"QQ", b"\xb2\xe2")))
    assert (graph.nodes[0].name, graph.dimensions) == (r"\xb2\xe2n", [r"\xb2\xe2"])


def test_the_example_encoder():
    graph = load_onnx(ENCODER)
    assert (graph.dimensions, graph.warnings) == (["batch", "seq"], ())
    assert output_shapes(graph, {"batch": 2, "seq": 9}) == [(2, 9, 768), (2, 768)]
    assert "encoder.layer.11.attention.self.query" in {node.scope for node in graph.nodes}


@pytest.mark.parametrize(
    ("nodes", "error", "message"),
    [
        ("[f] a = Add(x, b) [k] b = Relu(a) y = Relu(b)", GraphError, "'f' -> 'k' -> 'f'"),
        ("[f] y = Add(x, y)", GraphError, "cycle: 'f' -> 'f'"),
        ("y = Relu(a) [f] a = Add(x, ghost)", GraphError, "'f' .* reads 'ghost'"),
        ("y = Relu(x) [again] y = Neg(x)", GraphError, "'y' is defined twice.*'again'"),
        ("x = Relu(x)", GraphError, "'x' is defined twice"),
        ("a = Relu(x)", GraphError, "output 'y'"),
        ("[f] y = Add(x, w)", ShapeError, r"'f'.*x: float32\[3, 8\].*w: float32\[5\]"),
    ],
)
def test_a_broken_graph_is_refused_with_its_cause(nodes, error, message):
    with pytest.raises(error, match=message):
        graph_of(f"g (float[3, 8] x, float[5] w) => (float[] y) {{ {nodes} }}")


def test_a_file_cut_right_after_its_graph():
    model = model_of("g (float[2] x) => (float[] y) { y = Relu(x) }")
    model.ClearField("opset_import")
    with pytest.raises(FileError, match="truncated"):
        load_onnx(model)


def test_a_rank_past_the_limit():
    with pytest.raises(LimitError, match="dimensions"):
        with_inputs([1] * 1000)


FUNCTIONS = """g (float[n, 3] x) => (float[] y, float[] z) {
        [first] a = local.Outer<along = 0>(x)
        [second] y = local.Outer<along = 1>(a)
        z = local.Twice(x) }
    <domain: "local", opset_import: ["" : 18, "local" : 1]>
    Outer <along> (p) => (q) { t = Clip(p, "", "") q = local.Twice<axis: int = @along>(t) }
    <domain: "local", opset_import: ["" : 18]>
    Twice <axis: int = 1> (p) => (q) { t = Relu(p) q = Concat<axis: int = @axis>(t, t) }"""


def test_functions_are_inlined_with_their_attributes():
    graph = assert_like_runtime(FUNCTIONS, {"n": 1}, {"n": 5})
    assert [node.op.name for node in graph.nodes[:3]] == ["Clip", "Relu", "Concat"]
    assert graph.nodes[2].writes[0].name == "a"
    assert graph.nodes[3].scope == "second"


def test_a_subgraph_within_a_function_sees_its_names_and_attributes():
    text = """g (float[n, 3] t, bool c) => (float[] y) { y = local.F<along = 1>(t, c) }
        <domain: "local", opset_import: ["" : 18]>
        F <along> (p, flag) => (q) {
            t = Relu(p)
            q = If(flag) <
                then_branch = a () => (float[] u) { u = Concat<axis: int = @along>(t, p) },
                else_branch = b () => (float[] v) { v = Concat<axis: int = @along>(p, p) }> }"""
    assert_like_runtime(text, {"n": 2})


def chain_of_functions(length, calls):
    model = model_of("g (float[2] x) => (float[] y) { y = local.F0(x) }")
    for level in range(length):
        op, domain = (f"F{level + 1}", "local") if level + 1 < length else ("Relu", "")
        nodes = [
            helper.make_node(op, [f"t{i}"], [f"t{i + 1}"], domain=domain) for i in range(calls)
        ]
        model.functions.add(
            name=f"F{level}", domain="local", input=["t0"], output=[f"t{calls}"], node=nodes
        )
    return model


def test_the_limits_on_functions():
    assert len(load_onnx(chain_of_functions(50, calls=1)).nodes) == 1
    with pytest.raises(LimitError, match="once its functions are inlined"):
        load_onnx(chain_of_functions(40, calls=2))
    with pytest.raises(LimitError, match="deep"):
        load_onnx(chain_of_functions(2000, calls=1))
    recursive = chain_of_functions(3, calls=1)
    recursive.functions[1].node[0].op_type = "F0"
    with pytest.raises(GraphError, match="calls itself"):
        load_onnx(recursive)


@pytest.fixture
def without_rule(monkeypatch):
    from liverange.frontends.onnx import context

    def hide(name):
        find = context.find_op
        monkeypatch.setattr(context, "find_op", lambda *key: None if key[0] == name else find(*key))

    return hide


def test_an_operator_without_a_rule_is_inferred_through_its_definition(without_rule):
    # onnx's own inference loses this size, which CenterCropPad's body computes.
    without_rule("CenterCropPad")
    text = """g (float[n, 9] x, float[m] like) => (float[] y) {
        size = Shape(like)
        y = CenterCropPad<axes = [1]>(x, size) }"""
    graph = assert_like_runtime(text, {"n": 2, "m": 4}, {"n": 3, "m": 12})
    assert [node.op.name for node in graph.nodes] == ["Shape", "CenterCropPad"]


def test_onnx_infers_a_rare_operator_once_its_inputs_are_concrete(without_rule):
    without_rule("Tile")
    text = "g (float[n, 2] x) => (float[] y) <int64[2] times = {3, 2}> { y = Tile(x, times) }"
    graph = graph_of(text)
    rows, columns = graph.outputs[0].shape
    assert columns == 4
    assert all(found.unknown for found in rows.symbols)
    bound = graph.origin.reload({"n": 5}, {})
    assert output_shapes(bound, {}) == runtime_shapes(model_of(text), {"n": 5})


def test_a_damaged_model_never_raises_a_foreign_error(tmp_path):
    text = """g (float[n, 3] x, bool c) => (float[] y)
        <int64[2] shape = {-1, 3}, int64 five = {5}> {
        a = local.Twice<axis = 0>(x)
        r = Reshape(a, shape)
        y = Loop(five, c, r) <body = b (int64 i, bool k, float[] s) => (bool go, float[] t) {
            go = Identity(k)
            t = If(c) <then_branch = p () => (float[] u) { u = Concat<axis = 0>(s, x) },
                else_branch = q () => (float[] v) { v = Relu(s) }> }> }"""
    data = model_of(text + FUNCTIONS[FUNCTIONS.rindex("<domain") :]).SerializeToString()
    rng, path, refused = random.Random(0), tmp_path / "model.onnx", 0
    for _ in range(400):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.choice([rng.randrange(256), rng.randrange(12)])
        path.write_bytes(damaged)
        try:
            load_onnx(path).verify()
        except LiverangeError:
            refused += 1
    assert 100 < refused < 390
