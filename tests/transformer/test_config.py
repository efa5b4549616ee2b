import json

import pytest

import liverange as lr
from liverange.frontends.transformer.config import UnknownFamily, presets, read_architecture

from support.textbook import train

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 1000,
}
LLAMA_PARAMETERS = 2 * 1000 * 64 + 2 * (2 * 64 * 64 + 2 * 32 * 64 + 3 * 64 * 160 + 2 * 64) + 64

# Counted by transformers on the meta device, from each model's published config.
PARAMETERS = {
    "gpt2": 124_439_808,
    "bert-base": 109_514_298,
    "pythia-1.4b": 1_414_647_808,
    "llama-2-7b": 6_738_415_616,
    "llama-3.2-1b": 1_235_814_400,
    "llama-3-8b": 8_030_261_248,
    "llama-3.1-405b": 405_853_388_800,
    "mistral-7b": 7_248_023_552,
    "mixtral-8x7b": 46_702_792_704,
    "qwen2.5-7b": 7_615_616_512,
    "qwen3-8b": 8_190_735_360,
    "qwen3-30b-a3b": 30_532_122_624,
    "gemma-2-9b": 9_241_705_984,
    "gemma-3-4b": 3_880_263_168,
    "phi-3-mini": 3_821_079_552,
    "deepseek-v3": 671_026_404_352,
    "gpt-oss-20b": 20_914_757_184,
    "qwen2.5-32b": 32_763_876_352,
    "qwen3-next-80b-a3b": 79_674_391_296,
    "qwen3.5-35b-a3b": 34_660_610_688,
    "qwen3-vl-30b-a3b": 30_532_122_624,
    "gemma-3-27b": 27_009_346_304,
    "gemma-4-26b-a4b": 25_233_141_760,
    "llama-4-maverick": 400_711_848_960,
    "deepseek-v2-lite": 15_706_484_224,
    "deepseek-v3.2": 671_877_929_216,
    "kimi-k2.5": 1_026_408_209_408,
    "glm-4.5": 352_797_814_784,
    "glm-5": 743_911_199_232,
    "minimax-m2": 228_689_748_992,
    "nemotron-3-super-120b-a12b": 120_668_687_360,
    "mistral-small-3.1-24b": 23_572_403_200,
    "olmo-3-32b": 32_233_522_176,
    "granite-3.3-8b": 8_170_864_640,
    "smollm3-3b": 3_075_098_624,
}


@pytest.mark.parametrize("preset", PARAMETERS)
def test_presets_have_their_published_parameter_counts(preset):
    assert lr.serve(preset).parameters == PARAMETERS[preset]


