"""Finds a transformer's config, and what lies beside it: a preset, a file, a folder, the hub."""

import json
import os
import pkgutil
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache, partial
from pathlib import Path
from typing import Any

from liverange.frontends.transformer import hub
from liverange.support.errors import FileError, UsageError, unknown_name
from liverange.support.files import PathLike, read_text
from liverange.support.notes import Note
from liverange.support.protection import note_inputs

MAX_CONFIG_BYTES = 16 * 2**20
INDEX = "model.safetensors.index.json"
_QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_FILE_SUFFIXES = (".json", ".onnx", ".einsum", ".toml", ".csv", ".txt", ".safetensors", ".gguf")
_NO_SIZE = ("instruct", "it", "chat", "base", "pt", "hf", "meta", "uncased")
"""Words in a model's name that leave its size as it is."""
_CHECKPOINT_FILE = re.compile(
    r".*(\.(safetensors|bin|pt|pth|pt2|ckpt|gguf|h5|msgpack|npz|onnx|model|tiktoken|jinja|py)"
    r"|[._]data|(config|index|params|tokens_map|_tokens|template)\.json)"
    r"|(tokenizer|vocab|merges)\.(json|txt)",
    re.IGNORECASE | re.DOTALL,
)

Config = PathLike | Mapping[str, Any]


@dataclass(frozen=True)
class Source:
    name: str
    values: Mapping[str, Any]
    quantization: Mapping[str, Any] | None = None
    """From a file of its own beside the config."""
    folder: Path | None = None
    """Where the weights may be."""
    notes: tuple[str, ...] = ()


@cache
def presets() -> dict[str, dict[str, Any]]:
    text = (pkgutil.get_data(__name__, "presets.toml") or b"").decode()
    table = tomllib.loads(text)
    for name, keys in table.items():
        table[name] = {**table.get(keys.pop("like", None), {}), **keys}
    return table


def _words(name: str) -> tuple[str, ...]:
    """`Meta-Llama-3.1-8B-Instruct` and `llama3.1:8b` both give llama, 3.1, 8, b."""
    words = re.findall(r"\d+(?:\.\d+)?|[^\W\d_]+", name.lower())
    return tuple(word for word in words if word not in _NO_SIZE)


def preset_named(name: str) -> str | None:
    if name.lower() in presets():
        return name.lower()
    return next((preset for preset in presets() if _words(preset) == _words(name)), None)


def _on_hub(source: str) -> hub.Repository | None:
    """`a/b` is a path if there is a folder `a`."""
    if "://" not in source and source.lower().endswith(_FILE_SUFFIXES):
        return None
    return None if os.path.exists(source.partition("/")[0]) else hub.repository(source)


def names_a_config(source: str) -> bool:
    """Whether a name that is no file is meant as a folder, a preset or a hub id."""
    if os.path.exists(source):
        return os.path.isdir(source)
    is_bare = os.sep not in source and not source.lower().endswith(_FILE_SUFFIXES)
    return is_bare or _on_hub(source) is not None


def find(config: Config | Source) -> Source:
    if isinstance(config, Source):
        return config
    if isinstance(config, Mapping):
        return Source("the config", config)
    if hasattr(config, "to_dict"):  # A config object of transformers.
        return Source("the config", config.to_dict())
    if not isinstance(config, str | os.PathLike):
        raise UsageError(
            f"a {type(config).__name__} is no config. Give a preset, a path or a dict.",
            option="model",
        )
    source = os.fspath(config)
    if os.path.isfile(inside := os.path.join(source, "config.json")):
        return _in_folder(source, Path(inside))
    is_path = os.sep in source or source.lower().endswith(_FILE_SUFFIXES)
    if not is_path and not os.path.isfile(source) and (preset := preset_named(source)):
        return Source(preset, presets()[preset])
    if os.path.isdir(source):
        _expect_no_gguf(source, os.listdir(source))
        raise FileError(f"the folder {source} has no config.json. Name the model's file itself.")
    if repository := _on_hub(source):
        return _from_hub(source, repository)
    if os.path.basename(source) == "config.json":
        return _in_folder(source, Path(source))
    if os.path.exists(source) or is_path:
        return Source(source, read_json(source))
    raise unknown_name("file or preset", source, presets(), option="model")


def _in_folder(name: str, config: Path) -> Source:
    values, folder = read_json(config), config.parent
    note_inputs(partial(checkpoint_files, os.path.abspath(folder)))
    graphs = (path for pattern in ("*.onnx", "onnx/*.onnx") for path in folder.glob(pattern))
    beside = _quantization(lambda file: folder / file if (folder / file).is_file() else None)
    notes = _onnx_notes(name, (path.relative_to(folder).as_posix() for path in graphs), "Name")
    return Source(name, values, beside, folder, notes if name != str(config) else ())


