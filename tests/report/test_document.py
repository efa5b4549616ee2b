"""The text of a document, and what a page holds for the stops of its sliders."""

import json
import shlex

import liverange as lr
from liverange.cli.main import main
from liverange.report import text
from liverange.report.document import Answer, Bytes, Code, Document, Figure, Flags, Section, Table

from support import pages
from support.pages import data_of, html_of


def lines_of(table):
    answer = Answer(Figure("", "", ""), text=())
    return text.render(Document("", "", "", "", answer, sections=[Section("", [table])])).split(
        "\n"
    )


def test_columns_line_up_in_a_terminal_and_an_empty_one_is_left_out():
    rows = [("模型", "", Bytes(2048)), ("abc", Bytes(None), Bytes(1, "at most "))]
    assert lines_of(Table(("name", "unused", "size"), "<>>", rows)) == [
        "  name         size",
        "  模型     2.00 KiB",
        "  abc   at most 1 B",
    ]


def test_a_wide_table_shortens_a_name_and_breaks_only_between_flags(monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    (line,) = lines_of(Table([], "><", [("1", Code("start" + "x" * 80 + "end"))]))
    assert (len(line), line[5:10], line[-3:]) == (60, "start", "end")
    flags = [f"--long-option-{index} value" for index in range(5)]
    lines = lines_of(Table([], "><", [("1", Flags(" ".join(flags)))]))
    assert [line[5:] for line in lines] == [" ".join(flags[at : at + 2]) for at in (0, 2, 4)]


def test_a_page_has_the_commands_verdict_at_every_stop(tmp_path, capsys):
    path = tmp_path / "my model.onnx"
    path.write_bytes(pages.feed_forward().SerializeToString())
    data = data_of(html_of(lr.plan(path, {"rows": 64}, budget="128MiB"), tmp_path))
    (stops,), verdicts = data["stops"], {}
    for rows in stops["values"]:
        main([*shlex.split(data["command"])[1:], "--dim", f"rows={rows}", "--json"])
        printed, answer = json.loads(capsys.readouterr().out), data["answers"][rows]
        assert int(answer["bars"][-1]["bytes"]) == printed["required_bytes"]
        assert answer["verdict"]["fits"] is printed["fits"]
        verdicts[int(rows)] = printed["fits"]
    largest = lr.plan(path, budget="128MiB", max="rows").max.value
    assert (verdicts[largest], verdicts[largest + 1]) == (True, False)
    assert stops["remark"] == f"The largest rows is {largest:,}."
