"""Scripts on transformers, bitsandbytes and DeepSpeed, and the Hub as a server on loopback."""

import json
import re
import shlex
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from liverange.cli.main import main

ROOT = Path(__file__).parents[2]
MIB, GIB = 2**20, 2**30

TRAINER = """
import datasets, torch, transformers as tf
from torch.nn.utils.rnn import pad_sequence
config = tf.LlamaConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=1,
    num_attention_heads=2)
model = tf.AutoModelForCausalLM.from_config(config)
print("GENERATED", tuple(model.cuda().generate(max_new_tokens=7, do_sample=True).shape))
model.model.embed_tokens.register_forward_pre_hook(
    lambda module, ids: print("BATCH", module.training, tuple(ids[0].shape)))

def rows(longest):
    lengths = [8] * 499 + [longest]
    return datasets.Dataset.from_list([{"input_ids": [5] * n, "labels": [5] * n} for n in lengths])

def collate(batch):
    pad = lambda key, value: pad_sequence([torch.tensor(row[key]) for row in batch], True, value)
    return {"input_ids": pad("input_ids", 0), "labels": pad("labels", -100)}

args = tf.TrainingArguments("out", per_device_train_batch_size=2, eval_strategy="epoch",
    push_to_hub=True, train_sampling_strategy="sequential", disable_tqdm=True, report_to=[])
tf.Trainer(model, args, collate, rows(300), rows(500)).train()
"""


def test_the_trainers_longest_batch_and_an_evaluation_come_early(dry_run):
    plan, printed = dry_run(TRAINER, steps=5, device="a100-80gb")
    assert "GENERATED (1, 8)" in printed
    short, long, evaluated = "True (2, 8)", "True (2, 300)", "False (8, 500)"
    batches = [short, long, long, evaluated, evaluated, short, short]
    assert re.findall("BATCH (.*)", printed) == batches
    assert (plan.fits, plan.peak_phase) == (True, "evaluation")
    assert plan.peak_bytes > 2 * 8 * 500 * 32000 * 4  # The logits, and their log-softmax.


def llama_files(layers, width, inner, vocabulary):
    """Its config, and the header and the size of its safetensors file in bf16."""
    config = {"model_type": "llama", "hidden_size": width, "intermediate_size": inner}
    config |= {"num_hidden_layers": layers, "vocab_size": vocabulary, "dtype": "bfloat16"}
    shapes = {"model.norm": [width], "lm_head": [vocabulary, width]}
    shapes["model.embed_tokens"] = [vocabulary, width]
    block = {f"self_attn.{name}_proj": [width, width] for name in "qkvo"}
    block |= {"mlp.gate_proj": [inner, width], "mlp.up_proj": [inner, width]}
    block |= {"mlp.down_proj": [width, inner], "input_layernorm": [width]}
    block |= {"post_attention_layernorm": [width]}
    shapes |= {f"model.layers.{i}.{n}": s for i in range(layers) for n, s in block.items()}
    header, end = {}, 0
    for name, shape in shapes.items():
        span = [end, end := end + 2 * shape[0] * (shape[1:] or [1])[0]]
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return json.dumps(config).encode(), struct.pack("<Q", len(text)) + text, 8 + len(text) + end


class Hub(BaseHTTPRequestHandler):
    """It has one model, and of its weights only the header."""

    config, header, size = llama_files(4, 8192, 16384, 32000)

    def do_HEAD(self):
        files = {"config.json": len(self.config), "model.safetensors": self.size}
        self.start(files.get(self.path.rpartition("/")[2]), 200)

    def do_GET(self):
        body = self.config if self.path.endswith("/config.json") else None
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            body = self.header[int(wanted[1]) : int(wanted[2]) + 1]
        self.start(body and len(body), 206 if wanted else 200)
        self.wfile.write(body or b"")

    def start(self, size, status):
        self.send_response(status if size else 404)
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("ETag", f'"{size}"')
        self.send_header("Content-Length", size or 0)
        if not size:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield
        server.shutdown()


CHECKPOINTS = """
import re, torch, transformers as tf
ids = torch.ones(1, 16, dtype=torch.long).cuda()
model = tf.AutoModelForCausalLM.from_pretrained("some/model", dtype=torch.float32).cuda()
print("FP32", torch.cuda.memory_allocated())
model.save_pretrained("saved")
del model
nf4 = tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4",
    bnb_4bit_use_double_quant=True)
model = tf.AutoModelForCausalLM.from_pretrained("saved", dtype=torch.bfloat16,
    quantization_config=nf4)
print("NF4", torch.cuda.memory_allocated())
model(ids, labels=ids).loss.backward()
print("HOST", re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def test_weights_are_neither_downloaded_nor_read(dry_run, hub, tmp_path):
    plan, printed = dry_run(CHECKPOINTS, device="a100-80gb")
    figures = {name: int(size) for name, size in re.findall(r"(FP32|NF4|HOST) (\d+)", printed)}
    matrices, tables = 4 * (4 * 8192**2 + 3 * 8192 * 16384), 2 * 32000 * 8192
    assert figures["FP32"] == pytest.approx(4 * (matrices + tables), rel=0.001)
    # QLoRA's paper gives 0.127 bits a weight for the doubly quantised constants.
    assert figures["NF4"] == pytest.approx(matrices * 4.127 / 8 + 2 * tables, rel=0.01)
    assert figures["HOST"] * 1024 < 2 * GIB < Hub.size / 2
    assert plan.fits is True
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


DEEPSPEED = """
import deepspeed, torch
model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, bias=False) for _ in range(8)))
config = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 2,
    "bf16": {"enabled": True}, "gradient_clipping": 1.0, "optimizer": {"type": "AdamW"},
    "zero_optimization": {"stage": 3, "sub_group_size": 2**23, "reduce_bucket_size": 2**24}}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
while True:
    engine.backward(engine(torch.ones(1, 4096, dtype=torch.bfloat16).cuda()).sum())
    engine.step()
    print("STEPS", engine.global_steps, engine.skipped_steps)
"""


def test_one_rank_of_deepspeed_takes_whole_steps(dry_run):
    plan, printed = dry_run(DEEPSPEED, devices=4, steps=3, device="a100-80gb")
    assert re.findall("STEPS (.*)", printed)[-1] == "3 0"
    assert (plan.optimizer_steps, plan.fits) == (3, True)
    # ZeRO's paper: 12 bytes a parameter of master weights and moments, over the ranks.
    assert plan.peak_by_kind["optimizer"] == pytest.approx(12 * 8 * 4096**2 / 4, rel=0.01)


def test_the_manual_shows_what_the_example_prints(capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("COLUMNS", "100")
    page = (ROOT / "docs/dry-run.md").read_text("utf-8")
    line, shown = re.search(r"^\$ liverange (.*?)\n(.*?)^```", page, re.DOTALL | re.M).groups()
    assert main(shlex.split(line)) == 1
    printed = " ".join(capsys.readouterr().out.split())
    for part in re.split(r"^\s*\.\.\.\s*$", shown, flags=re.MULTILINE):
        assert " ".join(part.split()) in printed
