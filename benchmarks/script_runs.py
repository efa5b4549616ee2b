"""Runs the training scripts that liverange prints, on the dry GPU, and measures them.

    python -m liverange.frontends.dry_run.mock benchmarks/script_runs.py JOBS.json

A job has a `name`, a `config` and the `options` of `train`. Each runs in a fork of this process,
which pays for the imports once, and gives one line of JSON. Needs tests/cuda/requirements.txt.
"""

import json
import math
import os
import random
import struct
import sys
import tempfile
import traceback
import warnings
from collections.abc import Iterator
from contextlib import chdir, redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

os.environ.update(
    TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC="0",
    TORCH_CPP_LOG_LEVEL="ERROR",
    HF_DEACTIVATE_ASYNC_LOAD="1",
    HF_HUB_OFFLINE="1",
    USE_HUB_KERNELS="NO",
    DS_ACCELERATOR="cuda",
    TQDM_DISABLE="1",
)

import datasets
import tokenizers
import torch
import transformers
from transformers.initialization import no_init_weights

from liverange.commands.fit.training_launch import training_launch
from liverange.frameworks.training_setup import TrainingSetup
from liverange.frontends.dry_run.child import checkpoints, cuda_libraries, distributed, operators
from liverange.runtimes.pytorch.process import Caching, Expandable
from liverange.runtimes.pytorch.replay import EMPTY_CACHE, Request

Job = dict[str, Any]

STEPS = 2
DEVICE = "a100-80gb"
_PRELOADED = (
    *("trl.trainer.sft_trainer", "trl.trainer.dpo_trainer", "deepspeed"),
    "torch.testing._internal.distributed.fake_pg",
)
_OF_THE_RUN = ("batch", "seq", "allocator")
_WORDS = {"<pad>": 0, "<end>": 1, "a": 2, "b": 3}


def prepare() -> None:
    warnings.filterwarnings("ignore")
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    operators.install(cuda_libraries.install(), lambda: None)
    checkpoints.install()
    # bitsandbytes asks about the card on import, and a process that has asked CUDA cannot fork.
    answers = {"is_available": True, "device_count": 1, "get_device_capability": (8, 0)}
    functions = {name: mock.Mock(return_value=value) for name, value in answers.items()}
    with redirect_stdout(sys.stderr):
        for name in _PRELOADED:
            import_module(name)
    with mock.patch.multiple(torch.cuda, **functions):
        import_module("peft.tuners.lora.bnb")
    transformers.Trainer._save_checkpoint = lambda *_, **__: None


def results(jobs: list[Job]) -> Iterator[dict[str, Any]]:
    for job in jobs:
        reading, writing = os.pipe()
        if not (child := os.fork()):
            os.dup2(2, 1)
            try:
                found = _measured(job)
            except Exception:
                found = {"error": traceback.format_exc()[-2000:]}
            with os.fdopen(writing, "w") as pipe:
                json.dump(found, pipe)
            os._exit(0)
        os.close(writing)
        with os.fdopen(reading) as pipe:
            text = pipe.read()
        os.waitpid(child, 0)
        yield {"name": job["name"], **json.loads(text or '{"error": "It crashed."}')}


def _measured(job: Job) -> dict[str, Any]:
    options = job["options"]
    setup = TrainingSetup.read(**{n: v for n, v in options.items() if n not in _OF_THE_RUN})
    snippets = training_launch(job["config"], setup, options["seq"], options["batch"])
    is_expandable = options.get("allocator") == "expandable"
    if is_expandable:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    is_distributed = "torchrun" in snippets[-1].text
    distributed.install(mock.MagicMock(steps=math.inf), setup.devices if is_distributed else None)
    torch.cuda.init()
    torch.cuda.memory._record_memory_history(context=None, stacks="python", max_entries=10**7)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        variables = {"MODEL": folder, **_data(job, setup, _save_model(job, setup, Path(folder)))}
        for snippet in snippets:
            if snippet.title.endswith(".json"):
                Path(snippet.title).write_text(snippet.text)
            elif snippet.title.startswith("train.py"):
                exec(_cut_short(snippet.text), variables)
    model = variables["trainer"].model if "trainer" in variables else variables["model"]
    trained = (p for p in model.parameters() if p.requires_grad)
    replay = (Expandable() if is_expandable else Caching()).replay([_requests()])
    return {
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
        "least": replay.least_capacity(),
        "trained": sum(getattr(p, "ds_numel", p.numel()) for p in trained),
        "unexpressed": [note for note in snippets[0].notes if "is not expressed" in note],
    }


