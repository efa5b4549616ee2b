import os
import tracemalloc

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import liverange as lr
from liverange.frontends.onnx import save
from liverange.frontends.onnx.importer import OnnxOrigin
from liverange.frontends.onnx.reader import read_model
from liverange.frontends.onnx.save import node_order, save_reordered
from liverange.support.errors import FileError, UsageError

HEADER = '<ir_version: 10, opset_import: ["": 20, "local": 1]>'
STEPS = {"b": 0, "a": 1, "y": 2}


def model(width=512):
    made = onnx.parser.parse_model(f"""{HEADER}
        g (float[{width}] x) => (float[{width}] y)
        {{ a = Mul(x, w)  b = Neg(x)  y = Add(a, b) }}""")
    weight = np.arange(width, dtype=np.float32)
    made.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    made.doc_string = "kept"
    return made


def swapped(original):
    expected = onnx.ModelProto.FromString(original.SerializeToString())
    expected.graph.node[0].CopyFrom(original.graph.node[1])
    expected.graph.node[1].CopyFrom(original.graph.node[0])
    return expected


def origin_of(path):
    return OnnxOrigin(read_model(path), path)


def assert_runs(path):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (y,) = session.run(None, {"x": np.ones(512, np.float32)})
    np.testing.assert_array_equal(y, np.arange(512) - 1)


@pytest.fixture
def source(tmp_path):
    onnx.save(model(), tmp_path / "in.onnx")
    return tmp_path / "in.onnx"


@pytest.fixture
def external(tmp_path):
    (tmp_path / "from" / "data").mkdir(parents=True)
    (tmp_path / "to").mkdir()
    path = tmp_path / "from" / "in.onnx"
    onnx.save(model(), path, save_as_external_data=True, location="data/w.bin")
    return path


def test_only_the_nodes_move_and_unknown_fields_survive(source, tmp_path):
    unknown_field = b"\xf8\x07\x2a"  # Field 127 holds 42.
    before = source.read_bytes() + unknown_field
    source.write_bytes(before)
    assert save_reordered(origin_of(source), STEPS, tmp_path / "out.onnx") == []
    after = (tmp_path / "out.onnx").read_bytes()
    assert after == swapped(model()).SerializeToString() + unknown_field
    assert source.read_bytes() == before


