"""A transformer in plain numbers: an embedding, a list of layers, and a head."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar

from liverange.frontends.transformer.blocks.attention import Attention
from liverange.frontends.transformer.blocks.base import Block, Layer
from liverange.frontends.transformer.blocks.scores import Scores
from liverange.frontends.transformer.net import Trunk
from liverange.frontends.transformer.quantization import WeightFormat, weight_format
from liverange.support.errors import UsageError

Kind = TypeVar("Kind")


class Item(NamedTuple):
    """The largest image, video or clip that a tower takes."""

    tokens: int
    """That it becomes in the text model."""
    positions: int
    """In the tower, for each of those tokens."""
    is_gated: bool = False
    """Whether the tower's layers are gated, with RMSNorm."""
    is_indivisible: bool = False
    """Whether its tokens attend to each other, so that one step must hold them all."""
    is_alone: bool = False
    """Whether one is profiled, however many a step holds."""


@dataclass(frozen=True)
class Tower:
    """A vision or audio encoder with its projector. Text does not run it, but it is resident."""

    kind: str
    in_layers: int = 0
    """The parameters that tensor parallelism can shard. 0 in all means an unknown size."""
    besides: int = 0
    width: int = 0
    inner: int = 0
    """The width of its feed-forward blocks."""
    item: Item | None = None
    """None if it is not known."""

    @property
    def parameters(self) -> int:
        return self.in_layers + self.besides


@dataclass(frozen=True, kw_only=True)
class Architecture(Trunk):
    """The defaults describe Llama."""

    family: str
    layers: tuple[Layer, ...]
    vocab: int
    tied: bool
    learns_positions: bool = False
    token_types: int = 0
    scales_embeddings: bool = False
    embedding_dropout: float = 0.0
    caps_logits: bool = False
    head_activation: str = ""
    """Of a masked language model's head."""
    task: str = "lm"
    """What its config is for: `lm` or `classification`."""
    labels: int = 2
    labels_tokens: bool = False
    """A classifier's labels, and whether each token has one."""
    expert_count: int = 0
    """As the config has it, even if it is cut down to its first, dense layers."""
    towers: tuple[Tower, ...] = ()
    stored_as: WeightFormat | str | None = None
    """The checkpoint's quantisation, or the name of a method that is not understood."""
    cache_dtype: str | None = None
    """The format that the checkpoint declares for its KV cache."""
    draft_layers: int = 0
    """Of its multi-token prediction, which are not among `layers`."""
    rope_factor: float = 1
    """By how much linear or dynamic RoPE scaling stretches the context."""
    notes: tuple[str, ...] = ()

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        """Each distinct one."""
        layers = {id(layer): layer for layer in self.layers}.values()
        return tuple(dict.fromkeys(block for layer in layers for block in layer.blocks))

    def blocks_of(self, kind: type[Kind]) -> list[Kind]:
        return [block for block in self.blocks if isinstance(block, kind)]

    @property
    def windows(self) -> list[int | None]:
        """For each layer that attends, its sliding window if it has one."""
        return [layer.mixer.window for layer in self.layers if isinstance(layer.mixer, Scores)]

    @property
    def has_sdpa(self) -> bool:
        """PyTorch's own kernel has neither a soft cap nor sinks."""
        return not any(block.caps_scores or block.sinks for block in self.blocks_of(Attention))

    def frozen_format(self, name: str | None) -> WeightFormat | None:
        """The format that is asked for, or else the checkpoint's own."""
        if name is not None:
            return weight_format(name)
        if isinstance(self.stored_as, str):
            raise UsageError(
                f"{self.name} is quantised with {self.stored_as!r} in a way that is not "
                "understood. Name the nearest format with --weights.",
                option="weights",
            )
        return self.stored_as

    def with_layers(self, where: Callable[[int], bool] | None = None, **changes: Any) -> Self:
        """These fields changed in every layer, or in those for whose index `where` holds."""
        return self._mapped(lambda layer: replace(layer, **changes), where)

    def with_mixers(self, where: Callable[[int], bool] | None = None, **changes: Any) -> Self:
        return self._mapped(lambda old: replace(old, mixer=_changed(old.mixer, changes)), where)

    def with_feed_forwards(self, **changes: Any) -> Self:
        def change(layer: Layer) -> Layer:
            return replace(layer, feed_forward=_changed(layer.feed_forward, changes))

        return self._mapped(change, None)

    def _mapped(
        self, change: Callable[[Layer], Layer], where: Callable[[int], bool] | None
    ) -> Self:
        """Layers that were one object stay one, which keeps a deep model quick to compare."""
        distinct = {id(layer): layer for layer in self.layers}
        new = {key: change(layer) for key, layer in distinct.items()}
        pairs = enumerate(self.layers)
        layers = (new[id(old)] if where is None or where(i) else old for i, old in pairs)
        return replace(self, layers=tuple(layers))


def _changed(block: Any, changes: dict[str, Any]) -> Any:
    return replace(block, **changes)
