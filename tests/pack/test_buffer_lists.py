import numpy as np
import pytest

import liverange as lr
from liverange.commands.pack import buffer_lists

EXPECTED = [("a", 0, 2, 1024), ("b", 1, 3, 16)]
HEADER = "id,lower,upper,size\n"


def rows_of(arena):
    return [(b.id, b.lower, b.upper, b.size) for b in arena.buffers]


def read(tmp_path, content, name="buffers.csv", **options):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return lr.pack(path, **options)


@pytest.mark.parametrize(
    "content",
    [
        HEADER + "a,0,2,1024\nb,1,3,16",
        HEADER + "a,0E+00,2,1.024E+03\nb,1,3,1.600e1",
        "\ufeffid;lower;upper;size\r\na;0;2;1024,0\r\nb;1;3;16\r\n;;;\r\n",
        "id\tlower\tupper\tsize\na\t0\t2\t1 024\nb\t1\t3\t16\n".encode("utf-16"),
        'Size, ID, Upper, Lower\n"1,024", a, 2, 0\n\n16, b, 3, 1\n',
        "sep=|\nBuffers by lower upper size\n\nid|lower|upper|size|\na|0|2|1KiB|\nb|1|3|0x10|\n",
        "id  lower upper size\na   0     2     1024\nb   1     3     16\n",
        "# id,lower,upper,size\na,0,2,1024.0\n# a comment\nid,lower,upper,size\nb,1,3,16\n",
    ],
)
@pytest.mark.parametrize("name", ["buffers.CSV", "buffers.txt"])
def test_files_as_people_save_them(tmp_path, content, name):
    assert rows_of(read(tmp_path, content, name)) == EXPECTED


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("b,1,3", "size is missing"),
        ("b,1,3,1,024", "it has 5 values"),
        ("b,1,x,16", "upper is 'x', which is not a whole number"),
        ("b,1,3,1.5", "not a whole number"),
        ("b,1,3,1.000", "may be a fraction"),
        ("b,1,3,1.05E+06", "may have rounded"),
        ("b,1,3,-16", "must be 0 or more"),
        ("b,3,3,16", "upper .3. must be above lower"),
        ("a,1,3,16", "'a' is used twice"),
        (",1,3,16", "id is missing"),
        ("b,1,3," + "9" * 5000, "up to 60 digits"),
        ('"b,1,3,16\nc,1,3,16', "a quote is never closed"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, row, message):
    with pytest.raises(lr.FileError, match=f"line 5: .*{message}"):
        read(tmp_path, f"A title\n{HEADER}a,0,2,1024\n\n{row}\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "It is empty"),
        (HEADER + "a,0,1,8\nb,1,2,4\nTotal,1,3,12", "line 4: this is the total"),
        ("id,start,end,size\na,0,1,2", "first line is 'id,start,end,size'"),
        ("id,lower,upper,size,Size\n", "two columns are named size"),
        ("id;lower;upper;size\na;0;1;1,024", "may be a fraction"),
        ("id,lower,upper,size,alignment\na,0,1,1,0", "alignment must be at least 1"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, content, message):
    with pytest.raises(lr.FileError, match=message):
        read(tmp_path, content)


def test_an_alignment_column_is_met_and_other_columns_are_named(tmp_path):
    arena = read(tmp_path, "lower,upper,size,alignment,gaps\n0,2,1,4,\n0,2,1,,\n", align=6)
    assert sorted(buffer.offset for buffer in arena.buffers) == [0, 12]
    assert [buffer.id for buffer in arena.buffers] == ["0", "1"]
    assert "ignored: 'gaps'" in arena.warnings[0]


def test_a_saved_file_reads_back_and_has_no_formula(tmp_path):
    rows = [("=1+1", 0, 2, 8), ('a,"b"\nc', -1, 1, 4), ("#7", 0, 1, 0)]
    lr.pack(rows, save=tmp_path / "out.csv")
    assert "\n'=1+1," in (tmp_path / "out.csv").read_text()
    assert rows_of(lr.pack(tmp_path / "out.csv")) == rows


def test_lists_take_tuples_mappings_and_earlier_results():
    mappings = [dict(zip(("id", "lower", "upper", "size"), row)) for row in EXPECTED]
    for given in (EXPECTED, iter(mappings), lr.pack(EXPECTED).buffers):
        assert rows_of(lr.pack(given)) == EXPECTED
    assert rows_of(lr.pack(np.array([[0, 2, 8]]))) == [("0", 0, 2, 8)]


@pytest.mark.parametrize("item", [(0, 1), (0, 1, 2.5), "abc", None, {"lower": 0}, (2, 1, 8)])
def test_a_bad_item_is_named_by_its_index(item):
    with pytest.raises(lr.UsageError, match="buffer 1"):
        lr.pack([(0, 1, 8), item])


def test_too_many_buffers_are_refused(monkeypatch):
    monkeypatch.setattr(buffer_lists, "MAX_BUFFERS", 2)
    with pytest.raises(lr.LimitError, match="up to 2 buffers"):
        lr.pack([(0, 1, 8)] * 3)


def test_a_file_is_refused_before_its_rows_are_read_and_not_for_its_comments(monkeypatch, tmp_path):
    monkeypatch.setattr(buffer_lists, "MAX_BUFFERS", 2)
    path = tmp_path / "buffers.csv"
    path.write_text("id,lower,upper,size\n# 1\n\na,0,1,8\n# 2\nb,0,1,8\n")
    assert lr.pack(path).arena_bytes == 16
    path.write_text("id,lower,upper,size\na,0,0,8\nb,0,1,8\nc,0,1,8\n")
    with pytest.raises(lr.LimitError, match="up to 2 buffers"):
        lr.pack(path)
