"""How the calculator makes a job fit: advice, a search, and a shrunk model."""

import threading

import pytest

import liverange as lr
from liverange.support.progress import report_progress

from support import pages
from support.calculator import PHONE, TENSORS
from support.pages import EXAMPLES
from support.textbook import TENSORS_ONLY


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
