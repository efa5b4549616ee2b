"""The activation peak of a prefill step: the largest of the moments at which it can fall."""

from collections.abc import Iterable, Iterator

from liverange.formulas import textbook
from liverange.formulas._mirror import prefill_feed_forward as feed_forward
from liverange.formulas._mirror.moments import (
    NORMED,
    RESULT,
    STREAM,
    WEIGHT_COPY,
    WIDE,
    Moment,
    Moments,
    Prefill,
    beside,
)
from liverange.formulas._mirror.prefill_attention import (
    PAST_WINDOW,
    SCORES,
    attention,
    past_window,
    probabilities,
)
from liverange.formulas._mirror.terms import Estimate, Terms
from liverange.formulas.arguments import part
from liverange.formulas.model import experts_of
from liverange.formulas.tensors import layer_matrices

_EMBEDDINGS = "embeddings"
_POSITIONS = "token ids and positions"
_LOGITS = "logits"

_Placed = Iterator[tuple[str, Moment]]


def prefill_peak(step: Prefill, layers: range) -> Estimate:
    place, moment = max(_moments(step, layers), key=lambda placed: sum(placed[1].values()))
    model, tp = step.model, step.setup.tp
    formula = textbook.prefill_activations(
        tokens=step.tokens, hidden=model.hidden, ffn=model.ffn, value_bytes=step.size, tp=tp
    )
    terms, alive = Terms(), dict(moment)
    if WIDE in alive and part(model.ffn, tp) >= 2 * model.hidden:
        terms.add(f"{WIDE}, against the formula's two", alive.pop(WIDE) - formula)
    else:
        terms.add(f"the formula's moment gives way to the peak in {place}", -formula)
    for what, size in alive.items():
        terms.add(what, size)
    return Estimate(formula, terms)


def _at(place: str, held: Moment, moments: Iterable[Moment]) -> _Placed:
    return ((place, moment) for moment in beside(held, moments))


def _moments(step: Prefill, layers: range) -> _Placed:
    model, embeds = step.model, layers.start == 0
    lasting = {_POSITIONS: 8 * step.tokens * embeds, PAST_WINDOW: 0, feed_forward.WORKSPACE: 0}
    shared = _shared(step, layers)
    yield from _at("the positions", lasting, [{_POSITIONS: 8 * step.length}])
    if embeds:
        yield from _at("the embedding", lasting, beside(shared, _embedding(step)))
    # transformers keeps the embeddings to the end. Often they are the first layer's input itself.
    is_first_input = embeds and step.holds and (model.block == "post" or not model.positions)
    if embeds and step.holds:
        positions = 0 if is_first_input else step.stream // step.rows
        shared[_EMBEDDINGS] = step.stream + positions
    for layer in layers:
        stream = 0 if is_first_input and layer == 0 else step.stream
        for place, moment in _layer(step, layer, stream, lasting):
            yield from _at(f"layer {layer}'s {place}", shared, [moment])
    if layers.stop == model.layers:
        lasting[STREAM] = step.stream
        if model.block != "post":
            norm = beside(shared, step.norm(step.tokens, model.hidden))
            yield from _at("the last norm", lasting, norm)
        yield from _at("the head", lasting, _head(step))


def _shared(step: Prefill, layers: range) -> dict[str, int]:
    """What transformers makes before the first layer, and keeps until after the last."""
    if not step.holds:
        return {}
    model, windows = step.model, set(map(step.model.window, layers))
    has_masks = step.setup.attention == "eager" and model.causal
    return {
        _POSITIONS: 8 * step.length,
        "the rotary tables": 2
        * model.tables(windows)
        * step.length
        * model.table_width(False)
        * step.size,
        "the attention mask": step.of_width(sum(map(step.visible, windows))) * has_masks,
    }


