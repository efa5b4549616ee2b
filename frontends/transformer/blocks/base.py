"""A block, and a layer of blocks with the norms and residual sums between them.

Llama's layer is `Layer(Attention(...), Dense(...))`. Mixtral's has `Experts` in the second place.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from liverange.frontends.transformer.net import Net
from liverange.ir.tensors import Tensor

_EVERY_TARGET = frozenset(("q", "k", "v", "o", "gate", "up", "down"))


def adapts_all(net: Net) -> bool:
    """Whether the LoRA targets are peft's `all-linear`."""
    return net.recipe.lora_targets >= _EVERY_TARGET


def other_linear(net: Net) -> Sequence[str]:
    """The LoRA targets of a matrix that only `all-linear` reaches."""
    return ["q"] if adapts_all(net) else ["none"]


@dataclass(frozen=True)
class Kept:
    """Which tokens of a sequence a block's cache holds. By default, all of them."""

    window: int | None = None
    is_chunked: bool = False
    """Whether the window starts anew at each multiple of its length, and does not slide."""
    is_recurrent: bool = False
    """Whether the cache is a recurrent state, whose size does not depend on the length."""


class Block(ABC):
    """A frozen dataclass of plain numbers. Equal blocks must emit equal nodes."""

    name: ClassVar[str]
    """Of its module within the layer."""
    splits_context: ClassVar[bool] = False
    """Whether its `forward` is right for a rank that has a part of each sequence."""

    @abstractmethod
    def forward(self, net: Net, x: Tensor) -> Tensor:
        """Emit one rank's nodes, from `net.enter(x)` to a result that has left the block."""

    @abstractmethod
    def splits_over(self, ranks: int) -> bool:
        """Whether tensor parallelism can shard it over this many ranks."""

    @abstractmethod
    def what_splits(self) -> str:
        """What the ranks must divide, in words: "32 heads"."""

    @property
    def keeps(self) -> Kept | None:
        return None

    def prepare(self, net: Net) -> None:  # noqa: B027
        """Before the first layer, `net.share` the tensors that all blocks of this kind read."""


@dataclass(frozen=True)
class Layer:
    mixer: Block
    feed_forward: Block | None
    norms: Literal["pre", "post", "after", "sandwich", "parallel"] = "pre"
    """The norms' position: before a block, after the residual sum, after the block, or on both
    sides. In a `parallel` layer both blocks read the layer's input."""
    dropout: float = 0.0
    variant: Hashable = None
    """What else sets it apart from layers of the same blocks, such as its weights' formats."""

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.mixer, self.feed_forward) if self.feed_forward else (self.mixer,)

    def after_embedding(self, net: Net, embedded: Tensor) -> None:
        """The first layer may `net.share` what the layers read of the tokens."""

    def forward(self, net: Net, x: Tensor) -> Tensor:
        mixed = self.branch(net, self.mixer, x)
        if self.norms == "parallel" and self.feed_forward:
            fed = self.branch(net, self.feed_forward, x)
            result = net.apply("Add", net.apply("Add", fed, mixed), x)
        else:
            result = self._joined(net, self.mixer, x, mixed)
            if block := self.feed_forward:
                result = self._joined(net, block, result, self.branch(net, block, result))
        # GPT-2's layer has a variable for each result, where Llama's reuses one.
        names_each = net.model.norm == "layer" and self.norms != "post"
        net.variables(x, mixed if names_each else None, *net.until_layer_ends)
        net.until_layer_ends.clear()
        return result

    def branch(self, net: Net, block: Block, x: Tensor) -> Tensor:
        normed = x if self.norms in ("post", "after") else net.norm(f"norm.{block.name}", x)
        with net.inside(block.name):
            y = block.forward(net, normed)
            net.variables(normed)
            y = net.dropout(y, self.dropout)
        is_normed = self.norms in ("after", "sandwich")
        return net.norm(f"norm.after_{block.name}", y) if is_normed else y

    def _joined(self, net: Net, block: Block, residual: Tensor, y: Tensor) -> Tensor:
        total = net.apply("Add", residual, y)
        if self.norms != "post":
            return total
        normed = net.norm(f"norm.{block.name}", total)
        net.variables(residual, y)
        return normed
