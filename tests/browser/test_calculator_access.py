"""The calculator by keyboard, on a phone, and with names that are not plain."""

import pytest

from support import pages
from support.calculator import DROP, PHONE
from support.pages import HOSTILE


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
