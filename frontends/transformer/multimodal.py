"""A multimodal config: the text model within it, and the size of its towers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from liverange.frontends.transformer.architecture import Tower
from liverange.frontends.transformer.keys import Keys
from liverange.frontends.transformer.sources import Source
from liverange.frontends.transformer.towers import ITEMS, TOWERS, UnknownTower
from liverange.support.notes import Note

_TEXT = ("text_config", "llm_config", "language_config")
_BIDIRECTIONAL = "use_bidirectional_attention"
_INHERITED = ("model_type", "quantization_config", "quantization", "tie_word_embeddings")
_SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "vocab_size",
)

# transformers saves a nested config without the keys that are at its class's defaults.
_CLASS_SIZES = {
    **dict.fromkeys(("llama", "granite"), (32, 4096, 11008, 32, 32000)),
    **dict.fromkeys(("mistral", "mixtral"), (32, 4096, 14336, 32, 32000)),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_vl"), (32, 4096, 22016, 32, 151936)),
    **dict.fromkeys(("gemma2", "gemma3"), (26, 2304, 9216)),
    **dict.fromkeys(("deepseek_v3", "kimi_k2"), (61, 7168, 18432, 128, 129280)),
    "gemma4": (30, 2304, 9216),
    "glm4_moe": (46, 4096, 10944, 96, 151552),
    "gpt_oss": (36, 2880, 2880, 64, 201088),
    "llama4": (48, 5120, 8192, 40, 202048),
    "ministral3": (34, 4096, 14336, 32, 131072),
    "olmo2": (32, 4096, 11008, 32, 50304),
    "phi3": (32, 3072, 8192, 32, 32064),
    "qwen2_5_omni": (28, 3584, 18944, 28, 152064),
    "qwen2_5_vl": (80, 8192, 29568, 64, 152064),
    "qwen3_5": (32, 4096, 12288, 16, 248320),
    "qwen3_5_moe": (40, 2048, 1, 16, 248320),
    "qwen3_moe": (24, 2048, 6144, 32, 151936),
    "qwen3_vl_moe": (24, 2048, 5632, 16, 151936),
    "smollm3": (36, 2048, 11008, 16, 128256),
}
_VOXTRAL = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 131072}
_TEXT_DEFAULTS: dict[str, dict[str, Any]] = {
    **{wrapper: {"model_type": "llama"} for wrapper in ("llava", "llava_next")},
    "kimi_k25": {"model_type": "deepseek_v3"},
    "qwen2_5_omni_thinker": {"model_type": "qwen2_5_omni_text"},
    "mistral3": {"model_type": "mistral"},
    "voxtral": {
        "model_type": "llama",
        **dict(zip(_SIZES, (30, 3072, 8192, 32, 131072))),
        **_VOXTRAL,
    },
}


def thinker_of(source: Source) -> Source:
    """Of a model that also speaks, the part that writes text. Servers load no other."""
    thinker = source.values.get("thinker_config")
    if source.values.get("model_type") != "qwen2_5_omni" or not isinstance(thinker, dict):
        return source
    outer = {key: source.values[key] for key in _INHERITED if key in source.values}
    note = Note("thinker-only", "only the thinker is planned, without the parts that make speech.")
    values = outer | thinker | {"model_type": "qwen2_5_omni_thinker"}
    return replace(source, values=values, notes=(*source.notes, note))


def text_keys(values: Mapping[str, Any], changes: Mapping[str, Any], source: str) -> Keys:
    """Those of the language model, which in a multimodal config are nested."""
    inner = next((values[name] for name in _TEXT if isinstance(values.get(name), dict)), None)
    if inner is None:
        return Keys(values, changes, source)
    usual = _TEXT_DEFAULTS.get(str(values.get("model_type")), {})
    given = {key: value for key, value in inner.items() if value or key != "quantization_config"}
    if str(values.get("model_type")).startswith("qwen3"):
        given.pop("tie_word_embeddings", None)  # It is saved here too, but only the outer is read.
    keys = Keys(
        {key: values[key] for key in _INHERITED if key in values} | usual | given, changes, source
    )
    keys.defaulted = {key: usual[key] for key in _SIZES if key in usual.keys() - {*inner, *changes}}
    kind = str(keys.raw("model_type")).removesuffix("_text")
    keys.class_sizes = dict(zip(_SIZES, _CLASS_SIZES.get(kind, ())))
    return keys


def towers_of(source: Source, text: Keys, hidden: int) -> tuple[Tower, ...]:
    """`--set vision_parameters=N` gives a tower's size, and 0 leaves it out."""
    values, wrapper = source.values, str(source.values.get("model_type"))
    known = TOWERS.get(wrapper, {})
    parts = {key.removesuffix("_config"): own for key, own in values.items() if _is_tower(key, own)}
    if any(name in values for name in _TEXT) and wrapper != "gemma4":  # Its towers are optional.
        parts = {kind: {} for kind in known} | parts
    towers = []
    for kind, own in parts.items():
        keys = Keys(own, {}, f"{kind}_config of {source.name}")
        try:
            tower = (
                known[kind](keys, Keys(values, {}, source.name), hidden) if kind in known else None
            )
        except UnknownTower:
            tower = None
        if tower and keys.defaulted:
            text.defaulted |= {f"{kind}_config.{key}": size for key, size in keys.defaulted.items()}
        tower = replace(tower, kind=kind, item=ITEMS[known[kind]]) if tower else Tower(kind)
        if wrapper == "gemma4" and tower.item and text.raw(_BIDIRECTIONAL) != "vision":
            tower = replace(tower, item=tower.item._replace(is_indivisible=False))
        count = text.optional_size(f"{kind}_parameters", least=0)
        if count != 0:
            towers.append(replace(tower, in_layers=0, besides=count) if count else tower)
    return tuple(towers)


def _is_tower(key: object, value: object) -> bool:
    if not (isinstance(key, str) and key.endswith("_config") and isinstance(value, dict)):
        return False
    is_network = not value.keys().isdisjoint(("hidden_size", "d_model", "depth", "model_type"))
    return key in ("vision_config", "audio_config") or (is_network and key not in _TEXT)


def tower_notes(towers: Sequence[Tower]) -> Iterator[str]:
    for tower in (tower for tower in towers if tower.parameters):
        yield Note(
            "tower-not-run",
            f"the {tower.kind} tower's {tower.parameters:,} parameters are resident, frozen "
            "and not quantised. The step is of text alone: running the tower takes more.",
        )
