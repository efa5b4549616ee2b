import liverange as lr
from liverange.runtimes.pytorch import long_schedules


def test_a_scaled_replay_of_gpipe_errs_high_against_the_whole_one(monkeypatch):
    def plan():
        found = lr.train(
            "tiny", batch=8, seq=256, pp=2, schedule="gpipe", microbatches=48, overhead=0
        )
        return found.reserved_bytes, found.required_bytes

    whole = plan()
    monkeypatch.setattr(long_schedules, "MAX_REPLAYED", 16)
    for real, scaled in zip(whole, plan()):
        assert real < scaled < 1.25 * real
