"""The calculator, as a user meets it. Its figures are those of the command that it shows."""

import json
import shlex
import threading

import pytest

import liverange as lr
from liverange.cli.main import main
from liverange.support.progress import report_progress
from liverange.ui.answers import Question

from support import pages
from support.calculator import running
from support.pages import EXAMPLES, HOSTILE, LLAMA
from support.textbook import TENSORS_ONLY

TENSORS = "allocator=none&overhead=0"
PHONE = {"width": 390, "height": 760}
DROP = """([name, bytes]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
  const event = new Event("drop", { bubbles: true, cancelable: true });
  document.body.dispatchEvent(Object.assign(event, { dataTransfer }));
}"""


@pytest.fixture
def agrees(capsys):
    """Holds the page to the command that it shows, and gives that command's JSON."""

    def check(page):
        main([*shlex.split(page.command)[1:], "--json"])
        printed = json.loads(capsys.readouterr().out)
        peak = printed["peak_bytes"]
        assert page.figure("peak_bytes") == peak
        assert page.sizes(".trail") == page.sizes(".alive h3") == [peak]
        assert printed["peak_step"]["node"] in page.text(".alive h3")
        assert sum(page.parts(".meter").values()) == peak
        if printed["allocator"] != "none":
            assert page.figure("reserved_bytes") == printed["reserved_bytes"]
            assert page.sizes(".required") == [printed["required_bytes"]]
        if "fits" in printed:
            assert page.fits == printed["fits"]
        return printed

    return check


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


def test_the_address_holds_the_settings_for_reload_and_back(calculator, agrees):
    page = calculator()
    first = page.command
    page.field("batch").press_sequentially("128")
    page.field("batch").press("Enter")
    page.settle()
    second = page.command
    page.click("Serving")
    page.page.reload()
    page.settle()
    assert page.command == "liverange serve tiny --batch 128 --seq 64"
    for command, typed in ((second, "128"), (first, "")):
        page.page.go_back()
        page.page.wait_for_function(
            "command => document.querySelector('#command code').textContent === command",
            arg=command,
        )
        page.settle()
        assert page.field("batch").input_value() == typed
        agrees(page)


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


def test_a_slow_answer_shows_progress_and_never_replaces_a_newer_one(
    calculator, agrees, monkeypatch
):
    plan, release = Question.plan, threading.Event()

    def slowly(question):
        if question.settings.texts["batch"] == "7":
            report_progress("Thinking hard")
            release.wait(60)  # As work that cannot be ended half way.
        return plan(question)

    monkeypatch.setattr(Question, "plan", slowly)
    page = calculator()
    page.page.evaluate("""() => {
      window.seen = [];
      const headline = () => document.querySelector(".headline").textContent;
      new MutationObserver(() => seen.push(headline()))
        .observe(document.getElementById("answer"), { childList: true, subtree: true });
    }""")
    page.field("batch").fill("7")
    page.page.get_by_text("Thinking hard").wait_for()
    assert page.page.locator("#shown").evaluate("e => getComputedStyle(e).opacity") != "1"
    assert page.page.locator("#pin").get_attribute("aria-disabled") == "true"
    page.field("batch").fill("9")
    release.set()
    page.settle()
    assert agrees(page)["dims"]["batch"] == 9
    assert all("batch=9" in headline for headline in page.page.evaluate("seen"))


def test_a_dragged_slider_ends_on_its_own_answer_as_one_step_of_history(calculator, agrees):
    page = calculator()
    slider, mouse = page.page.get_by_label("Sequence length, slider"), page.page.mouse
    box, steps = slider.bounding_box(), page.page.evaluate("history.length")
    mouse.move(box["x"] + 4, box["y"] + box["height"] / 2)
    mouse.down()
    mouse.move(box["x"] + box["width"] * 0.7, box["y"] + box["height"] / 2, steps=12)
    mouse.up()
    page.settle()
    assert slider.bounding_box() == box
    assert agrees(page)["dims"]["seq"] == int(page.field("seq").input_value()) > 2048
    assert page.page.evaluate("history.length") == steps + 1


def test_a_pinned_result_is_compared_with_the_next(calculator):
    page = calculator()
    page.click("Pin to compare")
    page.set(batch=16)
    page.page.locator("[data-field=offload]").get_by_label("optimizer").dispatch_event("click")
    page.page.reload()
    page.settle()
    before, now = (
        lr.train("tiny", batch=1, seq=64),
        lr.train("tiny", batch=16, seq=64, offload="optimizer"),
    )
    assert page.sizes("#pinned tr:has-text('On the host')") == [0, now.host_bytes, now.host_bytes]
    for label, key in (("Peak", "peak_bytes"), ("Required", "required_bytes")):
        sizes = [getattr(plan, key) for plan in (before, now)]
        assert page.sizes(f"#pinned tr:has(b:text-is('{label}'))") == [*sizes, sizes[1] - sizes[0]]
    assert page.text("#pinned tbody tr:first-child") == "batch 1 16"
    page.click("Go back to the pinned settings")
    assert page.figure("peak_bytes") == before.peak_bytes
    page.click("Unpin")
    assert not page.page.locator("#pinned").is_visible()


