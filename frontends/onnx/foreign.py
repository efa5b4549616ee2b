"""Recognises the files that people pass in place of an ONNX model, by their first bytes."""

import re
from pathlib import Path

HEAD_BYTES = 512

_EXPORT = "Export the model with torch.onnx.export"
_CONFIG = "or give its Hugging Face config.json"
_UNPACK = "Unpack it and give the .onnx file inside."
_PYTORCH = f"a PyTorch checkpoint. Give the model as FILE.py:FUNCTION or a .pt2 file, {_CONFIG}."

# A pattern for the start of the file, and what to say. No serialised ModelProto starts like these.
_SIGNATURES = (
    (
        rb"version https://(git-lfs|hawser)",
        "a Git LFS pointer. Run `git lfs pull` in its repository, or download the file itself.",
    ),
    (
        rb"(?i)\s*(<!--.*-->\s*)?<(!doctype\s+html|html|head|body)\b",
        "an HTML page. Download the file itself: on Hugging Face its address has /resolve/ "
        "where the page's has /blob/, and on GitHub /raw/.",
    ),
    (
        rb"\s*<(\?xml|Error>)",
        "an XML document. If it is a server's error reply, download the model again; "
        "if it is an OpenVINO model, give the ONNX file that it came from.",
    ),
    (rb"....ORTM", "in ONNX Runtime's .ort format. Give the .onnx file that it came from."),
    (rb"....TFL3", "a TensorFlow Lite model. End its name in .tflite."),
    (rb"....ET\d\d", f"an ExecuTorch program. {_EXPORT}."),
    (rb'...\0\0\0\0\0\{\s*["}]', f"a safetensors file, with no graph. {_EXPORT}, {_CONFIG}."),
    (rb"GGUF", "a GGUF file, with no graph. Give the model's Hugging Face config.json."),
    (rb"PK\x03\x04.*(data\.pkl|/data/|/\.data/)", _PYTORCH),
    (rb"\x80[\x02-\x05]", f"a pickle, such as {_PYTORCH}"),
    (rb"PK\x03\x04", f"a zip archive. {_UNPACK}"),
    (rb"\x1f\x8b|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf", f"a compressed file. {_UNPACK}"),
    (rb".{257}ustar(\x0000|  \0)", f"a tar archive. {_UNPACK}"),
    (rb"\x89HDF", "an HDF5 file, such as a Keras model. Convert it with tf2onnx."),
    (rb"\x93NUMPY", "a NumPy array. Give the .onnx file."),
)

_WEIGHTS = "a model's external weights. Give the .onnx file beside it."

# For files with no signature, and those whose signature is past the head.
_SUFFIXES = {
    ".pt": _PYTORCH,
    ".pth": _PYTORCH,
    ".ckpt": _PYTORCH,
    ".onnx_data": _WEIGHTS,
    ".data": _WEIGHTS,
    ".pb": "another protobuf message, such as a TensorFlow graph. Convert that with tf2onnx.",
    ".mlmodel": "a Core ML model. Export the original model to ONNX.",
    ".csv": "a table. `liverange pack` reads a table of buffers.",
    ".toml": "a TOML file. `liverange phases` reads a file of phases.",
    ".engine": "a TensorRT engine. Give the .onnx file that it was built from.",
}


def by_signature(head: bytes) -> str | None:
    """What a file that starts like this is, and what to do about it."""
    head = head.removeprefix(b"\xef\xbb\xbf")
    return next((what for start, what in _SIGNATURES if re.match(start, head, re.DOTALL)), None)


def by_suffix(path: Path) -> str | None:
    """The same for a file that did not parse, going by its name."""
    return _SUFFIXES.get(path.suffix.lower())
