"""Operators whose results' sizes depend on values: exact where those are known, else at most."""

import math
from collections.abc import Callable
from typing import Any

import torch

from liverange.frontends.torch.data_dependent import Answers
from liverange.frontends.torch.fake_tensor import CPU, Handle, Layout, Source
from liverange.frontends.torch.kernels import (
    Outcome,
    Result,
    Template,
    call,
    layouts_in,
    named,
    outcome,
)
from liverange.frontends.torch.values import TooLarge, evaluate, for_real

aten = torch.ops.aten
_MASKS = (torch.bool, torch.uint8)

Shapes = list[tuple[Any, tuple[int, ...]]]


def is_selection(func: Any, template: Template) -> bool:
    if func is aten.index.Tensor:
        return any(index.dtype in _MASKS for index in layouts_in(template[0][1]))
    return func.name() in _AT_MOST or func in _UNBOUNDED or func is aten._ctc_loss.Tensor


def selected(
    func: Any, template: Template, handles: list[Handle], answers: Answers
) -> tuple[Outcome, Source]:
    """The outcome, and what the results' values then depend on."""
    deciding = _deciding(func, handles)
    source = max(handle.store.source for handle in handles)
    if func in _UNBOUNDED:
        return _for_values(func, template, [answers.values(h) for h in handles]), source
    if func is aten._ctc_loss.Tensor:
        return _aligned(named(func, template), handles, answers), Source.UNKNOWN
    basis = max(handle.store.source for handle in deciding)
    known = _values(deciding) if basis <= Source.INTEGERS else None
    most = _outcome(_AT_MOST[func.name()](template, named(func, template), None))
    if known is not None:
        exact = _exactly(func, template, known)
        if basis is Source.CONSTANT or exact == most:
            return exact, source
        if answers.follows_masks:
            answers.values(deciding[0])  # For its note.
            return exact, source
        answers.bounded_a_mask = True
    answers.take_upper_bound()
    return most, Source.UNKNOWN


def _aligned(given: dict[str, Any], handles: list[Handle], answers: Answers) -> Outcome:
    """CTC keeps a score for each frame and each place in the longest target, blanks included."""
    scores, targets = given["log_probs"], given["targets"]
    frames, batch, _ = scores.shape
    if handles[3].store.source <= Source.INTEGERS:
        longest = max(answers.values(handles[3]).tolist())
    else:
        answers.take_upper_bound()
        longest = targets.shape[-1]
    return _outcome([(scores.dtype, (batch,)), (scores.dtype, (batch, frames, 2 * longest + 1))])


def _deciding(func: Any, handles: list[Handle]) -> list[Handle]:
    if func is aten.index.Tensor:
        return [handle for handle in handles[1:] if handle.layout.dtype in _MASKS]
    return handles[1:] if func is aten.masked_select.default else handles


def _values(handles: list[Handle]) -> list[Any] | None:
    try:
        return [evaluate(handle) for handle in handles]
    except TooLarge:
        return None


def _exactly(func: Any, template: Template, known: list[Any]) -> Outcome:
    if func not in (aten.index.Tensor, aten.masked_select.default):
        return _for_values(func, template, known)
    with for_real():
        counts = [int(mask.count_nonzero()) for mask in known]
    return _outcome(_AT_MOST[func.name()](template, named(func, template), counts))


def _for_values(func: Any, template: Template, values: list[Any]) -> Outcome:
    with for_real():
        returned = call(func, template, values, CPU)
    found = returned if isinstance(returned, tuple) else [returned]
    return _outcome([(tensor.dtype, tuple(tensor.shape)) for tensor in found])


def _outcome(shapes: Shapes) -> Outcome:
    results = tuple(Result(_dense(*shape)) for shape in shapes)
    return Outcome(results if len(results) > 1 else results[0], results, (), ())


def _dense(dtype: Any, shape: tuple[int, ...]) -> Layout:
    return Layout.of(torch.empty(shape, dtype=dtype, device="meta"))


def _indexed(template: Template, given: dict[str, Any], counts: list[int] | None) -> Shapes:
    """A mask is as many integer indices as it has axes."""
    indices: list[Layout | None] = []
    remaining = iter(counts or ())
    for index in given["indices"]:
        if index is not None and index.dtype in _MASKS:
            count = next(remaining, math.prod(index.shape))
            indices += [_dense(torch.int64, (count,))] * len(index.shape)
        else:
            indices.append(index)
    plain = ((given["self"], tuple(indices)), ())
    (result,) = outcome(aten.index.Tensor, plain, "cuda", torch.float32).results
    return [(result.layout.dtype, result.layout.shape)]


def _masked(template: Template, given: dict[str, Any], counts: list[int] | None) -> Shapes:
    values, mask = given["self"], given["mask"]
    most = math.prod(torch.broadcast_shapes(values.shape, mask.shape))
    return [
        (values.dtype, (counts[0] * most // max(math.prod(mask.shape), 1) if counts else most,))
    ]


def _nonzero(template: Template, given: dict[str, Any], _: object) -> Shapes:
    shape = given["self"].shape
    return [(torch.int64, (math.prod(shape), len(shape)))]


def _unique(template: Template, given: dict[str, Any], _: object) -> Shapes:
    values, axis = given["self"], given.get("dim")
    count = (math.prod(values.shape) if axis is None else values.shape[axis],)
    kept, inverse = (count, values.shape) if axis is None else (values.shape, count)
    wanted = (("return_inverse", inverse), ("return_counts", count))
    others = [(torch.int64, shape if name in given else (0,)) for name, shape in wanted]
    return [(values.dtype, kept), *others]


def _suppressed(template: Template, given: dict[str, Any], _: object) -> Shapes:
    return [(torch.int64, given["dets"].shape[:1])]


_AT_MOST: dict[str, Callable[[Template, dict[str, Any], Any], Shapes]] = {
    "aten::index.Tensor": _indexed,
    "aten::masked_select": _masked,
    "aten::nonzero": _nonzero,
    "aten::_unique2": _unique,
    "aten::unique_dim": _unique,
    "aten::unique_consecutive": _unique,
    "torchvision::nms": _suppressed,
}
_UNBOUNDED = (aten.bincount.default, aten.repeat_interleave.Tensor)
