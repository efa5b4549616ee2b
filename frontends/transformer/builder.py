"""A transformer's forward pass as a program, with symbolic `batch` and `seq`."""

from liverange.frontends.transformer.architecture import Architecture, Tower
from liverange.frontends.transformer.blocks.base import Kept
from liverange.frontends.transformer.head import Head, vocabulary_table
from liverange.frontends.transformer.net import Net
from liverange.frontends.transformer.paging import pad_cache
from liverange.frontends.transformer.recipe import Recipe
from liverange.ir import dtypes
from liverange.ir.blocks import Blocks
from liverange.ir.graph import Constraint
from liverange.ir.ops.kernels.collectives import Receive, Send
from liverange.ir.ops.kernels.fused import Embedding
from liverange.ir.program import Parameter, Program
from liverange.ir.symbolic.dims import minimum
from liverange.ir.tensors import Tensor, TensorType
from liverange.support.notes import Note

_RECURRENT = Kept(is_recurrent=True)


def build_forward(
    model: Architecture, recipe: Recipe, layers: range | None = None, folded: bool = False
) -> Program:
    """One rank's graph for these layers, with the embedding and the head if they adjoin them.

    Its output is the loss, the answer, or the mark of a `Send` to the next stage.
    """
    layers = range(len(model.layers)) if layers is None else layers
    named = {f"layers.{index}": model.layers[index] for index in layers}
    net, shared = Net(model, recipe), f"positions.{layers.start}"
    net.blocks = Blocks.folded([*named], [*named.values()]) if folded else Blocks((*named,))
    with net.inside(shared):
        positions = net.filled("positions", dtypes.INT64, 1, net.own_tokens)
        for block in dict.fromkeys(b for name in net.blocks.names for b in named[name].blocks):
            block.prepare(net)
    if layers.start:
        start = net.input(f"from_stage.{layers.start}", [0])
        x, kept = _receive(net, start, layers), list[Tensor]()
    else:
        start = _embed_tokens(net, model)
        x, kept = _embed(net, model, start, positions)
        model.layers[0].after_embedding(net, x)
    for tower in model.towers:
        if tower.parameters and (not layers.start or net.kernels.towers_on_every_stage):
            _keep_tower(net, tower)
    for name in net.blocks.names:
        with net.inside(name):
            x = named[name].forward(net, x)
    if recipe.cache and {layer.mixer.keeps for layer in named.values()} <= {None, _RECURRENT}:
        net.input("lengths", (net.batch, net.seq, 0))  # No other size has these two dimensions.
    if net.kernels.pages_cache:
        pad_cache(net, model, layers)
    result = _finish(net, model, x, layers, [*kept, positions, *sum(net.shared.values(), ())])
    leaves = (start,) if recipe.embeddings_want_gradient and not layers.start else ()
    net.warnings += model.notes
    return Program(
        net.build(result, target="pytorch", omissions=_omissions(model)),
        tuple(net.parameters.values()),
        loss=result if recipe.training else None,
        sources=(start,) if layers.start else leaves,
        leaves=leaves,
        checkpoints=net.checkpoints,
        cheap=frozenset(net.cheap),
        shared=frozenset({shared}),
    )


def _keep_tower(net: Net, tower: Tower) -> None:
    """Frozen, and never read."""
    ranks = net.recipe.tp if net.kernels.splits_towers else 1
    with net.inside(f"{tower.kind}_tower"):
        own = tower.in_layers // ranks + tower.besides
        weight = net.weight(f"{net.scope}.weights", [own], net.table_dtype)
    shape = (tower.parameters,)
    net.parameters[weight.name] = Parameter(weight, shape, trainable=False, is_counted=False)


def _omissions(model: Architecture) -> tuple[str, ...]:
    return tuple(
        Note(
            "unknown-tower",
            f"the {tower.kind} tower's size is not known, so the figures are lower bounds. "
            f"Give it with --set {tower.kind}_parameters=N.",
            "set",
        )
        for tower in model.towers
        if not tower.parameters
    )


def _finish(net: Net, model: Architecture, x: Tensor, layers: range, kept: list[Tensor]) -> Tensor:
    is_last = layers.stop == len(model.layers)
    if is_last and model.layers[-1].norms != "post":
        x = net.norm("final_norm", x)
    net.variables(*kept)
    if is_last:
        result = Head(net, model).result(x)
    else:
        with net.inside(f"pipeline.{layers.start}"):
            result = net.apply(Send(), x)
    net.hold(*net.outliving)
    return result


def _receive(net: Net, mark: Tensor, layers: range) -> Tensor:
    kind = TensorType(net.recipe.stored, (net.rows, net.own_tokens, net.model.hidden))
    with net.inside(f"pipeline.{layers.start}"):
        return net.apply(Receive(types=(kind,)), mark)


def _embed_tokens(net: Net, model: Architecture) -> Tensor:
    ids = net.input("input_ids", (net.rows, net.tokens), dtypes.INT64)
    with net.inside("embedding"):
        x = net.apply(Embedding(sharded=net.recipe.tp > 1), vocabulary_table(net, model), ids)
        x = net.cast(net.leave(x), net.recipe.stored)
        return net.scale(x, model.hidden**0.5) if model.scales_embeddings else x


def _embed(
    net: Net, model: Architecture, x: Tensor, positions: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """The first layer's input, and the embeddings that variables keep through all the layers."""
    kept, norms_first = [x], model.layers[0].norms == "post"
    with net.inside("embedding"):
        if model.token_types:
            kinds = net.filled("zeros", dtypes.INT64, 1, net.own_tokens)
            x = net.apply("Add", x, _look_up(net, "token_types", model.token_types, kinds))
        if model.learns_positions:
            kept.append(_look_up(net, "positions", model.context, positions))
            _limit_to_context(net)
            x = net.apply("Add", x, kept[-1])
        if norms_first:
            x = net.norm("norm", x)
        x = net.dropout(x, model.embedding_dropout)
    return x, [x] if norms_first else kept


def _look_up(net: Net, name: str, count: int, indices: Tensor) -> Tensor:
    table = net.parameter(name, (count, net.model.hidden), dtype=net.table_dtype)
    return net.cast(net.apply(Embedding(), net.between_blocks(table), indices), net.recipe.stored)


def _limit_to_context(net: Net) -> None:
    zeros = (minimum(net.model.context - net.seq, 0),)
    reason = f"the model has learned only {net.model.context:,} positions"
    net.constraints[zeros] = Constraint(zeros, reason, net.nodes[-1])
