"""What only Gemma 4 has: layers that share keys and values, or that have an input of their own."""

from dataclasses import dataclass
from typing import Literal

from liverange.frontends.transformer.blocks.attention import Attention
from liverange.frontends.transformer.blocks.base import Block, Kept, Layer
from liverange.frontends.transformer.blocks.experts import Experts
from liverange.frontends.transformer.blocks.feed_forward import activated
from liverange.frontends.transformer.blocks.norms import weightless_norm
from liverange.frontends.transformer.net import Net
from liverange.ir.ops.kernels.collectives import Shard
from liverange.ir.ops.kernels.fused import Embedding
from liverange.ir.tensors import Tensor
from liverange.support.errors import UsageError

_LAYER_INPUTS = "layer inputs"


def _from_earlier(net: Net, key: object, what: str) -> tuple[Tensor, ...]:
    if key not in net.shared:
        raise UsageError(
            f"{net.model.name}'s later layers read {what}, so it cannot be cut into these "
            "stages. Leave out --pp.",
            option="pp",
        )
    return net.shared[key]


def _own_ids(net: Net) -> Tensor:
    ids = net.tensors["input_ids"]
    if not net.recipe.sequence_parallel:
        return ids
    return net.apply(Shard(types=(ids.type.like((net.rows, net.own_tokens)),)), ids)


@dataclass(frozen=True, kw_only=True)
class SharingAttention(Attention):
    """A layer that `reads` has no keys and values. It takes those of one with its window."""

    sharing: Literal["writes", "reads", None] = None
    keys_are_values: bool = False
    """Whether one projection serves for both."""

    @property
    def keeps(self) -> Kept | None:
        return None if self.sharing == "reads" else self.kept

    def heads_of(self, net: Net, x: Tensor) -> list[Tensor]:
        q, key = self.projected(net, x, "q"), ("keys and values", self.window)
        if self.sharing == "reads":
            with net.inside("rotary"):
                return [self.rotated(net, q), *_from_earlier(net, key, "earlier layers' keys")]
        shape = (net.rows, net.tokens, net.part(self.kv_heads), self.head_dim)
        k = net.reshape(self.linear(net, x, "k", self.head_dim), *shape)
        v = k if self.keys_are_values else self.projected(net, x, "v")
        q, k, v = self.placed(
            net, q, net.norm("k_norm", k, True), weightless_norm(net, "v_norm", v)
        )
        if self.sharing == "writes":
            net.shared[key] = (k, v)
        return [q, k, v]


@dataclass(frozen=True)
class NormedExperts(Experts):
    """They read the residual stream itself, beside a dense block, and normalise it."""

    def routed(self, net: Net, tokens: Tensor) -> Tensor:
        with net.inside("router"):
            scale = net.replicated(net.parameter("scale", [net.model.hidden]))
            scaled = net.apply("Mul", weightless_norm(net, "norm", tokens), scale)
            shares, chosen = self.route(net, net.scale(scaled, net.model.hidden**-0.5))
            factors = net.replicated(net.parameter("expert_scale", (self.count, 1)))
            own = net.reshape(net.apply(Embedding(), factors, chosen), *chosen.shape)
            shares = net.apply("Mul", shares, own)
        return self.run(net, net.norm("norm", tokens, True), shares, chosen)


@dataclass(frozen=True)
class LayerInputs:
    """A second embedding, with `width` values of each token for each layer."""

    vocab: int
    width: int
    layers: int
    activation: str

    def make(self, net: Net, embedded: Tensor) -> Tensor:
        """It is whole on every rank, for the tokens that the rank has."""
        values = self.layers * self.width
        shape = (net.rows, net.own_tokens, self.layers, self.width)
        table = net.parameter("table", (self.vocab, values), dtype=net.table_dtype)
        looked_up = net.apply(Embedding(), net.between_blocks(table), _own_ids(net))
        looked_up = net.scale(net.cast(looked_up, net.recipe.stored), self.width**0.5)
        weight = net.between_blocks(net.parameter("projection", (values, net.model.hidden)))
        projected = net.scale(net.product(embedded, weight), net.model.hidden**-0.5)
        normed = net.norm("norm", net.reshape(projected, *shape))
        return net.scale(net.apply("Add", normed, net.reshape(looked_up, *shape)), 0.5**0.5)

    def mixed_into(self, net: Net, x: Tensor, layer: int) -> Tensor:
        (inputs,) = _from_earlier(net, _LAYER_INPUTS, "an embedding of their own")
        whole = net.reshape(inputs, *inputs.shape[:2], self.layers * self.width)
        own = net.columns(whole, layer * self.width, (layer + 1) * self.width)
        shapes = {"gate": (self.width, net.model.hidden), "back": (net.model.hidden, self.width)}
        gate, back = (net.between_blocks(net.parameter(*pair)) for pair in shapes.items())
        gated = net.apply("Mul", activated(net, self.activation, net.product(x, gate)), own)
        return net.apply("Add", x, net.norm("norm", net.product(gated, back)))


@dataclass(frozen=True)
class Gemma4Layer(Layer):
    experts: NormedExperts | None = None
    inputs: LayerInputs | None = None
    index: int = 0
    """Which of the inputs is its own."""

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (*super().blocks, self.experts) if self.experts else super().blocks

    def after_embedding(self, net: Net, embedded: Tensor) -> None:
        if self.inputs:
            with net.inside("embedding.per_layer"):
                net.shared[_LAYER_INPUTS] = (self.inputs.make(net, embedded),)

    def branch(self, net: Net, block: Block, x: Tensor) -> Tensor:
        if block is self.mixer or self.experts is None:
            return super().branch(net, block, x)
        dense = super().branch(net, block, x)
        with net.inside("mixture"):
            routed = self.experts.forward(net, x)
        routed = net.norm("norm.after_mixture", routed)
        net.until_layer_ends += [dense, routed]
        return net.norm("norm.after_both", net.apply("Add", dense, routed))

    def forward(self, net: Net, x: Tensor) -> Tensor:
        y = super().forward(net, x)
        if self.inputs is None:
            return y
        with net.inside("own_input"):
            y = self.inputs.mixed_into(net, y, self.index)
            net.variables(x)
            return y
