"""Indexing, layout, reductions and the other plain operators against onnxruntime."""

import itertools

import numpy as np
import pytest

from liverange.frontends.onnx.importer import load_onnx
from liverange.ir.ops.base import find_op

from support.operators import (
    at_bounds,
    case,
    check,
    conflict,
    expect_like_runtime,
    floats,
    inferred,
    ints,
    node_model,
    ones,
    text_model,
)

X = "float[b,n,m]"
TABLE = np.arange(12).reshape(3, 4)
ENDS = [-(2**63), -9, -3, -1, 0, 2, 9, 2**31 - 1, 2**63 - 1]


@pytest.mark.parametrize("step", [1, 2, 3, -1, -2])
def test_slices(step):
    nodes = f"step = Constant<value_ints=[{step}]>() axis = Constant<value_ints=[0]>()"
    nodes += " known = Constant<value_ints=[0, 1, 2, 3, 4]>()"
    nodes += "".join(f" e{i} = Constant<value_ints=[{end}]>()" for i, end in enumerate(ENDS))
    for i, j in itertools.product(range(len(ENDS)), repeat=2):
        nodes += f" y{i}{j} = Slice(x, e{i}, e{j}, axis, step)"
        nodes += f" z{i}{j} = Slice(known, e{i}, e{j}, axis, step)"
    expect_like_runtime(text_model("(float[n] x)", nodes), [{"n": n} for n in range(1, 12)])


