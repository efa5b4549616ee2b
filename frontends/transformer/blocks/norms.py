"""RMS norms within blocks that are not the model's usual one."""

from liverange.frontends.transformer.net import Net
from liverange.ir import dtypes
from liverange.ir.ops.elementwise import Power, Scale
from liverange.ir.ops.reduce import ReduceMean
from liverange.ir.ops.unary import Rsqrt
from liverange.ir.tensors import Tensor

EPSILON = 1e-6


def normalised(net: Net, wide: Tensor, over_ranks: bool = False) -> Tensor:
    """An operator at a time. With `over_ranks` each rank has a part of the last axis."""
    variance = net.apply(ReduceMean(axes=(-1,)), net.apply(Power(exponent=2), wide))
    if over_ranks:
        variance = net.scale(net.replicated(net.apply("AllReduce", variance)), 1 / net.recipe.tp)
    return net.apply("Mul", wide, net.apply(Rsqrt(), net.apply(Scale(offset=EPSILON), variance)))


def weightless_norm(net: Net, name: str, x: Tensor) -> Tensor:
    with net.inside(name):
        if net.kernels.runs_reference_code:
            result = net.cast(normalised(net, net.cast(x, dtypes.FLOAT32)), x.dtype)
            net.variables(x)
            return result
        return net.kernels.norm("rms", x, [net.filled("ones", net.recipe.stored, x.shape[-1])])


def norm_of_all_heads(net: Net, name: str, x: Tensor, width: int) -> Tensor:
    """Over `width` values, of which a tensor-parallel rank has a part."""
    if net.recipe.tp == 1:
        return net.norm(name, x)
    own = x.shape[-1]
    assert isinstance(own, int)
    with net.inside(name):
        weight = net.parameter("weight", [width], [own])
        normed = normalised(net, net.cast(x, dtypes.FLOAT32), over_ranks=True)
        return net.cast(net.apply("Mul", normed, weight), x.dtype)
