"""Norms, recurrent layers, attention, quantised and classical operators against onnxruntime."""

import numpy as np
import pytest

from support.operators import (
    BINDINGS,
    case,
    check,
    conflict,
    expect_like_runtime,
    flops,
    inferred,
    ints,
    ones,
    text_model,
)

MS, ML = "com.microsoft.", "ai.onnx.ml."
TOKENS, IMAGE, ROWS = "float[b,n,8]", "float[b,4,n,m]", "float[n,2]"
BYTE, UNIT = np.uint8(0), np.float32(1)
SCALED = (UNIT, BYTE)
BYTES = ones(8, 6, dtype=np.uint8)
PAST = ("float[b,2,m,4]", "float[b,2,m,4]")


@pytest.mark.parametrize(
    ("op", "inputs", "options"),
    [
        case("LayerNormalization", "float[b,n,m]", ones(5), outputs=3),
        case("LayerNormalization", "float16[b,n,8]", "float16[n,8]", axis=1, outputs=3),
        case("RMSNormalization", TOKENS, ones(8), opset=23),
        case("SimplifiedLayerNormalization", TOKENS, ones(8), outputs=2),
        case("BatchNormalization", IMAGE, *[ones(4)] * 4),
        case("BatchNormalization", IMAGE, *[ones(4)] * 4, training_mode=1, outputs=3),
        case("InstanceNormalization", IMAGE, ones(4), ones(4)),
        case("GroupNormalization", IMAGE, ones(4), ones(4), num_groups=2),
        case("LRN", IMAGE, size=3),
        case(MS + "SkipLayerNormalization", TOKENS, TOKENS, ones(8), outputs=[0, 3]),
        case(MS + "SkipSimplifiedLayerNormalization", TOKENS, TOKENS, ones(8), outputs=[0, 3]),
        case(
            MS + "EmbedLayerNormalization",
            "int32[b,n]",
            None,
            ones(9, 8),
            ones(12, 8),
            None,
            ones(8),
            ones(8),
            outputs=3,
        ),
        case(
            "LSTM",
            "float[n,b,8]",
            ones(2, 12, 8),
            ones(2, 12, 3),
            direction="bidirectional",
            hidden_size=3,
            outputs=3,
        ),
        case(
            "GRU",
            "float[n,b,8]",
            ones(1, 9, 8),
            ones(1, 9, 3),
            None,
            None,
            ones(1, 2, 3),
            hidden_size=3,
            outputs=2,
        ),
        case("RNN", "float[n,b,8]", ones(1, 3, 8), ones(1, 3, 3), hidden_size=3, outputs=[1]),
        case(
            MS + "DynamicQuantizeLSTM",
            "float[n,b,8]",
            ones(1, 8, 12, dtype=np.uint8),
            ones(1, 3, 12, dtype=np.uint8),
            *[None] * 5,
            *[ones(1), ones(1, dtype=np.uint8)] * 2,
            hidden_size=3,
            outputs=3,
        ),
        case(
            MS + "LinearAttention",
            TOKENS,
            "float[b,n,4]",
            "float[b,n,6]",
            q_num_heads=4,
            kv_num_heads=2,
            update_rule="linear",
            outputs=2,
        ),
        case(
            MS + "GatedDeltaNet",
            "float[b,n,2,4]",
            "float[b,n,2,4]",
            "float[b,n,4,3]",
            None,
            None,
            None,
            "float[b,4,3,4]",
            update_rule="linear",
            outputs=3,
        ),
        case(
            MS + "GatedDeltaNet",
            "float[n,28]",
            *[None] * 5,
            "float[1,4,3,4]",
            update_rule="linear",
            outputs=2,
        ),
    ],
)
def test_norms_and_recurrent_layers(op, inputs, options):
    check(op, *inputs, **options)


@pytest.mark.parametrize(
    ("op", "inputs", "options"),
    [
        case("Attention", "float[b,4,n,8]", "float[b,2,m,8]", "float[b,2,m,6]", opset=23),
        case(
            "Attention",
            "float[b,n,16]",
            TOKENS,
            TOKENS,
            None,
            *PAST,
            q_num_heads=4,
            kv_num_heads=2,
            outputs=4,
            opset=23,
        ),
        case(
            "RotaryEmbedding",
            "float[b,2,n,4]",
            ones(9, 2),
            ones(9, 2),
            "int64[b,n]",
            opset=23,
            may_allow_more=True,
        ),
        case(MS + "RotaryEmbedding", TOKENS, "int64[b,n]", ones(32, 2), ones(32, 2)),
        case(
            MS + "Attention", TOKENS, ones(8, 14), ones(14), num_heads=2, qkv_hidden_sizes=[4, 4, 6]
        ),
        case(
            MS + "Attention",
            TOKENS,
            ones(8, 24),
            ones(24),
            None,
            "float[2,b,2,m,4]",
            num_heads=2,
            outputs=2,
        ),
        case(MS + "QAttention", "uint8[b,n,8]", BYTES, ones(6), UNIT, UNIT, num_heads=2),
        case(MS + "MultiHeadAttention", TOKENS, "float[b,m,8]", "float[b,m,6]", num_heads=2),
        case(MS + "MultiHeadAttention", TOKENS, *PAST, num_heads=2),
        case(MS + "MultiHeadAttention", *[TOKENS] * 3, *[None] * 3, *PAST, num_heads=2, outputs=3),
    ],
)
def test_attention(op, inputs, options):
    check(op, *inputs, **options)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("has_room", [False, True])
