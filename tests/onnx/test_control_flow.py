"""If, Loop, Scan and SequenceMap: shapes beside onnxruntime's, captures, and bodies."""

import numpy as np
import pytest

import liverange
from liverange.frontends.onnx.importer import load_onnx
from liverange.ir.ops.base import Op, register
from liverange.ir.symbolic.dims import Substitution, symbol
from liverange.support.errors import GraphError, LimitError, ShapeError

from support.onnx_text import (
    assert_like_runtime,
    graph_of,
    model_of,
    output_shapes,
    runtime_shapes,
)

SIZES = [{"n": n} for n in (1, 2, 3, 4, 7)]


def branches(then, otherwise):
    return (
        f"<then_branch = t () => (float[] a) {{ {then} }}, "
        f"else_branch = e () => (float[] b) {{ {otherwise} }}>"
    )


def on_length(then, otherwise):
    """An If on whether `x` has more than three rows."""
    return f"""g (float[n, 2] x) => (float[] y) <int64 six = {{6}}> {{
        size = Size(x)
        long = Greater(size, six)
        y = If(long) {branches(then, otherwise)} }}"""


def on_data(then, otherwise):
    return f"g (float[n, 2] x, bool c) => (float[] y) {{ y = If(c) {branches(then, otherwise)} }}"


DOUBLE, SAME = "a = Concat<axis = 0>(x, x)", "b = Relu(x)"


def test_a_condition_on_shapes_is_decided_at_every_binding():
    graph = assert_like_runtime(on_length(DOUBLE, SAME), *SIZES)
    assert list(graph.symbols) == ["n"]


def test_a_decided_condition_infers_one_branch():
    text = on_length("a = Flatten<axis = 9>(x)", SAME)
    graph = graph_of(text, inputs={"x": [2, 2]})
    assert [node.op.name for body in graph.nodes[-1].bodies for node in body.nodes] == ["Relu"]
    with pytest.raises(ShapeError, match="Flatten"):
        graph_of(text, inputs={"x": [4, 2]})


def test_a_branch_that_cannot_run_limits_the_dimensions():
    graph = graph_of(on_length("a = MatMul(x, x)", SAME))
    for n, allowed in ((2, True), (3, True), (4, False)):
        size = Substitution({"n": n})
        assert all(0 in map(size, rule.zeros) for rule in graph.constraints) == allowed


def test_ranks_that_depend_on_a_dimension_wait_for_it():
    text = on_length("a = ReduceSum<keepdims = 0>(x)", SAME).replace("float[] y", "float[n, 2] y")
    graph = graph_of(text)
    assert graph.outputs[0].type.nbytes is None
    for dims in SIZES:
        bound = graph.origin.reload(dims, {})
        assert output_shapes(bound, {}) == runtime_shapes(model_of(text), dims)


def test_a_condition_on_data_is_bounded_by_the_larger_branch():
    rows, columns = graph_of(on_data(DOUBLE, SAME)).outputs[0].shape
    (unknown,) = rows.symbols
    assert (unknown.unknown.bound, columns) == (2 * symbol("n"), 2)


def test_branches_of_different_rank_still_bound_the_bytes():
    kind = graph_of(on_data("a = ReduceSum<keepdims = 0>(x)", SAME)).outputs[0].type
    (unknown,) = kind.nbytes.symbols
    assert kind.known_shape is None
    assert unknown.unknown.bound == 4 * 2 * symbol("n")


def test_captures_at_any_depth_are_inputs_and_decide_the_order():
    inner = """b = If(c) <then_branch = p () => (float[] u) { u = Neg(deep) },
        else_branch = q () => (float[] v) { v = Abs(x) }>"""
    graph = graph_of(
        f"""g (float[n] x, bool c) => (float[] y) {{
        y = If(c) {branches("a = Relu(near)", inner)}
        near = Relu(x)
        deep = Tanh(x)
        unread = Exp(x) }}"""
    )
    assert [node.op.name for node in graph.nodes] == ["Relu", "Tanh", "If", "Exp"]
    assert {tensor.name for tensor in graph.nodes[2].reads} == {"c", "near", "deep", "x"}