def test_advice_can_be_applied(calculator, agrees):
    budget = lr.train("tiny", batch=8, seq=512, recompute="full").peak_bytes
    page = calculator(f"mode=train&model=tiny&batch=8&seq=512&budget={budget}&{TENSORS}")
    assert page.fits is False
    page.click("Apply --recompute full")
    assert agrees(page)["fits"] is True
    assert page.field("recompute").input_value() == "full"


@pytest.mark.parametrize("viewport", [{"width": 1280, "height": 720}, PHONE])
def test_make_it_fit_applies_the_best_layout_and_offers_others(calculator, agrees, viewport):
    page = calculator(
        f"mode=train&model=tiny&batch=8&seq=512&budget=24MiB&{TENSORS}", viewport=viewport
    )
    assert page.fits is False
    page.click("Make it fit")
    found = lr.fit("tiny", devices=1, global_batch=8, seq=512, budget="24MiB", **TENSORS_ONLY)
    printed = agrees(page)
    assert (printed["fits"], printed["peak_bytes"]) == (True, found.layouts[0].peak_bytes)
    assert printed["dims"]["batch"] * printed["settings"]["microbatches"] == 8
    page.page.locator("#layouts").get_by_text("Apply", exact=True).first.click()
    page.settle()
    assert agrees(page)["peak_bytes"] == found.layouts[1].peak_bytes
    assert page.cut_off() == []

    page.field("devices").fill("none")
    page.click("Search again")
    assert "whole number" in page.error("devices")
    page.field("devices").fill("4")
    page.field("devices").press("Enter")
    page.settle()
    best = lr.fit(
        "tiny", devices=4, global_batch=8, seq=512, budget="24MiB", **TENSORS_ONLY
    ).layouts[0]
    assert agrees(page)["peak_bytes"] == best.peak_bytes
    assert f"each of {best.devices} devices" in page.text("#title")
    page.page.locator("#layouts summary").click()
    assert f"--nproc-per-node {best.devices}" in page.text("#layouts pre")
    page.set(seq=256)
    assert not page.page.locator("#layouts").is_visible()


def test_a_search_that_finds_nothing_or_is_overtaken_changes_nothing(calculator, monkeypatch):
    page = calculator("mode=serve&model=tiny&seq=64&budget=300KiB")
    command = page.command
    page.click("Make it fit")
    assert "No layout fits on one device" in page.text("#layouts")
    assert page.command == command
    fit, release = lr.fit, threading.Event()

    def slowly(*args, **options):
        report_progress("Looking hard")
        release.wait(60)
        return fit(*args, **options)

    monkeypatch.setattr(lr, "fit", slowly)
    page.field("devices").fill("8")
    page.field("devices").press("Enter")
    page.page.get_by_text("Looking hard").wait_for()
    page.field("seq").fill("32")
    release.set()
    page.settle()
    assert page.command == command.replace("64", "32")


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


def test_by_keyboard_alone(calculator, agrees):
    page = calculator()
    keyboard = page.page.keyboard

    def tab_to(selector):
        for _ in range(40):
            keyboard.press("Tab")
            if page.page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        pytest.fail(f"Tab does not reach {selector}")

    tab_to("[data-field=device] select")
    keyboard.press("ArrowDown")
    tab_to("[data-field=batch] [type=range]")
    keyboard.press("ArrowRight")
    tab_to("details:has([data-field=lora]) summary")
    keyboard.press("Enter")
    tab_to("[data-field=lora] input")
    keyboard.type("4\n")
    page.settle()
    assert page.page.evaluate("document.activeElement.value") == "4"
    printed = agrees(page)
    assert (printed["dims"]["batch"], printed["settings"]["lora"], printed["fits"]) == (2, 4, True)
    tab_to("#pin")
    keyboard.press("Enter")
    assert page.page.locator("#pinned").is_visible()
    tab_to("[data-view=timeline] .chart")
    keyboard.press("Home")
    assert page.text(".alive h3").startswith("At step 0")


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("mode", ["train", "serve"])
def test_on_a_phone_the_verdict_stays_in_sight_and_nothing_is_cut_off(calculator, mode, scheme):
    address = f"mode={mode}&model=tiny&seq=512&budget=1MiB"
    page = calculator(address, viewport=PHONE, color_scheme=scheme)
    page.click("Pin to compare")
    page.page.locator("#fields details").evaluate_all("all => all.forEach(d => d.open = true)")
    page.set(batch=64)
    page.field("batch").scroll_into_view_if_needed()
    brief = page.page.locator("#brief")
    assert "does not fit" in brief.inner_text()
    assert brief.bounding_box()["y"] < PHONE["height"]
    assert page.cut_off() == page.overlapping_labels() == []
    brief.click()
    assert 0 < page.page.locator(".verdict").bounding_box()["y"] < PHONE["height"] / 2