@pytest.mark.parametrize(
    ("op", "inputs", "options"),
    [
        case("Add", "float[n,1]", "float[m]"),
        case("Mul", "float[b,n]", "float[m]"),
        case("Where", "bool[n,1,1]", "int32[m,1]", "int32[b]"),
        case("Max", "float[n]", "float[m,1]", "float"),
        case("Less", "float[n]", "float[5]"),
        case("Pow", "float[n]", "int64[b,1]"),
        case("IsNaN", X),
        case("Cast", X, to=10),
        case("CastLike", X, "int8[1]"),
        case("Clip", ints(-4, 2, 9), np.int64(0), np.int64(5)),
        case("MatMul", "float[b,1,n,4]", "float[3,4,m]"),
        case("MatMul", "float[n]", "float[b,m,2]"),
        case("Gemm", "float[4,n]", "float[m,4]", "float[m]", transA=1, transB=1),
        case("Einsum", "float[b,n,4]", "float[4,m]", equation="...ik,kj"),
        case("Einsum", "float[b,n,n]", equation="bii->ib"),
        case("Reshape", X, ints(0, -1)),
        case("Reshape", X, ints(-1, 0, 2)),
        case("Reshape", X, ints(2, 2, 3)),
        case("Reshape", X, shape=[0, -1], opset=4),
        case("Flatten", X, axis=-1),
        case("Flatten", X, axis=3),
        case("Squeeze", X, ints(0)),
        case("Squeeze", "float[1,3,1]"),
        case("Unsqueeze", X, ints(-1, 0)),
        case("Unsqueeze", X, axes=[1], opset=11),
        case("Transpose", X),
        case("Transpose", TABLE, perm=[1, 0]),
        case("Expand", "float[n,1]", ints(2, 1, 3)),
        case("Concat", "float[b,n]", "float[b,m]", axis=-1),
        case("Concat", "float[b,n]", "float[b,m]", axis=0),
        case("Split", "float[b,n]", axis=1, num_outputs=3, outputs=3),
        case("Split", "float[b,n]", axis=1, outputs=2, opset=13),
        case("Split", "float[b,n]", ints(2, 3), axis=1, outputs=2),
        case("Split", ints(5, 6, 7), split=[1, 2], outputs=2, opset=11),
        case("Slice", X, starts=[1], ends=[-1], axes=[2], opset=9),
        case("Shape", X, start=-2),
        case("Size", X),
        case("Range", np.int64(10), np.int64(2), np.int64(-3)),
        case("Range", np.float32(0), np.float32(0.9), np.float32(0.1)),
        case("ReduceSum", X, ints(-1, 0), keepdims=0),
        case("ReduceSum", X, noop_with_empty_axes=1),
        case("ReduceProd", TABLE, ints(1), keepdims=0),
        case("ReduceMax", X, axes=[1], opset=13),
        case("ArgMax", X, axis=-1, keepdims=0),
        case("Softmax", X),
        case("CumSum", ints(1, 2, 3), np.int64(0)),
        case("Gather", X, "int64[m,2]", axis=1, may_allow_more=True),
        case("Gather", X, np.int64(-3), axis=1),
        case("Gather", X, ints(0, 4), axis=-1),
        case("Gather", TABLE, ints(-1, 0), axis=1),
        case("Gather", ints(4, 5, 6), np.int64(1)),
        case("GatherElements", "float[b,5]", "int64[b,n]", axis=1),
        case("GatherElements", TABLE, ints([2, 0], [-1, 1])),
        case("GatherND", "float[b,5,n,m]", "int64[b,3,1]", batch_dims=1),
        case("GatherND", TABLE, ints([2, 0], [1, 3])),
        case("GatherND", TABLE, ints([2], [0])),
        case("ScatterND", TABLE, ints([2, 0], [2, 0]), ints(5, 6), reduction="add"),
        case("ScatterND", TABLE, ints([1]), ints([9, 8, 7, 6])),
        case("ScatterElements", TABLE, ints([3], [0]), ints([50], [60]), axis=1),
        case("Trilu", X, np.int64(1)),
        case("OneHot", "int64[b,n]", np.int64(5), floats(0, 1), axis=1),
        case("TopK", X, ints(3), axis=1, outputs=2),
        case("TopK", X, k=2, outputs=2, opset=9),
        case("NonZero", ints([0, 3], [4, 0])),
        case("Compress", "float[b,3]", np.array([True, False, True]), axis=1),
        case("Unique", ints(2, 1, 2), outputs=4),
        case("Det", "float[b,n,m]"),
        case("EyeLike", "float[n,m]", dtype=7),
        case("RandomNormalLike", X, dtype=11),
        case("RandomUniform", shape=[2, 3]),
        case("Bernoulli", X),
        case("Multinomial", "float[b,n]", sample_size=4),
        case("Dropout", X, outputs=2),
        case("SoftmaxCrossEntropyLoss", "float[b,3,n]", "int64[b,n]", reduction="none", outputs=2),
        case("NegativeLogLikelihoodLoss", "float[b,3]", "int64[b]"),
        case("HannWindow", np.int64(9)),
        case("MelWeightMatrix", *ints(8, 16, 8192), *floats(0, 4096)),
        case("DFT", "float[b,n,1]", onesided=1),
        case("DFT", "float[b,n,m,2]", np.int64(6), opset=17),
        case("STFT", "float[b,n,1]", np.int64(2), ones(5)),
        case("STFT", "float[b,n,1]", np.int64(3), None, np.int64(4), onesided=0),
        case("StringConcat", "string[n,1]", "string[m]"),
        case("StringNormalizer", "string[n]"),
        case(
            "TfIdfVectorizer",
            "int64[b,n]",
            mode="TF",
            min_gram_length=1,
            max_gram_length=1,
            max_skip_count=0,
            ngram_counts=[0],
            ngram_indexes=[0, 4],
            pool_int64s=[0, 1],
        ),
    ],
)
def test_against_onnxruntime(op, inputs, options):
    check(op, *inputs, **options)


@pytest.mark.parametrize(
    ("op", "inputs", "options"),
    [
        case("NonZero", "bool[b,n]"),
        case("NonZero", "bool"),
        case("Compress", X, "bool[m]"),
        case("Compress", X, "bool[m]", axis=1),
        case("Unique", "int64[b,n]", outputs=4),
        case("Unique", "int64[b,n]", axis=1, outputs=4),
        case("com.microsoft.Unique", "float[n]", outputs=3),
        case("NonMaxSuppression", "float[b,n,4]", "float[b,3,n]", ints(2), floats(0.5)),
        case("NonMaxSuppression", "float[b,n,4]", "float[b,3,n]"),
        case("Slice", X, "int64[1]", "int64[1]", ints(1)),
        case("StringSplit", "string[n]", maxsplit=2, outputs=2),
        case("ConstantOfShape", "int64[2]"),
    ],
)
def test_sizes_that_data_decides_stay_within_their_bounds(op, inputs, options):
    check(op, *inputs, exact=False, **options)


