"""A checkpoint as it is: the format of each of its matrices, and the size of its files."""

import json
import math
import operator
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.blocks.base import Layer
from liverange.frontends.transformer.blocks.experts import Experts
from liverange.frontends.transformer.builder import build_forward
from liverange.frontends.transformer.quantization import WeightFormat
from liverange.frontends.transformer.recipe import Recipe
from liverange.frontends.transformer.schemes import Scheme, declares_fp8_cache, read_scheme
from liverange.frontends.transformer.sources import INDEX, Source, read_json
from liverange.support.errors import FileError, LimitError
from liverange.support.notes import Note
from liverange.support.units import format_size

MAX_HEADER_BYTES = 100_000_000
"""safetensors' own limit, which serves for the index too."""
_TOLERANCE = 0.02
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)

# For each of our blocks: what checkpoints call it, and what they call each of its matrices.
_DENSE = {
    "gate": "gate_proj gate_up_proj w1",
    "up": "up_proj gate_up_proj w3 c_fc dense_h_to_4h",
    "gate_up": "gate_up_proj gate_proj w1",
    "down": "down_proj w2 c_proj dense_4h_to_h",
}
_ROUTED = {
    **{
        f"shared.{ours}": " ".join(
            f"shared_expert{s}.{name}" for s in ("", "s") for name in theirs.split()
        )
        for ours, theirs in _DENSE.items()
    },
    **{
        f"experts.{ours}": " ".join(
            f"experts.{n}{name}" for n in ("", "0.") for name in theirs.split()
        )
        for ours, theirs in _DENSE.items()
        if ours != "gate"
    },
    "to_latent": "fc1_latent_proj",
    "from_latent": "fc2_latent_proj",
}
_ATTENTION = {
    **{"q": "q_proj q_b_proj qkv_proj", "k": "k_proj qkv_proj", "v": "v_proj qkv_proj"},
    "o": "o_proj c_proj dense",
    **{"qkv": "qkv_proj c_attn query_key_value", "q_down": "q_a_proj", "kv": "kv_b_proj"},
    **{"kv_down": "kv_a_proj_with_mqa", "index.q": "indexer.wq_b", "index.k": "indexer.wk"},
}
_LINEAR = {part: f"in_proj_{part}" for part in ("qkvz", "ba", "qkv", "z", "b", "a")}
_MODULES = {
    "attention": ("self_attn. attn. attention. mixer.", _ATTENTION),
    "linear_attention": ("linear_attn.", _LINEAR | {"out": "out_proj"}),
    "mamba": ("mixer.", {"in": "in_proj", "out": "out_proj"}),
    "feed_forward": ("mlp. feed_forward. block_sparse_moe. mixer.", _DENSE),
}
_TRUNKS = ("model.layers", "model.language_model.layers", "language_model.model.layers")
_OWN_TRUNKS = {
    "nemotron_h": "backbone.layers",
    "gpt2": "transformer.h",
    "gpt_neox": "gpt_neox.layers",
}


def as_stored(model: Architecture, quantization: object, source: Source) -> Architecture:
    """With the formats that the config, or else a file beside it, gives its weights and cache."""
    config = quantization if isinstance(quantization, dict) else source.quantization
    if not config:
        return model
    is_fp8 = any(map(declares_fp8_cache, filter(None, (config, source.quantization))))
    model = replace(model, cache_dtype="fp8" if is_fp8 else None)
    scheme = read_scheme(config)
    if not isinstance(scheme, Scheme):
        return replace(model, stored_as=scheme)
    if not scheme.rules:
        return replace(model, stored_as=scheme.usual)
    layers, exceptions = [], set[tuple[str, WeightFormat | None]]()
    for index, layer in enumerate(model.layers):
        own = tuple(_exceptions(scheme, model.family, layer, index))
        layers.append(replace(layer, variant=own) if own else layer)
        exceptions.update((f"layers.{index}.{module}", kind) for module, kind in own)
    stored = replace(scheme.usual, exceptions=frozenset(exceptions))
    return replace(model, layers=tuple(layers), stored_as=stored)


def _exceptions(
    scheme: Scheme, family: str, layer: Layer, index: int
) -> Iterator[tuple[str, WeightFormat | None]]:
    trunks = [*_TRUNKS, *filter(None, [_OWN_TRUNKS.get(family)])]
    for module, names in _modules(layer):
        if not scheme.usual.experts_only or ".experts." in module:
            kind = scheme.format_of(
                [f"{trunk}.{index}.{name}" for trunk in trunks for name in names]
            )
            if kind != scheme.usual:
                yield module, kind