def test_an_undefined_capture_is_named():
    with pytest.raises(GraphError, match=r"a subgraph of node.*'ghost'"):
        graph_of(on_data("a = Relu(ghost)", SAME))


def test_the_weights_of_both_branches_count_once():
    constant = "k = Constant<value = float[2] {1, 2}>() "
    graph = graph_of(
        on_length(f"{constant} a = Add(x, k)", f"{constant} b = Mul(x, k)"), inputs={"x": [1, 2]}
    )
    assert sorted(tensor.type.nbytes for tensor in graph.resident) == [8, 8, 8]


def loop(body, trips="size", outputs="float[] y", results="float[] next"):
    """A loop of `n` trips, or as many as `trips` says, with one carried tensor `s`."""
    names = ", ".join(part.split()[-1] for part in outputs.split(","))
    return f"""g (float[n] x) => ({outputs})
        <int64 five = {{5}}, int64 none = {{0}}, bool yes = {{1}}, int64[1] zero = {{0}},
         int64[1] one = {{1}}, int64[1] tail = {{-3}}, int64[1] end = {{99}}, float[1] item = {{1}}>
        {{  size = Size(x)
            {names} = Loop({trips}, yes, x)
            <body = b (int64 i, bool c, float[] s) => (bool go, {results}) {{
                {body if "go =" in body else f"go = Identity(c) {body}"} }}> }}"""


@pytest.mark.parametrize(
    "body",
    [
        "next = Relu(s)",
        "next = Concat<axis = 0>(s, item)",
        "next = Concat<axis = 0>(s, x)",
    ],
)
@pytest.mark.parametrize("trips", ["size", "five", "none"])
def test_state_that_changes_by_a_step(body, trips):
    assert_like_runtime(loop(body, trips=trips), *SIZES)


@pytest.mark.parametrize(
    "body",
    [
        "next = Concat<axis = 0>(s, s)",
        "grown = Concat<axis = 0>(s, item) next = Slice(grown, tail, end)",
        "next = Identity(item)",
        "next = Slice(s, one, end)",
        "next = Unsqueeze(s, zero)",
    ],
)
def test_any_other_state_is_followed_once_the_trips_are_known(body):
    graph = graph_of(text := loop(body))
    for dims in SIZES:
        expected = runtime_shapes(model_of(text), dims)
        assert output_shapes(graph.origin.reload(dims, {}), {}) == expected
    kind = graph.outputs[0].type
    assert kind.nbytes is None or any(found.unknown for found in kind.nbytes.symbols)


def test_stacked_outputs_have_a_row_a_trip():
    body = "next = Concat<axis = 0>(s, item) row = Neg(x)"
    text = loop(body, outputs="float[] y, float[] rows", results="float[] next, float[] row")
    assert_like_runtime(text, *SIZES)


def test_the_last_trip_of_a_growing_loop_is_a_body():
    graph = graph_of(loop("next = Concat<axis = 0>(s, x)"))
    n = symbol("n")
    assert [body.outputs[1].shape for body in graph.nodes[-1].bodies] == [(2 * n,), (n * n + n,)]
    assert list(graph.symbols) == ["n"]


def test_a_peak_in_the_middle_trip_is_found():
    body = """done = Unsqueeze(i, zero) all = Shape(x) left = Sub(all, done)
        shape = Concat<axis = 0>(done, left) table = ConstantOfShape(shape) next = Relu(s)"""
    graph = graph_of(loop(body))
    assert any("rise and fall" in warning for warning in graph.warnings)
    bound = graph.origin.reload({"n": 10}, {})
    assert max(kind.nbytes for kind in bound.types) == 4 * 5 * 5
    assert not bound.warnings


def test_a_branch_that_only_a_middle_trip_takes_counts():
    body = f"""next = Concat<axis = 0>(s, item) now = Equal(i, five)
        r = If(now) {branches("a = Concat<axis = 0>(x, x, x, x)", "b = Relu(item)")}"""
    text = loop(body)
    without = plain_plan(text.replace("Equal(i, five)", "Not(yes)"), 100)
    plan = plain_plan(text, 100)
    assert plan.accuracy == "exact"
    # The sixth trip holds four copies of x, and a state that is 94 values short of the last.
    assert plan.activation_peak_bytes - without.activation_peak_bytes == 4 * (400 - 1 - 94)


