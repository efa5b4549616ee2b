"""Reading and writing .tflite files, held to the schema's code in TFLite Micro's package."""

import pickle
import random
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import flatbuffers
import numpy as np
import pytest
from tflite_micro.tensorflow.lite.micro.python import schema_py_generated as schema

import liverange as lr
from liverange.frontends.tflite.model import Model
from liverange.frontends.tflite.reader import read_bytes
from liverange.frontends.tflite.writer import serialized
from liverange.support.errors import FileError, GraphError, LimitError, UsageError

from support.tflite_nets import Net, random_net
from support.tflite_operators import single

EXAMPLES = Path(__file__).parents[2] / "examples"


def unpacked(data):
    return schema.ModelT.InitFromPackedBuf(data, 0)


def repacked(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def small():
    net = Net()
    net.unary("RELU", net.conv(net.input((1, 8, 8, 3)), 4, stride=2))
    return unpacked(serialized(net.model()))


def test_a_graph_has_the_files_names_shapes_dtypes_and_quantisation():
    model = small()
    x, weights, y, *_ = model.subgraphs[0].tensors
    x.name, y.name = b"image", b"stem/conv/Relu;stem/conv/BiasAdd"
    graph = lr.load(repacked(model))
    graph.verify()
    assert (graph.target, repr(graph.inputs[0])) == ("tflite-micro", "image: int8[1, 8, 8, 3]")
    assert [node.op.name for node in graph.nodes] == ["CONV_2D", "RELU"]
    assert (graph.nodes[0].scope, graph.nodes[0].writes[0].shape) == ("stem.conv", (1, 4, 4, 4))
    scales = graph.origin.tensors[graph.nodes[0].reads[1].name].quantization.scales
    assert scales.tolist() == weights.quantization.scale.tolist()
    assert graph.nodes[0].op.flops(graph.nodes[0]) == 2 * 64 * 27


def test_equal_names_and_missing_ones_are_told_apart():
    model = small()
    for tensor, name in zip(model.subgraphs[0].tensors, [b"a", b"a", b"a#1", None, b"\xff"]):
        tensor.name = name
    assert len({row.name for row in lr.plan(repacked(model)).tensors}) == 5


@pytest.mark.parametrize("name", ["IF", "WHILE", "VAR_HANDLE", "UNIDIRECTIONAL_SEQUENCE_LSTM"])
def test_subgraphs_and_state_make_a_sound_graph_and_every_report(name, tmp_path):
    graph = lr.load(serialized(single(name, "int8")))
    graph.verify()
    for result in (lr.plan(graph, budget="1MiB"), lr.compare(graph), lr.pack(graph)):
        assert "tflite-micro" in str(result)
        result.write_html(tmp_path / "page.html")
        result.write_csv(tmp_path / "table.csv")


def test_variables_are_state():
    rows = lr.plan(serialized(single("VAR_HANDLE", "int8"))).tensors
    assert [(row.role, row.bytes) for row in rows if row.name in "ab"] == 2 * [("state", 64)]


def test_a_rewrite_keeps_metadata_signatures_and_the_weights_alignment():
    model = small()
    model.description = b"made here"
    model.buffers.append(schema.BufferT(data=np.frombuffer(b"1.5.0", np.uint8)))
    model.metadata = [schema.MetadataT(b"min_runtime_version", len(model.buffers) - 1)]
    edges = [schema.TensorMapT(b"in", 0)], [schema.TensorMapT(b"out", 4)]
    model.signatureDefs = [schema.SignatureDefT(*edges, b"serving_default", 0)]
    source = repacked(model)
    read = read_bytes(source)
    turned = replace(read.main, tensors=read.main.tensors[::-1])
    data = serialized(replace(read, subgraphs=(turned,), offsets={turned.inputs[0]: 32}))
    new, signature = unpacked(data), unpacked(data).signatureDefs[0]
    stored = {entry.name: new.buffers[entry.buffer].data.tobytes() for entry in new.metadata}
    plan = np.array([1, 0, 5, -1, -1, -1, -1, 32], "<i4").tobytes()
    assert stored == {b"min_runtime_version": b"1.5.0", b"OfflineMemoryAllocation": plan}
    assert (signature.inputs[0].tensorIndex, signature.outputs[0].tensorIndex) == (4, 0)
    assert (new.description, new.subgraphs[0].operators[0].builtinOptions.strideH) == (
        b"made here",
        2,
    )
    assert data.index(source) % 16 == 0


def test_a_file_cut_anywhere_is_an_error_or_the_same_model():
    data = repacked(unpacked(serialized(single("VAR_HANDLE", "int8"))))
    whole = lr.plan(data).required_bytes
    for length in range(0, len(data), 29):
        try:
            assert lr.plan(lr.load(data[:length])).required_bytes == whole
            assert length > len(data) - 64  # Only a name or padding can be missing.
        except FileError:
            pass


def test_damage_anywhere_is_no_traceback():
    rng, data = random.Random(0), serialized(random_net(3, layers=(3, 3)))
    refused = 0
    for _ in range(100):
        damaged = bytearray(data)
        damaged[rng.randrange(8, len(data))] = rng.choice([0, 1, 127, 255])
        try:
            str(lr.plan(bytes(damaged), budget="1MiB"))
        except lr.LiverangeError:
            refused += 1
    assert refused > 10


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ((EXAMPLES / "encoder.onnx").read_bytes(), "not a .tflite model"),
        ((EXAMPLES / "wake_words.tflite").read_bytes()[:9000], "cut short"),
    ],
    ids=["empty", "pointer", "foreign", "truncated"],
)
def test_what_is_no_model_is_named(tmp_path, contents, words):
    (tmp_path / "model.TFLITE").write_bytes(contents)
    with pytest.raises(FileError, match=words):
        lr.load(tmp_path / "model.TFLITE")


