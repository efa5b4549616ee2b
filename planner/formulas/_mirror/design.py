"""A model with the details of its implementation."""

from dataclasses import dataclass

from liverange.formulas.model import Model


@dataclass(frozen=True, kw_only=True)
class Design(Model):
    """A model with the details of its implementation that decide which tensors are saved."""

    activation: str = "silu"
    rms: str = "narrow"
    """How RMSNorm applies its weight: to `narrow` values, to `wide` ones, or with an `offset`."""
    router: str = "softmax"
    rotary_dim: int = 0
    rotation: str = "whole"
    """transformers turns a `whole` head, or a part that is `joined` to the rest, or two `paired`
    halves. The last two leave the result head by head."""
    table_per_window: bool = False
    context: int = 0
    windows: tuple[int | None, ...] = ()
    softmax_fp32: bool = True
    caps_scores: bool = False
    caps_logits: bool = False
    scales_embeddings: bool = False
    embedding_dropout: bool = False
    attention_dropout: bool = False
    residual_dropout: bool = False

    @property
    def causal(self) -> bool:
        return not self.masked_head

    def window(self, layer: int) -> int | None:
        return self.windows[layer] if self.windows else None

    def table_width(self, is_fused: bool) -> int:
        """Of the cosines, and of the sines. Only gpt-oss's code does not repeat the angles."""
        return self.rotary_dim // 2 if self.sinks and not is_fused else self.rotary_dim

    def tables(self, windows: set[int | None]) -> int:
        """How many rotary tables serve layers with these windows."""
        if not self.rotary_dim:
            return 0
        return len(windows) if self.table_per_window else min(len(windows), 1)
