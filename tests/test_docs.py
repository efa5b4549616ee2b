"""The manual's commands and programs run, its links lead somewhere, and so do the examples."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from liverange.cli.main import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


NEEDS_TORCH = re.compile(r"^(import|from) torch|\.py:\w|\.pt2|--trace|t5\.json", re.MULTILINE)


def blocks(*languages, torch=False):
    """Those that need torch are run by tests/torch/test_manual.py."""
    for page in PAGES:
        found = re.findall(
            r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE
        )
        texts = (text for language, text in found if language in languages)
        texts = (text for text in texts if "liverange dry-run" not in text)  # tests/cuda runs it.
        yield from ((page, text) for text in texts if bool(NEEDS_TORCH.search(text)) == torch)


def commands(torch=False):
    """Each command, with the output that the page shows under it if it has a prompt."""
    for page, text in blocks("sh", "console", "", torch=torch):
        pattern = r"^(\$ )?liverange ([^\n]*)\n((?:(?!\$ |liverange )[^\n]*\n)*)"
        saves = []  # What the block's earlier commands have sent to files.
        for prompt, line, shown in re.findall(pattern, text.replace("\\\n", ""), re.MULTILINE):
            marks = [pytest.mark.slow] if line.startswith("fit ") else []
            name = f"{page.stem}: {line[:50]}"
            yield pytest.param(line, shown if prompt else "", saves, id=name, marks=marks)
            saves = [*saves, line.split(" > ")] if " > " in line else saves


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for readers_own in ("model.onnx", "optimised.onnx"):
        shutil.copy(ROOT / "examples/encoder.onnx", tmp_path / readers_own)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setattr("liverange.cli.ui._serve", lambda *_: None)  # It would never end.


@pytest.mark.parametrize(("line", "shown", "saves"), list(commands()))
def test_a_command_runs_and_prints_what_is_shown(checkout, capsys, line, shown, saves):
    for earlier, file in saves:
        main(shlex.split(earlier))
        Path(file).write_text(capsys.readouterr().out)
    status = main(shlex.split(line.partition(" > ")[0], comments=True))
    printed = capsys.readouterr()
    may_not_fit = not line.startswith("check") and re.search("--(device|budget|capacity)", line)
    may_not_fit = may_not_fit or "The peak grew" in shown
    assert status in ((0, 1) if may_not_fit else (0,)), printed.out + printed.err
    for part in re.split(r"^\s*\.\.\.\s*$", shown, flags=re.MULTILINE):
        assert " ".join(part.split()) in " ".join(printed.out.split())


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(text, id=page.stem)
        for page, text in blocks("python")
        if re.search(r"^(import|from) liverange", text, re.MULTILINE)
    ],
)
def test_a_program_runs_and_prints_if_it_says_so(checkout, capsys, program):
    Path("program.py").write_text(program, "utf-8")
    runpy.run_path("program.py", run_name="__main__")
    assert bool(capsys.readouterr().out) == ("print(" in program)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def test_the_serving_example_runs(capsys):
    runpy.run_path(str(ROOT / "examples/serving.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert re.search(r"fp32: .* does not fit", printed)
    assert re.search(r"int4: .* fits", printed)
