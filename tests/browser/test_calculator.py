"""The calculator, as a user meets it. Its figures are those of the command that it shows."""

import json

import pytest

import liverange as lr

from support import pages
from support.calculator import DROP, TENSORS
from support.pages import EXAMPLES, LLAMA


def test_the_first_screen_answers_a_question(calculator, agrees):
    page = calculator("", viewport={"width": 1280, "height": 720})
    assert agrees(page)["parameters"] == 8_030_261_248
    in_view = page.page.locator("#fields .field:visible")
    assert in_view.count() == 5
    for element in (in_view.last, page.page.locator(".verdict"), page.page.locator("#command")):
        box = element.bounding_box()
        assert box["y"] + box["height"] < 720


def test_training_follows_every_kind_of_field(calculator, agrees):
    page, peaks = calculator("mode=train&model=tiny&seq=64&set.num_hidden_layers=8"), set()
    for settings in (
        {"device": "t4-16gb", "batch": "4k"},
        {"framework": "trainer", "precision": "autocast", "optimizer": "sgd"},
        {"recompute": "full", "dp": 4, "zero": 3, "cp": 2},
        {"lora": 8, "weights": "nf4"},
        {"framework": "textbook", "zero": "", "tp": 2, "sequence_parallel": True},
        {"pp": 2, "microbatches": 4, "budget": "64MiB"},
    ):
        page.set(**settings)
        printed = agrees(page)
        for name in settings.keys() - {"device", "batch", "budget"}:
            assert settings[name] in ("", printed["settings"][name])
        assert page.parts(".meter") == {k: size for k, size in printed["at_peak"].items() if size}
        assert page.figure("saved_bytes") == printed["saved_bytes"]
        peaks.add(printed["peak_bytes"])
    assert len(peaks) == 6
    assert "--device" not in page.command
    assert page.sizes("[data-view=stages]") == [s["peak_bytes"] for s in printed["stages"]]
    page.page.locator("[data-field=lora_targets]").get_by_label("down").check()
    page.settle()
    assert agrees(page)["settings"]["lora_targets"] == [
        *printed["settings"]["lora_targets"],
        "down",
    ]


def test_serving_has_its_bars_and_its_frontier(calculator, agrees):
    page = calculator(f"mode=serve&model=tiny&seq=64&budget=1MiB&{TENSORS}")
    for settings in (
        {"batch": 3},
        {"seq": 200},
        {"kv_dtype": "fp8", "chunk": 16},
        {"budget": "2GiB", "kernels": "vllm", "utilization": 0.9},
        {"utilization": "", "weights": "fp32"},
    ):
        page.set(**settings)
        printed = agrees(page)
        rows = printed["precisions"]
        assert page.sizes("[data-view=precisions]") == [row["peak_bytes"] for row in rows]
        marks = page.page.locator("[data-view=precisions] .mark").all_inner_texts()
        assert marks == ["fits" if row["fits"] else "does not fit" for row in rows]
        assert [row[1].rstrip("*") for row in page.rows("frontier")] == [
            f"{point['max_seq']:,}" if point["max_seq"] else "-" for point in printed["frontier"]
        ]
        assert page.figure("kv_cache_bytes") == printed["kv_cache_bytes"]


def test_a_models_own_numbers_and_a_config(calculator, agrees, tmp_path, monkeypatch):
    page = calculator("mode=train&model=gpt2&seq=16")
    assert page.field("set.n_embd").get_attribute("placeholder") == "768"
    numbers = {"n_layer": 3, "n_embd": 64, "n_head": 4, "n_inner": 96, "vocab_size": 100}
    page.set(**{f"set.{k}": v for k, v in (numbers | {"activation_function": "relu"}).items()})
    layer = 4 * 64 * 64 + 4 * 64 + 2 * 64 * 96 + 96 + 64 + 4 * 64
    assert agrees(page)["parameters"] == 3 * layer + (100 + 1024 + 2) * 64

    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    page.set(model="config.json")
    assert "Paste a config.json" in page.text("#trouble")
    page.set(config=json.dumps(LLAMA, indent=2))
    assert agrees(page)["parameters"] == lr.train(LLAMA).parameters
    wider = LLAMA | {"hidden_size": 256}
    (tmp_path / "config.json").write_text(json.dumps(wider))
    page.page.evaluate(DROP, ["config.json", list(json.dumps(wider).encode("utf-16"))])
    page.page.wait_for_url(lambda url: url.count("256") > 1)
    page.page.reload()
    page.settle()
    assert agrees(page)["parameters"] == lr.train(wider).parameters


