"""Kernel stacks: whose code runs the model. Each is one object, which the blocks ask."""

from liverange.frontends.transformer.stacks.base import Kernels
from liverange.frontends.transformer.stacks.megatron import Megatron, MegatronCore
from liverange.frontends.transformer.stacks.transformers import Transformers
from liverange.frontends.transformer.stacks.vllm import Vllm

STACKS: dict[str, type[Kernels]] = {
    "transformers": Transformers,
    "megatron": Megatron,
    "megatron-core": MegatronCore,
    "vllm": Vllm,
}
