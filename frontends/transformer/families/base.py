"""The registry of families, and what most of them share."""

import pkgutil
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any

from liverange.frontends.transformer import families
from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.blocks.attention import Attention
from liverange.frontends.transformer.blocks.base import Layer
from liverange.frontends.transformer.blocks.experts import Experts
from liverange.frontends.transformer.blocks.feed_forward import Dense
from liverange.frontends.transformer.keys import Keys
from liverange.frontends.transformer.stacks.base import Rotary
from liverange.ir import dtypes
from liverange.ir.dtypes import DType
from liverange.support.errors import LimitError, UsageError

MAX_LAYERS = 2_000
ACTIVATIONS = (
    "silu",
    "swish",
    "relu",
    "gelu",
    "gelu_fast",
    "gelu_new",
    "gelu_pytorch_tanh",
    "relu2",
)

Family = Callable[[Keys], Architecture]
_FAMILIES: dict[str, Family] = {}


def family(*model_types: str) -> Callable[[Family], Family]:
    def register(reader: Family) -> Family:
        _FAMILIES.update(dict.fromkeys(model_types, reader))
        return reader

    return register


@cache
def known_families() -> dict[str, Family]:
    for name in _modules():
        import_module(f"{families.__name__}.{name}")
    return _FAMILIES


def find_family(model_type: str) -> Family | None:
    """Most are in the file that their name starts with, which spares importing the others."""
    for name in filter(model_type.startswith, _modules()):
        import_module(f"{families.__name__}.{name}")
    return _FAMILIES.get(model_type) or known_families().get(model_type)


def _modules() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(families.__path__)]


def layer_count(keys: Keys, *aliases: str) -> int:
    return within_limit(keys, keys.size(*aliases, "num_hidden_layers"))


def within_limit(keys: Keys, layers: int) -> int:
    if layers > MAX_LAYERS:
        raise LimitError(f"{keys.source} has {layers:,} layers. The limit is {MAX_LAYERS:,}.")
    return layers


def activation(keys: Keys, name: str, default: str) -> str:
    value = str(keys.raw(name) or default).strip().lower()
    if value not in ACTIVATIONS:
        raise keys.wrong(name, value, f"one of {', '.join(ACTIVATIONS)}")
    return value


def even_heads(keys: Keys, hidden: int, heads: int) -> int:
    if hidden % heads:
        raise UsageError(f"in {keys.source}, {heads} heads do not divide the width of {hidden}.")
    return hidden // heads


def decoder(keys: Keys, context: int, **defaults: Any) -> Architecture:
    """What the families descended from Llama share. `defaults` are the family's own."""

    def size(name: str, otherwise: Callable[[], int]) -> int:
        if name in defaults and name not in keys.values:
            return keys.family_size(name, default=defaults[name])
        return keys.optional_size(name) or otherwise()

    hidden = keys.size("hidden_size")
    heads = size("num_attention_heads", lambda: keys.size("num_attention_heads"))
    head_dim = size("head_dim", lambda: even_heads(keys, hidden, heads))
    kv_heads = size("num_key_value_heads", lambda: heads)
    if heads % kv_heads:
        raise UsageError(f"in {keys.source}, {kv_heads} KV heads do not divide {heads} heads.")
    count = defaults.get("layers") or layer_count(keys)
    attention = Attention(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        rotary=Rotary(head_dim),
        dropout=keys.fraction("attention_dropout", 0),
    )
    kind = activation(keys, *defaults.get("activation", ("hidden_act", "silu")))
    return Architecture(
        family=str(keys.raw("model_type")),
        layers=(
            Layer(
                attention,
                Dense(size("intermediate_size", lambda: keys.size("intermediate_size")), kind),
            ),
        )
        * count,
        hidden=hidden,
        vocab=size("vocab_size", lambda: keys.size("vocab_size")),
        context=keys.size("max_position_embeddings", default=context),
        tied=keys.flag("tie_word_embeddings", defaults.get("tied", False)),
    )


def biased(model: Architecture, keys: Keys, default: bool = False) -> Architecture:
    bias = keys.flag("attention_bias", default)
    return model.with_mixers(qkv_bias=bias, output_bias=bias)


def windowed(
    model: Architecture, keys: Keys, window: int | None, slides: Callable[[int], bool]
) -> Architecture:
    """`slides` tells the layers that have the window, unless the config lists them."""
    sliding = listed_layers(keys, len(model.layers), "sliding_attention", slides)
    return model.with_mixers(sliding.__contains__, window=window or None)


def listed_layers(keys: Keys, count: int, kind: str, usual: Callable[[int], bool]) -> set[int]:
    """Those of this kind, where the others have full attention."""
    kinds = keys.kinds("layer_types", count, kind, "full_attention")
    return {i for i in range(count) if (usual(i) if kinds is None else kinds[i] == kind)}


def attention_as(model: Architecture, kind: type[Attention], **changes: Any) -> Architecture:
    """Every layer's attention as one of a subclass."""
    for usual in model.blocks_of(Attention):
        own = [layer.mixer == usual for layer in model.layers]
        model = model.with_layers(own.__getitem__, mixer=kind(**vars(usual) | changes))
    return model


def own_local_tables(model: Architecture) -> Architecture:
    """The sliding-window layers have a rotary table of their own."""
    windows, local = model.windows, Rotary(model.blocks_of(Attention)[0].head_dim, table="local")
    return model.with_mixers(lambda i: bool(windows[i]), rotary=local)


def without_rotary(keys: Keys, count: int) -> set[int]:
    """The layers without rotary embeddings. Despite its name, the list has 1 for the others."""
    turns, period = keys.items("no_rope_layers"), keys.size("no_rope_layer_interval", default=4)
    if turns and len(turns) < count:
        raise keys.wrong("no_rope_layers", turns, f"0 or 1 for each of {count:,} layers")
    return {i for i in range(count) if (not turns[i] if turns else (i + 1) % period == 0)}


def state_dtype(keys: Keys, name: str, default: str | None = None) -> DType | None:
    value = str(keys.raw(name) or default or "auto").removeprefix("torch.")
    if value not in ("auto", "float32", "float16", "bfloat16"):
        raise keys.wrong(name, value, "float32, float16, bfloat16 or auto")
    return None if value == "auto" else dtypes.dtype(value)


def partly_rotary(
    model: Architecture, keys: Keys, default: float, name: str = "partial_rotary_factor"
) -> Architecture:
    nested = keys.raw("rope_parameters")
    share = nested.get("partial_rotary_factor", default) if isinstance(nested, dict) else default
    width = int(model.blocks_of(Attention)[0].head_dim * keys.fraction(name, share))
    return model.with_mixers(rotary=Rotary(max(width // 2 * 2, 2), "joined"))


def routed(
    model: Architecture, block: Experts, where: Callable[[int], bool] | None = None
) -> Architecture:
    return replace(model.with_layers(where, feed_forward=block), expert_count=block.count)


def experts(
    model: Architecture,
    keys: Keys,
    count: int,
    per_token: int,
    width: int = 0,
    kind: type[Experts] = Experts,
    **rest: Any,
) -> Experts:
    """With the activation of the model's dense blocks, and by default their width."""
    per_token = keys.family_size("num_experts_per_tok", "top_k_experts", default=per_token)
    if per_token > count:
        raise UsageError(f"in {keys.source}, a token takes {per_token} of only {count} experts.")
    dense = model.blocks_of(Dense)[0]
    return kind(count, per_token, width or dense.width, dense.activation, **rest)
