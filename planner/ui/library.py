"""The models that a request may choose from. It chooses by a key, and never by a path.

They are the presets, the model that the command line named, a config's own text, and files whose
bytes were sent. Each such file lies alone in a folder, so it can refer to no other.
"""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import IO, NamedTuple

from liverange.frontends.loading import load
from liverange.frontends.onnx.importer import load_onnx
from liverange.frontends.onnx.reader import SUFFIXES
from liverange.frontends.transformer.config import UnknownFamily, read_architecture
from liverange.frontends.transformer.families.base import ACTIVATIONS, Family, find_family
from liverange.frontends.transformer.multimodal import text_keys
from liverange.frontends.transformer.sources import Source, find, parse_json, presets
from liverange.ir.graph import Graph
from liverange.report.document import Json
from liverange.support.errors import LiverangeError, UsageError, unknown_name
from liverange.ui.settings import Settings, mistakes_at

PASTED = "config.json"
FRESH = {"model": "llama-3-8b", "device": "h100-80gb"}
_KEPT_FILES = 4
_NOT_ONNX = (".einsum", ".tflite")
_GRAPH_SUFFIXES = (*SUFFIXES, *_NOT_ONNX)
_LONGEST_NAME = 60
# Each number, with the keys under which families have it.
_NUMBERS = {
    "Layers": "num_hidden_layers n_layer",
    "Width": "hidden_size n_embd",
    "Heads": "num_attention_heads n_head",
    "KV heads": "num_key_value_heads",
    "Head's width": "head_dim",
    "Feed-forward": "intermediate_size n_inner",
    "Activation": "hidden_act hidden_activation activation_function",
    "Vocabulary": "vocab_size",
    "Experts": "num_local_experts num_experts n_routed_experts",
    "Experts a token": "num_experts_per_tok",
    "Expert's width": "moe_intermediate_size",
    "Context limit": "max_position_embeddings n_positions",
}


class GraphFile(NamedTuple):
    name: str
    """As a command would name it."""
    load: Callable[[], Graph]
    folder: Path | None = None
    """Where its copy lies, if it was sent."""


class Library:
    def __init__(self, given: str | None = None) -> None:
        self.configs = {name: Source(name, keys) for name, keys in presets().items()}
        self.start = {"mode": "train", **FRESH}
        """The settings that the calculator opens with."""
        self._files: dict[str, GraphFile] = {}
        self._folder = tempfile.TemporaryDirectory(prefix="liverange-")
        if given is not None:
            self._take_given(given)

    def close(self) -> None:
        self._folder.cleanup()

    def _take_given(self, given: str) -> None:
        if ".py:" in given:
            raise UsageError("the calculator runs no model's code. Use `liverange train` for it.")
        if given.lower().endswith(_GRAPH_SUFFIXES):
            graph = _load(Path(given))
            self._files[given] = GraphFile(given, lambda: graph)
            self.start = {"mode": "analyze", "file": given}
        else:
            source = find(given)
            expect_built_in(source)
            self.configs = {source.name: source} | self.configs | {source.name: source}
            self.start["model"] = source.name

    def config(self, settings: Settings) -> Source:
        name, text = settings.texts.get("model", ""), settings.texts.get("config")
        if name != PASTED or (PASTED in self.configs and text is None):
            with mistakes_at("model"):
                if name not in self.configs:
                    raise unknown_name("preset", name, self.configs)
            return self.configs[name]
        with mistakes_at("config"):
            if text is None:
                raise UsageError("paste a config.json here, or drop the file on this page.")
            source = Source(PASTED, parse_json(text.removeprefix("\ufeff"), PASTED))
            expect_built_in(source)
            return source

    def graph(self, settings: Settings) -> tuple[str, Graph]:
        with mistakes_at("file"):
            if "file" not in settings.texts:
                raise UsageError("choose an ONNX or .tflite file, or drop one on this page.")
            if (found := self._files.get(settings.texts["file"])) is None:
                raise UsageError("that file is no longer loaded. Choose it again.")
            return found.name, found.load()

    def add_file(self, name: str, contents: IO[bytes]) -> str:
        """Keeps a copy of a graph's file, and gives its key."""
        own = re.split(r"[/\\]", name)[-1] or "model"
        name = re.sub(r"[^\w.+() -]", "_", own)[-_LONGEST_NAME:].lstrip(".-") or "model"
        name += "" if name.lower().endswith(_GRAPH_SUFFIXES) else ".onnx"
        folder = self.new_folder()
        try:
            with open(folder / name, "x+b") as file:
                shutil.copyfileobj(contents, file)
                file.seek(0)
                key = f"{name}@{hashlib.file_digest(file, 'sha256').hexdigest()[:12]}"
        except BaseException:
            shutil.rmtree(folder)
            raise
        self._forget(key)
        self._files[key] = GraphFile(own, cache(partial(_load_copy, folder / name)), folder)
        for old in [key for key, file in self._files.items() if file.folder][:-_KEPT_FILES]:
            self._forget(old)
        return key

    def new_folder(self) -> Path:
        """One that is removed when the calculator ends."""
        return Path(tempfile.mkdtemp(dir=self._folder.name))

    def _forget(self, key: str) -> None:
        if (found := self._files.pop(key, None)) and found.folder:
            shutil.rmtree(found.folder, ignore_errors=True)


def _load(path: Path) -> Graph:
    return load(path) if path.suffix.lower() in _NOT_ONNX else load_onnx(path)


def _load_copy(path: Path) -> Graph:
    try:
        return _load(path)
    except LiverangeError as error:
        raise type(error)(str(error).replace(f"{path.parent}{os.sep}", "")) from None


def expect_built_in(source: Source) -> None:
    """Any other fault of a config may yet be mended by a field, as --set would."""
    if (family := text_keys(source.values, {}, source.name).raw("model_type")) and not _family(
        family
    ):
        raise _not_built_in(source)


def context_limit(source: Source, changes: Json) -> int:
    try:
        return read_architecture(source, changes).context
    except UnknownFamily:
        raise _not_built_in(source) from None


def _not_built_in(source: Source) -> UsageError:
    """The commands trace such a family, and that runs its code."""
    return UsageError(
        f"{source.name} is of no built-in family, and the calculator runs no model's code. "
        "Give it to `liverange train` or `liverange serve`."
    )


def _family(model_type: object) -> Family | None:
    return find_family(str(model_type).strip().lower())


def number_fields(source: Source) -> list[Json]:
    """A field for each usual number that this model's family reads, with the config's value."""
    keys = text_keys(source.values, {}, source.name)
    try:
        if family := _family(keys.raw("model_type")):
            family(keys)
    except LiverangeError:  # A key is missing. It has been asked for, and so gets a field.
        keys.asked.update(keys.values)
    asked, fields = set(keys.asked), []
    for label, names in _NUMBERS.items():
        read = sorted((n for n in names.split() if n in asked), key=lambda n: n not in keys.values)
        choices = [(name, name) for name in ACTIVATIONS if label == "Activation"]
        for key in read[:1]:
            control, value = "select" if choices else "text", keys.values.get(key)
            own = {"name": f"set.{key}", "label": label, "default": str(value or "")}
            fields.append(own | {"control": control, "choices": choices})
    return fields
