"""What attention keeps for the backward pass."""

from collections.abc import Mapping
from typing import NamedTuple

from liverange.formulas._mirror.ledger import NO_DROPOUT, WEIGHT_COPIES, Ledger
from liverange.formulas.arguments import part
from liverange.formulas.model import Latent, value_dim
from liverange.formulas.tensors import Matrix

_OTHER_WIDTH = "heads that are not hidden / heads wide"
_LATENT = "latent attention's low-rank activations"


class _Flows(NamedTuple):
    """Whether a gradient flows to each of attention's operands."""

    q: bool
    k: bool
    v: bool

    @property
    def scores(self) -> bool:
        return self.q or self.k


def attention(book: Ledger, matrices: Mapping[str, Matrix], flows: bool) -> bool:
    model, setup = book.model, book.setup
    to = _latent(book, matrices, model.latent, flows) if model.latent else None
    to = to or _projections(book, matrices, flows)
    book.rotates = to.scores
    if setup.attention == "flash":
        _operands(book, _Flows(any(to), any(to), any(to)))
        heads = book.tokens * model.heads // setup.tp
        book.keep("flash attention's log-sum-exp", 4 * heads, any(to))
        sinks = model.sinks * model.heads // setup.tp
        book.keep(WEIGHT_COPIES, sinks * setup.cast_bytes("small"), any(to))
    elif setup.recompute == "selective":
        book.masks = any(to)
        # Where the values go straight into the last product, only the scores' gradient needs them.
        is_direct = setup.fused and model.heads // setup.tp == part(model.kv_heads, setup.tp)
        _operands(book, _Flows(any(to), any(to), to.scores if is_direct else any(to)))
        _before_casts(book, any(to))
    else:
        _operands(book, _Flows(q=to.k, k=to.q, v=to.scores), is_repeated=True)
        _scores(book, to)
    for_flash, for_output = setup.attention == "flash" and any(to), book.is_trained(matrices["o"])
    _heads(book, value_dim(model), for_flash or for_output)
    if book.recasts or (model.rotation != "whole" and not setup.fused):
        size = book.tokens * matrices["o"].own_inputs * book.narrow
        book.keep("a copy of flash attention's result", size, for_flash and for_output)
    return book.linear(matrices["o"], any(to))


def _projections(book: Ledger, matrices: Mapping[str, Matrix], flows: bool) -> _Flows:
    model, tp = book.model, book.setup.tp
    names = ["qkv"] if model.fused_qkv else ["q", "k", "v"]
    book.block_input([book.is_trained(matrices[name]) for name in names])
    found = [book.linear(matrices[name], flows) for name in names]
    to = _Flows(*found * 3) if model.fused_qkv else _Flows(*found)
    for heads, needed in ((model.heads, to.q), (model.kv_heads, to.k)) if model.qk_norm else ():
        rows = book.tokens * part(heads, tp)
        book.inner_norm("inputs of the query and key norms", rows, model.head_dim, needed)
    return to


def _latent(book: Ledger, matrices: Mapping[str, Matrix], latent: Latent, flows: bool) -> _Flows:
    def through_norm(down: str, up: str, rank: int) -> bool:
        normed = book.inner_norm(_LATENT, book.tokens, rank, book.linear(matrices[down], flows))
        book.keep(_LATENT, book.tokens * rank * book.narrow, book.is_trained(matrices[up]))
        return book.linear(matrices[up], normed)

    first = "q_down" if latent.query_rank else "q"
    book.block_input([book.is_trained(matrices[name]) for name in (first, "kv_down")])
    if latent.query_rank:
        to_q = through_norm("q_down", "q", latent.query_rank)
    else:
        to_q = book.linear(matrices["q"], flows)
    to_kv = through_norm("kv_down", "kv", latent.kv_rank)
    if book.norm_input(book.narrow) == book.narrow:  # An uncast view keeps the rotary key too.
        book.keep(_LATENT, book.tokens * latent.rotary_dim * book.narrow, to_kv)
    return _Flows(to_q, to_kv, to_kv)


def _heads(book: Ledger, width: int, needed: bool) -> None:
    """A tensor of all the query's heads, where the paper has one as wide as the model."""
    tp, column = book.setup.tp, book.tokens * book.narrow
    size = column * width * book.model.heads // tp
    book.keep(_OTHER_WIDTH, size, needed, instead_of=column * part(book.model.hidden, tp))


def _operands(book: Ledger, kept: _Flows, is_repeated: bool = False) -> None:
    """Eager attention repeats keys and values for each head, and transformers copies all three."""
    model, setup = book.model, book.setup
    heads, kv_heads = model.heads // setup.tp, part(model.kv_heads, setup.tp)
    column = book.tokens * book.narrow
    for width, needed in zip((model.head_dim, model.head_dim, value_dim(model)), kept):
        _heads(book, width, needed)
    if not is_repeated:
        spared = (heads - kv_heads) * model.head_dim * column * (kept.k + kept.v)
        book.omit("narrower grouped-query keys and values", spared)
    if is_repeated and not setup.fused:
        return
    if is_repeated and model.fused_qkv and not model.rotary_dim and kv_heads < heads:
        beside = 2 * column * kv_heads * model.head_dim
        book.keep("queries that are a view, and keep keys and values too", beside, kept.q)
    elif model.latent:
        plain = column * heads * (model.head_dim - model.latent.rotary_dim)
        book.keep("values that are a view, and keep the keys beside them", plain, kept.v)
    elif model.fused_qkv and model.rotary_dim and not setup.fused:
        unrotated = column * (heads + kv_heads) * model.head_dim
        book.keep("values that are a view, and keep unrotated queries and keys", unrotated, kept.v)


def _before_casts(book: Ledger, needed: bool) -> None:
    """Recomputation starts from queries and keys as a norm or an fp32 table has left them."""
    model, setup = book.model, book.setup
    if not model.latent and (model.qk_norm or (model.rotary_dim and not setup.fused)):
        heads = model.heads // setup.tp + part(model.kv_heads, setup.tp)
        size = book.tokens * heads * model.head_dim * (book.stream - book.narrow)
        book.keep("queries and keys in fp32 under autocast", size, needed)


def _scores(book: Ledger, to: _Flows) -> None:
    """The paper has the softmax's result, a dropout mask, and the probabilities after it."""
    model, setup = book.model, book.setup
    rows = book.tokens * model.heads // setup.tp
    count, size = rows * setup.seq, _softmax_bytes(book)
    slot = count * book.narrow
    is_copied = model.attention_dropout or size != book.narrow
    has_result = to.scores or (to.v and not is_copied)
    book.keep("the softmax in fp32", count * size, has_result, instead_of=slot)
    book.dropout(model.attention_dropout, count, to.scores)
    if is_copied:
        book.keep(NO_DROPOUT, slot, to.v, instead_of=slot)
    else:
        book.omit("no dropout, so no second copy of the probabilities", slot)
    book.keep("the tanh that caps the scores", slot, model.caps_scores and to.scores)
    if model.sinks:
        book.keep("the sinks' column of the softmax", rows * size, has_result)
        book.keep("the place of each row's highest score", 8 * rows, to.scores)


def _softmax_bytes(book: Ledger) -> int:
    model, is_fused = book.model, book.setup.fused
    if model.sinks:  # The scores take the dtype of transformers' mask.
        return book.narrow if is_fused else book.stream
    if is_fused and not model.caps_scores:
        return book.narrow
    return 4 if model.softmax_fp32 else book.stream