@pytest.mark.parametrize(
    ("op", "inputs", "bound"),
    [
        ("NonZero", ["bool[b,n]"], "b*n"),
        ("Unique", ["int64[b,n]"], "b*n"),
        ("Compress", ["float[n]", "bool[m]"], "min(m, n)"),
        ("TopK", ["float[b,n]", "int64[1]"], "n"),
        ("NonMaxSuppression", ["float[b,n,4]", "float[b,3,n]", ints(7)], "3*b*min(n, 7)"),
    ],
)
def test_bounds_are_tight(op, inputs, bound):
    symbols = load_onnx(node_model(op, *inputs)).symbols.values()
    assert [str(symbol.unknown.bound) for symbol in symbols if symbol.unknown] == [bound]


@pytest.mark.parametrize(
    ("op", "inputs", "options", "dtypes"),
    [
        ("Gather", [ints(0)], {}, ["float16"]),
        ("Conv", [ones(1, 1, 1, dtype=np.float16)], {}, ["float16"]),
        ("TopK", [ints(1)], {"outputs": 2}, ["float16", "int64"]),
        ("NonZero", [], {}, ["int64"]),
        ("LayerNormalization", [ones(2, dtype=np.float16)], {"outputs": 2}, ["float16", "float32"]),
        ("Reshape", ["int64[n]"], {}, ["float16"]),
        ("ReduceSum", [], {}, ["float16"]),
    ],
)
def test_dtypes_outlive_an_unknown_rank(op, inputs, options, dtypes):
    assert inferred(op, "float16[]", *inputs, **options) == [f"{dtype}[...]" for dtype in dtypes]


@pytest.mark.parametrize("rank", [2, 3, 4])
def test_a_shape_from_data_keeps_the_count_of_elements_at_its_bounds(rank):
    nodes = "four = Constant<value_ints=[4]>() shape = Concat<axis=0>(four, rest)"
    graph = load_onnx(
        text_model(f"(float[6,8] x, int64[{rank}] rest)", nodes + " y = Reshape(x, shape)")
    )
    assert at_bounds(graph.nodes[-1].writes[0].type.size) == 48


def test_an_index_outside_its_axis():
    assert conflict("Gather", "float[3]", ints(1, -4)) == "index -4 is outside an axis of size 3"


@pytest.mark.parametrize("name", ["Bernoulli", "Dropout", "Multinomial", "RandomUniformLike"])
def test_random_operators_are_marked(name):
    assert find_op(name).random


def test_every_operator_of_the_default_domain_has_a_rule():
    import onnx

    schemas = [s for s in onnx.defs.get_all_schemas_with_history() if s.since_version <= 29]
    assert [s.name for s in schemas if not s.domain and not find_op(s.name)] == []


@pytest.mark.parametrize(
    ("op", "inputs", "options", "expected"),
    [
        ("Gemm", ["float[b,n,5]", "float[7,5]"], {"transB": 1}, "float32[b, n, 7]"),
        ("GroupedMatMul", ["float[n,4]", ones(3, 4, 6), "int64[n,2]"], {}, "float32[n, 2, 6]"),
        ("Pack", ["uint8[b,8]"], {"bits": 3}, "uint8[b, 3]"),
        ("Pack", ["uint8[11]"], {"radix": 3, "group_size": 5}, "uint8[3]"),
        ("Unpack", ["uint8[b,3]", np.int64(8)], {"bits": 3}, "uint8[b, 8]"),
        ("BitCast", ["float[n]"], {"to": 6}, "int32[n]"),
        ("DFT", ["float[b,5,2]"], {"onesided": 1, "inverse": 1}, "float32[b, 8, 1]"),
    ],
)
def test_newer_than_onnxruntime(op, inputs, options, expected):
    """The expected types are worked from the operators' specifications."""
    assert inferred(op, *inputs, opset=29, **options) == [expected]
