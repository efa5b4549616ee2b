"""The page as a file: what is in it, and what is not. tests/browser runs its scripts."""

import base64
import hashlib
import json
import re
from html.parser import HTMLParser

import pytest

import liverange as lr
from liverange.cli.main import main
from liverange.results.check import CheckRow, CrossCheck, Difference

from support import pages
from support.pages import EXAMPLES, HOSTILE, LLAMA, RESULTS, data_of, html_of


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += "" if self.cdata_elem else data

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


SMALL = ["gpt2", "--set", "n_layer=1", "--batch", "1", "--seq", "8"]
EINSUM = str(EXAMPLES / "low_rank.einsum")


@pytest.mark.parametrize(
    "line",
    [
        *([command, EINSUM] for command in ("analyze", "compare", "pack")),
        *([command, *SMALL] for command in ("train", "serve", "check")),
        ["phases", "phases.toml"],
    ],
    ids=lambda line: line[0],
)
def test_every_command_writes_a_page_that_names_nothing_outside_it(
    line, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    tenant = '[tenants.a.serve]\nmodel = "gpt2"\nbatch = 1\nseq = 8\n'
    (tmp_path / "phases.toml").write_text(f'{tenant}[[phases]]\nname = "p"\nrun = "a"\n')
    assert main([*line, "--json", "--html", "page.html"]) == 0
    assert json.loads(capsys.readouterr().out)["format"] == 1
    html = (tmp_path / "page.html").read_text("utf-8")
    page = Parsed(html)
    assert f"liverange {line[0]}" in page.text
    assert [a[k] for _, a in page.tags for k in ("src", "href") if k in a] == ["data:,"]
    assert set(re.findall(r"https?://[^\s\"']+", html)) <= {"http://www.w3.org/2000/svg"}
    assert not re.search(r"\beval\b|new Function|innerHTML|@import", html)


def test_the_policy_allows_the_pages_own_script_and_nothing_else(tmp_path):
    html = html_of(lr.plan(pages.branches()), tmp_path)
    script = re.search(r'<script type="module">(.*)</script>', html, re.DOTALL)[1]
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    (policy,) = (meta["content"] for meta in Parsed(html).all("meta") if "http-equiv" in meta)
    assert policy.startswith("default-src 'none';")
    assert policy.endswith(f"script-src 'sha256-{digest}'")


@pytest.mark.parametrize("name", HOSTILE)
def test_names_stay_text(name, tmp_path):
    def tags(name):
        results = (
            lr.plan(pages.named(name), sweep={name: [1, 2]}),
            lr.pack(pages.named(name), {name: 2}),
            lr.phases(pages.phase_file(name, name)),
        )
        found = [Parsed(html_of(result, tmp_path)) for result in results]
        assert all(name in page.text for page in found)
        return [(tag, list(attributes)) for page in found for tag, attributes in page.tags]

    assert tags(name) == tags("harmless")


def test_characters_that_would_reorder_or_break_text_are_spelled_out(tmp_path):
    html = html_of(lr.plan(pages.named("a\u202e\0\ud800b")), tmp_path)
    assert r"a\u202e\x00\ud800b" in Parsed(html).text
    assert r"a\u202e\x00\ud800b" in data_of(html)["runs"][0]["tensors"]["name"]
    assert not {"\u202e", "\0"} & set(html)


@pytest.mark.parametrize("command", RESULTS)
def test_a_notebook_gets_the_same_page_in_a_sandboxed_frame(command, tmp_path):
    result = RESULTS[command]()
    ((tag, attributes),) = Parsed(result._repr_html_()).tags
    assert (tag, attributes["sandbox"]) == ("iframe", "allow-scripts")
    assert attributes["srcdoc"] == html_of(result, tmp_path)


def test_a_page_that_cannot_be_written_is_bad_input(tmp_path, capsys):
    model = tmp_path / "model.einsum"
    model.write_text(text := (EXAMPLES / "low_rank.einsum").read_text())
    for path in (model, tmp_path / "missing" / "page.html"):
        assert main(["analyze", str(model), "--html", str(path)]) == 2
        assert capsys.readouterr().err.startswith("Error: ")
    assert [*tmp_path.iterdir()] == [model]
    assert model.read_text() == text


def test_a_long_graph_takes_a_few_bytes_a_node(tmp_path, monkeypatch):
    monkeypatch.setattr("liverange.report.html._LARGEST_UNPACKED", 0)  # As if it were long.

    def page_bytes(layers):
        b = lr.GraphBuilder()
        x = b.input("x", ["batch", 8])
        for layer in range(layers):
            b.scope = f"layers.{layer}"
            x = b.apply("Softmax", b.apply("MatMul", x, b.weight(f"w{layer}", [8, 8])))
        return len(html_of(lr.plan(b.build(x), {"batch": 2}), tmp_path))

    assert (page_bytes(2_500) - page_bytes(1)) / 5_000 < 30  # 3 MB for 100,000 nodes


def test_lanes_are_as_wide_as_their_share_of_the_step(tmp_path):
    plan = lr.phases(pages.phase_file(bandwidth="1GB/s"))
    stretches = [d for d in Parsed(html_of(plan, tmp_path)).all("div") if "title" in d]
    engine = [d for d in stretches if re.fullmatch(r"stretch \w+", d.get("class", ""))][:4]
    assert [d["class"].split()[1] for d in engine] == ["runs", "moves", "away", "moves"]
    out, back = (handoff.seconds for handoff in plan.handoffs)
    widths = [float(d["style"].split()[-1]) for d in engine]
    assert widths == pytest.approx([1000 * s / (9 + out + back) for s in (6, out, 3, back)], 1e-4)


def test_time_without_a_timer_is_marked(tmp_path):
    log = tmp_path / "steps.csv"
    log.write_text("step_time_s,rollout_time_s,learn_time_s\n10,5,3\n")
    page = Parsed(html_of(lr.phases(pages.phase_file(), log=log), tmp_path))
    untimed = [d["style"] for d in page.all("div") if d.get("class") == "stretch untimed"]
    assert untimed == ["flex-grow: 200.000"] * 2


def test_a_cross_check_that_fails_leads_with_what_is_unexplained(tmp_path):
    row = CheckRow("parameters", 0, 1000, 2000, [Difference("padding", 24)])
    result = CrossCheck(lr.train(LLAMA, batch=1, seq=8), [row])
    page = Parsed(html_of(result, tmp_path))
    assert page.all("data")[0]["value"] == "1024"
    assert all(words in page.text for words in ("disagree in parameters", "+24 B", "-1,024 B"))
    assert {"class": "verdict mark bad"} in page.all("p")
