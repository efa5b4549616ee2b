"""Retired operators, the rarer ones of com.microsoft, maps, and TensorRT's and QONNX's."""

import numpy as np
import pytest
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import liverange as lr
from liverange.frontends.onnx.context import rule_for
from liverange.frontends.onnx.embedded import COMPILED

from support.operators import case, check, inferred, ints, node_model, ones, session_of

MS = "com.microsoft"
STREAMS = "float[b,n,4,8]"
HASHES = (ints(3, 5, 7), ints(11, 13, 17, 19))
NGRAMS = {"max_ngram_size": 3, "n_head_per_ngram": 2, "pad_id": 0}


def test_every_operator_of_onnxruntime_has_a_rule():
    known = {(schema.name, schema.domain) for schema in get_all_operator_schema()}
    assert {name for name, domain in known if not rule_for(name, domain)} == set(COMPILED)


@pytest.mark.parametrize(
    ("op", "inputs", "options"),
    [
        case("Crop", "float[b,2,n,m]", border=[1, 2, 0, 1], opset=9),
        case("Crop", "float[b,2,n,m]", border=[1, 2, 0, 1], scale=[3, 2], opset=9),
        case("DynamicSlice", "float[b,n]", ints(1), ints(-1), ints(1), opset=9),
        case("Scale", "float[b,n]", scale=2.0, opset=9),
        case(f"{MS}.SampleOp", "float[b,n]"),
        case(f"{MS}.MurmurHash3", "int32[b,n]"),
        case(f"{MS}.MurmurHash3", "int32[b,n]", positive=0),
        case(f"{MS}.EngramGate", STREAMS, STREAMS, "float[b,n,8]", ones(4, 8), ones(4, 8)),
        case(f"{MS}.HyperConnectionPreMix", STREAMS, "float[b,n,4]"),
        case(f"{MS}.HyperConnectionPreMix", "float[b,n,32]", "float[b,n,4]", num_branches=4),
        case(f"{MS}.HyperConnectionPostMix", STREAMS, "float[b,n,8]", "float[b,n,4]"),
        case(f"{MS}.MoEGroupRouter", "float[b,n,8]", ones(8), top_k=2, n_group=2, topk_group=1),
        case(f"{MS}.NGramHashMapping", "int64[b,n]", *HASHES, outputs=2, **NGRAMS),
        case(f"{MS}.WordConvEmbedding", "int32[n,5]", ones(6, 1, 2, 3), ones(6), ones(4, 3)),
        case(f"{MS}.DynamicTimeWarping", "float[n,m]", exact=False),
        case(f"{MS}.BifurcationDetector", "int64[n]", "int64[m]", ints(0), outputs=2),
        case(
            f"{MS}.AttnLSTM",
            *("float[n,1,3]", ones(1, 8, 7), ones(1, 8, 2), None, None, None, None, None),
            *(ones(1, 2, 5), ones(1, 4, 5), ones(1, 5), "float[1,m,4]"),
            hidden_size=2,
            outputs=3,
        ),
    ],
)
def test_beside_onnxruntime(op, inputs, options):
    check(op, *inputs, **options)


NMS = ("float[b,90,4]", "float[b,90,7]")


