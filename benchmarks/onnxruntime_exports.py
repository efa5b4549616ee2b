"""Models from the Hugging Face hub, exported with both of PyTorch's exporters."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import onnx

TOKENS = {"input_ids": ("batch", "seq"), "attention_mask": ("batch", "seq")}
IMAGES = {"pixel_values": ("batch", 3, 224, 224)}
# The class, the inputs, and the dimensions to run at. None of those is the size that is traced.
MODELS = {
    "distilbert/distilbert-base-uncased": ("AutoModel", TOKENS, {"batch": 16, "seq": 256}),
    "intfloat/e5-small-v2": ("AutoModel", TOKENS, {"batch": 24, "seq": 384}),
    "distilbert/distilgpt2": ("AutoModelForCausalLM", TOKENS, {"batch": 4, "seq": 320}),
    "google/flan-t5-small": ("T5EncoderModel", TOKENS, {"batch": 12, "seq": 400}),
    "microsoft/resnet-50": ("AutoModelForImageClassification", IMAGES, {"batch": 12}),
    "facebook/dinov2-small": ("AutoModel", IMAGES, {"batch": 10}),
}
TRACED = {"batch": 2, "seq": 9}


def export(name: str, path: Path, dynamo: bool) -> None:
    import torch
    import transformers

    kind, inputs, _ = MODELS[name]
    model = getattr(transformers, kind).from_pretrained(name)
    model.config.use_cache = False

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
            return self.model(**dict(zip(inputs, tensors)))[0]

    dtype = torch.float32 if inputs is IMAGES else torch.int64
    samples = [
        torch.ones([TRACED.get(a, a) for a in axes], dtype=dtype) for axes in inputs.values()
    ]
    dynamic = [{i: a for i, a in enumerate(axes) if a in TRACED} for axes in inputs.values()]
    options = {"dynamic_axes": dict(zip(inputs, dynamic))}
    if dynamo:
        options = {"dynamic_shapes": (tuple(dynamic),), "external_data": False}
    options |= {"input_names": list(inputs), "dynamo": dynamo, "verbose": False}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(FirstOutput().eval(), tuple(samples), path, **options)


def exports(folder: Path) -> Iterator[tuple[str, onnx.ModelProto, dict[str, int]]]:
    folder.mkdir(parents=True, exist_ok=True)
    for name, (_, _, dims) in MODELS.items():
        for exporter in ("dynamo", "torchscript"):
            label = f"{name.rpartition('/')[2]}, {exporter}"
            path = folder / f"{label}.onnx"
            if not path.exists():
                export(name, path, exporter == "dynamo")
            yield label, onnx.load(path), dims