@pytest.mark.parametrize("test", ["Less", "LessOrEqual"])
def test_a_while_loop_on_a_size_is_counted(test):
    body = f"""next = Concat<axis = 0>(s, item, item) length = Size(next)
        goal = Mul(size, five) go = {test}(length, goal)"""
    assert_like_runtime(loop(body, trips='""'), *SIZES)
    assert_like_runtime(loop(body, trips="five"), *SIZES)


def test_a_loop_that_data_stops_is_bounded_by_its_limit():
    body = """next = Concat<axis = 0>(s, item) total = ReduceSum<keepdims = 0>(next)
        go = Cast<to = 9>(total)"""
    (length,) = graph_of(loop(body, trips="five")).outputs[0].shape
    (trips,) = (length - symbol("n")).symbols
    assert (trips.unknown.op, trips.unknown.bound) == ("Loop", 5)
    (endless,) = (graph_of(loop(body, trips='""')).outputs[0].shape[0] - symbol("n")).symbols
    assert endless.unknown.bound is None


LIST = """g (float[n] x) => (seq(float[]) y) <bool yes = {1}, int64[1] zero = {0}> {
    size = Size(x)
    empty = SequenceEmpty()
    y = Loop(size, yes, empty) <body = b (int64 i, bool c, seq(float[]) s)
        => (bool go, seq(float[]) next) { go = Identity(c) %s next = SequenceInsert(s, item) }> }"""


def test_a_list_that_gains_a_tensor_a_trip():
    assert_like_runtime(LIST % "item = Relu(x)", *SIZES)


def test_a_list_of_ever_longer_tensors():
    text = LIST % "end = Unsqueeze(i, zero) item = Slice(x, zero, end)"
    graph = graph_of(text, inputs={"x": [4]})
    assert output_shapes(graph, {}) == runtime_shapes(model_of(text), {"n": 4})


def nested_loops(depth):
    body = "t0 = Concat<axis = 0>(s0, x)"
    for level in range(depth):
        body = f"""t{level + 1} = Loop(size, yes, s{level + 1}) <body = b
            (int64 i{level}, bool c{level}, float[] s{level}) => (bool go{level}, float[] t{level})
            {{ go{level} = Identity(c{level}) {body} }}>"""
    return f"""g (float[n] x) => (float[] t{depth}) <bool yes = {{1}}>
        {{ size = Size(x) s{depth} = Relu(x) {body} }}"""


def test_nested_loops_multiply():
    assert_like_runtime(nested_loops(3), *SIZES)


def test_loops_nested_past_reason_are_refused(monkeypatch):
    monkeypatch.setattr("liverange.frontends.onnx.context.MAX_REPEATED_NODES", 2000)
    with pytest.raises(LimitError, match="loops"):
        graph_of(nested_loops(20))


SCAN = """g (float[2] h, float[3, n, 2] x) => (float[] last, float[] rows) {
    last, rows = Scan(h, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [%d],
        body = b (float[] s, float[] slice) => (float[] next, float[] row) {
            next = Relu(s) row = Add(slice, s) }> }"""


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_scan(axis):
    assert_like_runtime(SCAN % axis, *SIZES)


def test_the_first_scan_has_a_batch_axis():
    text = """g (float[4, 2] h, float[4, n, 2] x) => (float[] last, float[] rows) {
        last, rows = Scan("", h, x) <num_scan_inputs = 1,
            body = b (float[2] s, float[2] slice) => (float[2] next, float[4] row) {
                next = Add(s, slice) row = Concat<axis = 0>(s, s) }> }"""
    assert_like_runtime(text, *SIZES, opset=8)


def test_sequence_map():
    text = """g (float[n] x, float[3] w) => (seq(float[]) y) {
        a = SequenceConstruct(x, w, w)
        b = SequenceConstruct(x, x, w)
        y = SequenceMap(a, b, w) <body = f (float[] p, float[] q, float[] r) => (float[] out) {
            out = Concat<axis = 0>(p, q, r, x) }> }"""
    assert_like_runtime(text, *SIZES)