@pytest.mark.parametrize(
    ("op", "inputs", "options", "want"),
    [
        ("PRelu", ("float[b,5,7,7]", ones(5)), {"opset": 6}, ["float32[b, 5, 7, 7]"]),
        (
            "TRT.EfficientNMS_TRT",
            NMS,
            {"max_output_boxes": 25, "outputs": 4},
            ["int32[b, 1]", "float32[b, 25, 4]", "float32[b, 25]", "int32[b, 25]"],
        ),
        (
            "BatchedNMSDynamic_TRT",
            ("float[b,90,1,4]", NMS[1]),
            {"keepTopK": 9, "outputs": 4},
            ["int32[b, 1]", "float32[b, 9, 4]", "float32[b, 9]", "float32[b, 9]"],
        ),
        (
            "PyramidROIAlign_TRT",
            (NMS[0], "float[b,6,n,n]"),
            {"pooled_size": 7},
            ["float32[b, 90, 6, 7, 7]"],
        ),
        ("trt.TRT_FP8QuantizeLinear", ("float[n]", ones()), {}, ["float8e4m3fn[n]"]),
        ("trt.TRT_FP8DequantizeLinear", ("uint8[n]", ones(dtype=np.float16)), {}, ["float16[n]"]),
        (
            "trt.TRT_FP4DynamicQuantize",
            ("float[n,64]", ones()),
            {"axis": -1, "block_size": 16, "scale_type": 17, "outputs": 2},
            ["float4e2m1[n, 64]", "float8e4m3fn[n, 4]"],
        ),
        ("onnx.brevitas.Quant", ("float[n,3]", ones(), ones(), ones()), {}, ["float32[n, 3]"]),
        ("qonnx.custom_op.general.BipolarQuant", ("float[n,3]", ones()), {}, ["float32[n, 3]"]),
        (
            "qonnx.custom_op.general.QuantAvgPool2d",
            ("float[b,8,8,3]",),
            {"kernel": 2, "stride": 2, "data_layout": "NHWC"},
            ["float32[b, 4, 4, 3]"],
        ),
        (f"{MS}.Rfft", ("float[b,16]",), {}, ["float32[b, 9, 2]"]),
        (f"{MS}.Irfft", ("float[b,9,2]",), {}, ["float32[b, 16]"]),
        (f"{MS}.BitmaskDropout", ("float[5,13]",), {"outputs": 2}, ["float32[5, 13]", "uint32[3]"]),
        (f"{MS}.ReduceSumInteger", ("uint8[b,n]",), {"axes": [1], "keepdims": 0}, ["uint32[b]"]),
        (f"{MS}.MatMulFpQ4", ("float[b,32]", "uint8[99]", ints(32, 5)), {}, ["float32[b, 5]"]),
        (
            f"{MS}.RouterGateUpProj",
            ("float16[b,8]", "float16[8,26]"),
            {"router_size": 6, "outputs": 2},
            ["float16[b, 6]", "float16[b, 10]"],
        ),
        (
            f"{MS}.SparseAttentionIndexer",
            ("float[b,n,32]", "float[b,n,8]", ones(8), ones(8), None, None, None, "float[b,m,8]"),
            {"policy_mode": "qsa", "token_budget": 16, "compress_ratio": 4, "outputs": 2},
            ["int32[b, n, 19]", "float32[b, m + n, 8]"],
        ),
    ],
)
def test_by_their_definitions(op, inputs, options, want):
    assert inferred(op, *inputs, **options) == want


@pytest.mark.parametrize(
    ("labels", "key_bytes"),
    [({"classlabels_int64s": [0, 1, 2]}, 8), ({"classlabels_strings": ["a", "b", "c"]}, 32)],
)
def test_a_classifier_that_ends_in_maps_has_a_size(labels, key_bytes):
    own = {name.replace("int64s", "ints"): values for name, values in labels.items()}
    model = node_model(
        "ai.onnx.ml.LinearClassifier",
        "float[n,2]",
        outputs=2,
        coefficients=[1.0] * 6,
        intercepts=[0.0] * 3,
        **own,
    )
    model.graph.node.append(
        helper.make_node("ZipMap", ["y1"], ["maps"], domain="ai.onnx.ml", **labels)
    )
    model.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in ("y0", "maps"))
    found, maps = session_of(model).run(None, {"x0": ones(5, 2)})
    plan = lr.plan(model, {"n": 5}, target="plain", budget="1MiB")
    sizes = {tensor.name: tensor.bytes for tensor in plan.tensors}
    assert (plan.accuracy, plan.fits) == ("exact", True)
    assert sizes["y0"] == len(found) * key_bytes
    assert sizes["maps"] == sum(48 + len(each) * (40 + key_bytes) for each in maps)


def test_a_map_as_an_input():
    model = node_model(
        "ai.onnx.ml.DictVectorizer", "map(string, double)", string_vocabulary=["a", "b"]
    )
    plan = lr.plan(model, target="plain")
    assert (plan.tensors[-1].shape, plan.tensors[-1].dtype) == ([1, 2], "float64")
    assert plan.accuracy == "lower_bound" and len(plan.warnings) == 1
