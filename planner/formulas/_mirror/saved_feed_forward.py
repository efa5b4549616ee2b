"""What a feed-forward block keeps for the backward pass, dense or of experts."""

import math
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction

from liverange.formulas._mirror.design import Design
from liverange.formulas._mirror.ledger import FROZEN, INPUT_COPIES, WEIGHT_COPIES, Ledger
from liverange.formulas.arguments import part
from liverange.formulas.model import Experts
from liverange.formulas.tensors import Matrix
from liverange.formulas.textbook import FFN_TENSORS

_GELU_STEPS = "gelu_new's steps, an operator at a time"
_ROUTED = "the experts' activations against a dense block's"
_ROUTER = "the router's scores and choices"
_WIDE_ROUTER = "the router's operands in fp32"


def textbook_activation(model: Design) -> str:
    return "swiglu" if model.gated else "relu" if model.activation == "relu" else "gelu"


def feed_forward(
    book: Ledger, matrices: Mapping[str, Matrix], experts: Experts | None, flows: bool
) -> bool:
    ups = [matrices[name] for name in ("gate", "up", "gate_up") if name in matrices]
    consumers = [book.is_trained(matrix) for matrix in ups]
    if experts is None:
        book.block_input(consumers)
    else:
        _router(book, experts, consumers, flows)
        _routed(book, experts, flows)
    return _dense(book, ups, matrices["down"], flows) if ups else flows


def _dense(book: Ledger, ups: list[Matrix], down: Matrix, flows: bool) -> bool:
    to = [book.linear(matrix, flows) for matrix in ups]
    count, keeps_result = book.tokens * down.own_inputs, book.is_trained(down)
    if book.model.gated:
        _gated(book, count, to[0], to[-1], keeps_result, is_one_tensor=len(ups) == 1)
    else:
        is_relu = book.model.activation == "relu"  # Its gradient needs only its result.
        _slots(book, count, keeps_result or (is_relu and to[0]), *([] if is_relu else to))
        is_kept_twice = book.recasts and is_relu and to[0] and keeps_result
        book.keep(INPUT_COPIES, count * book.narrow, is_kept_twice)
        gelu_steps(book, count, to[0])
    return book.linear(down, any(to))


def _slots(book: Ledger, count: int, *needed: bool) -> None:
    """Tensors of the block's width that the paper counts too."""
    book.omit(FROZEN, count * book.narrow * needed.count(False))


def is_spelled_out(book: Ledger) -> bool:
    return book.model.activation == "gelu_new" and not book.setup.fused


def gelu_steps(book: Ledger, count: int, flows: bool) -> None:
    """Half the input, a tanh and one plus it. Autocast widens two of them, and the input too."""
    if is_spelled_out(book):
        book.keep(_GELU_STEPS, 3 * count * book.stream, flows)
    elif book.model.activation == "gelu_fast" and not book.setup.fused:  # And three factors.
        book.keep("gelu_fast's steps, an operator at a time", 6 * count * book.narrow, flows)


def _gated(
    book: Ledger, count: int, to_gate: bool, to_up: bool, keeps_result: bool, is_one_tensor: bool
) -> None:
    """The paper's four are the gate, its activation, the other factor and their product."""
    kind, size = book.model.activation, count * book.narrow
    _slots(book, count, to_up or (kind == "relu" and to_gate), to_gate, keeps_result)
    if kind == "relu" and not is_one_tensor:
        book.omit("ReLU keeps its result, not its input", size)
    else:
        _slots(book, count, to_gate)
    if kind == "clamped_swiglu":
        book.keep("the clamped gate, its sigmoid and the clamped factor", 3 * size, to_gate)
    gelu_steps(book, count, to_gate)
    if is_spelled_out(book) and book.autocast:
        book.keep(_GELU_STEPS, count * (book.stream - book.narrow), to_up)
        book.keep(_GELU_STEPS, size, to_gate and is_one_tensor)


def _router(book: Ledger, experts: Experts, consumers: list[bool], flows: bool) -> None:
    hidden, kind = book.model.hidden, book.model.router
    choices, matrix = book.tokens * experts.per_token, experts.count * hidden
    is_narrowed = kind == "sigmoid" and book.autocast and not book.setup.fused
    if kind != "sigmoid" or is_narrowed or book.narrow == 4:
        book.block_input([book.trains_all, *consumers])
        book.keep(WEIGHT_COPIES, matrix * book.setup.cast_bytes("small"), flows)
    elif book.autocast:
        _shared_input(book, consumers)
        book.keep(_WIDE_ROUTER, 4 * book.between, book.trains_all)
    else:
        _shared_input(book, consumers)
        book.keep(_WIDE_ROUTER, 4 * book.tokens * hidden, book.trains_all)
        book.keep(_WIDE_ROUTER, 4 * matrix, flows)
    if kind == "top_then_softmax":
        book.keep(_ROUTER, choices * (8 + book.narrow), flows)
    else:  # All scores, then the chosen ones with their places, their sum, and their shares.
        score = book.narrow if is_narrowed else 4
        share = book.narrow if kind == "softmax_narrow" else score
        scores = score * book.tokens * (experts.count + 1)
        book.keep(_ROUTER, scores + choices * (score + 8 + share), flows)


def _shared_input(book: Ledger, consumers: list[bool]) -> None:
    """Beside a router that works in fp32, only a shared expert keeps the block's narrow input."""
    if consumers:
        book.block_input(consumers)
    else:
        book.omit(_WIDE_ROUTER, book.slot)


def _routed(book: Ledger, experts: Experts, flows: bool) -> None:
    model, setup = book.model, book.setup
    sent = book.tokens * experts.per_token
    rows = math.ceil(sent * Fraction(setup.imbalance).limit_denominator(1000))
    width = experts.ffn // setup.tp
    values = rows * width + book.tokens * (experts.shared_ffn // setup.tp)
    dense = book.tokens * part(model.ffn, setup.tp)
    book.terms.add(_ROUTED, FFN_TENSORS["swiglu"] * book.narrow * (values - dense))
    if book.autocast and not setup.fused:  # PyTorch's autocast passes over grouped products.
        widened = FFN_TENSORS["swiglu"] * rows * width * (book.stream - book.narrow)
        book.terms.add("experts run in fp32 under autocast", widened)
        setup = replace(setup, precision="fp32")
        book = Ledger(model, setup, book.terms)
    row = model.hidden * book.narrow
    _gated(book, rows * width, flows, flows, book.trains_all, is_one_tensor=True)
    book.keep("the experts' inputs, sorted by expert", rows * row, book.trains_all)
    book.keep("the experts' results, before they are weighted", sent * row, flows)
    book.keep("the experts' results in sorted order", sent * row, flows and not setup.fused)
    indices = 2 * 8 * sent + 4 * experts.count + 8 * rows * (experts.bias and book.trains_all)
    book.keep("indices that sort rows by expert", indices, flows)
    matrices = 3 * model.hidden * width * experts.count // setup.ep
    book.keep(WEIGHT_COPIES, matrices * setup.cast_bytes("expert"), flows)
