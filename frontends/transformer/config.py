"""From a transformer's config to its `Architecture`, with a note of all that was assumed."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.checkpoint import as_stored, size_notes
from liverange.frontends.transformer.families.base import Family, find_family, known_families
from liverange.frontends.transformer.keys import Keys
from liverange.frontends.transformer.multimodal import text_keys, thinker_of, tower_notes, towers_of
from liverange.frontends.transformer.sources import Config, Source, find, names_a_config, presets
from liverange.support.errors import UsageError, unknown_name
from liverange.support.notes import Note

__all__ = ["Config", "UnknownFamily", "names_a_config", "presets", "read_architecture", "typed"]

_SIZING = re.compile(
    r"experts?(_|$)|moe_(block|layers?|.*size)|_lora_rank|head_dim|_heads$|_layers?$|layer_types"
    r"|(hidden|intermediate|ffn|state|chunk|vocab|embedding)_(size|dim)|^(linear|index|mamba)_"
    r"|sliding_window$|_pattern$|qk_(layer)?norm$|(attention|mlp|qkv|use)_bias$|k_eq_v|bidirectional"
)
"""Keys that change a model's size in some family."""
_PREDICTS = re.compile(r"nextn|(^|_)mtp(_|$)")
_CLASSIFIES = re.compile("Classification|QuestionAnswering|MultipleChoice|Reward")
_NEVER_SIZING = ("chunk_size_feed_forward", "max_window_layers", "output_", "num_beam", "_")


class UnknownFamily(UsageError):
    """No built-in family reads this config. `source` and `changes` are for whoever can."""

    def __init__(self, source: Source, changes: Mapping[str, Any], model_type: object) -> None:
        super().__init__(
            f"{source.name} is of the family {model_type!r:.60}, which is not one of: "
            f"{', '.join(sorted(known_families()))}."
        )
        self.source, self.changes = source, changes


def read_keys(
    config: Config | Source, overrides: Mapping[str, Any] | None
) -> tuple[Source, dict[str, Any]]:
    """A config of any family, and the changes to it."""
    source = find(config)
    if not isinstance(overrides or {}, Mapping):
        raise UsageError(
            f'set must be a dict such as {{"vocab_size": 8}}, not {overrides!r:.60}.', option="set"
        )
    return source, {key: typed(value) for key, value in (overrides or {}).items()}


def read_architecture(
    config: Config | Source, overrides: Mapping[str, Any] | None = None
) -> Architecture:
    """`overrides` replaces keys of the config. Their values may be text, as typed."""
    source, changes = read_keys(config, overrides)
    source = thinker_of(source)
    keys = text_keys(source.values, changes, source.name)
    model = _family(source, keys)(keys)
    model = replace(model, name=source.name, towers=towers_of(source, keys, model.hidden))
    model = _with_task(model, source, keys)
    drafts = keys.optional_size("num_nextn_predict_layers", "mtp_num_hidden_layers", least=0)
    model = replace(model, draft_layers=drafts or 0, rope_factor=_rope_factor(keys, model))
    stored = keys.raw("quantization_config", "compression_config", "quantization")
    model = as_stored(model, stored, source)
    if unused := sorted(changes.keys() - keys.asked):
        raise unknown_name(
            f"key that sizes a {model.family} model:", unused[0], sorted(keys.asked), option="set"
        )
    notes = [
        *source.notes,
        *tower_notes(model.towers),
        *_default_notes(keys, model),
        *_unread_notes(keys, model),
        *_other_heads(_class_name(source), model),
        *(() if changes else size_notes(model, source)),
    ]
    return replace(model, notes=(*notes, *model.notes))


def _family(source: Source, keys: Keys) -> Family:
    model_type = keys.raw("model_type")
    if model_type is None and "peak_bytes" in source.values:
        raise UsageError(
            f"{source.name} is a saved plan, not a model. Use `liverange diff`.", option="model"
        )
    if model_type is None:
        raise UsageError(
            f"{source.name} has no 'model_type', so it is no transformer's config. If it is one, "
            f"add --set model_type=NAME, with one of: {', '.join(sorted(known_families()))}.",
            option="model",
        )
    if (reader := find_family(str(model_type).strip().lower())) is None:
        raise UnknownFamily(source, keys.overrides, model_type)
    return reader


def _rope_factor(keys: Keys, model: Architecture) -> float:
    """Other kinds of scaling, and Gemma 3's, are already in `max_position_embeddings`."""
    rope = keys.raw("rope_parameters") or keys.raw("rope_scaling")
    if not isinstance(rope, dict) or model.family.startswith("gemma3"):
        return 1
    stretches = rope.get("rope_type", rope.get("type")) in ("linear", "dynamic")
    return max(Keys(rope, {}, keys.source).number("factor", 1), 1) if stretches else 1


def _default_notes(keys: Keys, model: Architecture) -> Iterator[str]:
    if keys.defaulted:
        taken = ", ".join(f"{key}={value}" for key, value in keys.defaulted.items())
        yield Note(
            "default-keys",
            f"the config leaves out keys, which take {model.family}'s defaults: {taken}.",
            "set",
        )


def _unread_notes(keys: Keys, model: Architecture) -> Iterator[str]:
    """Keys that are set, that size other families' models, and that this family never asked for."""
    given = [str(key) for key, value in keys.values.items() if value]
    if any(map(_PREDICTS.search, given)):
        yield Note("multi-token-prediction", "the multi-token-prediction module is left out.")
    unread = [
        key
        for key in given
        if key not in keys.asked | keys.harmless
        and _SIZING.search(key)
        and not (_PREDICTS.search(key) or key.startswith(_NEVER_SIZING))
    ]
    shown = ", ".join(f"{key:.40}={keys.values[key]!r:.24}" for key in unread[:12])
    drops_experts = not model.expert_count and any("experts" in key for key in unread)
    if drops_experts and "model_type" in keys.overrides:
        raise UsageError(
            f"{model.name} has experts, and a {model.family} model has none, so most weights "
            f"would be left out ({shown}). Leave out --set model_type, or name another family.",
            option="set",
        )
    if unread:
        yield Note(
            "unread-keys",
            f"a {model.family} model has no use for these keys, which size other models: "
            f"{shown}. If this one's own code reads them, the plan is wrong.",
        )


def _class_name(source: Source) -> str:
    classes = source.values.get("architectures")
    return str(classes[0]) if isinstance(classes, list) and classes else ""


def _with_task(model: Architecture, source: Source, keys: Keys) -> Architecture:
    name, names = _class_name(source), source.values.get("id2label")
    labels = keys.size("num_labels", default=len(names) if names and isinstance(names, dict) else 2)
    return replace(
        model,
        task="classification" if _CLASSIFIES.search(name) else "lm",
        labels=labels,
        labels_tokens=bool(re.search("TokenClassification|QuestionAnswering", name)),
    )


def _other_heads(name: str, model: Architecture) -> list[str]:
    """A classifier has no logits over the vocabulary, which often set a language model's peak."""
    if not name or re.search("LM|Generation|PreTraining", name):
        return []
    head = "causal" if model.causal else "masked"
    return [
        Note(
            "other-head",
            f"the config is for {name:.60}, but a {head} language model is planned. "
            "Its head and its logits can take much more.",
        )
    ]


def typed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
