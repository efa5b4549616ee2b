"""What the calculator keeps and forgets: its address, its tabs, a pin and late answers."""

import json
import threading

import pytest

import liverange as lr
from liverange.support.progress import report_progress
from liverange.ui.answers import Question

from support.calculator import running
from support.pages import LLAMA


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


def test_a_server_that_has_gone_is_told(calculator):
    with running() as own:
        page = calculator(at=own, expected=["ERR_"])
        page.page.route("**/answer", lambda route: route.abort())
        page.set(batch=2)
        assert "does not answer" in page.text("#trouble")
        page.page.unroute("**/answer")
        page.set(batch=3)
        assert page.figure("peak_bytes") == lr.train("tiny", batch=3, seq=64).peak_bytes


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


def test_the_pinned_table_lists_only_what_changed(calculator):
    page = calculator("mode=train&model=tiny&seq=1024&budget=2GiB")
    page.click("Pin to compare")
    page.set(batch=1, seq="1k", budget="2048MiB", optimizer="adamw")
    assert "Change a setting to compare" in page.text("#pinned")
    page.set(batch=2)
    assert page.text("#pinned tbody tr:has(code)") == "batch 1 2"