def test_grouped_query_attention_grows_its_cache_or_fills_it(packed, has_room):
    model = text_model(
        f"(float[1,n,{64 if packed else 32}] q, float[1,n,16] k, "
        f"float[1,2,{64 if has_room else 'm'},8] cache, float[m] past)",
        f"""
        old = Shape(past)
        new = Shape<start=1, end=2>(q)
        both = Add(old, new)
        total = Cast<to=6>(both)
        one = Constant<value=int32[1] {{1}}>()
        last = Sub(total, one)
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(
            q, {'"", ""' if packed else "k, k"}, cache, cache, last, total)
        """,
    )
    expect_like_runtime(model, BINDINGS)


def test_a_cache_length_from_data_is_bounded_by_the_new_tokens():
    cache = "float[1,2,m,8]"
    inputs = ("float[1,n,64]", None, None, cache, cache, "int32[1]", "int32")
    types = inferred(MS + "GroupQueryAttention", *inputs, num_heads=4, kv_num_heads=2, outputs=3)
    assert types[1] == "float32[1, 2, GroupQueryAttention_0_size + m, 8]"


@pytest.mark.parametrize(
    ("op", "inputs", "options"),
    [
        case("QuantizeLinear", TOKENS, UNIT),
        case("QuantizeLinear", TOKENS, UNIT, np.int8(0)),
        case("QuantizeLinear", TOKENS, UNIT, output_dtype=5),
        case("DequantizeLinear", "int8[b,n]", np.float16(1)),
        case("DynamicQuantizeLinear", TOKENS, outputs=3),
        case("MatMulInteger", "uint8[b,n,8]", BYTES),
        case("QLinearMatMul", "uint8[b,n,8]", *SCALED, BYTES, *SCALED, *SCALED),
        case(MS + "DynamicQuantizeMatMul", TOKENS, BYTES, UNIT),
        case(MS + "MatMulIntegerToFloat", "uint8[b,n,8]", BYTES, UNIT, UNIT),
        case(MS + "QGemm", "uint8[n,6]", *SCALED, BYTES, *SCALED, transB=1),
        case(MS + "QGemm", "uint8[n,8]", *SCALED, BYTES, *SCALED, None, *SCALED),
        case(
            MS + "MatMulNBits",
            "float[b,n,32]",
            ones(6, 2, 8, dtype=np.uint8),
            ones(6, 2),
            K=32,
            N=6,
            block_size=16,
        ),
        case(
            MS + "MatMulBnb4",
            "float[b,n,32]",
            ones(96, dtype=np.uint8),
            ones(12),
            K=32,
            N=6,
            block_size=16,
            quant_type=1,
        ),
        case(
            MS + "GatherBlockQuantized",
            ones(9, 16, dtype=np.uint8),
            "int64[b,n]",
            ones(9, 2),
            block_size=16,
        ),
        case(MS + "QLinearAdd", "uint8[n,1]", *SCALED, "uint8[m]", *SCALED, *SCALED),
        case(MS + "QLinearSigmoid", "uint8[b,n]", *SCALED, *SCALED),
        case(MS + "QLinearWhere", "bool[b,1]", *["uint8[n]", *SCALED] * 2, *SCALED),
        case(MS + "QLinearConcat", *SCALED, "uint8[b,n]", *SCALED, "uint8[b,m]", *SCALED, axis=1),
        case(MS + "FusedGemm", "float[8,n]", ones(8, 6), transA=1, activation="Relu"),
        case(MS + "FusedMatMul", TOKENS, "float[b,m,8]", transB=1),
        case(
            MS + "FusedMatMul",
            "float[8,b,n]",
            "float[8,b,m]",
            transA=1,
            transBatchA=1,
            transBatchB=1,
        ),
        case(MS + "BiasGelu", TOKENS, ones(8)),
        case(MS + "QuickGelu", TOKENS),
        case(MS + "CDist", ROWS, "float[m,2]", metric="euclidean"),
        case(MS + "ExpandDims", TOKENS, np.int32(-1)),
        case(MS + "Range", np.int64(2), np.int64(7)),
    ],
)
def test_quantised_and_fused(op, inputs, options):
    check(op, *inputs, **options)