def test_every_preset_states_its_sizes():
    for name in presets():
        notes = " ".join(read_architecture(name).notes)
        assert "defaults" not in notes, name
        assert "no use for" not in notes, name


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace(": 64", ': "64"').replace(": 160", ": 160.0").encode(),
    ],
)
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, encode):
    (tmp_path / "config.json").write_bytes(encode(json.dumps(LLAMA, indent=2)))
    for source in (tmp_path, tmp_path / "config.json"):
        assert lr.serve(source).parameters == LLAMA_PARAMETERS
        assert lr.plan(source).weight_bytes == 2 * LLAMA_PARAMETERS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("<!DOCTYPE html>", "web page"),
        ("version https://git-lfs.github.com/spec/v1", "LFS"),
        ('{"model_type": "llama",}', "line 1"),
        ("[1]", "no JSON object"),
        ('{"vocab_size": 1, "vocab_size": 2}', "twice"),
        ("{}", "model_type"),
        ('{"model_type": "unheard_of"}', "'unheard_of'"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(lr.LiverangeError, match=cause):
        train(tmp_path)


@pytest.mark.parametrize("key", [k for k in LLAMA if k != "num_key_value_heads"])
def test_a_missing_size_is_named(key):
    with pytest.raises(lr.UsageError, match=key):
        lr.serve({name: value for name, value in LLAMA.items() if name != key})


@pytest.mark.parametrize("value", [0, -1, 1.5, "many", True, [64], float("nan"), float("inf")])
def test_a_size_must_be_a_positive_whole_number(value):
    with pytest.raises(lr.UsageError, match="hidden_size"):
        lr.serve(LLAMA | {"hidden_size": value})


def test_too_many_layers_are_refused():
    with pytest.raises(lr.LimitError, match="layers"):
        lr.serve(LLAMA | {"num_hidden_layers": 10**6})


def test_an_override_changes_a_size_and_a_misspelt_one_is_refused():
    assert lr.serve(LLAMA, set={"vocab_size": "2000"}).parameters == LLAMA_PARAMETERS + 2 * 64000
    assert len(read_architecture("gpt2", {"num_hidden_layers": "3"}).layers) == 3
    assert (
        len(read_architecture({**presets()["gpt2"], "num_hidden_layers": 5}, {"n_layer": 3}).layers)
        == 3
    )
    with pytest.raises(lr.UsageError, match="vocab_size"):
        lr.serve(LLAMA, set={"vocab_sise": 2000})


def test_defaults_taken_and_towers_are_said():
    text = {"model_type": "gemma3_text", "hidden_size": 64, "intermediate_size": 128}
    config = {"text_config": text | {"num_hidden_layers": 6}, "vision_config": {}}
    said = " ".join(lr.serve(config).warnings)
    assert "vision tower" in said
    assert "head_dim=256" in said


def test_a_window_that_is_switched_off_is_not_used():
    qwen = LLAMA | {"model_type": "qwen2", "sliding_window": 8, "max_window_layers": 1}
    assert read_architecture(qwen).windows == [None, None]
    assert read_architecture(qwen | {"use_sliding_window": "true"}).windows == [None, 8]


def test_a_misspelt_preset_gets_the_nearest():
    with pytest.raises(lr.UsageError, match="llama-3-8b"):
        lr.load("lama-3-8b")


@pytest.mark.parametrize(
    ("typed", "preset"),
    [
        ("llama3-8b", "llama-3-8b"),
        ("Meta-Llama-3.1-8B-Instruct", "llama-3.1-8b"),
        ("llama3.2:1b", "llama-3.2-1b"),
        ("gemma3_27b_it", "gemma-3-27b"),
        ("Mistral-7B-Instruct-v0.3", "mistral-7b-v0.3"),
        ("bert-base-uncased", "bert-base"),
    ],
)
def test_a_preset_is_taken_in_its_usual_spellings(typed, preset):
    assert read_architecture(typed).name == preset


@pytest.mark.parametrize("typed", ["qwen2.5-15b", "qwen3-17b", "mistral-7b-v0.1", "gpt2-大"])
def test_another_size_or_version_is_not_taken_for_a_preset(typed):
    with pytest.raises(lr.UsageError, match="unknown file or preset"):
        read_architecture(typed)


def test_a_key_that_sizes_other_families_is_not_ignored_in_silence():
    said = " ".join(
        lr.serve(LLAMA | {"num_experts": 8, "qkv_bias": True, "kv_lora_rank": 0}).warnings
    )
    assert "num_experts=8, qkv_bias=True." in said
    assert not lr.serve(LLAMA | {"rope_theta": 1e4, "pad_token_id": 3}).warnings
    with pytest.raises(lr.UsageError, match="num_experts=128"):
        lr.serve("gemma-4-26b-a4b", set={"model_type": "gemma3"})


def test_a_nested_config_takes_its_classs_sizes_with_a_note():
    plan = lr.serve({"model_type": "llava", "text_config": {"vocab_size": 32064}})
    assert plan.parameters == PARAMETERS["llama-2-7b"] + 2 * 64 * 4096
    assert "hidden_size=4096" in " ".join(plan.warnings)


def test_gemma_4s_layers_are_read_as_transformers_saves_them():
    published = presets()["gemma-4-31b"]
    saved = {key: value for key, value in published.items() if "global" not in key}
    full = {"head_dim": 512, "num_key_value_heads": 4}
    saved["per_layer_config"] = {f"{layer:02}": full for layer in range(5, 60, 6)}
    assert lr.serve(saved).parameters == 30_697_345_280
    with pytest.raises(lr.UsageError, match="per_layer_config"):
        lr.serve(saved | {"per_layer_config": {"5": {"intermediate_size": 8}}})


def test_an_unknown_family_hands_on_its_config():
    with pytest.raises(UnknownFamily) as caught:
        read_architecture(LLAMA | {"model_type": "novel"}, {"vocab_size": "8"})
    assert caught.value.source.values["hidden_size"] == 64
    assert caught.value.changes == {"vocab_size": 8}


@pytest.mark.parametrize("name", ["model.gguf", "renamed.bin"])
def test_a_gguf_file_is_named_as_such(tmp_path, name):
    (tmp_path / name).write_bytes(b"GGUF\3\0\0\0" + bytes(100))
    for ask in (lr.serve, lr.plan):
        with pytest.raises(lr.FileError, match="GGUF file"):
            ask(tmp_path / name)
