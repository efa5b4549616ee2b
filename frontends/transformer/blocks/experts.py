"""A mixture of experts, computed as grouped products over rows sorted by expert."""

from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Literal

from liverange.frontends.transformer.blocks.base import Block, adapts_all, other_linear
from liverange.frontends.transformer.blocks.feed_forward import Dense, activated, gated
from liverange.frontends.transformer.net import Net
from liverange.ir import dtypes
from liverange.ir.ops.einsum import Einsum, Linear
from liverange.ir.ops.kernels.collectives import AllGather, AllToAll, ReduceScatter
from liverange.ir.ops.kernels.experts import (
    GroupedLinear,
    Scatter,
    SortByExpert,
    TopKScores,
    Unsort,
)
from liverange.ir.ops.kernels.fused import Embedding
from liverange.ir.ops.layout import Copy, Expand, Transpose
from liverange.ir.ops.reduce import ReduceSum
from liverange.ir.symbolic.dims import ceil_divide
from liverange.ir.tensors import Tensor

_WORKSPACE = "experts_workspace"


Router = Literal[
    "softmax", "softmax_narrow", "softmax_wide", "sigmoid", "sigmoid_narrow", "top_then_softmax"
]
"""`softmax_wide` and `sigmoid` take their product in fp32. `softmax_narrow` hands its shares on in
the activations' dtype, and `softmax_wide` without normalising them."""


