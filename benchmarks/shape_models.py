"""Small transformers architectures with random weights, exported by both of PyTorch's exporters."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

# Tracing sees one size and the benchmark another, so a size that was frozen cannot pass.
TRACED = {"batch": 2, "seq": 12, "target": 7, "height": 64, "width": 96, "samples": 4000}
BINDING = {"batch": 3, "seq": 37, "target": 11, "height": 117, "width": 83, "samples": 5003}

Axes = tuple[int | str, ...]


class Architecture(NamedTuple):
    config: dict[str, Any]
    inputs: dict[str, Axes]


LAYERS = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 128,
    "vocab_size": 100,
}
TEXT: dict[str, Axes] = {"input_ids": ("batch", "seq"), "attention_mask": ("batch", "seq")}
IMAGE: dict[str, Axes] = {"pixel_values": ("batch", 3, "height", "width")}
STAGES = {"hidden_sizes": [16, 32, 40, 64], "depths": [1, 1, 1, 1]}
ARCHITECTURES = {
    "bert": Architecture(LAYERS, TEXT),
    "llama": Architecture(LAYERS | {"num_key_value_heads": 2, "use_cache": False}, TEXT),
    "t5": Architecture(
        {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}
        # The dynamo exporter fails on T5's sdpa.
        | {"vocab_size": 100, "use_cache": False, "attn_implementation": "eager"},
        TEXT | {"decoder_input_ids": ("batch", "target")},
    ),
    "resnet": Architecture(STAGES, IMAGE),
    "segformer": Architecture(STAGES, IMAGE),
    "wav2vec2": Architecture(
        LAYERS | {"conv_dim": [32] * 7}, {"input_values": ("batch", "samples")}
    ),
}


class HiddenStates(torch.nn.Module):
    """Tensors in and one tensor out, which both exporters can take."""

    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, tensors))).last_hidden_state


def export(family: str, path: Path, dynamo: bool) -> None:
    config, inputs = ARCHITECTURES[family]
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **config))
    samples = tuple(
        torch.ones(
            [TRACED.get(axis, axis) for axis in axes],
            dtype=torch.float32 if name.endswith("_values") else torch.int64,
        )
        for name, axes in inputs.items()
    )
    dynamic = [{i: a for i, a in enumerate(axes) if a in TRACED} for axes in inputs.values()]
    if dynamo:
        options = {"dynamic_shapes": (tuple(dynamic),), "external_data": False}
    else:
        options = {"dynamic_axes": dict(zip(inputs, dynamic))}
    torch.onnx.export(
        HiddenStates(model, list(inputs)).eval(),
        samples,
        path,
        input_names=list(inputs),
        opset_version=18,
        dynamo=dynamo,
        verbose=False,
        **options,
    )


def export_all(folder: Path) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with warnings.catch_warnings(action="ignore"):
        for family in ARCHITECTURES:
            export(family, folder / f"{family}-dynamo.onnx", dynamo=True)
            export(family, folder / f"{family}-torchscript.onnx", dynamo=False)
