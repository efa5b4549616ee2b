"""Scaled dot-product attention: eager, sdpa or flash."""

from dataclasses import dataclass
from functools import reduce

from liverange.frontends.transformer.blocks.cache import visible_tokens
from liverange.frontends.transformer.net import Net
from liverange.frontends.transformer.stacks.base import Rotary
from liverange.ir import dtypes
from liverange.ir.ops.einsum import Einsum
from liverange.ir.ops.kernels.experts import TopKScores
from liverange.ir.ops.kernels.fused import FlashAttention, ScaledSoftmax
from liverange.ir.ops.layout import Copy, Expand
from liverange.ir.ops.slicing import Concat, Slice
from liverange.ir.symbolic.dims import Dim, ceil_divide, is_less, maximum
from liverange.ir.tensors import Role, Tensor

_WIDEST_GROUPED = 256
"""For wider heads transformers repeats the keys and values even without a mask."""


@dataclass(frozen=True, kw_only=True)
class Scores:
    """Tensors are batch by tokens by heads by width."""

    head_dim: int
    rotary: Rotary | None = None
    window: int | None = None
    softmax_fp32: bool = True
    caps_scores: bool = False
    dropout: float = 0.0

    def prepare(self, net: Net) -> None:
        if rotary := self.rotary:
            tables, context = net.kernels.rotary_tables, net.model.context
            net.share(rotary, lambda: tables(rotary, net.tokens, context))
        if _has_mask(net) and not (net.recipe.flash or net.kernels.fuses_softmax):
            shape = (net.rows, 1, net.tokens, visible_tokens(net, self.window))
            net.share(
                ("mask", self.window),
                lambda: (net.filled("causal", net.recipe.stored, *shape, window=self.window),),
            )
        if (is_masked := self._is_masked(net)) != 0:
            is_padded = net.recipe.padded or (net.recipe.cache and net.recipe.cache.varies)
            rows = net.rows if is_padded else 1
            size = (rows, is_masked * net.tokens, visible_tokens(net, self.window))
            net.share(("sdpa", self.window), lambda: (net.workspace(dtypes.BOOL, size),))

    def _is_masked(self, net: Net) -> Dim:
        """1 where transformers gives sdpa a mask.

        That is for padding, from the window's length on, and for a later chunk of a prompt.
        """
        recipe = net.recipe
        if not recipe.masks_windows or recipe.padded:
            return int(recipe.masks_windows)
        causes = [is_less(self.window - 1, net.seq) if self.window else 0]
        if recipe.cache:
            causes.append(is_less(1, net.batch) if recipe.cache.varies else 0)
            causes.append(is_less(1, net.tokens) * is_less(net.tokens, net.seq))
        return reduce(maximum, causes)

    def _for_mask(self, net: Net, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        """With a mask sdpa takes keys and values for every head, and makes the mask additive.

        The sizes are 0 below the window. The first two are what the copies add to the originals.
        """
        on, dtype = self._is_masked(net), net.recipe.compute
        repeats = 1 if net.recipe.masks_windows and self.head_dim > _WIDEST_GROUPED else on
        more = [(repeats, *x.shape[:2], q.shape[2] - x.shape[2], x.shape[3]) for x in (k, v)]
        if on == 0:
            return [net.workspace(dtype, shape) for shape in more if repeats != 0]
        (mask,) = net.shared["sdpa", self.window]
        additive = (net.rows, mask.shape[1], ceil_divide(mask.shape[2], 8) * 8)
        return [
            *(net.workspace(dtype, shape) for shape in more if shape[3] != 0),
            net.workspace(dtype, additive, mask),
        ]

    def rotated(self, net: Net, x: Tensor) -> Tensor:
        return net.kernels.rotated(self.rotary, x, net.shared[self.rotary]) if self.rotary else x

    def mix(self, net: Net, q: Tensor, k: Tensor, v: Tensor, *sinks: Tensor) -> Tensor:
        if not net.recipe.flash:
            with net.inside("scores"):
                net.cheap.add(net.scope)
                return self._eager(net, q, k, v, *sinks)
        if net.recipe.falls_back_on_math:
            with net.inside("math"):
                return self._math(net, q, k, v)
        with net.inside("flash"):
            if net.recipe.padded:
                q, k, v = self._for_padding(net, q, k, v)
            carried = self._for_mask(net, q, k, v)
            op = FlashAttention(causal=net.model.causal, window=self.window, carried=len(carried))
            inputs = [net.cast(x, net.recipe.compute) for x in (q, k, v, *sinks)]
            inputs[1:3] = map(net.whole_context, inputs[1:3])
            mixed = net.apply(op, *inputs, *carried)
            # The result is laid out as the query is, and the next product wants whole tokens.
            is_unpadded = net.recipe.padded and not net.recipe.masks_windows
            return net.apply(Copy(), mixed) if self._is_head_by_head(net) or is_unpadded else mixed

    def _for_padding(self, net: Net, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        """sdpa gets keys and values for every head, and flash attention copies without padding."""
        if net.recipe.masks_windows:
            return [q, *(_for_each_head(net, x, q, True)[0] for x in (k, v))]
        return [net.apply(Copy(), net.cast(x, net.recipe.compute)) for x in (q, k, v)]

    def _is_head_by_head(self, net: Net) -> bool:
        """Whether rotation leaves each head of the query and the key contiguous."""
        is_rebuilt = self.rotary is not None and self.rotary.layout != "whole"
        return is_rebuilt and net.kernels.needs_contiguous_heads

    def _math(self, net: Net, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """sdpa's last resort, which takes all the scores in fp32 and saves the probabilities."""
        carried, factor = self._for_mask(net, q, k, v), self.head_dim**-0.25
        wide = [net.cast(x, dtypes.FLOAT32) for x in (q, k, v)]
        query = net.scale(wide[0], factor)
        keys, values = (_for_each_head(net, net.whole_context(x), q, True)[0] for x in wide[1:])
        scores = net.apply(Einsum(equation="bshd,bthd->bhst"), query, net.scale(keys, factor))
        weights = net.apply("Softmax", scores)
        net.workspace(dtypes.BOOL, scores.shape, scores)  # It looks for rows that are all masked.
        weights = net.dropout(weights, self.dropout)
        mixed = net.apply(Einsum(equation="bhst,bthd->bshd"), weights, values)
        result = net.cast(mixed, net.recipe.compute)
        net.hold(*wide, keys, *carried)
        return result

    def _eager(self, net: Net, q: Tensor, k: Tensor, v: Tensor, *sinks: Tensor) -> Tensor:
        is_ready = self._is_head_by_head(net)
        keys, are_keys_ready = _for_each_head(net, k, q, is_ready)
        values, are_values_ready = _for_each_head(net, v, q, False)
        operands = _batched(net, q, is_ready), _batched(net, keys, are_keys_ready)
        scores = net.apply(Einsum(equation="bshd,bthd->bhst"), *operands)
        weights = net.dropout(self._probabilities(net, scores, *sinks), self.dropout)
        operands = net.cast(weights, net.recipe.compute), _batched(net, values, are_values_ready)
        mixed = net.apply(Einsum(equation="bhst,bthd->bshd"), *operands)
        if net.kernels.needs_contiguous_heads:
            mixed = net.apply(Copy(), mixed)
        net.variables(keys, values)
        # Eager attention returns the probabilities, which keeps them alive.
        net.until_layer_ends.append(weights)
        return mixed

    def _probabilities(self, net: Net, scores: Tensor, *sinks: Tensor) -> Tensor:
        recipe, causal, factor = net.recipe, net.model.causal, self.head_dim**-0.5
        if net.kernels.fuses_softmax and not (sinks or self.caps_scores):
            return net.apply(
                ScaledSoftmax(factor=factor, causal=causal, window=self.window), scores
            )
        scores = net.scale(scores, factor)
        if self.caps_scores:
            scores = net.capped(scores)
        if causal:
            (mask,) = net.shared.get(("mask", self.window)) or (
                net.filled("causal", scores.dtype, *scores.shape[2:], window=self.window),
            )
            scores = net.apply("Add", scores, mask)
        elif masks := net.shared.get(("mask", self.window)):
            scores = net.apply("Add", scores, *masks)
        if sinks:
            return _with_sinks(net, scores, *sinks)
        is_wide = self.softmax_fp32 or recipe.autocasts
        weights = net.apply("Softmax", net.cast(scores, dtypes.FLOAT32) if is_wide else scores)
        weights = net.cast(weights, recipe.stored if self.softmax_fp32 else recipe.compute)
        net.variables(scores)
        return weights


def _has_mask(net: Net) -> bool:
    return net.model.causal or net.recipe.padded


def _batched(net: Net, x: Tensor, is_contiguous: bool) -> Tensor:
    """An operand of a batched product, which copies it unless each of its heads is contiguous."""
    narrow = net.cast(x, net.recipe.compute)
    is_ready = is_contiguous or narrow is not x or x.role is Role.KV_CACHE
    return net.apply(Copy(), x) if net.kernels.needs_contiguous_heads and not is_ready else narrow


def _for_each_head(net: Net, x: Tensor, q: Tensor, is_contiguous: bool) -> tuple[Tensor, bool]:
    """Keys or values for as many heads as the query has, and whether each head is contiguous."""
    rows, tokens, heads, width = x.shape
    if heads == q.shape[2]:
        return x, is_contiguous
    if heads == 1 and net.kernels.needs_contiguous_heads:  # One head is repeated by a stride of 0.
        return net.apply(Expand(shape=(rows, tokens, q.shape[2], width)), x), False
    groups = (rows, tokens, heads, q.shape[2] // heads, width)
    spread = net.apply(Expand(shape=groups), net.reshape(x, rows, tokens, heads, 1, width))
    return net.reshape(net.apply(Copy(), spread), rows, tokens, q.shape[2], width), True


def _with_sinks(net: Net, scores: Tensor, sinks: Tensor) -> Tensor:
    """Attention sinks: one more column takes part in the softmax, and is then dropped."""
    per_head = net.reshape(net.cast(sinks, scores.dtype), 1, scores.shape[1], 1, 1)
    column = net.apply(Expand(shape=(*scores.shape[:3], 1)), per_head)
    joined = net.apply(Concat(axis=3), scores, column)
    shifted = net.apply("Sub", joined, net.apply(TopKScores(count=1), joined))
    cut = Slice(starts=(0,), ends=(-1,), axes=(3,))
    weights = net.apply(cut, net.apply("Softmax", shifted))
    net.variables(scores, shifted)
    return weights
