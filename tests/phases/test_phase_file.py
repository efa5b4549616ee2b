import json
import re

import pytest

import liverange as lr
from liverange.commands.phases.file import parse_bandwidth

FILE = """budget = "1GiB"

[tenants.engine.serve]
model = "tiny"
batch = 4
seq = 32

[tenants.trainer.train]
model = "tiny"
batch = 1
seq = 16
precision = "bf16"

[[phases]]
name = "rollout"
run = "engine"

[[phases]]
name = "update"
run = "trainer"
hold = ["engine.weights"]
"""


@pytest.fixture
def plan(tmp_path):
    def plan(text, encoding="utf-8"):
        (tmp_path / "step.toml").write_bytes(text.encode(encoding))
        return lr.phases(tmp_path / "step.toml")

    return plan


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("budget", "bugdet", "bugdet: unknown key 'bugdet'. Did you mean 'budget'"),
        ('"1GiB"', '"lots"', "budget: 'lots' is not a size"),
        ('budget = "1GiB"', 'device = "h100-90gb"', "device: unknown device"),
        ('budget = "1GiB"', 'unified = "no"', "unified: this must be true or false"),
        (
            "batch = 4",
            "btach = 4",
            "tenants.engine.serve.btach: unknown key 'btach'. Did",
        ),
        (
            "batch = 4",
            "batch = 0",
            "tenants.engine.serve.batch: --batch must be a whole",
        ),
        (
            "batch = 4",
            "batch = [4]",
            "tenants.engine.serve.batch: this must be a number",
        ),
        ("batch = 4", 'device = "t4"', "tenants.engine.serve.device: device is for the"),
        ("batch = 4", "", "tenants.engine.serve: the peak depends on batch"),
        ("batch = 4", "batch = ", "is not TOML: Invalid value (at line 5"),
        ('"bf16"', '"bf61"', "tenants.trainer.train.precision: unknown --precision"),
        ('"tiny"', '"tinny"', "tenants.engine.serve.model: unknown file or preset"),
        ('model = "tiny"', "", "tenants.engine.serve: a tenant needs a model"),
        ("engine.serve", "engine.sevre", "tenants.engine.sevre: unknown kind of tenant"),
        ("engine.serve", "engine", "tenants.engine: a tenant is one plan"),
        ("trainer.train", "engine.train", "tenants.engine: a tenant is one plan"),
        ('"trainer"', '"trianer"', "phases[2].run: unknown tenant 'trianer'. Did you"),
        (
            '"trainer"',
            '["trainer", "engine"]',
            "phases[2].run: this must be the name of",
        ),
        (
            "hold =",
            "holds =",
            "phases[2].holds: unknown key 'holds'. Did you mean 'hold'",
        ),
        ("engine.weights", "engin.weights", "phases[2].hold: unknown tenant 'engin'"),
        ("engine.weights", "engine.optimizer", "phases[2].hold: unknown part of engine"),
        ("engine.weights", "engine", "name a part of 'engine': engine.weights, engine.kv_cache"),
        ('"update"', '"Rollout"', "phases[2].name: an earlier phase is also named"),
        ('"update"', '"step"', "phases[2].name: a log's step_time_s is the whole step"),
        ('name = "update"', "", "phases[2].name: a phase needs a name"),
        ('run = "engine"', "seconds = nan", "phases[1].seconds: this must be a number"),
        (
            'run = "engine"',
            "unified = true",
            "phases[1].unified: unified is for the whole",
        ),
        (FILE[FILE.index("[[") :], "", "the file needs phases"),
        (FILE, "", "the file needs tenants"),
    ],
    ids=lambda value: value[:24],
)
def test_a_mistake_is_named_with_its_place(plan, old, new, message):
    with pytest.raises(lr.LiverangeError, match=rf"step\.toml.*{re.escape(message)}"):
        plan(FILE.replace(old, new, 1))


def test_other_spellings_read_the_same(plan):
    expected = plan(FILE.replace("seq = 32", 'seq = 32\nkv_dtype = "fp8"')).phases
    other = FILE.replace("seq = 32", 'seq = 32\nkv-dtype = "fp8"').replace("\n", "\r\n")
    other = other.replace('["engine.weights"]', '"engine.weights"')
    assert plan(other, "utf-8-sig").phases == expected != plan(FILE).phases


@pytest.mark.parametrize("model", ["own", "own/config.json"])
def test_a_path_counts_from_the_file_s_folder(plan, tmp_path, model):
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 10}
    (tmp_path / "own").mkdir()
    config = {"model_type": "llama", "num_hidden_layers": 1, **sizes}
    (tmp_path / "own" / "config.json").write_text(json.dumps(config))
    engine = plan(FILE.replace("tiny", model, 1)).tenants["engine"]
    assert engine.parameters == 2 * 10 * 8 + 4 * 8 * 8 + 3 * 8 * 16 + 3 * 8


def test_a_bandwidth_is_in_bytes_a_second():
    assert {parse_bandwidth(rate) for rate in ("25GB/s", "25 GB", 25e9, "25000 MB / s")} == {25e9}
    for rate in ("200Gb/s", "200Gbps", "200 gbit/s"):
        with pytest.raises(lr.UsageError, match="may be in bits"):
            parse_bandwidth(rate)
    for rate in (25, "fast", True):
        with pytest.raises(lr.UsageError, match="not a bandwidth"):
            parse_bandwidth(rate)
