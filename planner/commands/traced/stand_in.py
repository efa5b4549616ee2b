"""An architecture that stands in for a traced model, with the weights and the cache of its trace.

A trace runs transformers' prefill. An engine's pool and a step of decoding are planned on this.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from liverange.analysis.analyzer import Analyzer
from liverange.analysis.kv_cache import cache_bytes
from liverange.frontends.torch.model import TracedModel
from liverange.frontends.transformer.architecture import Architecture, Tower
from liverange.frontends.transformer.blocks.base import Block, Kept, Layer
from liverange.frontends.transformer.blocks.cache import through_cache
from liverange.frontends.transformer.blocks.scores import Scores
from liverange.frontends.transformer.net import Net
from liverange.frontends.transformer.stacks.base import Rotary
from liverange.ir import dtypes
from liverange.ir.ops.kernels.fused import Update
from liverange.ir.tensors import Role, Tensor, TensorType
from liverange.runtimes.registry import find_target
from liverange.support.notes import Note

_WORK, _LONG = "workspace", 4096
_STEP = {"batch": 8, "seq": 256}
"""At which the activations of a token are measured. Tokens then outweigh all that is constant."""


@dataclass(frozen=True, kw_only=True)
class _Attention(Scores, Block):
    name = "attention"

    heads: int
    kv_heads: int

    @property
    def keeps(self) -> Kept:
        return Kept(self.window)

    def splits_over(self, ranks: int) -> bool:
        return not self.heads % ranks and not (self.kv_heads % ranks and ranks % self.kv_heads)

    def what_splits(self) -> str:
        return f"{self.heads} heads"

    def forward(self, net: Net, x: Tensor) -> Tensor:
        def projected(heads: int, width: int) -> Tensor:
            return net.workspace(x.dtype, (net.rows, net.tokens, net.part(heads), width), x)

        k = through_cache(net, "key", projected(self.kv_heads, self.head_dim), self.keeps)
        v = through_cache(net, "value", projected(self.kv_heads, self.head_dim), self.keeps)
        return net.workspace(
            x.dtype, x.shape, self.mix(net, projected(self.heads, self.head_dim), k, v)
        )


@dataclass(frozen=True)
class _Recurrence(Block):
    name = "mamba"

    state_bytes: int

    @property
    def keeps(self) -> Kept:
        return Kept(is_recurrent=True)

    def splits_over(self, ranks: int) -> bool:
        """How an engine splits it is not known, so each rank is taken to keep all of it."""
        return True

    def what_splits(self) -> str:
        return "traced recurrent state"

    def forward(self, net: Net, x: Tensor) -> Tensor:
        is_paged = net.recipe.cache and net.recipe.cache.pooled and net.kernels.pages_cache
        kind = TensorType(dtypes.UINT8, (0 if is_paged else net.batch, self.state_bytes))
        state = net.declare(f"{net.scope}.state", kind, Role.KV_CACHE)
        net.apply(Update(), state, x, overwrites=0, role=Role.KV_CACHE)
        return net.workspace(x.dtype, x.shape, x)


@dataclass(frozen=True)
class _Rest(Block):
    """A layer's share of the weights, as one matrix, and the most that a token takes in a step."""

    name = "feed_forward"

    rows: int
    token_bytes: int

    def splits_over(self, ranks: int) -> bool:
        return True

    def what_splits(self) -> str:
        return "weights"

    def forward(self, net: Net, x: Tensor) -> Tensor:
        shape, own = (self.rows, net.model.hidden), (net.part(self.rows), net.model.hidden)
        weight = net.parameter("weight", shape, own, net.matrix_dtype(net.model.hidden))
        if _WORK not in net.tensors:  # It is kept to the end, as an engine keeps its workspaces.
            size = (net.rows, net.tokens, self.token_bytes)
            net.outliving.append(net.workspace(dtypes.UINT8, size, name=_WORK))
        return net.workspace(x.dtype, x.shape, x, weight, net.tensors[_WORK])


