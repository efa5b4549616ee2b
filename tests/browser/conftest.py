"""Pages in headless Chromium. Any error in the console, and any request, fails the test."""

import itertools
import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

NAMES = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture(scope="session")
def browser():
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)
    if path is None:
        pytest.exit("These tests need Chromium. Install it, or set CHROMIUM to its path.", 2)
    with sync_playwright() as playwright:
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


@pytest.fixture
def show(browser, tmp_path):
    """Opens a result, or a whole page of HTML. Options are those of Playwright's contexts."""
    complaints, contexts, numbers = [], [], itertools.count()

    def open_page(result, **options):
        path = tmp_path / f"{next(numbers)}.html"
        if isinstance(result, str):
            path.write_text(result, "utf-8")
        else:
            result.write_html(path)
        contexts.append(browser.new_context(offline=True, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(15_000)
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error.stack))
        page.on(
            "request", lambda r: r.url in (path.as_uri(), "about:blank") or complaints.append(r.url)
        )
        page.goto(path.as_uri())
        for frame in page.frames if options.get("java_script_enabled", True) else ():
            frame.wait_for_selector("#unscripted", state="detached")
        return Report(page)

    yield open_page
    for context in contexts:
        context.close()
    assert complaints == []