def checkpoint_files(folder: str) -> Iterator[str]:
    """What a loader may read from a model's folder, and from those directly in it, like `onnx`."""
    for place, inner, names in os.walk(folder):
        if place != folder:
            inner.clear()
        yield from (os.path.join(place, name) for name in names if _CHECKPOINT_FILE.fullmatch(name))


def _from_hub(source: str, repository: hub.Repository) -> Source:
    try:
        files = repository.files()
        if files and "config.json" not in files:
            _expect_no_gguf(source, files)
        values = read_json(config := repository.download("config.json"))
    except hub.Unavailable as error:
        raise FileError(_remedy(source, repository, error)) from None
    note_inputs(partial(checkpoint_files, os.path.dirname(config)))
    beside = _quantization(lambda file: repository.optional(file, files))
    return Source(source, values, beside, notes=_onnx_notes(source, files or (), "Download"))


def _remedy(source: str, repository: hub.Repository, error: hub.Unavailable) -> str:
    """A path with a slip in its first folder looks like a hub id."""
    first, _, rest = source.partition("/")
    folders = get_close_matches(first, os.listdir(), n=3, cutoff=0.7)
    if meant := next(filter(os.path.exists, (os.path.join(f, rest) for f in folders)), None):
        return f"there is no file or folder {source}. Did you mean {meant}?"
    preset = preset_named(repository.name.partition("/")[2])
    return f"{error}{f' The preset {preset} needs no download.' if preset else ''}"


def _quantization(path_of: Callable[[str], PathLike | None]) -> dict[str, Any] | None:
    return next((read_json(path) for path in map(path_of, _QUANTIZATION_FILES) if path), None)


def _onnx_notes(name: str, files: Iterable[str], verb: str) -> tuple[str, ...]:
    graphs = sorted((file for file in files if file.lower().endswith(".onnx")), key=len)
    note = Note(
        "config-beside-onnx",
        f"{name} holds ONNX files, but this plans its config.json as PyTorch runs it. "
        f"{verb} one such as {graphs[0] if graphs else '':.80} to analyze that.",
    )
    return (note,) if graphs else ()


def _expect_no_gguf(name: str, files: Iterable[str]) -> None:
    if any(file.lower().endswith(".gguf") for file in files):
        raise _gguf(f"{name} holds GGUF files")


def _gguf(what: str) -> FileError:
    return FileError(
        f"{what}, llama.cpp's format, which is not read. Give the preset or the config.json of "
        "the original model, with --weights int4 or int8 for about the same size."
    )


def expect_no_weights(path: PathLike) -> None:
    """A file of weights is named as what it is."""
    try:
        with open(path, "rb") as file:
            is_gguf = file.read(4) == b"GGUF"
    except OSError:
        return
    if is_gguf:
        raise _gguf(f"{path} is a GGUF file")
    if Path(path).suffix.lower() == ".safetensors":
        raise FileError(f"{path} holds only weights. Give its folder, with the config.json.")


def read_json(path: PathLike, limit: int = MAX_CONFIG_BYTES) -> dict[str, Any]:
    if Path(path).suffix.lower() in (".onnx", ".einsum"):
        raise FileError(f"{path} is a graph, not a transformer's config. Use `liverange analyze`.")
    if os.path.isfile(path):
        expect_no_weights(path)
    return parse_json(read_text(path, limit), path)


def parse_json(text: str, path: PathLike) -> dict[str, Any]:
    text = text.strip()
    try:
        values = json.loads(text, object_pairs_hook=lambda pairs: _unique(pairs, path))
    except (ValueError, RecursionError) as error:
        causes = {"": "it is empty", "<": "it is a web page", "version ": "it is a Git LFS pointer"}
        cause = causes.get(text[:1]) or causes.get(text[:8]) or str(error)
        raise FileError(f"{path} is not JSON: {cause}. Give the model's {_kind(path)}.") from None
    if not isinstance(values, dict):
        raise FileError(f"{path} holds no JSON object. Give the model's {_kind(path)}.")
    return values


def _kind(path: PathLike) -> str:
    name = os.path.basename(path)
    return name if name in (*_QUANTIZATION_FILES, INDEX) else "config.json"


def _unique(pairs: list[tuple[str, Any]], path: PathLike) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if values.setdefault(key, value) is not value and values[key] != value:
            raise FileError(f"{path} gives {key!r} twice, with different values. Keep one.")
    return values
