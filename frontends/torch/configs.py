"""Any config that the installed transformers can build, with inputs of the kind that it takes."""

import copy
import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from liverange.frontends.torch.quantised import stored_dtypes
from liverange.frontends.torch.request import Example, Request, Sizes
from liverange.frontends.torch.tracer import Local
from liverange.frontends.transformer.schemes import Scheme, read_scheme
from liverange.support.errors import UsageError, unknown_name
from liverange.support.notes import Note

# Where a config names no class, the first of these heads that its family has.
_HEADS = """IMAGE_TEXT_TO_TEXT SEQ_TO_SEQ_CAUSAL_LM SPEECH_SEQ_2_SEQ MASKED_LM CAUSAL_LM
    IMAGE_CLASSIFICATION CTC OBJECT_DETECTION"""
_EXAMPLE = {"batch": 2, "seq": 64}
_SAMPLES, _IMAGE_SIDE = 16_000, 224


class GivenConfig(Local):
    """The class comes from transformers itself, whatever code the config's `auto_map` names."""

    path, is_config = None, True

    def __init__(self, name: str, values: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
        self.name = name
        with _silenced():
            self.config = _config(name, values, changes)
            self._class = _model_class(name, self.config)
        if (
            self.config.is_encoder_decoder
            and getattr(self.config, "decoder_start_token_id", None) is None
        ):
            self.config.decoder_start_token_id = 0  # Which token it is changes no size.
        self._takes = inspect.signature(self._class.forward).parameters
        self._text = self.config.get_text_config(decoder=True)
        self._main = self._class.main_input_name
        self._built: dict[tuple[object, ...], Any] = {}
        if self._main not in ("input_ids", "pixel_values", "input_features", "input_values"):
            raise UsageError(
                f"{self._class.__name__} takes {self._main}, whose shape no config gives. Write a "
                "function that returns (module, inputs), and give it as FILE.py:FUNCTION."
            )
        self.generates = bool(self._class.can_generate())
        self.sizes, self.defaults = self._dimensions()
        self.notes = tuple(self._notes())

    @property
    def text_config(self) -> Any:
        return self._text

    @property
    def context(self) -> int | None:
        keys = ("max_target_positions", "max_position_embeddings")
        found = (getattr(self._text, key, None) for key in keys)
        return next((n for n in found if isinstance(n, int) and n > 0), None)

    @property
    def _is_multimodal(self) -> bool:
        return (
            self.generates and self._text is not self.config and not self.config.is_encoder_decoder
        )

    def _text_parameters(self, model: Any) -> int | None:
        if not self._is_multimodal:
            return None
        parts = torch.nn.ModuleList(
            filter(None, [model.get_decoder(), model.get_output_embeddings()])
        )
        return sum(parameter.numel() for parameter in parts.parameters())

    def example(self, sizes: Sizes, request: Request) -> Example:
        key = (request.dtype, request.attention)
        if key not in self._built:
            options = {"attn_implementation": request.attention} if request.attention else {}
            dtype = getattr(torch, request.dtype or "bfloat16")
            with _silenced(), torch.device("meta"):
                self._built[key] = self._class._from_config(
                    copy.deepcopy(self.config), dtype=dtype, **options
                )
        model = self._built[key]
        inputs = dict(self._inputs(sizes, model.dtype))
        if request.task == "train":
            inputs |= self._labels(sizes)
            if self._has("mm_token_type_ids"):  # Some insist on being told that it is all text.
                inputs["mm_token_type_ids"] = torch.zeros_like(self._tokens(sizes))
        if (
            self.config.is_encoder_decoder
            and "labels" not in inputs
            and self._has("decoder_input_ids")
        ):
            inputs["decoder_input_ids"] = self._tokens(sizes)
        if self.generates:
            inputs["use_cache"] = request.task == "serve"
        if request.task == "serve" and not request.all_logits and self._has("logits_to_keep"):
            inputs["logits_to_keep"] = 1
        settings = getattr(self.config, "quantization_config", None)
        scheme = read_scheme(settings) if isinstance(settings, dict) and settings else None
        stored = {}
        if isinstance(scheme, Scheme) and request.task != "train":
            stored = stored_dtypes(model, scheme)
        return Example(
            model,
            kwargs={**inputs, "return_dict": True},
            text_parameters=self._text_parameters(model),
            is_ours=True,
            stored=stored,
            is_dequantised=bool(scheme and not stored),
        )

    def _has(self, argument: str) -> bool:
        return argument in self._takes

    @property
    def _vision(self) -> Any:
        """The config of its images, if it cannot run without any."""
        needs = self._main == "pixel_values" or (self._has("pixel_values") and not self.generates)
        return getattr(self.config, "vision_config", self.config) if needs else None

    def _dimensions(self) -> tuple[dict[str, int], dict[str, int]]:
        sizes, defaults = dict(_EXAMPLE), {}
        if self._main == "pixel_values" and not (self.generates or self._has("input_ids")):
            del sizes["seq"]
        elif self._main == "input_values":
            sizes["seq"] = _SAMPLES
        elif self.context:
            sizes["seq"] = min(sizes["seq"], max(self.context // 4, 2))
        if self._vision is not None and not getattr(self._vision, "image_size", None):
            defaults["size"] = _IMAGE_SIDE
        return sizes | defaults, defaults

    def _inputs(self, sizes: Sizes, dtype: Any) -> Iterator[tuple[str, Any]]:
        batch, config = sizes["batch"], self.config
        if self._main == "input_ids" or (self._has("input_ids") and "seq" in sizes):
            yield "input_ids", self._tokens(sizes)
        if (vision := self._vision) is not None:
            side = sizes.get("size") or vision.image_size
            sides = side if isinstance(side, list | tuple) else (side, side)
            frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
            shape = (batch, *frames, getattr(vision, "num_channels", 3), *sides)
            yield "pixel_values", torch.zeros(shape, dtype=dtype)
        elif self._main == "input_values":
            yield self._main, torch.zeros(batch, sizes["seq"], dtype=dtype)
        elif self._main == "input_features":
            if not hasattr(config, "num_mel_bins") or not hasattr(config, "max_source_positions"):
                raise UsageError(
                    f"{self.name} does not say how large its audio features are. Write a function "
                    "that returns (module, inputs), and give it as FILE.py:FUNCTION."
                )
            shape = (batch, config.num_mel_bins, 2 * config.max_source_positions)
            yield self._main, torch.zeros(shape, dtype=dtype)

    def _tokens(self, sizes: Sizes) -> Any:
        """No padding, and no token that stands for an image."""
        special = {
            v
            for c in (self.config, self._text)
            for k, v in vars(c).items()
            if "token" in k and isinstance(v, int)
        }
        ordinary = min(set(range(len(special) + 1)) - special)
        return torch.full((sizes["batch"], sizes["seq"]), ordinary)

    def _labels(self, sizes: Sizes) -> dict[str, Any]:
        head, one_each = self._class.__name__, torch.zeros(sizes["batch"], dtype=torch.long)
        if self._has("return_loss"):
            return {"return_loss": True}
        if self._has("start_positions"):
            return {"start_positions": one_each, "end_positions": one_each}
        if head.endswith(("TokenClassification", "MaskedLM")) or self.generates:
            return {"labels": self._tokens(sizes)} if self._main != "input_values" else {}
        if head.endswith("Classification"):
            return {"labels": one_each if self.config.num_labels > 1 else one_each.float()}
        return {}

    def _notes(self) -> Iterator[str]:
        yield Note(
            "traced",
            f"traced from {self._class.__name__} in transformers {transformers.__version__}.",
        )
        if self._is_multimodal:
            yield Note(
                "tower-not-run",
                "the input is text alone. The towers' weights count, but not their "
                "activations, gradients or optimizer state. For an image, give "
                "FILE.py:FUNCTION.",
            )
        if self._main == "input_values":
            yield Note("meaning-of-seq", "seq counts samples of audio.", "seq")
        elif self.config.is_encoder_decoder and self._main == "input_ids":
            yield Note(
                "meaning-of-seq", "seq is the length of both the source and the target.", "seq"
            )


def _config(name: str, values: Mapping[str, Any], changes: Mapping[str, Any]) -> Any:
    family = str(changes.get("model_type", values.get("model_type"))).strip().lower()
    if family not in transformers.CONFIG_MAPPING:
        raise UsageError(
            f"{name} is of the family {family!r:.60}, which transformers "
            f"{transformers.__version__} does not have. Upgrade that, or build the model in a "
            "function and give it as FILE.py:FUNCTION. No repository's code is run unasked."
        )
    kind = transformers.CONFIG_MAPPING[family]
    keys = copy.deepcopy({k: v for k, v in values.items() if k not in ("auto_map", "model_type")})
    # These can name a kernel on the hub, which transformers would fetch and run.
    keys = kind._decode_special_floats(_without_kernels(_as_saved(keys, kind)))
    try:
        known = kind.from_dict(copy.deepcopy(keys))
        for key, value in changes.items():
            _change(keys, known, key, _or_none(value))
        return kind.from_dict(keys) if changes else known
    except UsageError:
        raise
    except Exception as error:  # Its checks raise errors of many kinds.
        cause = " ".join(str(error).split())
        raise UsageError(f"transformers does not accept {name}: {cause:.300}") from None


def _as_saved(keys: dict[str, Any], kind: Any) -> dict[str, Any]:
    """A preset has its text model's keys at the top, where transformers would pass them over."""
    keys = {key: _or_none(value) for key, value in keys.items()}
    if "text_config" in kind.sub_configs and "text_config" not in keys:
        text = {key: value for key, value in keys.items() if not key.endswith("_config")}
        return {**keys, "text_config": text} if "hidden_size" in text else keys
    return keys


def _or_none(value: Any) -> Any:
    return None if value == "none" else value


def _without_kernels(keys: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in keys.items() if "_implementation" not in key}
    return {
        k: _without_kernels(v) if isinstance(v, dict) and k.endswith("config") else v
        for k, v in kept.items()
    }


def _change(keys: dict[str, Any], known: Any, key: str, value: Any) -> None:
    inner: Any = getattr(known, "text_config", None)
    is_inner = inner is not None and hasattr(inner, key)
    config, table = (inner, keys.setdefault("text_config", {})) if is_inner else (known, keys)
    if not hasattr(config, key) or "_implementation" in key:
        raise unknown_name(
            f"key of a {known.model_type} config:", key, sorted(config.to_dict()), option="set"
        )
    table[config.attribute_map.get(key, key)] = value
    if key == "num_hidden_layers" and isinstance(table.get("layer_types"), list):
        table["layer_types"] = table["layer_types"][:value]


def _model_class(name: str, config: Any) -> Any:
    for named in config.architectures or ():
        found = getattr(transformers, str(named), None)
        kind = getattr(found, "config_class", None)
        if hasattr(found, "_from_config") and isinstance(kind, type) and isinstance(config, kind):
            return found
    tables = [getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING") for head in _HEADS.split()]
    for table in (*tables, modeling_auto.MODEL_MAPPING):
        if type(config) in table:
            found = table[type(config)]
            return found[0] if isinstance(found, tuple) else found
    raise UsageError(f"transformers has no model for {name}. Name its class in 'architectures'.")


@contextmanager
def _silenced() -> Iterator[None]:
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(level)
