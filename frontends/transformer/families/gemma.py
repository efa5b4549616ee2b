"""Gemma 2 and 3."""

from dataclasses import replace

from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.blocks.attention import Attention
from liverange.frontends.transformer.families.base import (
    biased,
    decoder,
    family,
    windowed,
)
from liverange.frontends.transformer.keys import Keys
from liverange.frontends.transformer.stacks.base import Rotary


def _gemma(keys: Keys, context: int, vocab: int, period: int) -> Architecture:
    model = decoder(
        keys,
        context,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        vocab_size=vocab,
        tied=True,
        activation=("hidden_activation", "gelu_pytorch_tanh"),
    )
    window = keys.optional_size("sliding_window", absent=4096)
    model = windowed(biased(model, keys), keys, window, lambda layer: (layer + 1) % period != 0)
    return replace(model.with_layers(norms="sandwich"), norm="rms_offset", scales_embeddings=True)


@family("gemma2")
def _gemma2(keys: Keys) -> Architecture:
    model = _gemma(keys, 8192, 256000, period=2)
    model = model.with_mixers(caps_scores=bool(keys.number("attn_logit_softcapping", 50)))
    return replace(model, caps_logits=bool(keys.number("final_logit_softcapping", 30)))


@family("gemma3_text", "gemma3")
def _gemma3(keys: Keys) -> Architecture:
    model = _gemma(keys, 131072, 262208, keys.size("sliding_window_pattern", default=6))
    windows, local = model.windows, Rotary(model.blocks_of(Attention)[0].head_dim, table="local")
    model = model.with_mixers(qk_norm=True).with_mixers(lambda i: bool(windows[i]), rotary=local)
    return replace(model, caps_logits=bool(keys.number("final_logit_softcapping", 0)))
