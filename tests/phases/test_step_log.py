import json
import re

import pytest

import liverange as lr
from liverange.commands.phases.step_log import read_step_log

COLUMNS = ["step", "rollout_time_s", "wake_up_time_s", "step_paused_s", "step_time_s"]
ROWS = [
    [0, 1100.5, None, 0, 1200],
    [1, 1010.25, 2.5, 0, 1020],
    [2, 1030.25, 1.5, 0, 1032],
    [3, 5000.5, 9.5, 90, 5100],
    [4, 1020.25, 0.5, 0, 1024.75],
]
STEPS = [dict(zip(COLUMNS, row)) for row in ROWS]
JSONL = "".join(f"{json.dumps(step)}\n" for step in STEPS)
CSV = "".join(f"{','.join('' if v is None else str(v) for v in r)}\n" for r in [COLUMNS, *ROWS])


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "log").write_bytes(text.encode(encoding))
        return read_step_log(tmp_path / "log", ["rollout", "Wake-up"])

    return read


FORMS = {
    "json lines": JSONL,
    "empty lines and comments": "# Made up.\n\n" + JSONL.replace("\n", "\r\n \r\n{}\r\n"),
    "upper case": JSONL.upper().replace("NULL", "NaN"),
    "a missing key": JSONL.replace('"wake_up_time_s": null, ', ""),
    "numbers in quotes": re.sub(r": ([\d.]+)", r': "\1"', JSONL),
    "a list": json.dumps(STEPS, indent=2),
    "a list in an object": json.dumps({"run": {"id": 7}, "tags": ["a"], "steps": STEPS}, indent=1),
    "csv": CSV,
    "tabs": CSV.replace(",", "\t").replace("\n", "\r"),
    "decimal commas": "sep=;\n" + CSV.replace(",", ";").replace(".", ","),
    "thousands": CSV.replace(",", ";").replace(".", ",").replace(";10", ";1.0"),
    "quoted thousands": re.sub(r",1(0[\d.]+)", r',"1,\1"', CSV),
    "spaces": CSV.replace(",,", ",null,").replace(",", "   "),
    "a markdown table": re.sub(r"(?m)^(.+)$", r"| \1 |", CSV.replace(",", " | ")).replace(
        "\n", "\n|---|---|---|---|---|\n", 1
    ),
    "a title, empty rows and totals": f"Run 7\n\n{CSV}\n,,,,\nTotal,9161.75,14,90,9376.75\n",
    "headings as people write them": CSV.replace("wake_up_time_s", "Wake Up Time (s)"),
    "a header again": CSV.replace("\n3,", f"\n{','.join(COLUMNS)}\n3,"),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_medians_of_the_whole_unpaused_steps(read, form, encoding):
    log = read(FORMS[form], encoding)
    assert (len(log.steps), log.incomplete, log.paused) == (3, 1, 1)
    assert (log.seconds(0), log.seconds(1), log.step_seconds) == (1020.25, 1.5, 1024.75)
    assert log.untimed_seconds == 4  # Of 7.25, 0.25 and 4. The medians would differ by 3.


def test_pauses_are_optional_and_other_timers_are_noticed(read):
    log = read("rollout_time_s,wake_up_time_s,eval_time_s,step_time_s\n1.125,2,3,10\n")
    assert (log.steps, log.other_timers) == ([(10, 1.125, 2)], ["eval_time_s"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (JSONL.replace("2.5", '"soon"'), "line 2: wake_up_time_s is 'soon'"),
        (JSONL.replace("1.5", "-1.5"), "line 3: wake_up_time_s is -1.5"),
        (JSONL.replace("1.5", "true"), "line 3: wake_up_time_s is True"),
        (JSONL.replace("1.5", "1e999"), "line 3: wake_up_time_s is inf"),
        (JSONL.replace("1.5", '1.5, "WAKE_UP_TIME_S": 2'), "line 3: wake_up_time_s has two"),
        (JSONL.replace("1020}", "1020"), "line 2: this is not JSON"),
        (JSONL[:-20], "line 5: this is not JSON"),
        (JSONL + "Traceback (most recent call last):\n", "line 6: this is not JSON"),
        ("Starting\n" + JSONL, "line 1: this is not JSON"),
        (CSV + "Killed\n", "line 7: 'Killed' is not a step"),
        (JSONL + "7\n", "line 6: a step must be an object"),
        (json.dumps(STEPS, indent=2).replace("2.5", "2.5.1"), "line 12: this is not JSON"),
        (json.dumps(STEPS, indent=2).replace("2.5", "[]"), "item 2 of the list of steps: wake_up"),
        ("Run 7\n\n" + CSV.replace("2.5", "2,5"), "line 5: it has 6 values, and the header has 5"),
        (CSV.replace("1.5", "1:30"), "line 4: wake_up_time_s is '1:30'"),
        (CSV.replace("1.5", '"1.5'), "line 4: this is not CSV"),
        (CSV.replace(",", " "), "line 2: a value is missing"),
        (
            "rollout_time_s;wake_up_time_s;step_time_s\n1;2;1,234",
            "could be thousands or a fraction",
        ),
        (
            CSV.replace("wake_up", "wakeup"),
            "no column wake_up_time_s. The nearest is wakeup_time_s",
        ),
        (CSV.replace(",0,", ",5,"), "no usable step: 1 lack a time, and 4 were paused"),
        (",".join(COLUMNS), "has no steps"),
        ("[]", "has no steps"),
        ("", "is not a step log"),
        ("<html></html>", "is not a step log"),
    ],
)
def test_a_bad_log_is_named_with_its_place(read, text, message):
    with pytest.raises(lr.FileError, match=re.escape(message)):
        read(text)


def test_a_log_is_given_by_its_path():
    with pytest.raises(lr.UsageError, match="Give the path"):
        lr.phases({}, log=[{"step_time_s": 1}])