STUMP = {
    "nodes_treeids": [0],
    "nodes_nodeids": [0],
    "nodes_featureids": [0],
    "nodes_modes": ["LEAF"],
    "nodes_values": [0.0],
    "nodes_truenodeids": [0],
    "nodes_falsenodeids": [0],
}
LEAF = {"treeids": [0], "nodeids": [0], "ids": [0], "weights": [1.0]}


@pytest.mark.parametrize(
    ("op", "inputs", "options"),
    [
        case(ML + "Scaler", "int64[n,2]", offset=[0.0], scale=[2.0]),
        case(ML + "Binarizer", ROWS),
        case(ML + "LabelEncoder", "int64[n]", keys_int64s=[0], values_strings=["a"]),
        case(ML + "CategoryMapper", "string[n]", cats_int64s=[0], cats_strings=["a"]),
        case(ML + "OneHotEncoder", "int64[b,n]", cats_int64s=[0, 1, 5]),
        case(ML + "ArrayFeatureExtractor", TOKENS, "int64[m]"),
        case(ML + "ArrayFeatureExtractor", "float[8]", ints(1, 2)),
        case(ML + "FeatureVectorizer", ROWS, ROWS, inputdimensions=[2, 2]),
        case(ML + "LinearRegressor", ROWS, coefficients=[1.0] * 6, intercepts=[0.0] * 3, targets=3),
        case(
            ML + "LinearClassifier",
            ROWS,
            coefficients=[1.0] * 2,
            intercepts=[0.0],
            classlabels_ints=[0, 1],
            outputs=2,
        ),
        case(
            ML + "SVMClassifier",
            ROWS,
            classlabels_ints=[0, 1, 2, 3],
            vectors_per_class=[1] * 4,
            support_vectors=[1.0] * 8,
            coefficients=[1.0] * 12,
            rho=[0.0] * 6,
            kernel_params=[1.0] * 3,
            outputs=2,
        ),
        case(
            ML + "TreeEnsembleRegressor",
            ROWS,
            n_targets=2,
            **STUMP,
            **{f"target_{key}": value for key, value in LEAF.items()},
        ),
        case(
            ML + "TreeEnsembleClassifier",
            ROWS,
            classlabels_strings=["a", "b", "c"],
            outputs=2,
            **STUMP,
            **{f"class_{key}": value for key, value in LEAF.items()},
        ),
    ],
)
def test_classical(op, inputs, options):
    check(op, *inputs, **options)


@pytest.mark.parametrize(
    ("op", "inputs", "options", "expected"),
    [
        ("BiasSplitGelu", [TOKENS, ones(8)], {}, "float32[b, n, 4]"),
        ("MultiHeadAttention", ["float[b,n,2,3,4]"], {"num_heads": 2}, "float32[b, n, 8]"),
        ("PackedMultiHeadAttention", ["float[n,2,3,4]"], {"num_heads": 2}, "float32[n, 8]"),
        ("QOrderedMatMul", ["int8[b,n,8]", UNIT, "int8[8,6]"], {}, "int8[b, n, 6]"),
        (
            "VarlenCausalConvWithState",
            [ROWS, None, None, None, "float[b,2,3]"],
            {},
            "float32[n, 2]",
        ),
        ("PackedAttention", ["float[n,8]", ones(8, 18)], {"num_heads": 2}, "float32[n, 6]"),
        ("RestorePadding", ["float[m,8]", "int32[b,n]"], {}, "float32[b, n, 8]"),
        ("RelativePositionBias", [ones(32, 4), *ints(5, 7)], {}, "float32[1, 4, 5, 7]"),
        (
            "PagedAttention",
            ["float[n,64]", None, None, *["float[m,16,2,8]"] * 2],
            {"num_heads": 4, "kv_num_heads": 2},
            "float32[n, 32]",
        ),
        ("MatMulNBitsQkv", [TOKENS], {"K": 8, "Nq": 12, "Nkv": 4}, "float32[b, n, 12]"),
    ],
)
def test_operators_without_a_cpu_kernel(op, inputs, options, expected):
    """The expected types are worked from onnxruntime's schemas."""
    assert inferred(MS + op, *inputs, **options) == [expected]


def test_heads_that_do_not_divide_the_width():
    reason = conflict(MS + "MultiHeadAttention", TOKENS, TOKENS, TOKENS, num_heads=3)
    assert reason == "the hidden size must be a multiple of 3"


def test_attention_flops_are_its_two_products():
    inputs = ("float[3,4,5,8]", "float[3,2,5,8]", "float[3,2,5,6]", None)
    past = ("float[3,2,7,8]", "float[3,2,7,6]")
    scores = 3 * 4 * 5 * (7 + 5)
    assert flops("Attention", *inputs, *past, opset=23) == 2 * scores * 8 + 2 * scores * 6
