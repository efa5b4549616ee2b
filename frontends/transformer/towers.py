"""How many parameters the vision and audio towers have, with their projectors, in closed form.

Each function takes the tower's keys, the whole config's, and the text model's width. Defaults are
those of transformers' classes.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

from liverange.frontends.transformer.architecture import Item, Tower
from liverange.frontends.transformer.keys import Keys

Counter = Callable[[Keys, Keys, int], Tower]


class UnknownTower(Exception):
    """A known model with an encoder of another kind."""


def _linear(inputs: int, outputs: int, bias: bool = True) -> int:
    return (inputs + bias) * outputs


def _projector(*widths: int, bias: bool = True) -> int:
    return sum(_linear(a, b, bias) for a, b in pairwise(widths))


def _sizes(keys: Keys, layers: int, width: int, inner: int) -> tuple[int, int, int]:
    return (
        keys.family_size(
            "num_hidden_layers", "depth", "vt_num_hidden_layers", "encoder_layers", default=layers
        ),
        keys.family_size("hidden_size", "vt_hidden_size", "d_model", default=width),
        keys.family_size(
            "intermediate_size", "vt_intermediate_size", "encoder_ffn_dim", default=inner
        ),
    )


def _classic_layer(width: int, inner: int) -> int:
    """Attention, an ungated block and two LayerNorms, all with biases."""
    return 4 * _linear(width, width) + _projector(width, inner, width) + 4 * width


def _patch(keys: Keys, side: int) -> int:
    """The values in one patch."""
    channels = keys.size("num_channels", "in_channels", "in_chans", default=3)
    return channels * keys.size("patch_size", default=side) ** 2


def _patches(keys: Keys, image: int, side: int) -> int:
    return (keys.size("image_size", default=image) // keys.size("patch_size", default=side)) ** 2


def _numbers(keys: Keys, name: str, *default: int) -> list[int]:
    listed = keys.items(name)
    given = default if listed is None else listed
    return [Keys({name: value}, {}, keys.source).size(name, least=0) for value in given]


def _plus(tower: Tower, more: int) -> Tower:
    return replace(tower, besides=tower.besides + more)


def _encoder(keys: Keys, usual: str) -> tuple[Tower, int]:
    """CLIP, SigLIP or Pixtral, and its width."""
    kind = keys.raw("model_type") or usual
    if kind == "pixtral":
        layers, width, inner = _sizes(keys, 24, 1024, 4096)
        in_layers = layers * width * (4 * width + 3 * inner + 2)
        return Tower("", in_layers, width * (_patch(keys, 16) + 1), width, inner), width
    if kind not in ("clip_vision_model", "siglip_vision_model"):
        raise UnknownTower
    layers, width, inner = _sizes(keys, 12, 768, 3072)
    if kind == "clip_vision_model":
        besides = width * (_patch(keys, 32) + _patches(keys, 224, 32) + 6)
    else:
        pools = keys.flag("vision_use_head", True) * (_classic_layer(width, inner) - width)
        besides = width * (_patch(keys, 16) + _patches(keys, 224, 16) + 3) + pools
    return Tower("", layers * _classic_layer(width, inner), besides, width, inner), width


def _features(whole: Keys, width: int) -> int:
    """The projector may read several layers side by side."""
    layers = whole.raw("vision_feature_layer")
    return width * (len(layers) if isinstance(layers, list) else 1)


def _llava(keys: Keys, whole: Keys, hidden: int) -> Tower:
    if whole.raw("vision_config") is None:
        keys.values |= {"num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 4096}
        keys.values |= {"patch_size": 14, "image_size": 336}
    tower, width = _encoder(keys, "clip_vision_model")
    bias, newline = (
        whole.flag("multimodal_projector_bias", True),
        whole.raw("model_type") != "llava",
    )
    projector = _projector(_features(whole, width), hidden, hidden, bias=bias)
    return _plus(tower, projector + newline * hidden)


def _gemma3(keys: Keys, whole: Keys, hidden: int) -> Tower:
    tower, width = _encoder(keys, "siglip_vision_model")
    return _plus(tower, width * (hidden + 1))


def _mistral3(keys: Keys, whole: Keys, hidden: int) -> Tower:
    if whole.raw("vision_config") is None:
        keys.values["patch_size"] = 14
    tower, width = _encoder(keys, "pixtral")
    merger = width + width**2 * whole.size("spatial_merge_size", default=2) ** 2
    bias = whole.flag("multimodal_projector_bias", False)
    return _plus(tower, merger + _projector(_features(whole, width), hidden, hidden, bias=bias))


def _llama4(keys: Keys, whole: Keys, hidden: int) -> Tower:
    layers, width, inner = _sizes(keys, 34, 768, 5632)
    adapter = inner * keys.size("projector_input_dim", default=4096)
    adapter += keys.size("projector_output_dim", default=4096) ** 2
    adapter += hidden * keys.size("vision_output_dim", default=7680)
    embedding = width * (_patch(keys, 14) + _patches(keys, 448, 14) + 6)
    return Tower("", layers * _classic_layer(width, inner), embedding + adapter, width, inner)


def _merger(keys: Keys, width: int) -> tuple[int, int]:
    """The width of Qwen's merged patches, and the parameters that project them."""
    merged = width * keys.size("spatial_merge_size", default=2) ** 2
    return merged, _projector(merged, merged, keys.family_size("out_hidden_size", default=3584))