def test_a_hidden_trip_count_is_never_guessed():
    model = model_of(loop("next = Concat<axis = 0>(s, item)", trips="count"))
    model.graph.input.append(model_of("g (int64 count) => () {}").graph.input[0])
    (length,) = load_onnx(model).outputs[0].shape
    (trips,) = (length - symbol("n")).symbols
    dims = {"n": 2, trips.name: 6}
    assert [(Substitution(dims)(length),)] == runtime_shapes(model, dims, count=np.array(6))


def plain_plan(text, n):
    return liverange.plan(model_of(text), {"n": n}, target="plain")


def test_a_branchs_own_peak_counts_where_it_is_taken():
    wide = "w = Concat<axis = 0>(x, x, x, x) a = ReduceSum(w)"
    text = on_length(wide, "b = ReduceSum(x)")
    row, flag, result = 2 * 4, 1, 4
    assert plain_plan(text, 3).activation_peak_bytes == 3 * row + 8 + flag  # At the comparison.
    assert plain_plan(text, 9).activation_peak_bytes == 9 * row + flag + result + 4 * 9 * row
    either = plain_plan(on_data(wide, "b = ReduceSum(x)"), 3)
    assert either.activation_peak_bytes == 3 * row + flag + result + 4 * 3 * row
    assert any("the larger is counted" in warning for warning in either.warnings)
    assert either.accuracy == "upper_bound"


def test_a_growing_loop_peaks_in_its_last_trip():
    plan = plain_plan(loop("t = Concat<axis = 0>(s, x) next = Relu(t)", trips="five"), 10)
    x, last = 4 * 10, 4 * 60
    # The state that enters the last trip is counted at the size of the loop's result.
    assert plan.activation_peak_bytes == x + last + 2 * last + 1


def test_a_constant_in_a_loop_is_one_weight():
    def weight_bytes(body):
        return plain_plan(loop(body), 10).weight_bytes

    with_constant = "k = Constant<value = float[3] {1, 2, 3}>() next = Concat<axis = 0>(s, k)"
    assert weight_bytes(with_constant) == weight_bytes("next = Concat<axis = 0>(s, x)") + 12


def test_any_operator_with_a_subgraph_keeps_its_captures_and_weights():
    @register("Search", domain="com.example")
    class Search(Op):
        def infer(self, ctx, x):
            return x

    graph = graph_of(
        """g (float[n] x, float[2] outer) => (float[] y) {
        y = com.example.Search(x) <step = s () => (float[] t) <float[2] w = {1, 2}> {
            t = Add(outer, w) }> }"""
    )
    assert graph.outputs[0].shape == (symbol("n"),)
    assert [tensor.name for tensor in graph.nodes[0].reads] == ["x", "outer", "Search#0/step/w"]


def test_a_bodys_tensors_are_in_the_table_and_in_the_arena():
    model = model_of(on_data("w = Concat<axis = 0>(x, x) a = ReduceSum(w)", "b = ReduceSum(x)"))
    plan = liverange.plan(model, {"n": 10}, target="plain")
    assert [step.op for step in plan.steps] == ["Concat", "ReduceSum", "ReduceSum", "If"]
    rows = {
        row.name: (row.bytes, row.first_step, row.last_step, row.buffer) for row in plan.tensors
    }
    assert rows["If#0/then_branch/w"] == (160, 0, 1, "If#0/then_branch/w")
    assert rows["If#0/else_branch/b"] == (4, 2, 2, "y")
    assert (rows["x"], rows["y"]) == ((80, 0, 3, "x"), (4, 0, 3, "y"))
    placed = {buffer.id: buffer for buffer in liverange.pack(plan).buffers}
    inner, x = placed["If#0/then_branch/w"], placed["x"]
    assert inner.offset + 160 <= x.offset or x.offset + 80 <= inner.offset
    again = liverange.plan(model, {"n": 10}, target="plain", order=[s.node for s in plan.steps])
    assert again.steps == plan.steps
