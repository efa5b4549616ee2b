"""Dense feed-forward blocks, and their activations."""

import math

from liverange.frontends.transformer.net import Net
from liverange.ir import dtypes
from liverange.ir.ops.elementwise import Clip, Power, Scale
from liverange.ir.ops.kernels import GatedActivation
from liverange.ir.tensors import Tensor

_ONE_KERNEL = {"silu": "Swish", "swish": "Swish", "relu": "Relu"}


def dense_block(net: Net, x: Tensor, width: int) -> Tensor:
    """`x` has entered the block already."""
    model, bias = net.model, net.model.ffn_bias
    up, both = (width, model.hidden), None
    if not model.gated:
        inner = activation(net, net.linear("up", x, up, bias=bias))
    elif model.fused_gate or net.recipe.kernels == "vllm":
        both = net.linear("gate_up", x, (2 * width, model.hidden), bias=bias, kinds=["gate", "up"])
        inner = gated(net, both)
    else:
        gate = activation(net, net.linear("gate", x, up, bias=bias))
        value = net.linear("up", x, up, bias=bias)
        with net.inside("gating"):
            inner = net.apply("Mul", gate, value)
    y = net.linear("down", inner, (model.hidden, width), cut="inputs", bias=bias)
    net.variables(both)
    if model.block == "post":
        net.until_layer_ends.append(inner)
    return y


def gated(net: Net, both: Tensor) -> Tensor:
    """The activation of one half of the last axis, times the other half."""
    if net.recipe.kernels == "vllm":
        return net.apply(GatedActivation(), both)
    half = both.shape[-1] // 2
    gate, value = net.split(both, -1, half, half)
    if net.model.activation == "clamped_swiglu":
        return _clamped_swiglu(net, gate, value)
    gate = activation(net, gate)
    with net.inside("gating"):
        return net.apply("Mul", gate, value)


def _clamped_swiglu(net: Net, gate: Tensor, value: Tensor) -> Tensor:
    with net.inside("activation"):
        clamped = net.apply(Clip(max=7.0), gate), net.apply(Clip(min=-7.0, max=7.0), value)
        glu = net.apply("Mul", clamped[0], net.apply("Sigmoid", net.scale(clamped[0], 1.702)))
    with net.inside("gating"):
        result = net.apply("Mul", net.apply(Scale(offset=1.0), clamped[1]), glu)
        net.variables(gate, *clamped)
        return result


def activation(net: Net, x: Tensor) -> Tensor:
    kind = net.model.activation
    with net.inside("activation"):
        if kind == "gelu_new" and not net.recipe.fused:
            return _spelled_out_gelu(net, x)
        if kind == "gelu_fast" and not net.recipe.fused:
            return _factored_gelu(net, x)
        return net.apply(_ONE_KERNEL.get(kind, "Gelu"), x)


def _factored_gelu(net: Net, x: Tensor) -> Tensor:
    """GPT-NeoX-20B's `gelu_fast`: the tanh formula with products in the place of its power."""
    half, outer = net.scale(x, 0.5), net.scale(x, math.sqrt(2 / math.pi))
    inner = net.apply(Scale(offset=1.0), net.apply("Mul", net.scale(x, 0.044715), x))
    curve = net.apply("Tanh", net.apply("Mul", outer, inner))
    result = net.apply("Mul", half, net.apply(Scale(offset=1.0), curve))
    net.variables(x)
    return result


def _spelled_out_gelu(net: Net, x: Tensor) -> Tensor:
    """The tanh formula, an operator at a time. CUDA's autocast takes powers in fp32."""
    half = net.scale(x, 0.5)
    base = x if net.recipe.stored == net.recipe.compute else net.cast(x, dtypes.FLOAT32)
    inner = net.apply("Add", x, net.scale(net.apply(Power(exponent=3), base), 0.044715))
    curve = net.apply("Tanh", net.scale(inner, math.sqrt(2 / math.pi)))
    result = net.apply("Mul", half, net.apply(Scale(offset=1.0), curve))
    net.variables(x)
    return result