def test_a_graph_stored_in_two_parts(source, tmp_path):
    first, second = model(), onnx.ModelProto()
    second.graph.node.extend(first.graph.node[1:])
    del first.graph.node[1:]
    source.write_bytes(first.SerializeToString() + second.SerializeToString())
    save_reordered(origin_of(source), STEPS, tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx") == swapped(model())


def test_a_text_file_or_a_model_in_memory_is_saved_as_binary(tmp_path):
    onnx.save(model(), tmp_path / "in.txtpb")
    for origin in (origin_of(tmp_path / "in.txtpb"), OnnxOrigin(model(), None)):
        save_reordered(origin, STEPS, tmp_path / "out.onnx")
        assert onnx.load(tmp_path / "out.onnx") == swapped(model())
        assert origin.model == model()


def test_weights_are_copied_without_being_held(tmp_path):
    large = model(2**23)
    onnx.save(large, tmp_path / "in.onnx")
    tracemalloc.start()
    save_reordered(origin_of(tmp_path / "in.onnx"), STEPS, tmp_path / "out.onnx")
    held = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert held < 2**23
    assert onnx.load(tmp_path / "out.onnx") == swapped(large)


def test_folded_nodes_go_before_their_reader_and_dead_ones_after_their_operand():
    graph = onnx.parser.parse_graph("""g (float[2] x, float[2] w) => (float[2] y) {
        deader = Neg(dead)  folded = Neg(w)  a = Mul(x, folded)  b = Neg(x)  y = Add(a, b)
        dead = Abs(b) }""")
    order = [graph.node[index].output[0] for index in node_order(graph, STEPS)]
    assert order == ["b", "dead", "deader", "folded", "a", "y"]


def test_a_call_whose_body_was_interleaved_stays_valid():
    graph = onnx.parser.parse_graph("""g (float[2] x) => (float[2] y) {
        other = Abs(x)  early, late = local.Pair(x, other)  y = Neg(early) }""")
    assert node_order(graph, {"early": 0, "y": 1, "other": 2, "late": 3}) == [0, 1, 2]


def test_external_data_follows_to_another_folder(external, tmp_path):
    out = tmp_path / "to" / "out.onnx"
    for _ in range(2):  # The second time the copy is already there.
        assert save_reordered(origin_of(external), STEPS, out) == []
    (external.parent / "data" / "w.bin").unlink()
    onnx.checker.check_model(out)
    assert_runs(out)


def test_external_data_is_shared_in_the_same_folder(external):
    assert save_reordered(origin_of(external), STEPS, external.with_name("out.onnx")) == []
    assert sorted(os.listdir(external.parent)) == ["data", "in.onnx", "out.onnx"]
    assert_runs(external.with_name("out.onnx"))


def test_external_data_of_a_constant_in_a_branch_follows_too(tmp_path):
    made = onnx.parser.parse_model(f"""{HEADER} g (bool c) => (float[512] y) {{ y = If(c) <
        then_branch = t () => (float[512] p) {{ p = Constant<value = float {{1}}>() }},
        else_branch = e () => (float[512] q) {{ q = Constant<value = float {{1}}>() }}> }}""")
    value = made.graph.node[0].attribute[0].g.node[0].attribute[0].t
    value.CopyFrom(numpy_helper.from_array(np.ones(512, np.float32), "p"))
    path = tmp_path / "in.onnx"
    onnx.save(made, path, save_as_external_data=True, location="p.bin", convert_attribute=True)
    (tmp_path / "to").mkdir()
    save_reordered(origin_of(path), {"y": 0}, tmp_path / "to" / "out.onnx")
    assert (tmp_path / "to" / "p.bin").read_bytes() == np.ones(512, np.float32).tobytes()


@pytest.mark.parametrize("location", ["gone.bin", "../outside.bin", "a\0b", ""])
def test_data_that_is_absent_or_outside_the_folder_is_a_warning(external, tmp_path, location):
    (tmp_path / "outside.bin").write_bytes(b"private")
    made = onnx.load(external, load_external_data=False)
    made.graph.initializer[0].external_data[0].value = location
    external.write_bytes(made.SerializeToString())
    (warning,) = save_reordered(origin_of(external), STEPS, tmp_path / "to" / "out.onnx")
    assert repr(location) in warning
    assert os.listdir(tmp_path / "to") == ["out.onnx"]


def test_another_model_s_data_is_not_overwritten(external, tmp_path):
    (tmp_path / "to" / "data").mkdir()
    (tmp_path / "to" / "data" / "w.bin").write_bytes(b"theirs")
    with pytest.raises(FileError, match="a different file"):
        save_reordered(origin_of(external), STEPS, tmp_path / "to" / "out.onnx")
    assert (tmp_path / "to" / "data" / "w.bin").read_bytes() == b"theirs"


def test_the_input_and_its_data_are_never_the_destination(external, tmp_path):
    (tmp_path / "soft.onnx").symlink_to(external)
    (tmp_path / "hard.onnx").hardlink_to(external)
    data = external.parent / "data" / "w.bin"
    before = external.read_bytes(), data.read_bytes()
    for path in (external, tmp_path / "soft.onnx", tmp_path / "hard.onnx", data):
        with pytest.raises(UsageError, match="is an input"):
            lr.compare(external).save(path)
    assert (external.read_bytes(), data.read_bytes()) == before


def test_an_interrupted_save_leaves_everything_as_it_was(external, tmp_path, monkeypatch):
    def interrupted(source, order, output):
        output.write(b"half")
        raise KeyboardInterrupt

    out = tmp_path / "to" / "out.onnx"
    out.write_bytes(b"earlier")
    monkeypatch.setattr(save, "_write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        save_reordered(origin_of(external), STEPS, out)
    assert os.listdir(out.parent) == ["out.onnx"]
    assert out.read_bytes() == b"earlier"


def test_a_file_that_changed_since_it_was_loaded_is_refused(source, tmp_path):
    origin = origin_of(source)
    onnx.save(swapped(model()), source)
    with pytest.raises(FileError, match="has changed"):
        save_reordered(origin, STEPS, tmp_path / "out.onnx")


@pytest.mark.parametrize(
    ("name", "message"),
    [(".", "a folder"), ("no/out.onnx", "folder does not"), ("o.txtpb", "binary")],
)
def test_destinations_that_cannot_work(source, tmp_path, name, message):
    with pytest.raises((FileError, UsageError), match=message):
        save_reordered(origin_of(source), STEPS, tmp_path / name)
