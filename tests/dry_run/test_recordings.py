"""From a recording to a plan. No script runs here, so none of this needs torch."""

import json
import random
from itertools import accumulate

import pytest

import liverange as lr
from liverange.cli.main import main
from liverange.commands.dry_run import DryRunOptions, plan_of
from liverange.frontends.dry_run import folding
from liverange.frontends.dry_run.launch import Script
from liverange.frontends.dry_run.recording import (
    Allocation,
    Effect,
    Ending,
    Finding,
    Recording,
    Site,
    Step,
)
from liverange.frontends.dry_run.redaction import redacted, redacted_arguments

MIB = 2**20


class Job:
    """Writes a recording as a script's process would."""

    def __init__(self):
        self.recording, self.events = Recording(), []

    def new(self, size, line=1, phase="forward", kind=None, stream=0):
        number = len(self.recording.allocations)
        site = Site(f"train.py:{line}", "x = f(x)", "", phase)
        self.recording.allocations.append(Allocation(size, stream, site))
        self.recording.kinds.update({number: kind} if kind else {})
        self.events.append(number)
        return number

    def free(self, *numbers):
        self.events += [~number for number in numbers]

    def step(self):
        self.recording.steps.append(Step(self.events, 0))
        self.recording.optimizer_steps += 1
        self.events = []

    def plan(self, ending=Ending.FINISHED, **options):
        self.recording.steps.append(Step(self.events, 0))
        self.recording.ending = ending
        return plan_of(
            self.recording, Script("train.py"), DryRunOptions.read("train.py", **options)
        )


def training(sizes, leak=0):
    job = Job()
    job.new(100 * MIB, 3, "loading")
    for index, size in enumerate(sizes):
        activation = job.new(size, 7)
        gradient = job.new(100 * MIB, 8, "backward", "gradient")
        job.free(activation)
        if index == 0:
            job.new(200 * MIB, 9, "optimizer", "optimizer")
        if leak:
            job.new(leak, 10, "other")
        job.free(gradient)
        job.step()
    return job


