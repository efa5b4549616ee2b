"""Hugging Face transformers' eager code on CUDA, an operator at a time."""

import math
from collections.abc import Sequence
from dataclasses import replace

from liverange.frontends.transformer.quantization import WeightFormat
from liverange.frontends.transformer.stacks.base import Kernels, Norm, Rotary
from liverange.ir import dtypes
from liverange.ir.dtypes import DType
from liverange.ir.ops.elementwise import Power, Scale
from liverange.ir.ops.kernels.fused import NLLLoss
from liverange.ir.ops.layout import Copy
from liverange.ir.ops.reduce import ReduceMean
from liverange.ir.ops.slicing import Concat
from liverange.ir.ops.unary import Rsqrt
from liverange.ir.symbolic.dims import Dim, maximum
from liverange.ir.tensors import Tensor

_EPSILON = 1e-6


class Transformers(Kernels):
    keeps_variables = True
    needs_contiguous_heads = True
    fuses_softmax = False
    follows_autocast = True
    saves_sorted_rows = True
    grows_cache = True
    runs_reference_code = True
    splits_towers = False

    def after_caching(self, name: str, new: Tensor, visible: Dim, window: int) -> None:
        """It trims by slicing, so the tokens beyond the window stay until the next step."""
        assert self.recipe.cache
        beyond = (self.net.batch, maximum(visible - window, 0), *new.shape[2:])
        self.net.outliving.append(self.net.workspace(self.recipe.cache.dtype, beyond, new))

    def expands(self, dtype: DType) -> bool:
        """bitsandbytes dequantises a whole matrix for each product."""
        return self.recipe.training or dtype.name == "nf4"

    def stored_as(self, weights: WeightFormat, is_expert: bool) -> WeightFormat | None:
        """bitsandbytes replaces only Linear layers, and routed experts are 3-D parameters. MXFP4
        has no backward pass, and is dequantised for training."""
        is_passed_over = is_expert and weights.is_bitsandbytes(self.recipe.training)
        return (
            None
            if is_passed_over or (self.recipe.training and weights.name == "mxfp4")
            else weights
        )

    def norm(self, kind: Norm, x: Tensor, weights: Sequence[Tensor]) -> Tensor:
        if kind == "layer":
            return super().norm(kind, x, weights)
        net, (weight,) = self.net, weights
        wide = net.cast(x, dtypes.FLOAT32)
        variance = net.apply(ReduceMean(axes=(-1,)), net.apply(Power(exponent=2), wide))
        factor = net.apply(Rsqrt(), net.apply(Scale(offset=_EPSILON), variance))
        normed = net.apply("Mul", wide, factor)
        if kind == "rms":
            result = net.apply("Mul", weight, net.cast(normed, x.dtype))
        else:
            if kind == "rms_offset":
                weight = net.apply(Scale(offset=1.0), net.cast(weight, dtypes.FLOAT32))
            result = net.cast(net.apply("Mul", normed, weight), x.dtype)
        net.hold(x, normed if kind != "rms_offset" else None)
        return result

    def activation(self, kind: str, x: Tensor) -> Tensor:
        """GPT-2's and GPT-NeoX-20B's GELUs are the tanh formula, spelled out."""
        if kind not in ("gelu_new", "gelu_fast"):
            return super().activation(kind, x)
        net = self.net
        half = net.scale(x, 0.5)
        curve = net.apply("Tanh", self._cubic(x) if kind == "gelu_new" else self._factored(x))
        result = net.apply("Mul", half, net.apply(Scale(offset=1.0), curve))
        net.hold(x)
        return result

    def _cubic(self, x: Tensor) -> Tensor:
        """CUDA's autocast takes powers in fp32."""
        net = self.net
        base = net.cast(x, dtypes.FLOAT32) if self.recipe.autocasts else x
        inner = net.apply("Add", x, net.scale(net.apply(Power(exponent=3), base), 0.044715))
        return net.scale(inner, math.sqrt(2 / math.pi))

    def _factored(self, x: Tensor) -> Tensor:
        net = self.net
        outer = net.scale(x, math.sqrt(2 / math.pi))
        inner = net.apply(Scale(offset=1.0), net.apply("Mul", net.scale(x, 0.044715), x))
        return net.apply("Mul", outer, inner)

    def rotary_tables(self, rotary: Rotary, tokens: Dim, context: int) -> tuple[Tensor, ...]:
        width = rotary.width if rotary.repeats_angles else rotary.width // 2
        return super().rotary_tables(replace(rotary, width=width), tokens, context)

    def rotated(self, rotary: Rotary, x: Tensor, tables: tuple[Tensor, ...]) -> Tensor:
        net = self.net
        if rotary.layout == "paired":
            return self._rotated_pairs(x, tables)
        if rotary.layout == "whole":
            return self._rotated_whole(x, *tables)
        turning, rest = net.columns(x, 0, rotary.width), net.columns(x, rotary.width, x.shape[-1])
        return net.apply(Concat(axis=-1), self._rotated_whole(turning, *tables), rest)

    def _rotated_whole(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        net, half, whole = self.net, x.shape[-1] // 2, x.shape[-1]
        straight = net.apply("Mul", x, cos)
        first, second = net.columns(x, 0, half), net.columns(x, half, whole)
        swapped = net.apply(Concat(axis=-1), net.apply("Neg", second), first)
        return net.apply("Add", straight, net.apply("Mul", swapped, sin))

    def _rotated_pairs(self, x: Tensor, tables: tuple[Tensor, ...]) -> Tensor:
        net, half = self.net, x.shape[-1] // 2
        first, second = net.split(x, -1, half, half)
        cos, sin = (net.columns(table, 0, half) for table in tables)
        left = net.apply("Sub", net.apply("Mul", first, cos), net.apply("Mul", second, sin))
        right = net.apply("Add", net.apply("Mul", second, cos), net.apply("Mul", first, sin))
        return net.apply(Concat(axis=-1), left, right)

    def shifted(self, labels: Tensor) -> Tensor:
        return self.net.apply(Copy(), labels)

    def cross_entropy(self, logits: Tensor, labels: Tensor, is_causal: bool) -> Tensor:
        if self.recipe.tp > 1:
            return super().cross_entropy(logits, labels, is_causal)
        net = self.net
        wide = net.cast(logits, dtypes.FLOAT32) if is_causal else logits
        scores = net.apply("LogSoftmax", wide)
        if self.recipe.autocasts:  # On CUDA it widens only the second half of `cross_entropy`.
            scores = net.cast(scores, dtypes.FLOAT32)
        loss = net.apply(NLLLoss(), scores, labels)
        net.hold(logits, wide)
        return loss
