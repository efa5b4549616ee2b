"""What to paste. The expected flags and keys are from each project's own source."""

import ast
import json
import random
import shlex
import subprocess

import pytest

from liverange.commands.fit.training_launch import training_launch
from liverange.frameworks.config_files.options import options_from_files
from liverange.frameworks.engine import Loading, Server
from liverange.frameworks.launch.checkpoint import checkpoint_of
from liverange.frameworks.serving_setup import ServingSetup
from liverange.frameworks.training_setup import TrainingSetup
from liverange.frontends.transformer.config import presets, read_architecture


def training(config="llama-3-8b", allocator=None, **options):
    return training_launch(config, TrainingSetup.read(**options), 4096, 2, allocator=allocator)


def serving(config="llama-3-8b", **options):
    model = read_architecture("tiny" if "://" in config else config)
    setup = ServingSetup.read(kernels="vllm", **options).checked(model)
    loading = Loading(checkpoint_of(config), {}, None, 8)
    return setup.engine.launch(Server(model, setup, None, 8, 4096), loading)


def line(snippet):
    return " ".join(shlex.split(snippet.text.replace("\\\n", "")))


def keywords(snippet, function):
    calls = (node for node in ast.walk(ast.parse(snippet.text)) if isinstance(node, ast.Call))
    [call] = (call for call in calls if ast.unparse(call.func).endswith(function))
    return {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords}


def unexpressed(snippets):
    return [note.partition(" is not")[0] for note in snippets[0].notes if "not expressed" in note]


@pytest.mark.parametrize("seed", range(40))
def test_a_deepspeed_config_reads_back_as_the_same_options(seed):
    pick = random.Random(seed).choice
    zero = pick(range(4))
    offloads = [
        "none",
        *["optimizer"] * (zero > 0),
        *["parameters", "optimizer,parameters"] * (zero > 2),
    ]
    setup = TrainingSetup.read(
        framework="deepspeed",
        zero=zero,
        offload=pick(offloads),
        precision=pick(["mixed", "fp16", "fp32", "autocast"]),
        optimizer=pick(["adamw", "sgd"]),
        fp32_gradients=pick([False, True]),
        microbatches=pick([1, 3]),
        dp=pick([2, 16]),
        **pick([{}, {"tp": 2}, {"ep": 2}]),
    )
    snippets = training_launch("mixtral-8x7b", setup, 512, 5)
    options, notes = options_from_files(json.loads(snippets[0].text), None)
    assert options.pop("batch") == 5
    assert TrainingSetup.read(**options) == setup
    assert not unexpressed(snippets)
    assert not [note for note in notes if "not followed" in note]


def test_megatrons_flags():
    layout = {"tp": 4, "sequence_parallel": True, "pp": 2, "interleave": 2, "cp": 2, "dp": 3}
    [snippet] = training(framework="megatron", microbatches=4, zero=1, recompute="full", **layout)
    for words in (
        "CUDA_DEVICE_MAX_CONNECTIONS=1 torchrun --nnodes 6 --nproc-per-node 8",
        "--seq-length 4096 --micro-batch-size 2 --global-batch-size 24",
        "--tensor-model-parallel-size 4 --pipeline-model-parallel-size 2 --context-parallel-size 2",
        "--sequence-parallel --num-virtual-stages-per-pipeline-rank 2",
        "--bf16 --use-distributed-optimizer",
        "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
    ):
        assert words in line(snippet)
    assert snippet.notes == ()


def test_megatron_gets_uneven_stages_as_they_are_planned():
    [snippet] = training("llama-3.1-405b", framework="megatron", pp=4, microbatches=4)
    assert "--pipeline-model-parallel-layout 'Et*31|t*32|t*32|t*31,L'" in snippet.text


def test_megatrons_fsdp_has_no_limit_on_connections():
    [snippet] = training(framework="megatron", tp=2, dp=4, zero=3)
    assert "--data-parallel-sharding-strategy optim_grads_params" in snippet.text
    assert "CUDA_DEVICE_MAX_CONNECTIONS" not in snippet.text


def test_the_trainers_arguments():
    options = {"dp": 4, "zero": 3, "offload": "parameters", "recompute": "full", "microbatches": 3}
    script, command = training(framework="trainer", allocator="expandable", lora=8, **options)
    arguments = keywords(script, "TrainingArguments")
    assert ast.literal_eval(arguments.pop("fsdp_config"))["cpu_offload"]
    assert arguments == {
        "per_device_train_batch_size": "2",
        "gradient_accumulation_steps": "3",
        "bf16": "True",
        "optim": "'adamw_torch_fused'",
        "fsdp": "True",
    }
    assert keywords(script, "LoraConfig")["target_modules"] == "['q_proj', 'v_proj']"
    assert "checkpointing_enable" in script.text
    assert command.text.startswith("PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True torchrun")
    assert not unexpressed([script])


