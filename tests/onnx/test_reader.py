"""ONNX's text forms, files that are no model, and external data."""

import gzip
import io
import json
import os
import pickle
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from liverange.frontends.onnx.external import read_external
from liverange.frontends.onnx.reader import read_model
from liverange.support.errors import FileError, LimitError

pytestmark = pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")

MODEL = onnx.parser.parse_model(
    """<ir_version: 9, opset_import: ["" : 18]>
    g (float[batch, 3] x) => (float[batch, 3] y) <float[3] w = {1, 2, 3}> { y = Add (x, w) }"""
)
FORMS = ["protobuf", "json", "textproto", "onnxtxt"]


@pytest.mark.parametrize("form", FORMS)
def test_contents_decide_the_form(form, tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx", format=form)
    assert read_model(tmp_path / "model.onnx") == onnx.load(tmp_path / "model.onnx", format=form)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", FORMS[1:])
def test_text_saved_on_windows(form, encoding, tmp_path):
    path = tmp_path / "model.txt"
    onnx.save(MODEL, path, format=form)
    expected = onnx.load(path, format=form)
    path.write_bytes(f"\n{path.read_text()}".replace("\n", "\r\n").encode(encoding))
    assert read_model(path) == expected


def zipped(name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, "contents")
    return buffer.getvalue()


def safetensors():
    header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(4)


BAD_FILES = {
    "is empty": b"",
    "empty": b" \n",
    "at least 14 bytes early": MODEL.SerializeToString()[:-20],
    "holds no graph": MODEL.SerializeToString()[:2],
    "corrupt": bytes(5000),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "HTML page": b"\n\n<!DOCTYPE html>\n<html><body>Sign in</body></html>",
    "XML document": b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>',
    "TensorFlow Lite": b"\x1c\0\0\0TFL3" + bytes(40),
    "safetensors": safetensors(),
    "GGUF": b"GGUF\x03\0\0\0",
    "PyTorch checkpoint": zipped("archive/data.pkl"),
    "pickle": pickle.dumps({"weight": 1}),
    "zip archive": zipped("model.onnx"),
    "compressed": gzip.compress(MODEL.SerializeToString(), mtime=0),
    "JSON form": b'{"error": "Entry not found"}',
    "protobuf text form": b"ir_version: 9\ngraph {",
    "textual syntax": b"Entry not found",
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_gets_one_line_with_its_cause(cause, tmp_path):
    (tmp_path / "model.onnx").write_bytes(BAD_FILES[cause])
    with pytest.raises(FileError) as caught:
        read_model(tmp_path / "model.onnx")
    assert cause in str(caught.value).replace(str(tmp_path), "")
    assert "\n" not in str(caught.value)


def test_a_real_ort_file_is_named(tmp_path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    onnxruntime.InferenceSession(MODEL.SerializeToString(), options)
    with pytest.raises(FileError, match=r"ONNX Runtime's \.ort format"):
        read_model(tmp_path / "model.ort")


def test_external_weights_in_place_of_the_model(tmp_path):
    (tmp_path / "model.onnx_data").write_bytes(np.ones(100, np.float32).tobytes())
    with pytest.raises(FileError, match="external weights"):
        read_model(tmp_path / "model.onnx_data")


def test_paths_that_are_no_file(tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    os.mkfifo(tmp_path / "pipe")
    for name, cause in (("", r"is a folder.*model\.onnx"), ("no", "No such"), ("pipe", "a pipe")):
        with pytest.raises(FileError, match=cause):
            read_model(tmp_path / name)


def test_deeply_nested_text_is_refused_before_it_is_parsed(tmp_path):
    (tmp_path / "deep.onnxtxt").write_text("g () => () { y = If <b = " * 50_000)
    with pytest.raises(LimitError):
        read_model(tmp_path / "deep.onnxtxt")


def external(**entries):
    tensor = TensorProto(name="t", data_location=TensorProto.EXTERNAL)
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def test_external_values_as_onnx_saves_them(tmp_path):
    arrays = [np.arange(5), np.array([7, -1])]
    weights = [numpy_helper.from_array(array, f"w{i}") for i, array in enumerate(arrays)]
    model = helper.make_model(helper.make_graph([], "g", [], [], weights))
    path = tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
    for tensor, array in zip(read_model(path).graph.initializer, arrays, strict=True):
        assert read_external(tensor, array.nbytes, path) == array.tobytes()


def test_external_data_stays_inside_the_models_folder(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (tmp_path / "outside").write_bytes(bytes(8))
    (folder / "inside").write_bytes(bytes(8))
    (folder / "link").symlink_to(tmp_path / "outside")
    os.mkfifo(folder / "pipe")
    model = folder / "model.onnx"
    assert read_external(external(location="inside"), 8, model) == bytes(8)
    for location in ("../outside", tmp_path / "outside", "link", "pipe", "absent", "", "a\0"):
        assert read_external(external(location=location), 8, model) is None
    for entries in ({"offset": 1}, {"offset": -1}, {"offset": 2**70}, {"length": "many"}):
        assert read_external(external(location="inside", **entries), 8, model) is None


def test_external_data_in_a_cache_of_links(tmp_path):
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    for name, blob in (("model.onnx", "aa"), ("data", "bb")):
        (tmp_path / "blobs" / blob).write_bytes(b"12345678")
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{blob}")
    model = tmp_path / "snapshot" / "model.onnx"
    assert read_external(external(location="data"), 8, model) == b"12345678"
