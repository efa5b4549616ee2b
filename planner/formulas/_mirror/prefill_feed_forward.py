"""A feed-forward block's moments in a prefill step."""

from collections.abc import Mapping

from liverange.formulas._mirror.moments import (
    NORMED,
    RESULT,
    WIDE,
    Moment,
    Moments,
    Prefill,
    beside,
)
from liverange.formulas.model import Experts
from liverange.formulas.tensors import Matrix

WORKSPACE = "vLLM's workspace for experts"
_ROUTER = "the router's scores and choices"
_BIASES = "each row's expert's bias"
_ROWS = "a row for each token and each of its experts"


def activation(step: Prefill) -> int:
    """How many tensors an activation has at once, besides its input."""
    return {"gelu_new": 3, "gelu_fast": 4}.get(step.model.activation, 1) if step.holds else 1


def workspace(step: Prefill, experts: Experts) -> int:
    """Two buffers that all layers share, and that vLLM keeps."""
    hidden, width = step.model.hidden, experts.ffn // step.setup.tp
    columns = max(2 * width, hidden) + max(width, hidden)
    return 0 if step.holds else step.of_width(experts.per_token * columns)


def dense(step: Prefill, matrices: Mapping[str, Matrix], source: Moment) -> Moments:
    """`source` is the block's input, which transformers keeps to its end."""
    model, down = step.model, matrices["down"]
    wide, held = step.of_width(down.own_inputs), source if step.holds else {}
    is_one_product = model.gated and (model.fused_gate or not step.holds)
    first = 2 if is_one_product else 1
    yield {**source, WIDE: first * wide, **step.copy(first * down.own)}
    if is_one_product:
        yield {**held, WIDE: _gated(step) * wide}
    else:
        yield {**held, WIDE: (1 + activation(step)) * wide}
    if model.gated and not is_one_product:
        yield {**held, WIDE: 2 * wide, **step.copy(down.own)}
        yield {**held, WIDE: 3 * wide}
    named = {**held, WIDE: 2 * wide * (is_one_product and step.holds)}
    yield from beside(named, step.closing(down, {WIDE: wide}))


def _gated(step: Prefill) -> int:
    """Tensors of the block's width at once, where one product gives both gate and factor."""
    if not step.holds:
        return 3
    return 2 + (5 if step.model.activation == "clamped_swiglu" else max(activation(step), 2))


def router(step: Prefill, experts: Experts) -> Moments:
    model, scores = step.model, step.tokens * experts.count
    choices = step.tokens * experts.per_token
    if model.router == "top_then_softmax":
        yield {_ROUTER: scores * step.size + choices * (step.size + 8)}
        yield {_ROUTER: choices * (2 * step.size + 8)}
        return
    if model.router == "sigmoid" and step.size < 4:
        operands = 4 * (step.tokens + experts.count) * model.hidden
        yield {_ROUTER: 4 * scores, "the router's operands in fp32": operands}
    yield {_ROUTER: max(8 * scores, 4 * scores + 12 * choices, 16 * choices + 4 * step.tokens)}


def with_experts(step: Prefill, matrices: Mapping[str, Matrix], experts: Experts) -> Moments:
    """After the router."""
    source, choices = {NORMED: step.stream}, step.tokens * experts.per_token
    share = 4 if step.model.router in ("softmax", "sigmoid") else step.size
    routed = {**source, _ROUTER: choices * (share + 8)}
    if step.holds:
        indices = {"indices that sort rows by expert": 3 * 8 * choices + 4 * experts.count}
        yield from beside(routed | indices, _sorted_rows(step, experts, share))
    else:
        yield {**routed, RESULT: step.stream}
    if experts.shared_ffn:
        yield from beside({RESULT: step.stream}, dense(step, matrices, source))
        yield {NORMED: step.stream * step.holds, RESULT: 3 * step.stream}


def _sorted_rows(step: Prefill, experts: Experts, share: int) -> Moments:
    hidden, width = step.model.hidden, experts.ffn // step.setup.tp
    rows, wide = experts.per_token * step.stream, step.of_width(experts.per_token * width)
    matrices = experts.count * hidden * width
    up, down = ({_BIASES: size * experts.bias} for size in (2 * wide, rows))
    yield {_ROWS: rows, WIDE: 2 * wide, **up, **step.copy(2 * matrices, "expert")}
    yield {_ROWS: rows, WIDE: _gated(step) * wide, **up}
    yield {_ROWS: 2 * rows, WIDE: wide, **down, **step.copy(matrices, "expert")}
    if experts.bias:  # Across ranks the second is divided first, since their results are summed.
        scaled = experts.count * hidden * step.size * (step.setup.tp > 1)
        yield {_ROWS: rows, WIDE: wide, _BIASES: 2 * wide + rows + scaled}
    weighted = step.tokens * hidden * share
    yield {_ROWS: 2 * rows + experts.per_token * weighted, RESULT: weighted, **down}
