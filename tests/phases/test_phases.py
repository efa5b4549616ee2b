import csv
import json
import random
from pathlib import Path

import pytest

import liverange as lr
from liverange.cli.main import main
from liverange.report.phase_lanes import column_counts

from support.textbook import TENSORS_ONLY, train

EXAMPLES = Path(__file__).parents[2] / "examples"
SERVE, TRAIN = {"batch": 4, "seq": 32}, {"batch": 2, "seq": 32}
STEP = [
    {"name": "rollout", "run": "engine"},
    {"name": "onload", "hold": ["trainer.weights", "trainer.optimizer"]},
    {"name": "training", "run": "trainer"},
    {"name": "update", "hold": ["engine.weights", "engine.kv_cache", "trainer.weights"]},
]

ENGINE, TRAINER = lr.serve("tiny", **SERVE), train("tiny", **TRAIN)
WEIGHTS, CACHE = ENGINE.weight_bytes, ENGINE.kv_cache_bytes
# Mixed-precision AdamW has 2 + 2 + 12 bytes a parameter.
PARAMETERS = GRADIENTS = 2 * TRAINER.parameters
STATE = TRAINER.optimizer_bytes


def step(phases=STEP, serve=(), train=(), **top):
    tenants = {
        "engine": {"serve": {"model": "tiny", **SERVE, **dict(serve)}},
        "trainer": {"train": {"model": "tiny", "framework": "textbook", **TRAIN, **dict(train)}},
    }
    return {"tenants": tenants, "phases": phases, **top}


def timed(*seconds):
    return [{**phase, "seconds": s} if s else phase for phase, s in zip(STEP, seconds)]


def memory(moments):
    return [(moment.device_bytes, moment.host_bytes) for moment in moments]


def flat(plan):
    return " ".join(str(plan).split())


def test_each_phase_has_its_running_peak_and_what_it_holds():
    plan = lr.phases(step())
    assert memory(plan.phases) == [
        (ENGINE.peak_bytes, PARAMETERS + STATE),
        (PARAMETERS + STATE, WEIGHTS),
        (TRAINER.peak_bytes, WEIGHTS),
        (WEIGHTS + CACHE + PARAMETERS, STATE),
    ]
    assert (plan.peak_bytes, plan.peak_phase, plan.fits) == (TRAINER.peak_bytes, "training", None)
    assert plan.resident_bytes == TRAINER.peak_bytes + WEIGHTS + CACHE


def test_a_hand_off_moves_weights_and_state_and_drops_the_rest():
    plan = lr.phases(step())
    assert [
        (h.to_host_bytes, h.to_device_bytes, h.dropped, h.allocated) for h in plan.handoffs
    ] == [
        (WEIGHTS, PARAMETERS + STATE, ["engine.kv_cache"], []),
        (0, 0, [], []),
        (STATE, WEIGHTS, ["trainer.gradients"], ["engine.kv_cache"]),
        (PARAMETERS, 0, [], []),
    ]
    assert (plan.handoffs[-1].after, plan.handoffs[-1].before) == ("update", "rollout")
    assert memory(plan.handoffs)[2] == (PARAMETERS + GRADIENTS + STATE, WEIGHTS + STATE)
    assert plan.host_peak_bytes == WEIGHTS + PARAMETERS + STATE


def test_holding_a_running_tenant_s_own_parts_adds_nothing():
    hold = ["trainer.weights", "trainer.gradients", "engine.weights"]
    plan = lr.phases(step([{"name": "both", "run": "trainer", "hold": hold}]))
    assert memory(plan.phases) == [(TRAINER.peak_bytes + WEIGHTS, 0)]
    assert plan.warnings == ["no phase runs engine."]


@pytest.mark.parametrize(
    "train", [{}, {"lora": 4, "weights": "nf4"}, {"dp": 4, "zero": 3}, {"optimizer": "sgd"}]
)
def test_in_any_step_no_byte_is_lost_and_unified_memory_holds_both_sides(train):
    rng = random.Random(0)
    parts = ["engine.weights", "engine.kv_cache"]
    parts += ["trainer.weights", "trainer.gradients", "trainer.optimizer"]
    phases = [
        {"name": f"p{n}", "hold": rng.sample(parts, rng.randint(0, 4))}
        | rng.choice([{}, {"run": "engine"}, {"run": "trainer"}])
        for n in range(60)
    ]
    apart, one = (lr.phases(step(phases, train=train, unified=u)) for u in (False, True))
    assert memory(one.phases) == [(device + host, 0) for device, host in memory(apart.phases)]
    assert not any(handoff.to_host or handoff.to_device for handoff in one.handoffs)
    for plan in (apart, one):
        for old, between, new in zip(
            plan.phases, plan.handoffs, [*plan.phases[1:], plan.phases[0]]
        ):
            assert between.host_bytes == old.host_bytes + between.to_host_bytes
            assert between.host_bytes == new.host_bytes + between.to_device_bytes
            assert between.device_bytes <= max(old.device_bytes, new.device_bytes)


def test_a_device_with_one_memory_is_unified_unless_the_file_denies_it():
    assert lr.phases(step(device="gb10")).unified
    assert lr.phases(step(device="h100", unified=False), device="gb10").unified
    assert lr.phases(step(device="gb10"), budget="100GiB").unified
    assert not lr.phases(step(device="gb10"), device="h100").unified
    assert "Set unified = true" in lr.phases(step(device="gb10", unified=False)).warnings[0]


def test_device_and_host_must_both_fit_to_the_byte():
    peak, host = TRAINER.required_bytes + ENGINE.overhead_bytes, WEIGHTS + PARAMETERS + STATE
    assert lr.phases(step(budget=peak, host_budget=host)).fits
    assert lr.phases(step(budget=peak - 1)).fits is False
    assert lr.phases(step(budget=peak, host_budget=host - 1)).fits is False


