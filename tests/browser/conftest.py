"""Pages in a headless browser. Any error in the console, and any stray request, fails the test."""

import itertools
import json
import os
import shlex
import shutil

import pytest
from playwright.sync_api import sync_playwright

from liverange.cli.main import main

from support.calculator import running

NAMES = ("chromium", "chromium-browser", "google-chrome")
FIREFOX = os.environ.get("FIREFOX")
"""The path of a Firefox to use in Chromium's place."""
PATIENCE_MS = 60_000


@pytest.fixture(autouse=True)
def few_stops(monkeypatch):
    """So that a page is quick to make, and the same on a machine of any speed."""
    monkeypatch.setattr("liverange.report.charts.stops.MOST_PLANS", 12)
    monkeypatch.setattr("liverange.report.charts.stops.CPU_SECONDS", 1000)


@pytest.fixture(scope="session")
def browser():
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)
    if not (path or FIREFOX):
        pytest.exit("These tests need Chromium. Install it, or set CHROMIUM to its path.", 2)
    with sync_playwright() as playwright:
        if FIREFOX:
            launched = playwright.firefox.launch(
                channel="moz-firefox",
                executable_path=FIREFOX,
                # Playwright loses track of a page that comes back from this cache.
                firefox_user_prefs={"browser.sessionhistory.max_total_viewers": 0},
            )
        else:
            launched = playwright.chromium.launch(executable_path=path)
        yield launched
        launched.close()


class Report:
    """A page, read as its reader would read it."""

    def __init__(self, page):
        self.page = page

    def set(self, **dims):
        for name, value in dims.items():
            field = self.page.get_by_label(f"{name}, exactly")
            field.fill(str(value))
            field.press("Enter")

    def sizes(self, selector):
        """The exact byte counts behind the sizes that are shown there."""
        found = self.page.locator(f"{selector} data")
        return list(map(int, found.evaluate_all("all => all.map(data => data.value)")))

    def figure(self, key):
        return next(iter(self.sizes(f"[data-figure={key}]")), None)

    def text(self, selector):
        return " ".join(" ".join(self.page.locator(selector).all_inner_texts()).split())

    def rows(self, view):
        rows = self.page.locator(f"[data-view={view}] tbody tr")
        return rows.evaluate_all("all => all.map(row => [...row.cells].map(c => c.textContent))")

    def parts(self, selector):
        items = self.page.locator(f"{selector} li[data-category]")
        read = "all => all.map(li => [li.dataset.category, li.querySelector('data').value])"
        return {category: int(size) for category, size in items.evaluate_all(read)}

    @property
    def command(self):
        return self.page.locator(".command-line code").first.text_content()

    def cut_off(self):
        """Texts that end in an ellipsis, or that only scrolling sideways shows."""
        return self.page.locator("main *:not(pre, pre *, svg *, .tile *, .lanes *)").evaluate_all(
            """all => all
              .filter(e => e.checkVisibility() && !e.matches("input, select, .tile"))
              .filter(e => e.getBoundingClientRect().right > innerWidth || (
                getComputedStyle(e).overflowX !== "visible" && e.scrollWidth > e.clientWidth + 1))
              .map(e => e.textContent.slice(0, 60))"""
        )

    def overlapping_labels(self):
        return self.page.locator(".chart svg text.haloed").evaluate_all(
            """all => all.flatMap((a, index) => all.slice(0, index).filter(b => {
              const [p, q] = [a, b].map(e => e.getBBox());
              return a.ownerSVGElement === b.ownerSVGElement && p.x < q.x + q.width &&
                q.x < p.x + p.width && Math.abs(p.y - q.y) < 12;
            }).map(b => [a.textContent, b.textContent]))"""
        )

    @property
    def fits(self):
        kind = self.page.locator(".verdict").first.get_attribute("class")
        return True if "good" in kind else False if "bad" in kind else None


class Calculator(Report):
    """The calculator, used by its fields' names. Each action waits for the whole answer."""

    def field(self, name):
        controls = "select, textarea, input[type=text], input[type=checkbox]"
        found = self.page.locator(f"[data-field='{name}']").locator(controls).first
        found.evaluate("field => field.closest('details')?.setAttribute('open', '')")
        return found

    def set(self, **settings):
        for name, value in settings.items():
            field = self.field(name)
            if value is True:
                field.check()
            elif field.evaluate("field => field.tagName") == "SELECT":
                field.select_option(str(value))
            else:
                field.fill(str(value))
                field.blur()
        self.settle()

    def click(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()
        self.settle()

    def settle(self):
        done = "#result:is([data-state=current], [data-state=failed]) #progress:empty"
        self.page.wait_for_selector(done, state="attached")

    def error(self, name):
        return self.text(f"[data-field='{name}'] .error")


@pytest.fixture
def visit(browser):
    """Opens an address. Options are those of Playwright's contexts."""
    complaints, contexts = [], []

    def open_page(address, own, expected=(), **options):
        if FIREFOX:  # Playwright cannot ask these of a stock Firefox.
            if options.get("color_scheme") == "dark" or "java_script_enabled" in options:
                pytest.skip("needs Chromium's emulation")
            options["color_scheme"] = "no-override"
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.set_default_timeout(PATIENCE_MS)

        def complain(text):
            if not any(words in text for words in expected):
                complaints.append(text)

        allowed = (own, "about:blank", "data:", "blob:")
        page.on("console", lambda message: complain(message.text))
        page.on("pageerror", lambda error: complain(error.stack))
        page.on("request", lambda r: r.url.startswith(allowed) or complain(r.url))
        page.goto(address)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert complaints == []


@pytest.fixture
def show(visit, tmp_path):
    """Opens a result, or a whole page of HTML."""
    numbers = itertools.count()

    def open_page(result, **options):
        path = tmp_path / f"{next(numbers)}.html"
        if isinstance(result, str):
            path.write_text(result, "utf-8")
        else:
            result.write_html(path)
        page = visit(path.as_uri(), path.as_uri(), offline=not FIREFOX, **options)
        for frame in page.frames if options.get("java_script_enabled", True) else ():
            frame.wait_for_selector("#unscripted", state="detached")
        return Report(page)

    return open_page


@pytest.fixture(scope="session")
def server():
    with running() as started:
        yield started


@pytest.fixture
def calculator(visit, server):
    """Opens the calculator at the settings of an address."""

    def open_page(address="mode=train&model=tiny&seq=64", at=server, **options):
        opened = Calculator(visit(f"{at.url}#{address}", at.url, **options))
        opened.settle()
        return opened

    return open_page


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