def _cut_short(source: str) -> str:
    """The Trainer's default is three epochs. With an evaluation, training goes on after it."""
    epochs = "trainer.args.num_train_epochs = 2 if trainer.eval_dataset else 1"
    return source.replace("trainer.train()", f"{epochs}\ntrainer.train()")


def _save_model(job: Job, setup: TrainingSetup, folder: Path) -> Any:
    """A checkpoint whose weights are a hole in a sparse file. Gives its tokenizer."""
    fields = dict(job["config"])
    config = transformers.AutoConfig.for_model(fields.pop("model_type"), **fields)
    config.get_text_config().pad_token_id = _WORDS["<pad>"]
    kind = "MaskedLM" if config.model_type == "bert" else "CausalLM"
    kind = "MultimodalLM" if "vision_config" in fields else kind
    kind = "SequenceClassification" if setup.task == "classification" else kind
    with torch.device("meta"), no_init_weights():
        model = getattr(transformers, f"AutoModelFor{kind}").from_config(config)
    model.tie_weights()
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, weight in model.named_parameters():
        span = [end, end := end + 2 * weight.numel()]
        header[name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(_WORDS, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>"
    )
    for auto in (transformers.AutoTokenizer, transformers.AutoProcessor):
        auto.from_pretrained = lambda *_, **__: tokenizer
    return tokenizer


def _data(job: Job, setup: TrainingSetup, tokenizer: Any) -> dict[str, Any]:
    """What a script leaves to its user. All ranks get the same rows."""
    batch, seq, rng = job["options"]["batch"], job["options"]["seq"], random.Random(job["name"])

    def length(index: int) -> int:
        """Where it varies it is log-normal and cut at the limit, as instruction data is."""
        if not job.get("varies"):
            return seq if setup.sizes == "fixed" or index % 2 == 0 else seq - rng.randint(1, 16)
        return max(16, min(seq, int(rng.lognormvariate(math.log(0.4 * seq), 0.6))))

    def row(tokens: int) -> dict[str, Any]:
        if setup.task == "dpo":
            answer = " b" * (tokens - 2)
            return {"prompt": "a", "chosen": answer, "rejected": answer[2 * (tokens < seq) :]}
        label = {"label": tokens % 2} if setup.task == "classification" else {}
        return {"input_ids": [_WORDS["a"]] * tokens, **label}

    def rows(count: int) -> datasets.Dataset:
        lengths = [seq, *map(length, range(1, count))]
        return datasets.Dataset.from_list([row(tokens) for tokens in lengths])

    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    if setup.task == "classification":
        collator = transformers.DataCollatorWithPadding(tokenizer)
    count = job.get("steps", STEPS) * setup.microbatches * batch
    data = rows(count * setup.dp)
    return {
        "DATASET": data,
        "COLLATOR": collator,
        "EVAL_DATASET": rows(setup.eval_rows or 2 * (setup.eval_batch or 1) * setup.dp),
        "COMPUTE_METRICS": lambda _: {},
        "BATCHES": torch.utils.data.DataLoader(data.take(count), batch, collate_fn=collator),
    }


def _requests() -> list[Request]:
    requests: list[Request] = []
    streams = {0: 0}
    for event in torch.cuda.memory._snapshot()["device_traces"][0]:
        if event["action"] == "alloc":
            stream = streams.setdefault(event["stream"], len(streams))
            requests.append((event["addr"], event["size"], stream))
        elif event["action"] == "free_completed":
            requests.append((event["addr"], 0, 0))
        elif event["action"] in ("segment_free", "segment_unmap"):
            requests.append((EMPTY_CACHE, 0, 0))
    return requests


if __name__ == "__main__":
    prepare()
    for result in results(json.loads(Path(sys.argv[1]).read_text())):
        print(json.dumps(result), flush=True)