def test_a_plain_loop_in_mixed_precision_shards_fp32_weights():
    script, command = training(framework="pytorch", precision="mixed", dp=8, zero=3)
    assert keywords(script, "from_pretrained")["dtype"] == "torch.float32"
    assert "MixedPrecisionPolicy(torch.bfloat16, torch.float32)" in script.text
    assert command.text == "torchrun --standalone --nproc-per-node 8 train.py"


@pytest.mark.parametrize(
    ("framework", "options", "expected"),
    [
        ("megatron", {"pp": 2, "schedule": "gpipe", "lora": 4}, ["--schedule gpipe", "--lora 4"]),
        ("megatron", {"offload": "activations", "recompute": "full"}, ["--offload activations"]),
        ("megatron", {"precision": "bf16"}, ["--precision bf16"]),
        ("deepspeed", {"pp": 2, "loss_chunks": 4}, ["--loss-chunks 4", "--pp 2"]),
        ("deepspeed", {"offload": "optimizer"}, ["--offload optimizer"]),
        ("trainer", {"dp": 2, "zero": 2, "tp": 2}, ["--tp 2", "--zero 2"]),
        ("trainer", {"precision": "mixed"}, ["--precision mixed"]),
        ("pytorch", {"loss": "liger", "cp": 2}, ["--cp 2"]),
        ("pytorch", {"dp": 2, "zero": 1, "optimizer": "adamw8bit"}, []),
    ],
)
def test_an_option_that_is_not_expressed_is_named(framework, options, expected):
    assert unexpressed(training(framework=framework, **options)) == expected


@pytest.mark.parametrize(
    ("options", "framework"),
    [
        ({"dp": 8, "zero": 2}, "deepspeed"),
        ({"tp": 2}, "megatron"),
        ({"pp": 2, "microbatches": 2}, "megatron"),
        ({"precision": "bf16", "lora": 8}, "trainer"),
    ],
)
def test_for_the_textbook_one_that_can_is_chosen(options, framework):
    assert f"--framework {framework}" in training(framework="textbook", **options)[0].notes[-1]


def test_a_layout_that_none_can_express_is_said_to_be_one():
    [snippet] = training(pp=2, schedule="gpipe")
    assert not snippet.text
    assert "Megatron-LM lacks --schedule gpipe" in snippet.notes[0]


def test_the_vllm_line():
    snippet = serving("mixtral-8x7b", tp=2, ep=4, utilization=0.9, weights="fp8", kv_dtype="fp8")
    assert line(snippet) == (
        "vllm serve $MODEL --tensor-parallel-size 2 --data-parallel-size 2 "
        "--enable-expert-parallel --max-model-len 4096 --max-num-seqs 1024 "
        "--max-num-batched-tokens 8192 --gpu-memory-utilization 0.9 --dtype bfloat16 "
        "--quantization fp8 --kv-cache-dtype fp8"
    )


def test_vllm_is_never_given_more_sequences_than_tokens():
    assert "--max-num-seqs 512 --max-num-batched-tokens 512" in line(
        serving(chunk=512, utilization=0.9)
    )


def test_vllm_does_not_make_4_bit_weights():
    assert unexpressed([serving(weights="int4", logits="all")]) == [
        "--weights int4",
        "--logits all",
    ]


def test_a_hub_id_gives_its_name_and_revision():
    snippet = serving("https://hf.co/acme/tiny/tree/v2")
    assert line(snippet).startswith("vllm serve acme/tiny ")
    assert line(snippet).endswith("--revision v2")


@pytest.mark.parametrize("name", ["my model", "it's", '$(echo no) `x` "y";', "-v", "a\nb\\"])
def test_a_folders_name_stays_one_word(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).mkdir()
    (tmp_path / name / "config.json").write_text(json.dumps(presets()["tiny"]))
    expected = f"./{name}" if name.startswith("-") else name
    script = f'vllm() {{ printf %s "$2"; }}\n{serving(f"{name}/config.json").text}'
    assert subprocess.run(["sh", "-c", script], capture_output=True, text=True).stdout == expected
    tree = ast.parse(training(name, framework="pytorch")[0].text)
    assert expected in [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