def test_the_peak_is_told_by_line_kind_and_phase():
    plan = training([50 * MIB] * 20).plan(Ending.STEPS, device="t4-16gb")
    assert (plan.peak_bytes, plan.fits) == (450 * MIB, True)
    assert (plan.peak_phase, plan.peak_optimizer_step) == ("backward", 2)
    assert [(row.line, row.kind, row.bytes // MIB) for row in plan.peak_by_line] == [
        ("train.py:9", "optimizer", 200),
        ("train.py:3", "weights", 100),
        ("train.py:8", "gradients", 100),
        ("train.py:7", "activations", 50),
    ]
    assert len(plan.steps) < 15  # Equal steps are folded.
    assert "such as a later evaluation or longer batches" in " ".join(str(plan).split())


@pytest.mark.parametrize(("empties", "stream", "reserved"), [(0, 0, 220), (1, 0, 120), (0, 1, 220)])
def test_the_allocator_gets_the_recorded_requests(empties, stream, reserved):
    """Segments of 100 and 120 MiB. The first is given back only by emptying the cache."""
    job = Job()
    job.free(job.new(100 * MIB))
    job.events += [None] * empties
    job.free(job.new(120 * MIB))
    job.new(20 * MIB, stream=stream)
    assert job.plan().reserved_bytes == (reserved + 20 * stream) * MIB


def test_expandable_segments_are_replayed_if_the_script_sets_them():
    job = Job()
    job.free(job.new(100 * MIB))
    job.new(120 * MIB)
    job.recording.allocator_settings = "expandable_segments:True"
    plan = job.plan(budget="1GiB")
    assert (plan.allocator, plan.reserved_bytes, plan.fits) == ("expandable", 120 * MIB, True)


@pytest.mark.parametrize(
    ("job", "code"),
    [
        (lambda: training([MIB]), "stopped-early"),
        (lambda: training([n * MIB for n in range(1, 9)]), "varying-sizes"),
        (lambda: training([MIB] * 8, leak=MIB), "growing"),
    ],
)
def test_a_run_that_was_stopped_too_soon_to_know_leaves_the_verdict_open(job, code):
    plan = job().plan(Ending.STEPS, device="t4-16gb")
    assert plan.fits is None
    assert [cause.code for cause in plan.verdict.causes] == [code]
    assert job().plan(Ending.FINISHED, device="t4-16gb").fits is True


def test_an_unknown_value_never_gives_a_fit_but_may_rule_one_out():
    def fits(budget):
        job = training([MIB] * 3)
        job.recording.findings = [Finding("unknown-value", "At train.py:7.", Effect.MAY_BE_LOW)]
        return job.plan(budget=budget).fits

    assert (fits("8GiB"), fits("256MiB")) == (None, False)


@pytest.mark.parametrize("seed", range(30))
def test_folding_keeps_the_peak(seed, monkeypatch):
    monkeypatch.setattr(folding, "_LONG_STEP", 20)
    monkeypatch.setattr(folding, "_MANY_EVENTS", 60)
    rng, job, kept = random.Random(seed), Job(), {}
    body = [(rng.randrange(5), rng.choice([512, 4096, 3 * MIB, 9 * MIB])) for _ in range(9)]
    for _ in range(8):
        for _ in range(rng.choice([7, 7, 7, 2])):
            extra = [(rng.randrange(7), 20 * MIB)] if rng.random() < 0.04 else []
            for line, (variable, size) in enumerate(body + extra):
                new = job.new(size, line)
                job.free(*([kept[variable]] if variable in kept else []))
                kept[variable] = new
        job.step()
    plan = job.plan()
    events = [event for step in job.recording.steps for event in step.events]
    sizes = [each.size for each in job.recording.allocations]
    assert plan.peak_bytes == max(accumulate(sizes[e] if e >= 0 else -sizes[~e] for e in events))
    assert len(plan.tensors) < len(sizes)


def test_a_saved_dry_run_is_a_side_of_diff_and_has_a_page(tmp_path):
    before, after = (training([size * MIB] * 3).plan(budget="4GiB") for size in (50, 90))
    before.save(tmp_path / "before.json")
    found = lr.diff(tmp_path / "before.json", after).to_dict()
    assert found["peak_bytes"]["after"] - found["peak_bytes"]["before"] == 40 * MIB
    assert found["modules"][0]["module"] == "train.py:7"
    assert (
        json.loads((tmp_path / "before.json").read_text())["peak_by_kind"]["weights"] == 100 * MIB
    )
    after.write_html(tmp_path / "page.html")
    assert "Alive at the peak" in (tmp_path / "page.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["absent.py"], "there is no script absent.py"),
        (["--device", "mi300x-192gb", __file__], "NVIDIA's GPUs only"),
        (["--steps", "0", __file__], "--steps"),
    ],
)
def test_a_mistake_is_told_before_anything_runs(words, said, capsys):
    assert main(["dry-run", *words]) == 2
    assert said in capsys.readouterr().err


def test_a_missing_extra_gets_the_line_that_installs_it(monkeypatch):
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr("importlib.metadata.version", lambda _: "2.13.0+cpu")
    with pytest.raises(lr.UsageError, match=r"pip install 'torch==2\.14\.\*'"):
        lr.dry_run(__file__)


def test_credentials_are_not_reported():
    words = [
        "--hub_token",
        "abc",
        "--api-key=abc",
        "--max_new_tokens",
        "9",
        "--eos_token",
        "x",
    ]
    hidden = ["--hub_token", "***", "--api-key=***", *words[3:]]
    assert redacted_arguments(words) == hidden
    assert redacted("load(name, token='abc', tokens=9)") == "load(name, token=***, tokens=9)"
    assert redacted(f"login('hf_{'x' * 34}')") == "login('***')"
