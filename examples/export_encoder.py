"""Exports examples/encoder.onnx: Hugging Face's BERT-base, as PyTorch's ONNX exporter writes it.

    pip install torch transformers onnx onnxscript
    python examples/export_encoder.py

The file is the model as it looks when its external data was not downloaded. Planning needs the
weights' shapes only, so they are random here, and nothing is fetched.
"""

import tempfile
from pathlib import Path

import onnx
import torch
from transformers import BertConfig, BertModel

OUTPUT = Path(__file__).with_name("encoder.onnx")

# A node's other metadata holds stack traces, with the paths of the machine that exported it.
MODULE_NAMES = "pkg.torch.onnx.name_scopes"


def build_encoder() -> BertModel:
    torch.manual_seed(0)
    model = BertModel(BertConfig()).eval()
    # The exporter merges equal weights, which a fresh model's biases are and a trained one's not.
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    return model


def export(model: BertModel, path: Path) -> None:
    batch, seq = torch.export.Dim("batch"), torch.export.Dim("seq", max=512)
    names = ("input_ids", "attention_mask", "token_type_ids")
    torch.onnx.export(
        model,
        f=path,
        kwargs={name: torch.ones(2, 16, dtype=torch.int64) for name in names},
        dynamic_shapes={name: {0: batch, 1: seq} for name in names},
        output_names=["last_hidden_state", "pooler_output"],
        opset_version=18,
        external_data=True,
        verbose=False,
    )


def strip_annotations(model: onnx.ModelProto) -> None:
    graph = model.graph
    graph.ClearField("value_info")
    for item in (model, graph, *graph.input, *graph.output, *graph.initializer):
        item.ClearField("metadata_props")
    for node in graph.node:
        kept = [entry for entry in node.metadata_props if entry.key == MODULE_NAMES]
        node.ClearField("metadata_props")
        node.metadata_props.extend(kept)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / OUTPUT.name
        export(build_encoder(), path)
        model = onnx.load(path, load_external_data=False)
    strip_annotations(model)
    OUTPUT.write_bytes(model.SerializeToString())
    print(f"wrote {OUTPUT.name}: {len(model.graph.node)} nodes, {OUTPUT.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