def _embedding(step: Prefill) -> Moments:
    model, table = step.model, step.setup.format_of("table")
    row = step.length * model.hidden
    uncast = row * table.bits // 8 * (table != step.setup.stored)
    positions = {_POSITIONS: 8 * step.length * (bool(model.positions) and not step.holds)}
    yield {**positions, _EMBEDDINGS: step.rows * uncast + step.stream}
    if model.scales_embeddings:
        yield {_EMBEDDINGS: 2 * step.stream}
    if model.positions:
        yield {**positions, _EMBEDDINGS: step.stream + uncast + row * step.size}
        yield {_EMBEDDINGS: 2 * step.stream + row * step.size}


def _layer(step: Prefill, layer: int, stream: int, lasting: dict[str, int]) -> _Placed:
    """`stream` is the input's size. What outlasts the layer is added to `lasting`."""
    model, window, size = step.model, step.model.window(layer), step.stream
    matrices, experts = layer_matrices(model, layer, step.setup.tp), experts_of(model, layer)
    source = {} if model.block == "post" else {NORMED: size}

    def at(place: str, held: Moment, moments: Iterable[Moment]) -> _Placed:
        return _at(place, lasting, beside(held, moments))

    def norm(held: Moment, blocks: tuple[str, ...]) -> _Placed:
        return at(
            "norms", held, step.norm(step.tokens, model.hidden) if model.block in blocks else ()
        )

    before = ("pre", "sandwich", "parallel")
    yield from norm({STREAM: stream}, before)
    yield from at("attention", {STREAM: stream}, attention(step, matrices, window, source))
    lasting[PAST_WINDOW] += past_window(step, window)
    # Variables keep the layer's input, and in GPT's blocks attention's result too.
    keeps_result = step.holds and model.norm_bias and model.block != "post"
    kept = {STREAM: stream * step.holds, SCORES: probabilities(step, window)}
    yield from norm({**kept, STREAM: stream, RESULT: size}, ("sandwich",))
    yield from norm({**kept, STREAM: stream + size, RESULT: size}, ("post",))
    if model.block == "parallel":
        waiting = {**kept, STREAM: stream, RESULT: size}
    else:
        yield from at("residual sum", {**kept, STREAM: stream + size}, [{RESULT: size}])
        waiting = {**kept, STREAM: kept[STREAM] + size, RESULT: size * keeps_result}
    yield from norm(waiting, before)
    if experts:
        yield from at("router", {**waiting, **source}, feed_forward.router(step, experts))
        lasting[feed_forward.WORKSPACE] = feed_forward.workspace(step, experts)
        yield from at("experts", waiting, feed_forward.with_experts(step, matrices, experts))
    else:
        yield from at("feed-forward block", waiting, feed_forward.dense(step, matrices, source))
    yield from norm({**waiting, RESULT: size}, ("sandwich",))
    summed = {RESULT: size, STREAM: size}
    if model.block == "post":  # BERT's layer has the activation in a variable of its own.
        summed[WIDE] = step.of_width(matrices["down"].own_inputs)
        yield from at("norms", waiting, beside(summed, step.norm(step.tokens, model.hidden)))
    yield from at("residual sum", waiting, [summed])


def _head(step: Prefill) -> Moments:
    model, setup = step.model, step.setup
    rows = step.tokens if setup.logits == "all" else step.sequences
    source, what = rows * model.hidden * step.size, "the head's input"
    if model.masked_head:
        yield {what: (1 + feed_forward.activation(step)) * source}
        yield from beside({what: source}, step.norm(rows, model.hidden))
    elif step.holds or setup.logits == "all":
        source = 0  # It is a view of the last norm's result.
    else:
        yield {what: source, _POSITIONS: 8 * rows}
    vocab = setup.own_vocab(model.vocab)
    own = rows * vocab * step.size
    yield {
        what: source,
        _LOGITS: own,
        WEIGHT_COPY: vocab * model.hidden * setup.cast_bytes("table"),
    }
    if model.caps_logits:
        yield {_LOGITS: 2 * own}
    if setup.tp > 1:
        yield {_LOGITS: own + own * setup.tp}
    if not step.holds:
        sampler = 3 * 4 * rows * vocab * setup.tp + 8 * rows
        yield {
            _LOGITS: own * setup.tp,
            "the sampler's fp32 logits, probabilities and noise": sampler,
        }