def test_names_stay_text(calculator):
    name = HOSTILE[1]
    model = pages.decoder()
    model.graph.node[0].name = model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    page = calculator(f"mode=train&model={name}")
    assert repr(name) in page.text("#trouble")
    page.page.evaluate(DROP, ["odd.onnx", list(model.SerializeToString())])
    page.page.wait_for_selector("#shown")
    assert name in page.text("#fields label")
    assert page.page.locator("img").count() == 0


def test_a_server_that_has_gone_is_told(calculator):
    with running() as own:
        page = calculator(at=own, expected=["ERR_"])
        page.page.route("**/answer", lambda route: route.abort())
        page.set(batch=2)
        assert "does not answer" in page.text("#trouble")
        page.page.unroute("**/answer")
        page.set(batch=3)
        assert page.figure("peak_bytes") == lr.train("tiny", batch=3, seq=64).peak_bytes


@pytest.mark.firefox
def test_tabbing_through_the_form_leaves_the_verdict_in_the_window(calculator):
    page = calculator(
        "mode=train&model=tiny&device=t4-16gb", viewport={"width": 1280, "height": 720}
    )
    page.page.locator("#fields details").evaluate_all("all => all.forEach(d => d.open = true)")
    page.field("precision").focus()
    for _ in range(30):
        page.page.keyboard.press("Tab")
    assert page.page.evaluate("[document.activeElement.form?.id, scrollY]") == ["form", 0]


def test_a_second_config_starts_afresh_and_a_field_supplies_a_missing_key(calculator):
    page = calculator("mode=train&model=config.json&seq=16")
    page.set(config=json.dumps(LLAMA))
    page.set(**{"set.num_hidden_layers": 1})
    deeper = LLAMA | {"num_hidden_layers": 6}
    page.set(config=json.dumps(deeper))
    assert f"{lr.train(deeper).parameters:,} parameters" in page.text("#title")
    assert "--set" not in page.command
    page.set(config=json.dumps({k: v for k, v in LLAMA.items() if k != "hidden_size"}))
    assert "has no 'hidden_size'" in page.text("#trouble")
    page.set(**{"set.hidden_size": 128})
    assert f"{lr.train(LLAMA).parameters:,} parameters" in page.text("#title")


@pytest.mark.firefox
def test_the_tabs_keep_the_job_and_a_cleared_budget_gives_the_device_back(calculator):
    page = calculator("mode=train&model=tiny&seq=64&lora=4&device=t4-16gb")
    job = set(page.command.split())
    for tab in ("Exported model", "Serving", "Training"):
        page.click(tab)
    assert set(page.command.split()) == job
    page.set(budget=24)
    assert "24GiB" in page.error("budget")
    page.set(budget="24GiB")
    assert "--device" not in page.command
    page.set(budget="")
    assert set(page.command.split()) == job


@pytest.mark.parametrize("mode", ["train", "serve"])
def test_what_is_being_typed_stays_out_of_a_bookmark(calculator, mode):
    page = calculator()
    page.field("batch").press_sequentially("77")
    page.page.evaluate(f"location.hash = 'mode={mode}&model=tiny&seq=32'")
    page.page.wait_for_selector("#command:has-text('seq 32')")
    page.field("seq").focus()
    page.settle()
    assert "77" not in page.page.url.partition("#")[2] + page.command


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


def test_the_pinned_table_lists_only_what_changed(calculator):
    page = calculator("mode=train&model=tiny&seq=1024&budget=2GiB")
    page.click("Pin to compare")
    page.set(batch=1, seq="1k", budget="2048MiB", optimizer="adamw")
    assert "Change a setting to compare" in page.text("#pinned")
    page.set(batch=2)
    assert page.text("#pinned tbody tr:has(code)") == "batch 1 2"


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


@pytest.mark.parametrize("name", ["wide.onnx", "wake_words.tflite"])
def test_make_it_fit_shrinks_an_exported_model_to_download(calculator, name, tmp_path):
    path, dims = EXAMPLES / name, {}
    if name.endswith(".onnx"):
        path, dims = tmp_path / name, {"rows": 8192}
        path.write_bytes(pages.feed_forward().SerializeToString())
    budget = lr.plan(path, dims, budget="1GiB").required_bytes * 9 // 10
    page = calculator(f"mode=analyze&budget={budget}")
    page.page.locator("[data-field=file] input").set_input_files(path)
    page.page.wait_for_selector("#shown")
    page.set(**{f"dims.{dim}": size for dim, size in dims.items()})
    assert page.fits is False
    page.click("Make it fit")
    with page.page.expect_download() as saving:
        page.page.get_by_role("link", name="Download").click()
    saving.value.save_as(saved := tmp_path / saving.value.suggested_filename)
    plan = lr.plan(saved, dims, budget=budget)
    assert (saved.suffix, plan.fits) == (path.suffix, True)
    assert page.sizes("#layouts .headline") == [plan.required_bytes]
    assert page.page.locator("#layouts .timelines path").count() == 2
    assert "liverange-" not in page.text("#layouts")  # The folder of the copies.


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