def test_a_file_past_2_gib_is_not_read(tmp_path):
    with open(tmp_path / "huge.tflite", "wb") as file:
        file.truncate(2**31)
    with pytest.raises(LimitError, match="2 GiB"):
        lr.load(tmp_path / "huge.tflite")


def calling(*callees):
    net = Net()
    for callee in callees:
        net.add("CALL_ONCE", [], [], "CallOnceOptions", init_subgraph_index=callee)
    return net.subgraph()


@pytest.mark.parametrize(
    ("subgraphs", "error", "words"),
    [
        ([calling(1), calling(0)], GraphError, "calls itself"),
        ([calling(7)], GraphError, "lacks"),
        ([*(calling(i + 1) for i in range(2000)), calling()], LimitError, "nested"),
        ([*(calling(i + 1, i + 1) for i in range(30)), calling()], LimitError, "operators"),
    ],
)
def test_subgraphs_without_a_bound_are_refused(subgraphs, error, words):
    with pytest.raises(error, match=words):
        lr.load(serialized(Model(tuple(subgraphs))))


def test_too_many_tensors_at_once_are_refused():
    net = Net()
    inputs = [net.input((1,)) for _ in range(2100)]
    with pytest.raises(LimitError, match="pairs of tensors"):
        _ = lr.plan(serialized(net.model(*inputs))).required_bytes


def test_operators_out_of_order_and_open_shapes_are_refused():
    turned, open_shape = small(), small()
    turned.subgraphs[0].operators.reverse()
    open_shape.subgraphs[0].tensors[0].shape = [-1, 8, 8, 3]
    for model, words in ((turned, "out of order"), (open_shape, "fixed input shapes")):
        with pytest.raises(GraphError, match=words):
            lr.load(repacked(model))


def test_an_operator_newer_than_the_schema_leaves_the_verdict_open():
    model = small()
    model.operatorCodes[1].builtinCode = 9999
    assert lr.plan(repacked(model), budget="1MiB").fits is None


def test_options_for_other_formats_are_refused():
    onnx, tflite = EXAMPLES / "keyword_spotter.onnx", EXAMPLES / "wake_words.tflite"
    for model, options in [
        (onnx, {"kernels": "cmsis-nn"}),
        (onnx, {"target": "tflite-micro"}),
        (tflite, {"kernels": "cmsis-4"}),
        (tflite, {"align": 4}),
        (tflite, {"inputs": {"image": [1, 64, 64, 3]}}),
    ]:
        with pytest.raises(UsageError) as caught:
            lr.plan(model, **options)
        assert caught.value.option in options


def test_packing_an_onnx_model_says_whose_arena_it_is_not():
    arena = lr.pack(EXAMPLES / "keyword_spotter.onnx")
    assert [note.code for note in arena.warnings] == ["own-code"]


def test_diff_asks_a_saved_plans_question_with_its_kernels(tmp_path):
    model = EXAMPLES / "wake_words.tflite"
    before = lr.plan(model, kernels="cmsis-nn-dsp")
    before.save(tmp_path / "plan.json")
    assert lr.diff(tmp_path / "plan.json", model).after.required_bytes == before.required_bytes


def test_results_can_be_pickled():
    for command in (lr.plan, lr.compare, lr.pack):
        result = command(EXAMPLES / "wake_words.tflite")
        assert pickle.loads(pickle.dumps(result)) == result


def test_the_example_is_what_its_script_writes(tmp_path):
    runpy.run_path(shutil.copy(EXAMPLES / "make_wake_words.py", tmp_path))
    plans = [lr.plan(folder / "wake_words.tflite") for folder in (tmp_path, EXAMPLES)]
    assert plans[0] == plans[1]
