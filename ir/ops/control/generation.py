"""ONNX Runtime's operators that generate text: a whole decoding loop in one node.

The node runs an `encoder` once, if it has one, and then its `decoder` for each token, with a cache
that grows. Its bodies are the runs that can need most: the first, over the prompt, and the last,
one token short of `max_length`. To each it adds what it feeds that run, and the search's own
buffers. The names and layouts of the feeds are those that ONNX Runtime demands of the subgraphs.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, ClassVar, NamedTuple

from liverange.ir.dtypes import FLOAT32, INT32
from liverange.ir.graph import Graph, Node
from liverange.ir.ops.base import Conflict, Context, register, replaced
from liverange.ir.ops.control.bodies import Body, Declared, Types, adopt, output_types
from liverange.ir.ops.control.flow import ControlFlow
from liverange.ir.ops.typed import Inputs, nth, present
from liverange.ir.symbolic import dims
from liverange.ir.symbolic.dims import Dim, Shape
from liverange.ir.tensors import Role, Tensor, TensorType, Undetermined
from liverange.support.errors import ShapeError

_SHARED_LENGTH = "past_sequence_length"
"""A decoder with this input writes into a cache that has room for `max_length` from the start."""
_TOP_K_PARTS = 129
"""Beam search picks from 128 parts of the vocabulary, and then from their winners."""


class Search(NamedTuple):
    batch: Dim
    beams: Dim
    prompt: Dim
    """The tokens that the decoder starts from."""
    limit: Dim

    @property
    def rows(self) -> Dim:
        return self.batch * self.beams


def _setting(ctx: Context, given: TensorType | None, label: str) -> Dim:
    """Exporters usually leave these to the caller, as inputs of the model."""
    size = present(given).sizes()[0] if present(given).value else None
    return ctx.unknown(low=1, cause="setting", label=label) if size is None else size


def _number(value: Dim) -> TensorType:
    return TensorType.vector([value], INT32)


@register("GreedySearch", "Sampling", domain="com.microsoft")
class Generation(ControlFlow):
    beams_input: ClassVar[int | None] = None
    start_input: ClassVar[int | None] = None
    """The tokens that a decoder starts from, where it has an encoder."""

    def infer(self, ctx: Context, /, *inputs: Any, **_: Any) -> Types:
        own = self.own(inputs)
        search = self._search(ctx, own)
        if "encoder" not in self.attrs:
            reason = "its prompt must be shorter than max_length"
            ctx.require_at_least(search.limit, search.prompt + 1, reason)
        try:
            graphs = self._runs(present(own[0]), search)
        except (Undetermined, ShapeError, Conflict, LookupError):
            graphs = []  # They are not as we know them. The importer says that they are left out.
        for graph in graphs:
            adopt(ctx, graph)
        logits = output_types(graphs[-1])[0] if graphs else TensorType(FLOAT32, None)
        return self._outputs(ctx, own, search, logits)

    def _search(self, ctx: Context, inputs: Inputs) -> Search:
        ids = present(inputs[0])
        start = nth(inputs, self.start_input) if self.start_input else None
        prompt = ids.shape[1] if "encoder" not in self.attrs else start.shape[1] if start else 1
        limit = _setting(ctx, nth(inputs, 1), "max_length")
        beams = _setting(ctx, inputs[self.beams_input], "num_beams") if self.beams_input else 1
        return Search(ids.shape[0], beams, prompt, limit)

    def _outputs(self, ctx: Context, inputs: Inputs, search: Search, logits: TensorType) -> Types:
        ids = TensorType(INT32, (search.batch, search.limit))
        if ctx.output_count < 2:
            return (ids,)
        return ids, TensorType(FLOAT32, (search.batch, self._vocabulary(ctx, logits)))

    def _vocabulary(self, ctx: Context, logits: TensorType) -> Dim:
        """The logits may be padded beyond the stated size."""
        stated: int = self.attrs.get("vocab_size", -1)
        return stated if stated > 0 else logits.shape[-1] if logits.known_shape else ctx.unknown()

    def _runs(self, source: TensorType, search: Search) -> list[Graph]:
        decoder: Body = self.attrs["decoder"]
        past = dims.maximum(search.limit - 2, 0)
        if "encoder" in self.attrs:
            first = _encoded(self.attrs["encoder"], source, search)
            return [first, _decoded(decoder, search, past, 1, "@last", first)]
        first = _decoded(
            self.attrs.get("init_decoder", decoder), search, 0, search.prompt, "@first"
        )
        return [first, _decoded(decoder, search, past, 1, "@last")]

    def body_scratch(self, node: Node) -> Sequence[Dim]:
        first, last = node.bodies
        fed = _bytes(_feeds(first))
        kept: Dim = 0
        if "encoder" in self.attrs:  # It reads the node's own input, and what it gives is kept.
            fed = _bytes(_feeds(first)[1:])
            kept = fed + _bytes(first.outputs)
        between = dims.maximum(0, *self._between(first, last, kept))
        return [held + self._buffers(node) for held in (fed, _bytes(_feeds(last)) + kept, between)]

    def _between(self, first: Graph, last: Graph, kept: Dim) -> list[Dim]:
        """What it holds between two runs, if that can be more than during one."""
        return []

    def _buffers(self, node: Node) -> Dim:
        """The scores of the next token, and the sequences twice."""
        rows, words = _rows_and_words(node)
        # Sampling adds three arrays of floats, one of indices, and one row of doubles.
        sampling = words * (20 * rows + 8) if self.name == "Sampling" else 0
        return rows * (4 * words + 8 * node.writes[0].shape[-1]) + sampling

    def counts_worst_case(self, node: Node) -> bool:
        """Every sequence may end before `max_length`."""
        return True


@register("BeamSearch", "WhisperBeamSearch", domain="com.microsoft")
class BeamSearch(Generation):
    beams_input, start_input = 3, 10

    def _outputs(self, ctx: Context, inputs: Inputs, search: Search, logits: TensorType) -> Types:
        returned = (search.batch, _setting(ctx, inputs[4], "num_return_sequences"))
        shapes: list[Shape] = [returned]
        if ctx.output_count > 2:
            steps = dims.maximum(search.limit - search.prompt, 0)
            shapes.append((steps, search.batch, search.beams, self._vocabulary(ctx, logits)))
        ids = TensorType(INT32, (*returned, search.limit))
        alignments, silence = TensorType(FLOAT32, None), logits.like((search.batch,))
        return ids, *map(logits.like, shapes), alignments, silence

    def _between(self, first: Graph, last: Graph, kept: Dim) -> list[Dim]:
        """Each cache that a run gave is reordered by beam, into a copy in the old one's place."""
        early, late = (
            [t for t in run.outputs if run.role(t) is not Role.KV_CACHE] for run in (first, last)
        )
        moments = [kept + _bytes([*_feeds(last), *late, *late[1:2]])]
        if "encoder" not in self.attrs:  # After the prompt there is no old one.
            moments.append(_bytes([*_feeds(first), *early, *early[1:]]))
        return moments

    def _buffers(self, node: Node) -> Dim:
        """The next token's logits and scores, the sequences twice, and the scores to return."""
        rows, words = _rows_and_words(node)
        batch, _, limit = node.writes[0].shape
        prompt = 1 if "encoder" in self.attrs else node.reads[0].shape[1]
        # There is room for every beam to end at every length.
        ended = dims.maximum(2 * limit * (limit + 1) - 2 * prompt * (prompt - 1), 0)
        picking = 16 * _TOP_K_PARTS * (rows // batch)
        returned = _bytes([tensor for tensor in node.outputs[2:3] if tensor])
        return rows * (8 * words + 8 * limit + ended + picking) + returned


def _rows_and_words(node: Node) -> tuple[Dim, Dim]:
    last = node.bodies[-1]
    return last.inputs[0].shape[0], (last.outputs[0].type.known_shape or (0,))[-1]


def _feeds(body: Graph) -> list[Tensor]:
    return list(takewhile(lambda tensor: tensor not in body.outer, body.inputs))


def _bytes(tensors: Sequence[Tensor]) -> Dim:
    return dims.total(tensor.type.nbytes or 0 for tensor in tensors)


def _encoded(encoder: Body, source: TensorType, search: Search) -> Graph:
    """It runs once for each row of the batch, whatever the beams."""

    def feed(name: str, declared: Declared) -> TensorType:
        length = search.prompt if name == "decoder_input_ids" else source.shape[1]
        return TensorType(declared.dtype, (search.batch, length))

    _, *others = encoder.declared_inputs().items()
    return encoder.build([source.like(), *(feed(*each) for each in others)])


def _decoded(
    decoder: Body, search: Search, past: Dim, new: Dim, tag: str, encoded: Graph | None = None
) -> Graph:
    """A run on `new` tokens after `past` others."""
    declared = decoder.declared_inputs()
    is_shared = _SHARED_LENGTH in declared
    rows = search.rows
    known = {
        **dict.fromkeys(("input_ids", "position_ids"), TensorType(INT32, (rows, new))),
        _SHARED_LENGTH: _number(past),
        **dict.fromkeys(("beam_width", "num_beams"), _number(search.beams)),
        "attention_mask": TensorType(INT32, (rows, past + new)),
        "cache_indirection": TensorType(INT32, (search.batch, search.beams, search.limit)),
    }
    if encoded:
        known |= _from_encoder(encoded, declared, rows)
        if declared["input_ids"].sizes[1:] != (1,):  # Such a decoder is given the whole sequence.
            known["input_ids"] = TensorType(INT32, (rows, past + new))
    length = search.limit if is_shared else past
    feeds = [known.get(name) or _cache(kind, rows, length) for name, kind in declared.items()]
    graph = decoder.build(feeds, tag)
    presents = [tensor for tensor in graph.outputs[1:] if tensor.type.like() in feeds]
    return replace(graph, roles=dict.fromkeys(presents, Role.KV_CACHE)) if is_shared else graph


def _cache(declared: Declared, rows: Dim, length: Dim) -> TensorType:
    """Keys or values, or with a first axis of 2 both."""
    *pair, _, heads, _, size = declared.sizes if len(declared.sizes) in (4, 5) else (None,) * 4
    if heads is None or size is None:
        raise Undetermined
    return TensorType(declared.dtype, (*[2] * len(pair), rows, heads, length, size))


def _from_encoder(
    encoded: Graph, declared: dict[str, Declared], rows: Dim
) -> dict[str, TensorType]:
    """The second half of a decoder's caches are for cross-attention: the encoder's last outputs."""
    caches = [name for name, kind in declared.items() if len(kind.sizes) == 4]
    across = caches[len(caches) // 2 :]
    given = dict(zip(reversed(across), reversed(output_types(encoded))))
    given["encoder_attention_mask"] = TensorType(INT32, encoded.inputs[0].shape[:2])
    if "encoder_hidden_states" in declared:
        given["encoder_hidden_states"] = encoded.outputs[1].type
    return {name: kind.like(replaced(kind.shape, 0, rows)) for name, kind in given.items()}