def stand_in(model: TracedModel, config: Any) -> Architecture | None:
    """`config` is transformers' own, of the text model. None for a model that keeps no cache."""
    analyzer, program = (
        Analyzer(model.general.program.graph, find_target("pytorch")),
        model.general.program,
    )
    hidden, vocab = (getattr(config, key, None) for key in ("hidden_size", "vocab_size"))
    if not (hidden and vocab and analyzer.graph.symbols.keys() == {"batch", "seq"}):
        return None
    context = model.subject.context or _LONG
    if not (mixers := list(_mixers(analyzer, min(context, _LONG), config))):
        return None
    step = analyzer.usage(_STEP | {"seq": min(_STEP["seq"], context)})
    work = (step.activation_peak or 0) - (cache_bytes(step) or 0)
    every, tied = (
        sum(map(program.count, program.parameters)),
        bool(getattr(config, "tie_word_embeddings", False)),
    )
    text = model.text_parameters or every
    in_layers = max(text - vocab * hidden * (1 if tied else 2), 0)
    rest = _Rest(
        math.ceil(in_layers / hidden / len(mixers)) or 1,
        max(work, 0) // (_STEP["batch"] * min(_STEP["seq"], context)),
    )
    note = Note(
        "traced-stand-in",
        f"{config.model_type} is no built-in family. Its weights, its cache and a token's "
        "activations are those of transformers' code, in equal layers.",
    )
    return Architecture(
        name=model.subject.name,
        family=config.model_type,
        layers=tuple(Layer(mixer, rest) for mixer in mixers),
        hidden=hidden,
        vocab=vocab,
        context=context,
        tied=tied,
        towers=(Tower("vision", besides=every - text),) if every > text else (),
        notes=(note,),
    )


def _caches(analyzer: Analyzer, seq: int) -> list[tuple[list[int], int]]:
    """The shape of each, and the bytes of one of its values."""
    usage = analyzer.usage({"batch": 1, "seq": seq})
    graph = usage.lifetimes.graph
    graph = graph.unfolded() if graph.unfolded else graph
    tensors = (tensor for tensor in graph.outputs if graph.role(tensor) is Role.KV_CACHE)
    return [([usage.number(n) or 0 for n in t.shape], t.dtype.bits // 8) for t in tensors]


def _mixers(analyzer: Analyzer, long: int, config: Any) -> Iterator[Block]:
    """A cache that stops growing has a window, and one that never grows is a recurrent state."""
    by_window: dict[int | None, list[tuple[int, float]]] = defaultdict(list)
    states = 0
    for sizes in zip(*(_caches(analyzer, seq) for seq in (8, long // 2, long))):
        (shape, itemsize), (short, half, whole) = sizes[-1], (math.prod(s) for s, _ in sizes)
        heads = shape[1] if len(shape) == 4 else 1
        if whole > half:
            by_window[None].append((heads, (whole - half) / (long - long // 2)))
        elif whole > short and len(shape) == 4:
            by_window[shape[2] + 1].append((heads, whole / shape[2]))
        elif len(shape) > 1:  # A window's size is kept as a number.
            states += whole * itemsize
    attending = 0
    for window, tensors in by_window.items():  # Keys and values come in pairs.
        layers, kv_heads = max(len(tensors) // 2, 1), tensors[0][0]
        width = math.ceil(sum(values for _, values in tensors) / (2 * layers * kv_heads))
        heads, attending = getattr(config, "num_attention_heads", kv_heads), attending + layers
        heads = kv_heads if heads % kv_heads else heads
        block = _Attention(
            heads=heads, kv_heads=kv_heads, head_dim=width, rotary=Rotary(width), window=window
        )
        yield from [block] * layers
    if states:
        layers = max(getattr(config, "num_hidden_layers", 1) - attending, 0) or attending
        yield from [_Recurrence(math.ceil(states / layers))] * layers
