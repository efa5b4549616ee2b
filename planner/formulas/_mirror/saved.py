"""The saved activations on a pipeline stage: its layers, embedding, head and micro-batches."""

import math
from dataclasses import dataclass, field, replace
from functools import lru_cache

from liverange.formulas import textbook
from liverange.formulas._mirror import saved_ends
from liverange.formulas._mirror.design import Design
from liverange.formulas._mirror.ledger import FP32_STREAM, Ledger
from liverange.formulas._mirror.saved_attention import attention
from liverange.formulas._mirror.saved_feed_forward import feed_forward, textbook_activation
from liverange.formulas._mirror.setups import Training
from liverange.formulas._mirror.terms import Estimate, Terms
from liverange.formulas.model import experts_of
from liverange.formulas.pipeline import fullest_moment, layers_in_flight, stage_layers
from liverange.formulas.tensors import layer_matrices


@dataclass
class _Chunk:
    """One micro-batch in a run of layers."""

    layers: range
    inside: Terms = field(default_factory=Terms)
    outside: Terms = field(default_factory=Terms)


def saved_activations(model: Design, setup: Training, stage: int) -> dict[str, Estimate]:
    parts = stage_layers(model.layers, setup.pp, setup.interleave, stage)
    chunks = [_chunk(model, setup, layers) for layers in parts]
    layer = _layer_formula(model, setup)
    ends = [_ends_formula(model, setup, layers) for layers in parts]
    sizes = [
        layer * len(chunk.layers) + end + chunk.inside.total + chunk.outside.total
        for chunk, end in zip(chunks, ends)
    ]
    held = fullest_moment(sizes, setup.pp, setup.microbatches, setup.schedule, stage)
    even = layers_in_flight(
        model.layers,
        pp=setup.pp,
        interleave=setup.interleave,
        microbatches=setup.microbatches,
        schedule=setup.schedule,
        stage=stage,
    )
    inside, outside = Terms(), Terms()
    layers = sum(count * len(chunk.layers) for count, chunk in zip(held, chunks))
    inside.add("layers that do not divide evenly over the stages", (layers - even) * layer)
    for count, chunk in zip(held, chunks):
        inside.include(chunk.inside, count)
        outside.include(chunk.outside, count)
    return {
        "layer_activations": Estimate(math.ceil(even * layer), inside),
        "other_activations": Estimate(sum(n * end for n, end in zip(held, ends)), outside),
    }


def _layer_formula(model: Design, setup: Training) -> int:
    keeps_no_scores = setup.attention == "flash" and setup.recompute == "none"
    return textbook.layer_activations(
        batch=setup.batch,
        seq=setup.seq,
        hidden=model.hidden,
        heads=model.heads,
        ffn=model.ffn,
        activation=textbook_activation(model),
        value_bytes=setup.computed.bits // 8,
        tp=setup.tp,
        sequence_parallel=setup.sequence_parallel,
        recompute="selective" if keeps_no_scores else setup.recompute,
    )


def _ends_formula(model: Design, setup: Training, layers: range) -> int:
    return textbook.other_activations(
        batch=setup.batch,
        seq=setup.seq,
        hidden=model.hidden,
        vocab=model.vocab,
        value_bytes=setup.computed.bits // 8,
        tp=setup.tp,
        sequence_parallel=setup.sequence_parallel,
        past_embedding=int(layers.start == 0),
        past_head=int(layers.stop == model.layers),
    )


def _chunk(model: Design, setup: Training, layers: range) -> _Chunk:
    @lru_cache
    def alike(layer: int, flows: bool) -> tuple[Ledger, bool]:
        book = Ledger(model, setup)
        return book, (_recomputed if setup.recompute == "full" else _layer)(book, layer, flows)

    chunk, ends = _Chunk(layers), Ledger(model, setup)
    # A later stage always sends a gradient back.
    flows = layers.start > 0 or saved_ends.embedding(ends, chunk.inside)
    examples = {bool(experts_of(model, layer)): layer for layer in layers}
    rotated, masked = set[int | None](), set[int | None]()
    for layer in layers:
        book, flows = alike(examples[bool(experts_of(model, layer))], flows)
        chunk.inside.include(book.terms)
        rotated |= {model.window(layer)} if book.rotates else set()
        masked |= {model.window(layer)} if book.masks else set()
    tables = 2 * model.tables(rotated) * setup.seq * model.table_width(setup.fused)
    ends.keep("the rotary tables", tables * ends.stream)
    if setup.attention == "eager" and model.causal and not setup.fused:
        masks = len(masked) * ends.tokens * setup.seq
        ends.keep("the attention mask, for recomputation", masks * ends.stream)
    if layers.stop == model.layers:
        saved_ends.head(ends, flows)
    chunk.outside.include(ends.terms)
    return chunk


def _recomputed(book: Ledger, layer: int, flows: bool) -> bool:
    """The layer is run again from its input, if any gradient needs a part of it."""
    flows = _layer(Ledger(book.model, replace(book.setup, recompute="none")), layer, flows)
    book.keep(FP32_STREAM, book.between * book.stream, flows, instead_of=book.slot)
    book.rotates = book.masks = flows
    return flows


def _layer(book: Ledger, layer: int, flows: bool) -> bool:
    model = book.model
    matrices = layer_matrices(model, layer, book.setup.tp)

    def close(flows_in: bool, flows_out: bool) -> bool:
        """What stands around a branch."""
        book.dropout(model.residual_dropout, book.between, flows_out)
        if model.block == "sandwich":
            what = "inputs of the norms after each branch"
            book.inner_norm(what, book.own_tokens, model.hidden, flows_out)
        book.stream_norm(flows_out if model.block == "post" else flows_in)
        return flows_out

    attended = close(flows, attention(book, matrices, flows))
    middle = flows if model.block == "parallel" else attended
    fed = close(middle, feed_forward(book, matrices, experts_of(model, layer), middle))
    if model.block == "parallel":
        book.omit("parallel branches share one input", book.between * book.stream * flows)
    return attended or fed
