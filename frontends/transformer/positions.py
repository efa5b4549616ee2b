"""What all layers share: positions, rotary tables and masks. And the rotation itself."""

from dataclasses import dataclass, field

from liverange.frontends.transformer.cache import visible_tokens
from liverange.frontends.transformer.net import Net
from liverange.ir import dtypes
from liverange.ir.ops.kernels import Rotate
from liverange.ir.ops.slicing import Concat, Slice
from liverange.ir.tensors import Tensor

SCOPE = "positions"


@dataclass
class Shared:
    """Tables and masks by the window of the layers that use them."""

    positions: Tensor
    tables: dict[int | None, tuple[Tensor, ...]] = field(default_factory=dict)
    masks: dict[int | None, Tensor] = field(default_factory=dict)

    def tensors(self) -> list[Tensor]:
        return [self.positions, *sum(self.tables.values(), ()), *self.masks.values()]


def shared_tensors(net: Net, layers: range) -> Shared:
    model = net.model
    with net.inside(f"{SCOPE}.{layers.start}"):
        shared = Shared(net.filled("positions", dtypes.INT64, 1, net.own_tokens))
        tables: tuple[Tensor, ...] = ()
        for window in dict.fromkeys(map(model.window, layers)):
            if model.rotary_dim and (not tables or model.rotary_tables > 1):
                tables = _rotary_tables(net)
            shared.tables[window] = tables
            if model.causal and not (net.recipe.flash or net.recipe.fused):
                shape = (net.rows, 1, net.tokens, visible_tokens(net, window))
                shared.masks[window] = net.filled(
                    "causal", net.recipe.stored, *shape, window=window
                )
    return shared


def _rotary_tables(net: Net) -> tuple[Tensor, ...]:
    width, dtype = net.model.rotary_dim, net.recipe.stored
    if net.recipe.kernels == "vllm":  # One table for every position, kept with the weights.
        return (
            net.weight(f"{net.scope}.table_{len(net.resident)}", [net.model.context, width], dtype),
        )
    if net.model.sinks and not net.recipe.fused:  # gpt-oss does not repeat the angles.
        width //= 2
    return tuple(net.filled(wave, dtype, 1, net.tokens, 1, width) for wave in ("cos", "sin"))


def rotated(net: Net, x: Tensor, tables: tuple[Tensor, ...]) -> Tensor:
    """Rotary embedding of the first `rotary_dim` values of each head."""
    if net.recipe.fused:
        return net.apply(
            Rotate(), x, *tables, overwrites=0 if net.recipe.kernels == "vllm" else None
        )
    width, whole = net.model.rotary_dim, x.shape[-1]
    if net.model.rotation == "paired":
        return _rotated_pairs(net, x, tables)
    if net.model.rotation == "whole":
        return _rotated_whole(net, x, *tables)
    turning, passing = _columns(net, x, 0, width), _columns(net, x, width, whole)
    return net.apply(Concat(axis=-1), _rotated_whole(net, turning, *tables), passing)


def _rotated_whole(net: Net, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half, whole = x.shape[-1] // 2, x.shape[-1]
    straight = net.apply("Mul", x, cos)
    first, second = _columns(net, x, 0, half), _columns(net, x, half, whole)
    swapped = net.apply(Concat(axis=-1), net.apply("Neg", second), first)
    return net.apply("Add", straight, net.apply("Mul", swapped, sin))


def _rotated_pairs(net: Net, x: Tensor, tables: tuple[Tensor, ...]) -> Tensor:
    half = x.shape[-1] // 2
    first, second = net.split(x, -1, half, half)
    cos, sin = (_columns(net, table, 0, half) for table in tables)
    left = net.apply("Sub", net.apply("Mul", first, cos), net.apply("Mul", second, sin))
    right = net.apply("Add", net.apply("Mul", second, cos), net.apply("Mul", first, sin))
    return net.apply(Concat(axis=-1), left, right)


def _columns(net: Net, x: Tensor, start: object, end: object) -> Tensor:
    return net.apply(Slice(starts=(start,), ends=(end,), axes=(-1,)), x)
