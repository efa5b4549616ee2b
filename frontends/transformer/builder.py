"""A transformer's forward pass as a program, with symbolic `batch` and `seq`."""

from dataclasses import replace

from liverange.frontends.transformer.architecture import Architecture, Tower
from liverange.frontends.transformer.blocks.base import Kept
from liverange.frontends.transformer.gathering import Gathering
from liverange.frontends.transformer.head import Head, vocabulary_table
from liverange.frontends.transformer.net import Net
from liverange.frontends.transformer.paging import pad_cache
from liverange.frontends.transformer.profiling import profile_before_layers
from liverange.frontends.transformer.recipe import Recipe
from liverange.ir import dtypes
from liverange.ir.blocks import Blocks
from liverange.ir.graph import Constraint
from liverange.ir.ops.kernels.collectives import Receive, Send
from liverange.ir.ops.kernels.fused import Embedding
from liverange.ir.program import Program
from liverange.ir.symbolic.dims import minimum
from liverange.ir.tensors import Tensor, TensorType
from liverange.support.notes import Note

_RECURRENT = Kept(is_recurrent=True)


def build_forward(
    model: Architecture,
    recipe: Recipe,
    layers: range | None = None,
    folded: bool = False,
    apart: str | None = None,
) -> Program:
    """One rank's graph for these layers, with the embedding and the head if they adjoin them.

    Its output is the loss, the answer, or the mark of a `Send` to the next stage. The layer named
    `apart` is never folded with others.
    """
    layers = range(len(model.layers)) if layers is None else layers
    net, shared = Net(model, recipe), f"positions.{layers.start}"
    net.blocks = _blocks(model, layers, "", folded, apart)
    if layers.start:
        given = net.input(f"from_stage.{layers.start}", [0])
    else:
        given = net.input("input_ids", (net.rows, net.tokens), dtypes.INT64)
    start, result = _run(net, model, layers, given)
    on_contexts = tuple(net.on_contexts)  # A reference model has no gradients.
    if recipe.task == "dpo":
        with net.as_reference():
            net.blocks += _blocks(model, layers, f"{net.scope}.", folded, None)
            _, reference = _run(net, model, layers, given)
        with net.inside("head"):
            result = net.apply("Sub", result, reference)
    leaves = (start,) if recipe.embeddings_want_gradient and not layers.start else ()
    follows_head = recipe.task == "classification"
    net.warnings += [n for n in model.notes if not (follows_head and _is_about_head(n))]
    return Program(
        net.build(result, target="pytorch", omissions=_omissions(model)),
        tuple(net.parameters.values()),
        loss=result if recipe.training else None,
        sources=(start,) if layers.start else leaves,
        kept_by_autograd=(*leaves, *on_contexts),
        checkpoints=net.checkpoints,
        cheap=frozenset(net.cheap),
        shared=frozenset({shared}),
        cache_block=net.cache_block,
    )


def _is_about_head(note: str) -> bool:
    return isinstance(note, Note) and note.code == "other-head"


def _blocks(
    model: Architecture, layers: range, prefix: str, folded: bool, apart: str | None
) -> Blocks:
    names = [f"{prefix}layers.{index}" for index in layers]
    kinds = [None if name == apart else model.layers[i] for name, i in zip(names, layers)]
    return Blocks.folded(names, kinds) if folded else Blocks(tuple(names))


def _run(net: Net, model: Architecture, layers: range, given: Tensor) -> tuple[Tensor, Tensor]:
    """One pass through the model. Gives the tensor where a backward pass ends, and the result."""
    built, prefix = set(net.blocks.names), f"{net.scope}." if net.scope else ""
    named = {f"layers.{i}": model.layers[i] for i in layers if f"{prefix}layers.{i}" in built}
    gathering = Gathering(net, model)
    if layers.stop == len(model.layers) and not net.is_reference:
        gathering.add_earlier_batches()
    with net.inside(f"positions.{layers.start}"):
        positions = net.filled("positions", dtypes.INT64, 1, net.own_tokens)
        for block in dict.fromkeys(block for layer in named.values() for block in layer.blocks):
            block.prepare(net)
    if net.recipe.cache and net.recipe.cache.profiling and not layers.start:
        profile_before_layers(net, model, net.recipe.cache.profiling)
    if layers.start:
        start, x, kept = given, _receive(net, given, layers), list[Tensor]()
    else:
        start = _embed_tokens(net, model, given)
        x, kept = _embed(net, model, start, positions)
        model.layers[0].after_embedding(net, x)
    for tower in model.towers:
        if tower.parameters and (not layers.start or net.kernels.towers_on_every_stage):
            _keep_tower(net, tower)
    for name, layer in named.items():
        with net.inside(name):
            x = layer.forward(net, x)
    if net.recipe.cache and {layer.mixer.keeps for layer in named.values()} <= {None, _RECURRENT}:
        net.input("lengths", (net.batch, net.seq, 0))  # No other size has these two dimensions.
    if net.kernels.pages_cache:
        net.cache_block = pad_cache(net, model, layers)
    kept += [positions, *sum(net.shared.values(), ())]
    return start, _finish(net, model, x, layers, kept, gathering)


def _keep_tower(net: Net, tower: Tower) -> None:
    """Frozen, and never read."""
    ranks = net.recipe.tp if net.kernels.splits_towers else 1
    with net.inside(f"{tower.kind}_tower"):
        own = tower.in_layers // ranks + tower.besides
        name = net.parameter("weights", [tower.parameters], [own], net.table_dtype).name
    net.parameters[name] = replace(net.parameters[name], trainable=False, is_counted=False)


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


def _finish(
    net: Net,
    model: Architecture,
    x: Tensor,
    layers: range,
    kept: list[Tensor],
    gathering: Gathering,
) -> Tensor:
    is_last = layers.stop == len(model.layers)
    if is_last and model.layers[-1].norms != "post":
        x = net.norm("final_norm", x)
    net.variables(*kept)
    if is_last:
        head = Head(net, model)
        result = head.result(x)
        if not net.is_reference:
            gathering.add(head.logits)
    else:
        with net.inside(f"pipeline.{layers.start}"):
            result = net.apply(Send(), x)
    net.hold(*net.outliving)
    return result


def _receive(net: Net, mark: Tensor, layers: range) -> Tensor:
    kind = TensorType(net.recipe.stored, (net.rows, net.own_tokens, net.model.hidden))
    with net.inside(f"pipeline.{layers.start}"):
        return net.apply(Receive(types=(kind,)), mark)


def _embed_tokens(net: Net, model: Architecture, ids: Tensor) -> Tensor:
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