@dataclass(frozen=True)
class Experts(Block):
    name = "feed_forward"
    splits_context = True

    count: int
    per_token: int
    width: int
    activation: str
    router: Router = "softmax"
    shared: Dense | None = None
    bias: bool = False
    gated: bool = True
    gates_shared: bool = False
    """Whether each token weighs the shared expert's result."""
    latent: int | None = None
    """The width of what the experts read and write, if it is not the model's."""
    latent_bias: bool = False

    def splits_over(self, ranks: int) -> bool:
        return not self.width % ranks and (not self.shared or self.shared.splits_over(ranks))

    def what_splits(self) -> str:
        return f"experts' width of {self.width:,}"

    def forward(self, net: Net, x: Tensor) -> Tensor:
        is_whole = net.recipe.whole_experts
        entered = x if is_whole else net.enter(x)
        tokens = net.reshape(entered, entered.shape[0] * entered.shape[1], net.model.hidden)
        y = net.reshape(self.routed(net, tokens), *entered.shape)
        y = y if is_whole else net.leave(y)
        if self.shared is None:
            return y
        with net.inside("shared"):
            common = self.shared.within(net, net.enter(x) if is_whole else entered)
            if self.gates_shared:
                weight = net.between_blocks(net.parameter("share", (1, net.model.hidden)))
                common = net.apply("Mul", net.apply("Sigmoid", net.product(x, weight)), common)
            return net.apply("Add", y, common)

    def routed(self, net: Net, tokens: Tensor) -> Tensor:
        """This rank's part of the routed experts' output."""
        with net.inside("router"):
            shares, chosen = self.route(net, tokens)
        if not self.latent:
            return self.run(net, tokens, shares, chosen)
        shape = (self.latent, net.model.hidden)
        linear = partial(net.linear, cut=None, kinds=other_linear(net), bias=self.latent_bias)
        narrow = linear("to_latent", tokens, shape)
        mixed = self.run(net, narrow, shares, chosen)
        return linear("from_latent", mixed, (shape[1], shape[0]))

    def route(self, net: Net, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's routing weights, and the indices of its experts."""
        weights, choose = self.router_weights(net), TopKScores(count=self.per_token)
        if self.router == "top_then_softmax":
            top, chosen = net.add(choose, [net.product(tokens, *weights)]).writes
            return net.apply("Softmax", top), chosen
        if self.router in ("sigmoid", "softmax_wide"):
            logits = _wide_product(net, tokens, weights)
        else:
            logits = net.product(tokens, *weights)
        if self.router != "sigmoid":
            logits = net.cast(logits, dtypes.FLOAT32)
        scores = net.apply("Sigmoid" if self.router.startswith("sigmoid") else "Softmax", logits)
        top, chosen = net.add(choose, [scores]).writes
        if self.router == "softmax_wide":
            return top, chosen
        shares = net.apply("Div", top, net.apply(ReduceSum(axes=(-1,)), top))
        is_narrow = self.router == "softmax_narrow"
        return net.cast(shares, net.recipe.compute) if is_narrow else shares, chosen

    def router_weights(self, net: Net) -> list[Tensor]:
        weights = [net.parameter("weight", (self.count, net.model.hidden))]
        if net.recipe.adapts_experts and adapts_all(net):
            weights = [net.merged(weights[0], net.recipe.lora_rank)]
        weights += [net.parameter("bias", [self.count])] if self.bias else []
        return [net.replicated(weight) for weight in weights]

    def run(self, net: Net, tokens: Tensor, shares: Tensor, chosen: Tensor) -> Tensor:
        with net.inside("experts"):
            run = _in_workspace if net.kernels.sorts_in_workspace else _sorted_rows
            return run(net, tokens, shares, chosen, self)

    @property
    def first_stack(self) -> str:
        return "gate_up" if self.gated else "up"

    def inner(self, net: Net, first: Tensor) -> Tensor:
        """From the first product to the second one's input."""
        return (gated if self.gated else activated)(net, self.activation, first)


@dataclass(frozen=True)
class InputWeightedExperts(Experts):
    """Llama 4's: routing weights scale the inputs, and transformers runs every expert."""

    def route(self, net: Net, tokens: Tensor) -> tuple[Tensor, Tensor]:
        logits = net.product(tokens, *self.router_weights(net))
        top, chosen = net.add(TopKScores(count=self.per_token), [logits]).writes
        return net.apply("Sigmoid", top), chosen

    def run(self, net: Net, tokens: Tensor, shares: Tensor, chosen: Tensor) -> Tensor:
        if not net.kernels.runs_reference_code or net.recipe.ep > 1:
            return super().run(net, tokens, shares, chosen)

        def product(name: str, x: Tensor) -> Tensor:
            operands = net.cast(x, net.recipe.compute), net.operand(*_stack(net, name, self))
            return net.apply(Einsum(equation="etk,enk->etn"), *operands)

        with net.inside("experts"):
            kind = shares.type.like((tokens.shape[0], self.count))
            spread = net.apply(Transpose(), net.apply(Scatter(types=(kind,)), shares, chosen))
            copies = net.apply(Copy(), net.apply(Expand(shape=(self.count, *tokens.shape)), tokens))
            rows = net.apply("Mul", copies, net.reshape(spread, *spread.shape, 1))
            both = product("gate_up", rows)
            results = product("down", self.inner(net, both))
            net.variables(both)
            mixed = net.apply(ReduceSum(axes=(0,), keepdims=0), results)
            net.variables(rows)
            return mixed


def _wide_product(net: Net, tokens: Tensor, weights: list[Tensor]) -> Tensor:
    """A product in fp32, unless autocast casts it down again."""
    if net.recipe.autocasts and net.kernels.follows_autocast:
        return net.product(tokens, *weights)
    return net.apply(Linear(), *(net.cast(x, dtypes.FLOAT32) for x in (tokens, *weights)))


def _own_width(net: Net, experts: Experts) -> int:
    is_spread = net.recipe.ep > 1 and net.kernels.spreads_whole_experts
    return experts.width if net.recipe.whole_experts or is_spread else net.part(experts.width)


def _stack(net: Net, name: str, experts: Experts) -> list[Tensor]:
    """The matrices of this rank's experts in one tensor, and their biases if they have any."""

    def matrix(hidden: int, width: int) -> tuple[int, int]:
        return (hidden, width) if name == "down" else ((1 + experts.gated) * width, hidden)

    hidden, part = experts.latent or net.model.hidden, _own_width(net, experts)
    whole, own = matrix(hidden, experts.width), matrix(hidden, part)
    count, dtype = -(-experts.count // net.recipe.ep), net.matrix_dtype(own[1], True, name)
    padded = (count, *matrix(*net.kernels.expert_sizes(dtype, hidden, part)))
    stack = [net.parameter(name, (experts.count, *whole), padded, dtype, is_expert=True)]
    if net.recipe.adapts_experts and (parts := net.recipe.lora_targets & {*name.split("_")}):
        stack = [net.merged(stack[0], net.recipe.lora_rank * len(parts))]  # A rank for each part.
    if experts.bias:
        shapes = (experts.count, whole[0]), (count, own[0])
        stack.append(net.parameter(f"{name}_bias", *shapes, is_expert=True))
    return stack


def _sorted_rows(
    net: Net, tokens: Tensor, shares: Tensor, chosen: Tensor, experts: Experts
) -> Tensor:
    sorting = net.add(SortByExpert(experts=experts.count), [chosen]).writes
    sources, places, owners, ends = sorting

    # Autocast does not cover grouped products, so transformers runs them as stored.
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
        rows, owners = net.apply(exchange, sent, ends), net.apply(exchange, owners, ends)
    results = grouped("down", experts.inner(net, grouped(experts.first_stack, rows)))
    if net.recipe.ep > 1:
        results = net.apply(AllToAll(rows=sent.shape[0], returns=True), results, ends)
    unsorted = net.apply(
        Unsort() if net.kernels.saves_sorted_rows else Embedding(), results, places
    )
    each = net.reshape(unsorted, *shares.shape, tokens.shape[1])
    weighted = net.apply("Mul", each, net.reshape(shares, *shares.shape, 1))
    mixed = net.cast(net.apply(ReduceSum(axes=(1,), keepdims=0), weighted), tokens.dtype)
    net.variables(rows, unsorted, shares, chosen, *sorting, *offsets[-1:])
    return mixed


def _in_workspace(
    net: Net, tokens: Tensor, shares: Tensor, chosen: Tensor, experts: Experts
) -> Tensor:
    """vLLM's fused experts work in two buffers, which all layers share and which it keeps."""
    hidden, width = experts.latent or net.model.hidden, _own_width(net, experts)
    replicas = max(net.recipe.ep // net.recipe.tp, 1)
    if _WORKSPACE not in net.tensors:
        shape = (
            replicas * chosen.type.size,
            max((1 + experts.gated) * width, hidden) + max(width, hidden),
        )
        net.outliving.append(net.workspace(net.recipe.compute, shape, name=_WORKSPACE))
    stacks = [*_stack(net, experts.first_stack, experts), *_stack(net, "down", experts)]
    given = [tokens, shares, chosen]
    if replicas > 1:
        given = [
            net.apply(AllGather(axis=0, ranks=replicas, size=replicas * x.shape[0]), x)
            for x in given
        ]
    y = net.workspace(tokens.dtype, given[0].shape, *given, net.tensors[_WORKSPACE], *stacks)
    return net.apply(ReduceScatter(axis=0, ranks=replicas), y) if replicas > 1 else y
