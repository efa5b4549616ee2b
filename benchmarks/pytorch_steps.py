"""One real step of a transformers model, with every live storage counted after each operator.

It runs on the CPU, and follows CUDA where the two keep different tensors: see `as_on_cuda`.
"""

import contextlib
import copy
import re
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "autocast": torch.float32}


@dataclass(frozen=True)
class Step:
    mode: str = "train"
    precision: str = "bf16"
    attention: str = "sdpa"
    checkpointing: bool = False
    lora: int = 0
    dropout: float = 0.0
    batch: int = 2
    seq: int = 160


@dataclass(frozen=True)
class Measured:
    parameters: int
    saved_bytes: int
    """After a prefill, the KV cache."""
    peak_bytes: int


class LiveBytes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.now = self.peak = 0

    def track(self, values: Any) -> None:
        for tensor in (leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)):
            storage = tensor.untyped_storage()
            if id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        self.peak = max(self.peak, self.now)

    def _free(self, key: int) -> None:
        self.now -= self.sizes.pop(key)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.track(result)
        return result


@contextlib.contextmanager
def as_on_cuda() -> Iterator[None]:
    """Dropout keeps a mask of bytes, and autocast takes norms, powers and softmax in fp32.

    Of a cross-entropy it widens only the second half.
    """
    functional = torch.nn.functional
    softmax, usual_loss = functional.softmax, functional.cross_entropy

    def dropout(x: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        return torch.native_dropout(x, p, True)[0] if training and p else x

    def widened(function: Any) -> Any:
        def call(x: Any, *args: Any, **kwargs: Any) -> Any:
            return function(x.float() if torch.is_autocast_enabled("cpu") else x, *args, **kwargs)

        return call

    def wide_softmax(x: Any, dim: int, dtype: Any = None) -> Any:
        is_open = dtype is None and torch.is_autocast_enabled("cpu")
        return softmax(x, dim, dtype=torch.float32 if is_open else dtype)

    def cross_entropy(x: Any, labels: Any, *args: Any, **kwargs: Any) -> Any:
        if x.dtype == torch.float32 or not torch.is_autocast_enabled("cpu"):
            return usual_loss(x, labels, *args, **kwargs)
        return functional.nll_loss(x.log_softmax(-1).float(), labels)

    wide_norm = widened(functional.layer_norm)
    with (
        mock.patch.multiple(
            functional, dropout=dropout, softmax=wide_softmax, layer_norm=wide_norm
        ),
        mock.patch.object(functional, "cross_entropy", cross_entropy),
        mock.patch.object(torch, "pow", widened(torch.pow)),
    ):
        yield


def build_model(config: dict[str, Any], step: Step) -> Any:
    settings = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    is_masked = config["model_type"] == "bert"
    maker = transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM
    if "vision_config" in config:
        maker = transformers.AutoModelForImageTextToText
    return maker.from_config(
        settings, dtype=DTYPES[step.precision], attn_implementation=step.attention
    )


def _is_tower(name: str) -> bool:
    return not {"visual", "audio_tower"}.isdisjoint(name.split("."))


def text_parameters(model: Any) -> int:
    return sum(p.numel() for name, p in model.named_parameters() if not _is_tower(name))


def measure(config: dict[str, Any], step: Step) -> Measured:
    torch.manual_seed(0)
    model = build_model(config, step)
    parameters = text_parameters(model)
    ids = torch.randint(config.get("text_config", config)["vocab_size"], (step.batch, step.seq))
    with as_on_cuda():
        run = train_step if step.mode == "train" else prefill
        return Measured(parameters, *run(model, ids, step))


def train_step(model: Any, ids: Any, step: Step) -> tuple[int, int]:
    """Saved and peak bytes of a step in the steady state, with AdamW a parameter at a time."""
    if step.lora:
        model = with_adapters(model, step.lora)
    if step.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model.train()
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    trained = [parameter for parameter in model.parameters() if parameter.grad is not None]
    model.zero_grad()  # A tower or a sparse index gets no gradient, and so no state.
    optimizer = torch.optim.AdamW(trained, foreach=False)
    for parameter in trained:
        moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.tensor(1.0), **moments}
    with LiveBytes() as live:
        live.track([*model.parameters(), *model.buffers(), *optimizer.state.values(), ids])
        resident = live.now
        with torch.autocast("cpu", torch.bfloat16, enabled=step.precision == "autocast"):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        saved = live.now - resident
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return saved, live.peak


def with_adapters(model: Any, rank: int) -> Any:
    """Adapters on all of attention's projections, in the model's own dtype."""
    import peft

    kinds = (torch.nn.Linear, transformers.pytorch_utils.Conv1D)
    targets = [
        name
        for name, module in model.named_modules()
        if isinstance(module, kinds)
        and re.search(r"attn|attention|mixer\.[qkvo]_proj", name)
        and not re.search("linear_attn|indexer|visual", name)
    ]
    settings = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets)
    return peft.get_peft_model(model, settings, autocast_adapter_dtype=False)


def prefill(model: Any, ids: Any, step: Step) -> tuple[int, int]:
    """The KV cache's bytes and the peak, with logits for the last token of a causal model."""
    options = {} if model.config.model_type == "bert" else {"use_cache": True, "logits_to_keep": 1}
    with torch.no_grad(), LiveBytes() as live:
        live.track([*model.parameters(), *model.buffers(), ids])
        cache = getattr(model.eval()(input_ids=ids, **options), "cache", None)
    kinds = ("keys", "values", "compressed_states", "conv_states", "recurrent_states")
    held = [
        getattr(layer, kind, None) for layer in (cache.layers if cache else []) for kind in kinds
    ]
    return sum(t.nbytes for t in tree_leaves(held) if isinstance(t, torch.Tensor)), live.peak