def _modules(layer: Layer) -> Iterator[tuple[str, list[str]]]:
    """Each matrix that its blocks may have, with its names in checkpoints."""
    for block in layer.blocks:
        ours, (parents, matrices) = block.name, _MODULES[block.name]
        prefixes = parents.split()
        if block is not layer.mixer and block is not layer.feed_forward:  # Gemma 4's experts.
            ours, prefixes = "mixture", ["", "moe."]
        for matrix, names in (_ROUTED if isinstance(block, Experts) else matrices).items():
            yield f"{ours}.{matrix}", [p + name for p in prefixes for name in names.split()]


def size_notes(model: Architecture, source: Source) -> Iterator[str]:
    """Where the planned weights are not those of the folder's safetensors files."""
    if source.folder is None or isinstance(model.stored_as, str):
        return
    try:
        found = _stored_bytes(model, source, source.folder)
    except (FileError, LimitError, OSError, *_MALFORMED):
        yield Note(
            "unreadable-checkpoint",
            "the folder's safetensors files cannot be read, so their size is not checked.",
        )
        return
    if found and abs((planned := _planned_bytes(model)) - found) > _TOLERANCE * found:
        side = "low" if planned < found else "high"
        yield Note(
            "checkpoint-size",
            f"the checkpoint holds {format_size(found)} of weights, and its config gives "
            f"{format_size(planned)}, both with floats in 16 bits. The plan may be that much "
            f"too {side}. Check the config, or name the nearest format with --weights.",
            "weights",
        )


def _planned_bytes(model: Architecture) -> int:
    recipe = Recipe(weights=model.frozen_format(None))
    graph = build_forward(model, recipe, folded=True).graph
    sizes = ((t.type.nbytes, graph.blocks.copies(t.scope)) for t in graph.resident)
    return sum(size * copies for size, copies in sizes if isinstance(size, int))


def _stored_bytes(model: Architecture, source: Source, folder: Path) -> int | None:
    """From the files' headers. An index alone has only the total, of all that the files hold."""
    index = read_json(folder / INDEX, MAX_HEADER_BYTES) if (folder / INDEX).is_file() else {}
    names = {Path(name).name for name in index.get("weight_map", {}).values()}
    files = [folder / name for name in names or _unindexed(folder)]
    headers = [_header(file) for file in files]
    if all(header is not None for header in headers):
        tensors = (pair for header in headers for pair in (header or {}).items())
        return sum(_loaded_bytes(model, name, entry) for name, entry in tensors)
    is_wide = "float32" in (source.values.get("dtype"), source.values.get("torch_dtype"))
    total = index.get("metadata", {}).get("total_size")
    if total and not 0 <= float(total) < 2**63:
        raise ValueError("no size")
    return int(total) // (2 if is_wide and not model.stored_as else 1) if total else None


def _unindexed(folder: Path) -> list[str]:
    """Shards say in their names how many there are."""
    first = next(folder.glob("model-*1-of-*.safetensors"), None)
    found = first and re.fullmatch(r"model-(\d+)-of-(\d{1,6})\.safetensors", first.name)
    if not found or (folder / "model.safetensors").is_file():
        return ["model.safetensors"]
    numbers = range(1, int(found[2]) + 1)
    return [f"model-{n:0{len(found[1])}}-of-{found[2]}.safetensors" for n in numbers]


def _header(file: Path) -> dict[str, Any] | None:
    """None for a file that has not been downloaded."""
    if not file.is_file():
        return None
    with open(file, "rb") as stream:
        start = stream.read(8)
        if start == b"version ":  # A Git LFS pointer.
            return None
        if (length := int.from_bytes(start, "little")) > MAX_HEADER_BYTES:
            raise ValueError("no header")
        return dict(json.loads(stream.read(length)))


def _loaded_bytes(model: Architecture, name: str, entry: Mapping[str, Any]) -> int:
    """Nothing for what is saved but not loaded: masks, a tied head, multi-token prediction."""
    layer = re.match(r"model\.layers\.(\d+)\.", name)
    is_idle = re.search(r"^__metadata__|(^|\.)mtp\.|\.(attn|attention)\.(masked_)?bias$", name)
    is_copy = model.tied and name.endswith(("lm_head.weight", "decoder.weight"))
    if is_idle or is_copy or (layer and int(layer[1]) >= len(model.layers)):
        return 0
    if entry["dtype"] in ("F32", "F64") and not re.search("scale|absmax", name):
        size = 2 * math.prod(map(operator.index, entry["shape"]))
    else:
        start, end = map(operator.index, entry["data_offsets"])
        size = end - start
    if not 0 <= size < 2**63:
        raise ValueError("no size")
    return size