def test_a_pool_too_small_for_its_batch_does_not_fit():
    budget = 100 * ENGINE.peak_bytes - 100 * CACHE // 2
    plan = lr.phases(step(serve={"utilization": 0.01, "overhead": 0}, budget=budget))
    assert plan.peak_bytes < budget
    assert plan.fits is False
    assert "Does not fit: engine's pool has" in flat(plan)


@pytest.mark.parametrize("unified", [False, True])
@pytest.mark.parametrize("resident", [False, True])
def test_the_largest_utilization_fits_and_the_next_does_not(unified, resident):
    model = {"model": "llama-3.2-1b", "set": {"num_hidden_layers": 1}}
    budget = 10 * 2**30

    def at(**serve):
        return lr.phases(step(STEP, model | serve, model, budget=budget, unified=unified))

    share = (at().resident_max_utilization if resident else at().max_utilization)["engine"]
    fitting, over = (at(utilization=round(share + more, 2)) for more in (0, 0.01))
    needs = [p.resident_required_bytes if resident else p.required_bytes for p in (fitting, over)]
    assert needs[0] <= budget < needs[1]


def test_no_utilization_helps_a_trainer_that_does_not_fit():
    plan = lr.phases(step(serve={"overhead": 0}, budget=TRAINER.peak_bytes - 1))
    assert plan.max_utilization == {"engine": None}
    assert "No utilization of engine" in flat(plan)


def test_automatic_recomputation_leaves_room_for_what_is_held():
    sizes = {"batch": 16, "seq": 64, "attention": "eager"}
    budget = train("tiny", **sizes).peak_bytes
    phases = [{"name": "training", "run": "trainer", "hold": ["engine.weights"]}]
    plan = lr.phases(
        step(phases, TENSORS_ONLY, {**sizes, "recompute": "auto", **TENSORS_ONLY}, budget=budget)
    )
    assert plan.fits
    assert plan.tenants["trainer"].recompute_flops_fraction > 0


def test_hand_off_times_are_bytes_over_bandwidth():
    plan = lr.phases(step(timed(6, None, 3, 0.5), bandwidth="1GB/s"), bandwidth="2MB/s")
    copying = 2 * (WEIGHTS + PARAMETERS + STATE) / 2e6
    assert plan.handoffs[3].seconds == PARAMETERS / 2e6
    assert plan.handoff_seconds == pytest.approx(copying + 0.5)
    assert plan.handoff_share == pytest.approx((copying + 0.5) / (copying + 9.5))
    assert plan.untimed_seconds is None


def test_a_time_that_nothing_gives_is_not_taken_as_zero():
    assert lr.phases(step(timed(6, None, 3, 0.5))).step_seconds is None
    assert lr.phases(step(timed(6, 1, None, 0.5), bandwidth="1GB/s")).step_seconds is None
    assert lr.phases(step(timed(6, 1, 3, 0.5))).step_seconds == 10.5


def test_a_log_gives_all_times_and_lanes_to_scale(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "91")  # That leaves 80 for the lanes.
    header = "rollout_time_s,onload_time_s,training_time_s,update_time_s,step_time_s,eval_time_s"
    (tmp_path / "log.csv").write_text(f"{header}\n40,4,20,6,80,1\n")
    plan = lr.phases(step(timed(1, 1, 1, 1), bandwidth="1MB/s"), log=tmp_path / "log.csv")
    assert [phase.seconds for phase in plan.phases] == [40, 4, 20, 6]
    assert (plan.step_seconds, plan.handoff_share, plan.untimed_seconds) == (80, 10 / 80, 10)
    assert f"engine {'█' * 40}{'·' * 24}{'▒' * 6}{'?' * 10} " in flat(plan)
    assert f"trainer {'·' * 40}{'▒' * 4}{'█' * 20}{'▒' * 6}{'?' * 10} " in flat(plan)
    assert "eval_time_s" in plan.warnings[0]


def test_lanes_fill_their_room_and_hide_no_phase():
    assert column_counts([1, 1, 2], 8) == [2, 2, 4]
    assert column_counts([100, 0.01, 0.01, 50], 11) == [6, 1, 1, 3]


def test_names_cannot_drive_a_terminal_or_a_spreadsheet(tmp_path):
    plan = lr.phases(step([{"name": "=go\x1b[2J", "run": "engine"}]))
    assert "\x1b" not in str(plan)
    plan.write_csv(tmp_path / "phases.csv")
    with open(tmp_path / "phases.csv", newline="") as file:
        phase, handoff = csv.DictReader(file)
    assert (phase["name"][:2], phase["device_bytes"]) == ("'=", str(ENGINE.peak_bytes))
    assert (handoff["kind"], handoff["to_host_bytes"]) == ("handoff", "0")


def test_the_example_runs_with_its_log(capsys):
    file, log = str(EXAMPLES / "colocated.toml"), str(EXAMPLES / "colocated_steps.csv")
    assert main(["phases", file, "--log", log, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [phase["seconds"] for phase in found["phases"]] == [66.8, 2.2, 42.0, 1.7, 0.9]
    assert found["log"] == {"used": 7, "incomplete": 1, "paused": 1}
    assert found["peak_phase"] == "weight_update"

    assert main(["phases", file, "--device", "t4-16gb"]) == 1
    assert "Does not fit in t4-16gb" in " ".join(capsys.readouterr().out.split())
    assert main(["phases", file, "--log", file]) == 2
    assert "is not a step log" in capsys.readouterr().err