def _qwen2_5(keys: Keys, whole: Keys, hidden: int) -> Tower:
    layers, width, inner = _sizes(keys, 32, 3584, 3420)
    layer = _classic_layer(width, inner) + _linear(width, inner) - 2 * width  # Gated, with RMSNorm.
    embedding = width * _patch(keys, 14) * keys.size("temporal_patch_size", default=2)
    return Tower("", layers * layer, embedding + width + _merger(keys, width)[1], width, inner)


def _qwen3_5(keys: Keys, whole: Keys, hidden: int) -> Tower:
    layers, width, inner = _sizes(keys, 27, 1152, 4304)
    embedding = _linear(_patch(keys, 16) * keys.size("temporal_patch_size", default=2), width)
    embedding += width * keys.size("num_position_embeddings", default=2304)
    besides = embedding + 2 * width + _merger(keys, width)[1]
    return Tower("", layers * _classic_layer(width, inner), besides, width, inner)


def _qwen3(keys: Keys, whole: Keys, hidden: int) -> Tower:
    """Some of its layers have a merger of their own."""
    merged, merger = _merger(keys, _sizes(keys, 27, 1152, 4304)[1])
    count = len(_numbers(keys, "deepstack_visual_indexes", 8, 16, 24))
    return _plus(_qwen3_5(keys, whole, hidden), count * (2 * merged + merger))


def _kimi(keys: Keys, whole: Keys, hidden: int) -> Tower:
    layers, width, inner = _sizes(keys, 27, 1152, 4304)
    sides = (
        keys.size(f"pos_emb_{a}", f"init_pos_emb_{a}", default=64) for a in ("height", "width")
    )
    merged = width * math.prod(_numbers(keys, "merge_kernel_size", 2, 2))
    besides = width * (_patch(keys, 14) + math.prod(sides) + 5) + _projector(merged, merged, hidden)
    return Tower("", layers * _classic_layer(width, inner), besides, width, inner)


def _gemma4_vision(keys: Keys, whole: Keys, hidden: int) -> Tower:
    layers, width, inner = _sizes(keys, 16, 768, 3072)
    heads = sum(
        keys.family_size(f"num_{kind}_heads", default=12) for kind in ("attention", "key_value")
    )
    head = keys.family_size("head_dim", default=64)
    layer = width * (2 * heads * head + 3 * inner + 4) + 2 * head
    places = 2 * keys.size("position_embedding_size", default=10240)
    return Tower("", layers * layer, width * (places + _patch(keys, 16) + hidden), width, inner)