def test_an_onnx_file_with_a_field_for_each_dimension(calculator, agrees, monkeypatch):
    monkeypatch.chdir(EXAMPLES)
    page = calculator()
    page.click("Exported model")
    assert "Choose an ONNX or .tflite file" in page.text("#trouble")
    page.page.locator("[data-field=file] input").set_input_files(EXAMPLES / "encoder.onnx")
    page.page.wait_for_selector("[data-field='dims.seq']")
    page.set(**{"dims.batch": 8, "dims.seq": "batch*64"}, budget="600MiB")
    assert agrees(page)["dims"] == {"batch": 8, "seq": 512}
    page.set(target="onnxruntime")
    page.page.reload()
    page.settle()
    assert agrees(page)["target"] == "onnxruntime"
    page.page.evaluate(DROP, ["broken.onnx", [8, 9, 58, 200]])
    page.page.wait_for_selector("[data-field=file] .error:not(:empty)")
    assert page.error("file").startswith("broken.onnx is truncated")


def test_a_bad_value_is_explained_beside_its_field(calculator, agrees):
    page = calculator()
    page.set(batch="-1", seq="long")
    assert all("must be a whole number" in page.error(name) for name in ("batch", "seq"))
    assert page.page.locator("#shown").evaluate("shown => shown.inert")
    page.set(batch=2, seq=8)
    page.set(**{"set.num_attention_heads": 7})
    assert "7 heads do not divide" in page.error("set.num_attention_heads")
    assert page.error("batch") == ""
    page = calculator("mode=train&model=tiny&tp=3&colour=red")
    page.click("Leave out colour")
    assert page.page.locator("[data-field=tp] .error").is_visible()
    assert page.page.locator("[data-field=tp] input").get_attribute("aria-invalid") == "true"
    page.click("Go to Tensor parallel")
    page.page.keyboard.press("Control+a")
    page.page.keyboard.type("2")
    page.settle()
    assert agrees(page)["settings"]["tp"] == 2
    assert page.text(".error, #trouble:visible") == ""


def test_the_saved_page_has_sliders_and_the_same_figures(calculator, show, browser):
    if browser.browser_type.name == "firefox":
        pytest.skip("a stock Firefox saves the file, and does not tell Playwright")
    page = calculator()
    with page.page.expect_download() as saving:
        page.click("Save the page")
    assert saving.value.suggested_filename == "tiny-train.html"
    saved = show(saving.value.path().read_text("utf-8"))
    assert saved.figure("required_bytes") == page.figure("required_bytes")
    saved.set(batch=5)
    assert saved.figure("peak_bytes") == lr.train("tiny", batch=5, seq=64).peak_bytes


@pytest.mark.firefox
def test_a_newcomer_finds_lora_and_checkpointing_by_name(calculator, agrees):
    page = calculator("mode=train&model=tiny&seq=64&device=rtx4090-24gb")

    def press(name):
        page.page.locator(".switches").get_by_label(name, exact=True).click()
        page.settle()
        settings = agrees(page)["settings"]
        return settings["lora"], settings["weights"] == "nf4", settings["recompute"]

    assert press("QLoRA") == (16, True, "none")
    assert press("Gradient checkpointing") == (16, True, "full")
    assert press("QLoRA") == (16, False, "full")
    assert press("LoRA") == (0, False, "full")
    assert page.field("max").locator("option").all_text_contents() == ["none", "batch", "seq"]
    page.set(max="batch")
    assert f"The largest batch is {agrees(page)['max']['value']:,}." in page.text(".remark")


@pytest.mark.firefox
def test_the_command_for_a_file_runs_whatever_its_name(calculator, agrees, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "my model's (1).onnx"
    path.write_bytes(pages.decoder().SerializeToString())
    page = calculator("mode=analyze&budget=1GiB")
    page.page.locator("[data-field=file] input").set_input_files(path)
    page.page.wait_for_selector("[data-field='dims.seq']")
    assert page.field("max").locator("option").all_text_contents() == ["none", "past", "seq"]
    page.settle()
    agrees(page)


def test_trl_and_an_evaluation_that_sets_the_peak(calculator):
    page = calculator("mode=train&model=tiny&seq=64&device=h100-80gb")
    page.set(framework="trl")
    assert page.page.locator(".switches").get_by_label("Gradient checkpointing").is_checked()
    assert "under TRL" in page.text(".verdict")
    page.set(framework="", eval_batch=256)
    plan = lr.train("tiny", batch=1, seq=64, device="h100-80gb", eval_batch=256)
    assert page.text(".headline").startswith("Peak in the evaluation")
    assert page.figure("peak_bytes") == plan.peak_bytes > page.sizes(".meter .size")[0]
    assert page.sizes(".required") == [plan.required_bytes]
