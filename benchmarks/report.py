"""The size of the HTML report of a large graph, and how long a browser takes over it.

    python benchmarks/report.py [--nodes 1000 100000]

It needs the `browser` extra, and Chromium on PATH. The graphs are those of scale.py. Times are
CPU seconds: Python's for writing a page, and those of the browser's main thread for the rest.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright
from scale import write_model

import liverange as lr

DIMS = {"batch": 8, "seq": 512}
NEXT_FRAME = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def browser_seconds(browser: Browser, path: Path) -> tuple[float, float]:
    """To open the page, and to redraw it once: after a slider moves, or the arena zooms."""
    page = browser.new_page()
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})

    def seconds() -> float:
        page.evaluate(NEXT_FRAME)
        metrics = session.send("Performance.getMetrics")["metrics"]
        return next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

    page.goto(path.as_uri(), timeout=0)
    page.wait_for_selector("#unscripted", state="detached", timeout=0)
    control = page.locator("input[type=range], .map").first
    control.focus()
    opened = seconds()
    page.keyboard.press("ArrowRight")
    redrawn = seconds()
    page.close()
    return opened, redrawn - opened


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, nargs="*", default=[1_000, 100_000])
    sizes = parser.parse_args().nodes
    print("| Nodes | Command | Page | Writing it | Opening it | A redraw |")
    print("|---:|---|---:|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        model, path = Path(folder, "model.onnx"), Path(folder, "page.html")
        for size in sizes:
            nodes, graph = write_model(model, size), lr.load(model)
            for command, run in {
                "analyze": lr.plan,
                "compare": lr.compare,
                "pack": lr.pack,
            }.items():
                result = run(graph, DIMS, time_limit=1)
                str(result)  # A command prints this with or without --html.
                start = time.process_time()
                result.write_html(path)
                times = (time.process_time() - start, *browser_seconds(browser, path))
                cells = " | ".join(f"{seconds:.2f} s" for seconds in times)
                megabytes = path.stat().st_size / 1e6
                print(f"| {nodes:,} | `{command}` | {megabytes:.2f} MB | {cells} |", flush=True)


if __name__ == "__main__":
    main()
