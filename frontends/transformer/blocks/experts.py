"""A mixture of experts, computed as grouped products over rows sorted by expert."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from liverange.frontends.transformer.blocks.base import Block
from liverange.frontends.transformer.blocks.feed_forward import Dense, gated
from liverange.frontends.transformer.net import Net
from liverange.ir import dtypes
from liverange.ir.dims import ceil_divide
from liverange.ir.ops.einsum import Linear
from liverange.ir.ops.kernels.collectives import AllToAll
from liverange.ir.ops.kernels.experts import GroupedLinear, SortByExpert, TopKScores, Unsort
from liverange.ir.ops.kernels.fused import Embedding
from liverange.ir.ops.reduce import ReduceSum
from liverange.ir.tensors import Tensor

_WORKSPACE = "experts_workspace"


@dataclass(frozen=True)
class Experts(Block):
    name = "feed_forward"

    count: int
    per_token: int
    width: int
    activation: str
    router: Literal["softmax", "softmax_narrow", "sigmoid", "top_then_softmax"] = "softmax"
    """`softmax_narrow` hands its weights on in the activations' dtype, not in fp32."""
    shared: Dense | None = None
    bias: bool = False

    def splits_over(self, ranks: int) -> bool:
        return not self.width % ranks and (not self.shared or self.shared.splits_over(ranks))

    def what_splits(self) -> str:
        return f"experts' width of {self.width:,}"

    def forward(self, net: Net, x: Tensor) -> Tensor:
        is_whole = net.recipe.whole_experts
        own, x = x, x if is_whole else net.enter(x)
        tokens = net.reshape(x, x.shape[0] * x.shape[1], net.model.hidden)
        with net.inside("router"):
            shares, chosen = _route(net, tokens, self)
        with net.inside("experts"):
            run = _in_workspace if net.kernels.sorts_in_workspace else _sorted_rows
            y = net.reshape(run(net, tokens, shares, chosen, self), *x.shape)
            y = y if is_whole else net.leave(y)
        if self.shared is None:
            return y
        with net.inside("shared"):
            return net.apply("Add", y, self.shared.within(net, net.enter(own) if is_whole else x))


def _route(net: Net, tokens: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """Each token's share for each of its experts, and which experts those are."""
    weights = [net.parameter("weight", (experts.count, net.model.hidden))]
    weights += [net.parameter("bias", [experts.count])] if experts.bias else []
    weights = [net.replicated(weight) for weight in weights]
    choose = TopKScores(count=experts.per_token)
    if experts.router == "sigmoid":
        scores = net.apply("Sigmoid", _wide_product(net, tokens, weights))
    elif experts.router == "top_then_softmax":
        top, chosen = net.add(choose, [net.product(tokens, *weights)]).writes
        return net.apply("Softmax", top), chosen
    else:
        scores = net.apply("Softmax", net.cast(net.product(tokens, *weights), dtypes.FLOAT32))
    top, chosen = net.add(choose, [scores]).writes
    shares = net.apply("Div", top, net.apply(ReduceSum(axes=(-1,)), top))
    is_narrow = experts.router == "softmax_narrow"
    return net.cast(shares, net.recipe.compute) if is_narrow else shares, chosen


def _wide_product(net: Net, tokens: Tensor, weights: list[Tensor]) -> Tensor:
    """In fp32, unless autocast narrows it again."""
    if net.recipe.autocasts and net.kernels.follows_autocast:
        return net.product(tokens, *weights)
    return net.apply(Linear(), *(net.cast(x, dtypes.FLOAT32) for x in (tokens, *weights)))


def _stack(net: Net, name: str, experts: Experts) -> list[Tensor]:
    """The matrices of this rank's experts in one tensor, and their biases if they have any."""
    hidden, count, part = net.model.hidden, experts.count // net.recipe.ep, net.part(experts.width)
    part = experts.width if net.recipe.whole_experts else part
    whole, own = (2 * experts.width, hidden), (2 * part, hidden)
    if name == "down":
        whole, own = (hidden, experts.width), (hidden, part)
    dtype = net.matrix_dtype(own[1], is_expert=True)
    stack = [net.parameter(name, (experts.count, *whole), (count, *own), dtype, is_expert=True)]
    if experts.bias:
        shapes = (experts.count, whole[0]), (count, own[0])
        stack.append(net.parameter(f"{name}_bias", *shapes, is_expert=True))
    return stack


def _sorted_rows(
    net: Net, tokens: Tensor, shares: Tensor, chosen: Tensor, experts: Experts
) -> Tensor:
    sorting = net.add(SortByExpert(experts=experts.count), [chosen]).writes
    sources, places, owners, ends = sorting

    # PyTorch's autocast passes over grouped products, so transformers runs them as stored.
    dtype = net.recipe.stored if net.kernels.follows_autocast else net.recipe.compute
    offsets: list[Tensor] = []

    def operand(weight: Tensor) -> Tensor:
        """Quantised experts are expanded one at a time inside the kernel, not all at once."""
        if weight.dtype.block:
            return weight
        return net.operand(weight) if dtype == net.recipe.compute else net.cast(weight, dtype)

    def grouped(name: str, x: Tensor) -> Tensor:
        matrices, *biases = _stack(net, name, experts)
        for bias in biases:
            if (
                name == "down" and net.recipe.tp > 1 and not net.recipe.whole_experts
            ):  # The ranks' results are about to be summed.
                bias = net.scale(net.replicated(bias), 1 / net.recipe.tp)
            offsets.append(net.apply(Embedding(), operand(bias), owners))
            net.variables(*offsets)
        y = net.apply(GroupedLinear(), net.cast(x, dtype), operand(matrices), ends)
        return net.apply("Add", y, offsets[-1], overwrites=0) if biases else y

    rows = sent = net.apply(Embedding(), tokens, sources)
    if net.recipe.ep > 1:
        load = Fraction(net.recipe.imbalance).limit_denominator(1000)
        exchange = AllToAll(rows=ceil_divide(sent.shape[0] * load.numerator, load.denominator))
        rows, owners = net.apply(exchange, sent), net.apply(exchange, owners)
    results = grouped("down", gated(net, experts.activation, grouped("gate_up", rows)))
    if net.recipe.ep > 1:
        results = net.apply(AllToAll(rows=sent.shape[0]), results)
    unsorted = net.apply(
        Unsort() if net.kernels.saves_sorted_rows else Embedding(), results, places
    )
    each = net.reshape(unsorted, *shares.shape, net.model.hidden)
    weighted = net.apply("Mul", each, net.reshape(shares, *shares.shape, 1))
    mixed = net.cast(net.apply(ReduceSum(axes=(1,), keepdims=0), weighted), tokens.dtype)
    net.variables(rows, unsorted, shares, chosen, *sorting, *offsets[-1:])
    return mixed


def _in_workspace(
    net: Net, tokens: Tensor, shares: Tensor, chosen: Tensor, experts: Experts
) -> Tensor:
    """vLLM's fused experts work in two buffers, which all layers share and which it keeps."""
    hidden, width = net.model.hidden, net.part(experts.width)
    if _WORKSPACE not in net.tensors:
        columns = max(2 * width, hidden) + max(width, hidden)
        net.outliving.append(
            net.workspace(net.recipe.compute, (chosen.type.size, columns), name=_WORKSPACE)
        )
    stacks = [*_stack(net, "gate_up", experts), *_stack(net, "down", experts)]
    return net.workspace(
        tokens.dtype, tokens.shape, tokens, shares, chosen, net.tensors[_WORKSPACE], *stacks
    )
