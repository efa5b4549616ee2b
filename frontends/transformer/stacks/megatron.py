"""Megatron-LM's fused kernels, as arXiv 2205.05198 counts them."""

from liverange.frontends.transformer.stacks.base import Kernels


class Megatron(Kernels):
    separates_value = True
    keeps_gradient_buffer = True

    def vocab_multiple(self) -> int:
        """Each rank's part is a multiple of 128."""
        return 128 * self.recipe.tp if self.recipe.tp > 1 else 1
