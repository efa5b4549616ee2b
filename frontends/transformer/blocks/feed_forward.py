"""Dense feed-forward blocks."""

from dataclasses import dataclass

from liverange.frontends.transformer.blocks.base import Block
from liverange.frontends.transformer.net import Net
from liverange.ir.ops.elementwise import Clip, Power, Scale
from liverange.ir.ops.kernels.fused import GatedActivation
from liverange.ir.tensors import Tensor


@dataclass(frozen=True)
class Dense(Block):
    name = "feed_forward"
    splits_context = True

    width: int
    activation: str
    gated: bool = True
    bias: bool = False
    fused_gate: bool = False

    def splits_over(self, ranks: int) -> bool:
        return not self.width % ranks

    def what_splits(self) -> str:
        return f"feed-forward width of {self.width:,}"

    def forward(self, net: Net, x: Tensor) -> Tensor:
        return self.within(net, net.enter(x))

    def within(self, net: Net, x: Tensor) -> Tensor:
        """For an input that has entered the block already."""
        hidden, bias = net.model.hidden, self.bias
        up, both = (self.width, hidden), None
        if not self.gated:
            inner = activated(net, self.activation, net.linear("up", x, up, bias=bias))
        elif self.fused_gate or net.kernels.merges_gate:
            shape = (2 * self.width, hidden)
            both = net.linear("gate_up", x, shape, bias=bias, kinds=["gate", "up"])
            inner = gated(net, self.activation, both)
        else:
            gate = activated(net, self.activation, net.linear("gate", x, up, bias=bias))
            value = net.linear("up", x, up, bias=bias)
            with net.inside("gating"):
                inner = net.apply("Mul", gate, value)
        y = net.linear("down", inner, (hidden, self.width), cut="inputs", bias=bias)
        net.variables(both)
        if not net.model.causal:  # BERT's layer makes the two halves in modules of their own.
            net.until_layer_ends.append(inner)
        return y


def activated(net: Net, activation: str, x: Tensor) -> Tensor:
    with net.inside("activation"):
        if activation != "relu2":
            return net.kernels.activation(activation, x)
        squared = net.apply(Power(exponent=2), net.apply("Relu", x))
        net.variables(x)
        return squared


def gated(net: Net, activation: str, both: Tensor) -> Tensor:
    """The activation of one half of the last axis, times the other half."""
    if net.kernels.gates_in_one_kernel:
        return net.apply(GatedActivation(activation=activation), both)
    half = both.shape[-1] // 2
    gate, value = net.split(both, -1, half, half)
    if activation == "clamped_swiglu":
        return _clamped_swiglu(net, gate, value)
    gate = activated(net, activation, gate)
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
