"""Names as people type them: in any case, and as other tools spell them."""

import re
from collections.abc import Iterable, Mapping

# Ours, then the others without case, dashes and underscores. They count where ours is a choice.
_SPELLINGS = {
    "fp32": "float32 f32 float 32 32true",
    "bf16": "bfloat16 bfloat bf16true",
    "fp16": "float16 f16 half",
    "fp8": "float8 f8 e4m3 e5m2 fp8e4m3 fp8e4m3fn fp8e5m2 float8e4m3fn float8e5m2",
    "int8": "i8 8bit w8a16",
    "int4": "i4 4bit w4a16",
    "autocast": "amp bf16mixed",  # Lightning's bf16-mixed keeps the weights in fp32.
    "flash": "flashattention flashattention2 flashattention3 flashattn flashattn2 flash2 fa2 fa3",
    "sdpa": "scaleddotproductattention",
    "transformers": "hf huggingface",
    "megatron": "megatronlm megatroncore mcore",
    "trainer": "hftrainer",
    "pytorch": "torch",
    "onnxruntime": "ort",
    "expandable": "expandablesegments expandablesegments:true",
    "none": "no off false",
    "full": "true",
    "loop": "forloop",
    "liger": "ligerkernel",
    "cuda": "gpu",
    "q": "query",
    "k": "key",
    "v": "value",
}
_MEANINGS = {other: ours for ours, others in _SPELLINGS.items() for other in others.split()}


def bare(word: str) -> str:
    return re.sub(r"[\s_-]+", "", word.lower())


def spelt(word: str, choices: Iterable[str], own: Mapping[str, str] | None = None) -> str | None:
    """The choice that a word stands for. `own` has further spellings, which are bare."""
    known, word = {bare(choice): choice for choice in choices}, bare(word).removeprefix("torch.")
    meant = (own or {}).get(word) or _MEANINGS.get(word, word)
    return known.get(word) or known.get(bare(meant))
