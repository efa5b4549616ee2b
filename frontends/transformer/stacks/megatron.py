"""Megatron-LM's fused kernels."""

from liverange.frontends.transformer.stacks.base import Kernels
from liverange.ir import dtypes
from liverange.ir.tensors import Tensor


class Megatron(Kernels):
    """As arXiv 2205.05198 counts them."""

    separates_value = True
    keeps_gradient_buffer = True

    def vocab_multiple(self) -> int:
        """Each rank's part is a multiple of 128."""
        return 128 * self.recipe.tp if self.recipe.tp > 1 else 1


class MegatronCore(Megatron):
    """As its code runs today. Its fused SwiGLU saves only its input."""

    merges_gate = True
    gates_in_one_kernel = True

    def vocab_multiple(self) -> int:
        return 128 * self.recipe.tp

    def cross_entropy(self, logits: Tensor, labels: Tensor, is_causal: bool) -> Tensor:
        """The compiled loss, of `--cross-entropy-loss-fusion`, holds a second fp32 copy."""
        if self.recipe.loss != "fused":
            return super().cross_entropy(logits, labels, is_causal)
        copy = self.net.workspace(dtypes.FLOAT32, logits.shape)
        loss = super().cross_entropy(logits, labels, is_causal)
        self.net.hold(copy)
        return loss
