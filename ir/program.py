"""What every frontend gives: a graph, and what its tensors and modules mean.

Transforms know a model only as a `Program`. For a decoder in training, the graph is the forward
pass, the parameters are its weights, the loss is its one output, and each layer is a block:

    Program(graph, (Parameter(embedding, (512, 64)), ...), loss=graph.outputs[0])
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from liverange.ir.blocks import Blocks
from liverange.ir.graph import Graph
from liverange.ir.tensors import Role, Tensor

CACHE_PADDING = "cache_padding"
"""The scope of KV cache padding, which takes memory but holds no token."""


@dataclass(frozen=True)
class Parameter:
    tensor: Tensor
    """This rank's part."""
    shape: tuple[int, ...]
    """In the whole model, without padding."""
    trainable: bool = True
    is_expert: bool = False
    is_adapter: bool = False
    is_counted: bool = True
    """False for vision and audio encoders, which are resident but not in the parameter count."""

    @property
    def count(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class Program:
    graph: Graph
    parameters: tuple[Parameter, ...] = ()
    """In the order of a PyTorch module's, which is the order that an optimizer takes."""
    loss: Tensor | None = None
    """Where the backward pass starts. On an early pipeline stage it is a `Send`'s output."""
    sources: tuple[Tensor, ...] = ()
    """Tensors that want a gradient besides the parameters, such as what a stage receives."""
    kept_by_autograd: tuple[Tensor, ...] = ()
    """What lives as long as the loss's graph, whatever is recomputed: leaves that want a gradient,
    and tensors that a custom function stores on its context."""
    checkpoints: Mapping[str, str] = field(default_factory=dict)
    """The modules that the model's own code recomputes, each with the name of its region."""
    cheap: frozenset[str] = frozenset()
    """The modules that selective recomputation repeats, such as attention's scores."""
    shared: frozenset[str] = frozenset()
    """Modules whose results all blocks read, such as rotary tables. They belong to no block."""
    cache_block: int = 0
    """The bytes of a block of a paged KV cache, if it has recurrent or several kinds of layers."""

    @property
    def blocks(self) -> Blocks:
        return self.graph.blocks

    @property
    def state(self) -> tuple[Tensor, ...]:
        """What one run leaves for the next, such as a KV cache."""
        return tuple(tensor for tensor in self.graph.resident if tensor.role is Role.KV_CACHE)

    def count(self, parameter: Parameter) -> int:
        """Its element count in the whole model, including the layers that were folded away."""
        return parameter.is_counted * parameter.count * self.blocks.copies(parameter.tensor.scope)
