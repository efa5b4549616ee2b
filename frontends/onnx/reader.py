"""From a path to a ModelProto without its weights, or to one message on what is wrong."""

from __future__ import annotations

import codecs
import re
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from liverange.frontends.onnx import foreign
from liverange.frontends.onnx.limits import MAX_TEXT_BYTES
from liverange.frontends.onnx.messages import new_model
from liverange.frontends.onnx.wire import WireError, nested_too_deeply, strip_weights
from liverange.support.errors import FileError
from liverange.support.files import PathLike, read_text
from liverange.support.progress import report_progress
from liverange.support.protection import note_input

if TYPE_CHECKING:
    import onnx

# What onnx.save writes each form under. The contents decide which form a file has, not its name.
SUFFIXES = frozenset(
    {".onnx", ".pb", ".onnxjson", ".onnxtxt", ".onnxtext"}
    | {".txtpb", ".textproto", ".prototxt", ".pbtxt"}
)

_AGAIN = "Download or export it again."
_WIDE_TEXT_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_COMMENT_LINES = re.compile(r"(\s*#.*)*\s*")
_STRINGS_AND_COMMENTS = re.compile(r'"(?:[^"\\]|\\.)*+"|#.*')
_MAX_BRACKET_DEPTH = 200


def read_model(path: PathLike) -> onnx.ModelProto:
    """The model in a binary, text or JSON file. Large tensors of a binary one have no values."""
    path = Path(path)
    _require_file(path)
    note_input(path)
    report_progress(f"reading {path.name}")
    try:
        with open(path, "rb") as file:
            head = file.read(foreign.HEAD_BYTES)
            _refuse_foreign(path, head)
            model = _read_text_form(path) if is_text_form(head) else _read_binary(path, file)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    if not model.HasField("graph"):
        raise _not_a_model(path, f"{path} holds no graph: it is truncated or no ONNX model.")
    return model


def model_from_bytes(data: bytes) -> onnx.ModelProto:
    """With its weights, since there is no file from which a saved model could take them."""
    from google.protobuf.message import DecodeError

    model = new_model()
    try:
        model.ParseFromString(data)
    except (DecodeError, UnicodeDecodeError):
        model.Clear()
    if not model.HasField("graph"):
        what = foreign.by_signature(data[: foreign.HEAD_BYTES])
        otherwise = "empty, truncated or in a text form. Give a whole binary model, or a path."
        raise FileError(f"these {len(data):,} bytes are no ONNX model but {what or otherwise}")
    return model


def _require_file(path: Path) -> None:
    try:
        is_folder, is_special = path.is_dir(), path.exists() and not path.is_file()
    except OSError:
        return  # Opening it fails in the same way, and says why.
    if is_folder:
        inside = sorted(path.glob("*.onnx")) or sorted(path.glob("*/*.onnx"))
        example = f", such as {inside[0]}" if inside else ""
        raise FileError(f"{path} is a folder. Give an .onnx file{example}.")
    if is_special:
        raise FileError(f"{path} is a pipe or a device. Save the model to a file and give that.")


def _refuse_foreign(path: Path, head: bytes) -> None:
    if not head:
        raise FileError(f"{path} is empty. {_AGAIN}")
    if what := foreign.by_signature(head):
        raise FileError(f"{path} is not an ONNX model but {what}")


def _not_a_model(path: Path, otherwise: str) -> FileError:
    if what := foreign.by_suffix(path):
        return FileError(f"{path} does not read as an ONNX model. By its name it is {what}")
    return FileError(f"{otherwise} {_AGAIN}")


def is_text_form(head: bytes) -> bool:
    # A binary model starts with control bytes: the tags of its version, producer and graph.
    return head.startswith(_WIDE_TEXT_MARKS) or not _CONTROL_BYTES.search(head)


def _read_binary(path: Path, file: BinaryIO) -> onnx.ModelProto:
    try:
        return _parse_slim(file)
    except WireError as error:
        file.seek(0)
        if error.missing and file.read(1) == b"\x08":  # The tag of a model's first field.
            cause = f"is truncated or corrupt: it ends at least {error.missing:,} bytes early."
        else:
            cause = "is truncated, corrupt or no ONNX model."
        raise _not_a_model(path, f"{path} {cause}") from None


def _parse_slim(file: BinaryIO) -> onnx.ModelProto:
    from google.protobuf.message import DecodeError

    slim, model = strip_weights(file), new_model()
    try:
        model.ParseFromString(slim)
    except (DecodeError, UnicodeDecodeError):
        # Protobuf does not tell deep nesting from damage. A walk into every message does.
        strip_weights(file, short=0)
        raise WireError from None
    return model


def _read_text_form(path: Path) -> onnx.ModelProto:
    import onnx
    from google.protobuf import json_format, text_format

    text = read_text(path, MAX_TEXT_BYTES)
    comments = _COMMENT_LINES.match(text)
    start = text[comments.end() if comments else 0 :][:100]
    if not start:
        raise FileError(f"{path} is empty. {_AGAIN}")
    if re.match(r"einsum\s+\d", start):
        raise FileError(f"{path} is an einsum graph. End its name in .einsum.")
    _refuse_deep_brackets(text)
    model = onnx.ModelProto()
    try:
        if start.startswith("{"):
            form = "ONNX's JSON form"
            json_format.Parse(text, model)
        elif re.match(r"\w+\s*[:{]", start):
            form = "ONNX's protobuf text form"
            text_format.Parse(text, model)
        else:
            form = "ONNX's textual syntax"
            model = onnx.parser.parse_model(text)
    except Exception as error:  # The three parsers share no narrower class, least of all C++'s.
        if foreign.by_suffix(path):
            raise _not_a_model(path, "") from None
        raise FileError(
            f"{path} is text, but does not parse as {form}: {_brief(error)}. "
            "Correct it, or give the binary .onnx file."
        ) from None
    return model


def _refuse_deep_brackets(text: str) -> None:
    """The parsers recurse, and the one in C++ would overflow its stack."""
    depth = 0
    for bracket in re.finditer(r"[{(]|([})])", _STRINGS_AND_COMMENTS.sub("", text)):
        depth = max(0, depth - 1) if bracket[1] else depth + 1
        if depth > _MAX_BRACKET_DEPTH:
            raise nested_too_deeply()


def _brief(error: Exception) -> str:
    said = error.args[0] if error.args else ""
    text = said.decode(errors="replace") if isinstance(said, bytes) else str(error)
    text = " ".join(text.split("Available Fields")[0].split()).rstrip(".")
    return text if len(text) <= 240 else f"{text[:120]} ... {text[-120:]}"
