"""Real jobs on PyTorch's CUDA build, on a GPU or on the dry one of frontends/dry_run.

Each runs in a process of its own, so that it starts with an empty allocator.
"""

import gc
import multiprocessing
import os
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

os.environ.update(TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC="0", TORCH_CPP_LOG_LEVEL="ERROR")

import peft
import torch
import transformers
from transformers import masking_utils
from transformers.initialization import no_init_weights

warnings.filterwarnings("ignore")
transformers.logging.set_verbosity_error()
# These read a kernel's result, which on the dry GPU is zeros.
masking_utils.find_packed_sequence_indices = lambda *_, **__: None
masking_utils.fast_all = lambda _: True

STEPS = 3
NEW_TOKENS = 4


@dataclass(frozen=True)
class Job:
    name: str
    config: dict[str, Any]
    command: str
    """`train` or `serve`."""
    options: dict[str, Any]
    """The keywords of that command, which the real job follows too."""


@dataclass(frozen=True)
class Measured:
    allocated: int
    reserved: int
    requests: list[tuple[int, int, int]]
    """As `liverange.runtimes.pytorch.replay` has them."""


def in_child(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def start(allocator: str) -> None:
    if allocator == "expandable":
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    torch.cuda.init()


def measure(job: Job) -> Measured:
    options = job.options
    start(options["allocator"])
    torch.cuda.memory._record_memory_history(context=None, stacks="python", max_entries=10**7)
    loop = {"pytorch": _plain_loop, "trainer": _trainer_loop}.get(options.get("framework"))
    (loop or _generate)(_model(job), options)
    peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    return Measured(*peaks, _requests(torch.cuda.memory._snapshot()["device_traces"][0]))


def _model(job: Job) -> torch.nn.Module:
    options, fields = job.options, dict(job.config)
    config = transformers.AutoConfig.for_model(fields.pop("model_type"), **fields)
    is_masked = config.model_type == "bert"
    auto = transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM
    dtype = torch.bfloat16 if options["precision"] == "bf16" else torch.float32
    with no_init_weights():
        model = auto.from_config(config, dtype=dtype, attn_implementation=options["attention"])
    model.tie_weights()
    model.config.use_cache = job.command == "serve"
    if options.get("recompute") == "full":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if rank := options.get("lora"):
        targets = [f"{name}_proj" for name in options["lora_targets"]]
        settings = {"target_modules": targets, "lora_dropout": options["lora_dropout"]}
        model = peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", r=rank, **settings))
    return model.train(job.command == "train")


def _placed(model: torch.nn.Module, options: dict[str, Any]) -> torch.nn.Module:
    """As the first of `dp` ranks, in a group whose collectives do nothing."""
    if options.get("dp", 1) == 1:
        return model.to("cuda")
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group(
        "fake", rank=0, world_size=options["dp"], store=FakeStore()
    )
    if options.get("zero"):
        return _sharded(model, options)
    model = torch.nn.parallel.DistributedDataParallel(model.to("cuda"), init_sync=False)
    model.register_comm_hook(None, noop_hook)
    return model


def _sharded(model: torch.nn.Module, options: dict[str, Any]) -> torch.nn.Module:
    from torch.distributed import device_mesh, fsdp

    settings = {"mesh": device_mesh.init_device_mesh("cuda", (options["dp"],))}
    if options["precision"] == "mixed":
        settings["mp_policy"] = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    if options.get("offload"):
        settings["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=False)
    layers = [part for part in model.modules() if type(part).__name__.endswith("DecoderLayer")]
    for unit in (*layers, model):
        fsdp.fully_shard(unit, **settings)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return model


def _plain_loop(model: torch.nn.Module, options: dict[str, Any]) -> None:
    model = _placed(model, options)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, **{options["optimizer_impl"]: True})
    ids = torch.zeros(options["batch"], options["seq"], dtype=torch.long).cuda()
    for _ in range(STEPS):
        for _ in range(options["microbatches"]):
            with torch.autocast("cuda", torch.bfloat16, options["precision"] == "autocast"):
                loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def _trainer_loop(model: torch.nn.Module, options: dict[str, Any]) -> None:
    batch, microbatches, ids = options["batch"], options["microbatches"], [1] * options["seq"]
    rows = [{"input_ids": ids, "labels": ids}] * (batch * microbatches * STEPS)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=microbatches,
            max_steps=STEPS,
            bf16=True,
            save_strategy="no",
            logging_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model=model, args=arguments, train_dataset=rows)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def _generate(model: torch.nn.Module, options: dict[str, Any]) -> None:
    """Each request ends with `seq` tokens in its cache."""
    model = model.to("cuda")
    ids = torch.ones(options["batch"], options["seq"] - NEW_TOKENS + 1, dtype=torch.long).cuda()
    for _ in range(STEPS):
        steps = iter(range(NEW_TOKENS))
        model._has_unfinished_sequences = lambda *_, left=steps, **__: next(left, None) is not None
        model.generate(ids, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=0)


def _requests(trace: list[dict[str, Any]]) -> list[tuple[int, int, int]]:
    requests, slots, streams = [], {}, {0: 0}
    for event in trace:
        if event["action"] == "alloc":
            slots[event["addr"]] = len(requests)
            stream = streams.setdefault(event["stream"], len(streams))
            requests.append((len(requests), event["size"], stream))
        elif event["action"] == "free_completed" and event["addr"] in slots:
            requests.append((slots.pop(event["addr"]), 0, 0))
        elif event["action"] in ("segment_free", "segment_unmap") and requests[-1][0] != -1:
            requests.append((-1, 0, 0))
    return requests
