"""A transformer's forward pass as an ordinary graph, with symbolic `batch` and `seq`."""

from dataclasses import dataclass, replace

from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.attention import attention
from liverange.frontends.transformer.experts import expert_block
from liverange.frontends.transformer.feed_forward import dense_block
from liverange.frontends.transformer.head import head, vocabulary_table
from liverange.frontends.transformer.net import Net, Parameter
from liverange.frontends.transformer.positions import Shared, shared_tensors
from liverange.frontends.transformer.recipe import Recipe
from liverange.ir import dtypes
from liverange.ir.dims import minimum
from liverange.ir.graph import Constraint, Graph
from liverange.ir.ops.collectives import Receive, Send
from liverange.ir.ops.kernels import Rows
from liverange.ir.tensors import Tensor, TensorType


@dataclass(frozen=True)
class Forward:
    """The graph's first output is the loss, the logits, or the mark of a `Send`."""

    graph: Graph
    parameters: tuple[Parameter, ...]
    """In the order of a PyTorch module's, which is the order that an optimizer takes."""
    received: Tensor | None
    """The empty input of a later pipeline stage's `Receive`."""
    embedded: Tensor | None
    """The tokens' embeddings, on the first stage."""


def build_forward(model: Architecture, recipe: Recipe, layers: range | None = None) -> Forward:
    """One rank's graph for these layers, with the embedding and the head if they adjoin them."""
    layers = range(model.layers) if layers is None else layers
    net = Net(model, recipe)
    shared = shared_tensors(net, layers)
    received = embedded = None
    if layers.start:
        received = net.input(f"from_stage.{layers.start}", [0])
        x, kept = _receive(net, received, layers)
    else:
        embedded = _embed_tokens(net)
        x, kept = _embed(net, embedded, shared)
    for layer in layers:
        with net.inside(f"layers.{layer}"):
            x = _layer(net, x, layer, shared)
    is_last = layers.stop == model.layers
    if is_last and model.block != "post":
        x = net.norm("final_norm", x)
    net.variables(*kept, *shared.tensors())
    if is_last:
        result = head(net, x)
    else:
        with net.inside(f"pipeline.{layers.start}"):
            result = net.apply(Send(), x)
    net.hold(*net.outliving)
    graph = replace(net.build(result, target="pytorch"), warnings=model.notes)
    return Forward(graph, tuple(net.parameters.values()), received, embedded)


def _receive(net: Net, mark: Tensor, layers: range) -> tuple[Tensor, list[Tensor]]:
    kind = TensorType(net.recipe.stored, (net.rows, net.own_tokens, net.model.hidden))
    with net.inside(f"pipeline.{layers.start}"):
        return net.apply(Receive(types=(kind,)), mark), []


def _embed_tokens(net: Net) -> Tensor:
    ids = net.input("input_ids", (net.rows, net.tokens), dtypes.INT64)
    with net.inside("embedding"):
        x = net.apply(Rows(sharded=net.recipe.tp > 1), vocabulary_table(net, "weight"), ids)
        x = net.cast(net.leave(x), net.recipe.stored)
        return net.scale(x, net.model.hidden**0.5) if net.model.scales_embeddings else x


def _embed(net: Net, x: Tensor, shared: Shared) -> tuple[Tensor, list[Tensor]]:
    """The first layer's input, and the embeddings that variables keep through all the layers."""
    model, kept = net.model, [x]
    with net.inside("embedding"):
        if model.token_types:
            kinds = net.filled("zeros", dtypes.INT64, 1, net.own_tokens)
            x = net.apply("Add", x, _look_up(net, "token_types", model.token_types, kinds))
        if not model.rotary_dim:
            kept.append(_look_up(net, "positions", model.context, shared.positions))
            _limit_to_context(net)
            x = net.apply("Add", x, kept[-1])
        if model.block == "post":
            x = net.norm("norm", x)
        x = net.dropout(x, model.embedding_dropout)
    return x, [x] if model.block == "post" else kept


def _look_up(net: Net, name: str, count: int, indices: Tensor) -> Tensor:
    table = net.parameter(name, (count, net.model.hidden), dtype=net.table_dtype)
    return net.cast(net.apply(Rows(), net.between_blocks(table), indices), net.recipe.stored)


def _limit_to_context(net: Net) -> None:
    zeros = (minimum(net.model.context - net.seq, 0),)
    reason = f"the model has learned only {net.model.context:,} positions"
    net.constraints[zeros] = Constraint(zeros, reason, net.nodes[-1])


def _layer(net: Net, x: Tensor, layer: int, shared: Shared) -> Tensor:
    block = net.model.block

    def branch(name: str, source: Tensor) -> tuple[Tensor, Tensor | None]:
        normed = source if block == "post" else net.norm(f"norm.{name}", source)
        if name == "attention":
            y, weights = attention(net, normed, layer, shared)
        else:
            y, weights = _feed_forward(net, normed, layer), None
        with net.inside(name):
            y = net.dropout(y, net.model.residual_dropout)
        return net.norm(f"norm.after_{name}", y) if block == "sandwich" else y, weights

    def joined(name: str, residual: Tensor, y: Tensor) -> Tensor:
        total = net.apply("Add", residual, y)
        if block != "post":
            return total
        normed = net.norm(f"norm.{name}", total)
        net.variables(residual, y)
        return normed

    attended, weights = branch("attention", x)
    if block == "parallel":
        fed, _ = branch("feed_forward", x)
        result = net.apply("Add", net.apply("Add", fed, attended), x)
    else:
        middle = joined("attention", x, attended)
        result = joined("feed_forward", middle, branch("feed_forward", middle)[0])
    # GPT-2's block has a variable for each result, where Llama's assigns to one again and again.
    net.variables(x, weights, attended if net.model.norm == "layer" and block != "post" else None)
    net.variables(*net.until_layer_ends)
    net.until_layer_ends.clear()
    return result


def _feed_forward(net: Net, x: Tensor, layer: int) -> Tensor:
    with net.inside("feed_forward"):
        if net.model.experts and net.model.has_experts(layer):
            y = expert_block(net, net.enter(x), net.model.experts)
        else:
            y = dense_block(net, net.enter(x), net.model.ffn)
        net.variables(x)
        return y