def _gemma4_audio(keys: Keys, whole: Keys, hidden: int) -> Tower:
    """A conformer: two ungated blocks, attention with relative positions, and a convolution."""
    layers = keys.family_size("num_hidden_layers", default=12)
    width = keys.family_size("hidden_size", default=1024)
    layer = width * (24 * width + 9 + keys.size("conv_kernel_size", default=5))
    layer += width // keys.size("num_attention_heads", default=8)
    first, second, *_ = (*_numbers(keys, "subsampling_conv_channels", 128, 32), 0, 0)
    embedding = 10 * first + (9 * first + 1) * second + first // 4 * second * width
    out = keys.size("output_proj_dims", default=1536)
    return Tower(
        "", layers * layer, embedding + _linear(width, out) + out * hidden, width, 4 * width
    )


def _voxtral(keys: Keys, whole: Keys, hidden: int) -> Tower:
    """Whisper's encoder, whose keys have no bias."""
    layers, width, inner = _sizes(keys, 32, 1280, 5120)
    embedding = _linear(3 * keys.size("num_mel_bins", default=128), width) + _linear(
        3 * width, width
    )
    embedding += width * (keys.size("max_source_positions", default=1500) + 2)
    besides = embedding + _projector(inner, hidden, hidden, bias=False)
    return Tower("", layers * (_classic_layer(width, inner) - width), besides, width, inner)


def _omni_vision(keys: Keys, whole: Keys, hidden: int) -> Tower:
    return _qwen2_5(keys, whole, hidden)


def _omni_audio(keys: Keys, whole: Keys, hidden: int) -> Tower:
    """Whisper's encoder with fixed positions, and one projection."""
    layers, width, inner = _sizes(keys, 32, 1280, 5120)
    out = keys.family_size("output_dim", default=3584)
    embedding = _projector(3 * keys.size("num_mel_bins", default=128), width)
    besides = embedding + _linear(3 * width, width) + 2 * (width + out) + _linear(width, out)
    return Tower("", 0, besides + layers * (_classic_layer(width, inner) - width), width, inner)


TOWERS: dict[str, dict[str, Counter]] = {
    "gemma3": {"vision": _gemma3},
    "gemma4": {"vision": _gemma4_vision, "audio": _gemma4_audio},
    "kimi_k25": {"vision": _kimi},
    "llama4": {"vision": _llama4},
    "llava": {"vision": _llava},
    "llava_next": {"vision": _llava},
    "mistral3": {"vision": _mistral3},
    "qwen2_5_omni_thinker": {"vision": _omni_vision, "audio": _omni_audio},
    "qwen2_5_vl": {"vision": _qwen2_5},
    "qwen3_5": {"vision": _qwen3_5},
    "qwen3_5_moe": {"vision": _qwen3_5},
    "qwen3_vl": {"vision": _qwen3},
    "qwen3_vl_moe": {"vision": _qwen3},
    "voxtral": {"audio": _voxtral},
}
"""By the `model_type` of the whole config, and by the kind of tower."""

_QWEN = Item(16384, 4)
ITEMS: dict[Counter, Item] = {
    _gemma3: Item(256, 16, is_indivisible=True),
    _gemma4_vision: Item(2496, 9, is_gated=True, is_indivisible=True),  # A video of 32 frames.
    _gemma4_audio: Item(750, 4),
    _kimi: Item(4096, 4),
    _llama4: Item(2448, 4),
    _llava: Item(2928, 1),
    _mistral3: Item(3080, 4, is_gated=True),
    _omni_audio: Item(750, 2),
    _omni_vision: Item(729, 4, is_gated=True, is_alone=True),  # Its processor shrinks videos.
    _qwen2_5: _QWEN._replace(is_gated=True),
    _qwen3: _QWEN,
    _qwen3_5: _QWEN,
    _voxtral: Item(375, 4),
}
"""With the processors' default limits, as vLLM profiles them."""
