"""Finds a transformer's config (a preset, a file, a folder, a hub id or a dict) and reads it."""

import json
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.families.base import known_families
from liverange.frontends.transformer.keys import Keys
from liverange.frontends.transformer.quantization import stored_format
from liverange.ir.errors import FileError, UsageError, unknown_name
from liverange.ir.files import PathLike, read_text

MAX_CONFIG_BYTES = 16 * 2**20
_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".json", ".onnx", ".einsum", ".toml", ".csv", ".txt", ".safetensors", ".gguf")

Config = PathLike | Mapping[str, Any]


@cache
def presets() -> dict[str, dict[str, Any]]:
    text = resources.files(__package__).joinpath("presets.toml").read_text("utf-8")
    table = tomllib.loads(text)
    for name, keys in table.items():
        table[name] = {**table.get(keys.pop("like", None), {}), **keys}
    return table


def _is_hub_id(source: str) -> bool:
    if not _HUB_ID.fullmatch(source) or source.lower().endswith(_FILE_SUFFIXES):
        return False
    return not os.path.exists(source.partition("/")[0])


def names_a_config(source: str) -> bool:
    """Whether a name that is no file is meant as a folder, a preset or a hub id."""
    if os.path.exists(source):
        return os.path.isdir(source)
    is_bare = os.sep not in source and not source.lower().endswith(_FILE_SUFFIXES)
    return is_bare or _is_hub_id(source)


def read_architecture(config: Config, overrides: Mapping[str, Any] | None = None) -> Architecture:
    """`overrides` replaces keys of the config. Their values may be text, as typed."""
    name, values = _find(config)
    if not isinstance(overrides or {}, Mapping):
        raise UsageError(f'set must be a dict such as {{"vocab_size": 8}}, not {overrides!r:.60}.')
    changes = {key: _typed(value) for key, value in (overrides or {}).items()}
    classes = values.get("architectures")
    values, notes = _text_model(values)
    keys = Keys(values, changes, name)
    model_type = keys.raw("model_type")
    if model_type is None:
        raise UsageError(
            f"{name} has no 'model_type', so it is no transformer's config. If it is one, add "
            f"--set model_type=NAME, with one of: {', '.join(known_families())}."
        )
    if (reader := known_families().get(str(model_type).strip().lower())) is None:
        raise UsageError(
            f"{name} is of the family {model_type!r:.60}, which is not one of: "
            f"{', '.join(known_families())}. Export it to ONNX and analyze that."
        )
    model = reader(keys)
    quantization = keys.raw("quantization_config")
    for key in changes.keys() - keys.asked:
        raise unknown_name(f"key that sizes a {model_type} model:", key, sorted(keys.asked))
    if keys.defaulted:
        taken = ", ".join(f"{key}={value}" for key, value in keys.defaulted.items())
        notes.append(f"the config leaves out keys, which take {model_type}'s defaults: {taken}.")
    notes += _other_heads(classes, model)
    stored = stored_format(quantization) if isinstance(quantization, dict) else None
    return replace(model, name=name, stored_as=stored, notes=(*notes, *model.notes))


def _other_heads(classes: object, model: Architecture) -> list[str]:
    """A classifier has no logits over the vocabulary, which often set a language model's peak."""
    name = str(classes[0]) if isinstance(classes, list) and classes else ""
    if not name or re.search("LM|Generation|PreTraining", name):
        return []
    head = "causal" if model.causal else "masked"
    return [
        f"the config is for {name:.60}, but a {head} language model is planned. "
        "Its head and its logits can take much more."
    ]


def _typed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _text_model(values: Mapping[str, Any]) -> tuple[Mapping[str, Any], list[str]]:
    """The language model inside a multimodal config."""
    inner = values.get("text_config")
    if not isinstance(inner, dict):
        return values, []
    inherited = ("model_type", "quantization_config", "tie_word_embeddings")
    towers = [kind for kind in ("vision", "audio") if f"{kind}_config" in values]
    notes = [f"the {kind} tower is left out: this is the text model alone." for kind in towers]
    return {key: values[key] for key in inherited if key in values} | inner, notes


def _find(config: Config) -> tuple[str, Mapping[str, Any]]:
    if isinstance(config, Mapping):
        return "the config", config
    if hasattr(config, "to_dict"):  # A config object of transformers.
        return "the config", config.to_dict()
    if not isinstance(config, str | os.PathLike):
        raise UsageError(
            f"a {type(config).__name__} is no config. Give a preset, a path or a dict."
        )
    source = os.fspath(config)
    if os.path.isfile(inside := os.path.join(source, "config.json")):
        return source, _read_json(inside)
    if source.lower() in presets() and not os.path.isfile(source):
        return source.lower(), presets()[source.lower()]
    if os.path.isdir(source):
        raise FileError(f"the folder {source} has no config.json. Name the model's file itself.")
    if _is_hub_id(source):
        return source, _read_json(_download(source))
    if os.path.exists(source) or os.sep in source or source.lower().endswith(_FILE_SUFFIXES):
        return source, _read_json(source)
    raise unknown_name("file or preset", source, presets())


def _read_json(path: PathLike) -> dict[str, Any]:
    if Path(path).suffix.lower() in (".onnx", ".einsum"):
        raise FileError(f"{path} is a graph, not a transformer's config. Use `liverange analyze`.")
    text = read_text(path, MAX_CONFIG_BYTES).strip()
    try:
        values = json.loads(text, object_pairs_hook=lambda pairs: _unique(pairs, path))
    except (ValueError, RecursionError) as error:
        causes = {"": "it is empty", "<": "it is a web page", "version ": "it is a Git LFS pointer"}
        cause = causes.get(text[:1]) or causes.get(text[:8]) or str(error)
        raise FileError(f"{path} is not JSON: {cause}. Give the model's config.json.") from None
    if not isinstance(values, dict):
        raise FileError(f"{path} holds no JSON object. Give the model's config.json.")
    return values


def _unique(pairs: list[tuple[str, Any]], path: PathLike) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if values.setdefault(key, value) is not value and values[key] != value:
            raise FileError(f"{path} gives {key!r} twice, with different values. Keep one.")
    return values


def _download(repository: str) -> str:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise UsageError(
            f"there is no file {repository}. If that is a hub id, install the extra that "
            "downloads configs: pip install 'liverange[hub]'."
        ) from None
    try:
        return str(hf_hub_download(repository, "config.json"))
    except Exception as error:  # The library passes on whatever its HTTP client raises.
        cause = str(error).strip().partition("\n")[0][:200]
        raise FileError(
            f"there is no file {repository}, and the hub gave no config for it ({cause}). Check "
            "the name, log in if the model is gated, or give the path of its config.json."
        ) from None
