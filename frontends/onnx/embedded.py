"""Weights that a node carries in its attributes: a forest, a plugin's matrix, a compiled engine."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from liverange.frontends.onnx.external import inside_folder
from liverange.frontends.onnx.values import Values, text
from liverange.ir.dtypes import FLOAT32, INT64, UINT8
from liverange.ir.ops.base import Op
from liverange.ir.tensors import TensorType

if TYPE_CHECKING:
    import onnx

COMPILED = ("EPContext", "Snpe")
"""Operators that run a whole model, compiled for an accelerator."""

_LONGEST_SETTING = 256
"""Integers or text of up to so many bytes say how an operator works, as `pads` does."""
_RUNTIMES_OWN = ("", "com.microsoft", "com.microsoft.nchwc", "com.ms.internal.nhwc")
_WITH_TABLES = ("GivenTensorFill", "StringNormalizer", "TfIdfVectorizer", *COMPILED)


def may_embed(rule: type[Op]) -> bool:
    """The rest of ONNX's and ONNX Runtime's own operators take their weights as inputs."""
    is_ours = rule.has_rule and rule.domain in _RUNTIMES_OWN
    return not is_ours or rule.name in _WITH_TABLES


def embedded_weights(
    attributes: Sequence[onnx.AttributeProto], values: Values
) -> Iterator[tuple[str, TensorType]]:
    """Each at the size that the attribute's own type gives it."""
    for attribute in attributes:
        name = text(attribute.name)
        for index, kind in enumerate(_tensors(attribute, values)):
            yield f"{name}{index or ''}", kind
        if attribute.floats:
            yield name, TensorType(FLOAT32, (len(attribute.floats),))
        if 8 * len(attribute.ints) > _LONGEST_SETTING:
            yield name, TensorType(INT64, (len(attribute.ints),))
        if (size := _text_bytes(attribute)) > _LONGEST_SETTING:
            yield name, TensorType(UINT8, (size,))
    if apart := compiled_file_bytes(attributes, values):
        yield "ep_cache_context_file", TensorType(UINT8, (apart,))


def _tensors(attribute: onnx.AttributeProto, values: Values) -> Iterator[TensorType]:
    dense = [attribute.t] if attribute.HasField("t") else attribute.tensors
    sparse = (
        [attribute.sparse_tensor]
        if attribute.HasField("sparse_tensor")
        else attribute.sparse_tensors
    )
    for kind in (*map(values.tensor, dense), *map(values.sparse, sparse)):
        # Of a tensor of strings only the count is read, and each takes at least a pointer.
        yield kind.like(dtype=INT64 if kind.nbytes is None else None)


def _text_bytes(attribute: onnx.AttributeProto) -> int:
    """The reader leaves a very long string out, and puts its length into `i`."""
    if attribute.type == attribute.STRING and not attribute.s:
        return attribute.i
    return len(attribute.s) + sum(map(len, attribute.strings))


def compiled_file_bytes(attributes: Sequence[onnx.AttributeProto], values: Values) -> int | None:
    """The size of the file that an EPContext node names: 0 if it names none, None if absent."""
    given = {attribute.name: attribute for attribute in attributes}
    is_apart = "embed_mode" in given and given["embed_mode"].i == 0
    is_shared = "main_context" in given and given["main_context"].i == 0
    if not is_apart or is_shared or "ep_cache_context" not in given:
        return 0
    try:
        path = values.path and inside_folder(values.path, text(given["ep_cache_context"].s))
        return path.stat().st_size if path else None
    except (OSError, ValueError):
        return None
