"""Recurrent layers, and linear attention, which is one."""

from collections.abc import Sequence
from typing import Any

from liverange.ir.dtypes import FLOAT32, DType
from liverange.ir.graph import Node
from liverange.ir.ops.base import Context, register
from liverange.ir.ops.typed import Inputs, Typed, divided, nth, present, ranked
from liverange.ir.symbolic.dims import Dim, Shape, product
from liverange.ir.tensors import TensorType


@register("GRU", "LSTM", "RNN")
class Recurrent(Typed):
    """Gives every step's state, then the last hidden and cell states."""

    operands = (0, 1, 2, 5)
    input_axis = 2
    """The axis of the weights that meets the input's features, or the hidden state."""

    def shapes(
        self, ctx: Context, x: TensorType, w: TensorType, r: TensorType, start: TensorType | None
    ) -> list[Shape]:
        batch_first = self.attrs.get("layout", 0)
        first, second, features = ranked(x, 3)
        steps, batch = (second, first) if batch_first else (first, second)
        if w.known_shape is not None:
            wanted = ranked(w, 3)[self.input_axis]
            ctx.same(features, wanted, f"its weights take {wanted} features")
        if start is not None and start.known_shape is not None:
            reason = "its initial state has another batch size, which may be frozen at export"
            batch = ctx.same(batch, ranked(start, 3)[0 if batch_first else 1], reason)
        hidden = self.attrs.get("hidden_size") or ranked(r, 3)[self.input_axis]
        ways = 2 if self.attrs.get("direction") == "bidirectional" else 1
        if batch_first:
            return [(batch, steps, ways, hidden), *[(batch, ways, hidden)] * 2]
        return [(steps, ways, batch, hidden), *[(ways, batch, hidden)] * 2]

    def flops(self, node: Node) -> Dim:
        x, w, r = self.operand_shapes(node)[:3]
        return 2 * product(x[:2]) * (product(w) + product(r))


@register(domain="com.microsoft")
class AttnLSTM(Recurrent):
    """Its weights also take what attention gives, so they do not tell the input's features."""

    def shapes(self, ctx: Context, x: TensorType, w: TensorType, *rest: Any) -> list[Shape]:
        return super().shapes(ctx, x, TensorType(w.dtype, None), *rest)


@register(domain="com.microsoft")
class DynamicQuantizeLSTM(Recurrent):
    input_axis = 1


@register("LinearAttention", domain="com.microsoft")
@register()
class LinearAttention(Typed):
    """Gives the result, the last state, and the state after each token."""

    operands = (0, 2, 3)
    required_outputs = 2

    def output_dtypes(self, inputs: Inputs) -> Sequence[DType]:
        query = present(inputs[0])
        return [query.dtype, (nth(inputs, 3) or query).dtype]

    def shapes(
        self, ctx: Context, query: TensorType, value: TensorType, past: TensorType | None
    ) -> list[Shape]:
        batch, length, width = ranked(query, 3)
        heads = self.attrs["q_num_heads"]
        value_heads = self.attrs.get("v_num_heads") or self.attrs["kv_num_heads"]
        key_size = divided(ctx, width, heads, "the query's width")
        value_size = divided(ctx, ranked(value, 3)[2], value_heads, "the value's width")
        state = (value_heads, key_size, value_size)
        window = (self.attrs["state_window"],) if self.attrs.get("state_window") else ()
        result = (batch, length, max(heads, value_heads) * value_size)
        return [result, (*window, batch, *state), (batch, length, *state)]

    def flops(self, node: Node) -> Dim:
        """Decay, the update and the reading each pass over the state once a token."""
        key_size = node.reads[0].shape[2] // self.attrs["q_num_heads"]
        total: Dim = 6 * node.writes[0].type.size * key_size
        return total


@register(domain="com.microsoft")
class GatedDeltaNet(Typed):
    """Gives the result, the last state, and the factors of a few of the first transitions."""

    dtypes = (0, FLOAT32)
    operands = (0, 2, 3, 4, 6)
    required_outputs = 2

    def shapes(
        self,
        ctx: Context,
        query: TensorType,
        value: TensorType | None,
        offsets: TensorType | None,
        decay: TensorType | None,
        start: TensorType | None,
    ) -> list[Shape]:
        if value is None:  # All three are in one input, and only the state tells them apart.
            tokens, state = query.shape[:-1], ranked(present(start), 4)
            key_width = (query.shape[-1] - state[1] * state[2]) // 2
        else:
            tokens, key_width = query.shape[:-2], product(query.shape[-2:])
            batch = tokens[0] if offsets is None else offsets.size - 1
            state = (batch, *value.shape[-2:], query.shape[-1]) if start is None else start.shape
        batch, heads, value_size, _ = state
        decay_width = heads if decay is None else product(decay.shape[len(tokens) :])
        each = decay_width + key_width + heads * value_size
        captured = (batch, self.attrs.get("state_update_capacity", 0) * each)
        return [(*tokens, heads, value_size), state, captured]
