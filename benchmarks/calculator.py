"""How long the calculator takes to show a change for Llama-3-8B, and where that time goes.

    python benchmarks/calculator.py [--changes 9]

It needs the `browser` extra, and Chromium on PATH. "Shown" is the clock's time from a field's event
to the frame after it is drawn: first the peak and the charts, then the verdict. The other columns
are CPU time, which a busy machine changes less. The peer is `train` or `serve` called directly,
for `peak_bytes` and then `required_bytes`. All are medians.
"""

import argparse
import gc
import json
import shutil
import statistics
import sys
import threading
import time
from contextlib import suppress
from urllib.parse import urlencode

from playwright.sync_api import Browser, sync_playwright

import liverange as lr
from liverange.ui.answers import Calculator
from liverange.ui.library import Library
from liverange.ui.server import Server
from liverange.ui.settings import Settings
from liverange.ui.worker import Asker

H100 = {"device": "h100-80gb"}
CASES = {
    "train": ("train", {}),
    "train, a device": ("train", H100),
    "train, FSDP on 8 devices": ("train", H100 | {"framework": "pytorch", "dp": "8", "zero": "3"}),
    "serve": ("serve", {}),
    "serve, a device": ("serve", H100),
    "serve, vLLM's pool": ("serve", H100 | {"kernels": "vllm", "utilization": "0.9"}),
}
CHANGE = """seq => new Promise(done => {
  const field = document.querySelector("[data-field=seq] input[type=text]");
  const result = document.getElementById("result");
  const start = performance.now();
  const frame = () => new Promise(shown => requestAnimationFrame(() => setTimeout(shown)))
    .then(() => (performance.now() - start) / 1000);
  let tensors;
  field.value = seq;
  field.dispatchEvent(new Event("change"));
  new MutationObserver((_, observer) => {
    if (result.dataset.state !== "busy") tensors ??= frame();
    if (result.dataset.state !== "current") return;
    observer.disconnect();
    done(Promise.all([tensors, frame()]));
  }).observe(result, { attributes: true });
})"""
SETTLED = "[data-state=current] #progress:empty"


def in_browser(browser: Browser, url: str, lengths: list[int]) -> list[tuple[float, ...]]:
    page = browser.new_page(viewport={"width": 1360, "height": 900})
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})

    def busy() -> float:
        metrics = session.send("Performance.getMetrics")["metrics"]
        return next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

    page.goto(url)
    times = []
    for seq in lengths:
        page.wait_for_selector(SETTLED, state="attached", timeout=0)
        before = busy()
        times.append((*page.evaluate(CHANGE, seq), busy() - before))
    page.close()
    return times


class Stopwatch(Asker):
    """Notes when each message is ready, and drops the slow sections."""

    def __init__(self) -> None:
        super().__init__(serial=0)
        self.start, self.times = time.thread_time(), {}

    def send(self, **message: object) -> None:
        json.dumps(message)
        self.times.update(dict.fromkeys(message, time.thread_time() - self.start))

    def wait(self, seconds: float = 0) -> None:
        if "answer" in self.times:
            raise TimeoutError


def in_python(calculator: Calculator, mode: str, options: dict[str, str]) -> tuple[float, ...]:
    """The calculator's tensors and verdict, and the peer's."""
    watch = Stopwatch()
    with suppress(TimeoutError):
        calculator.answer(Settings.read({"mode": mode, "model": "llama-3-8b", **options}), watch)
    start = time.thread_time()
    plan = getattr(lr, mode)("llama-3-8b", **options)
    assert plan.peak_bytes
    planned = time.thread_time() - start
    assert plan.required_bytes
    return watch.times["tensors"], watch.times["answer"], planned, time.thread_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--changes", type=int, default=9)
    lengths = [1024 + 256 * index for index in range(parser.parse_args().changes)]
    gc.set_threshold(2_000_000, 5, 10)  # As the command sets these.
    sys.setswitchinterval(0.001)
    print("| Case | Peak shown | Verdict shown | Browser | Server: peak | verdict | ", end="")
    print("Peer: peak | verdict | Server / peer |")
    print("|---" + "|---:" * 8 + "|")
    with Server(port=0) as server, sync_playwright() as playwright:
        threading.Thread(target=server.run, daemon=True).start()
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        calculator = Calculator(Library())
        for name, (mode, options) in CASES.items():
            address = urlencode({"mode": mode, "model": "llama-3-8b", **options})
            page_times = in_browser(browser, f"{server.url}#{address}", lengths)
            asked = ({**options, "batch": "1", "seq": str(seq)} for seq in lengths)
            own_times = [in_python(calculator, mode, each) for each in asked]
            medians = [statistics.median(c) for rows in (page_times, own_times) for c in zip(*rows)]
            cells = " | ".join(f"{seconds * 1000:.0f} ms" for seconds in medians)
            print(f"| {name} | {cells} | {medians[4] / medians[6]:.2f} |", flush=True)
        server.stop()


if __name__ == "__main__":
    main()
