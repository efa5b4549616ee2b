"""The activation formulas against arXiv 2205.05198, and pipelines against a simulation."""

from fractions import Fraction

import pytest

from liverange import formulas
from liverange.formulas.pipeline import fullest_moment, stage_layers

GPT_22B = {"batch": 4, "seq": 2048, "hidden": 6144, "heads": 64}
GPT_175B = {"batch": 1, "seq": 2048, "hidden": 12288, "heads": 96}
GPT_530B = {"batch": 1, "seq": 2048, "hidden": 20480, "heads": 128}
GPT_1T = {"batch": 1, "seq": 2048, "hidden": 25600, "heads": 160}


@pytest.mark.parametrize("model", [GPT_22B, GPT_175B, GPT_530B, GPT_1T])
def test_a_layer_keeps_what_table_2_says(model):
    b, s, h, a = model.values()
    t, sbh, scores = 8, s * b * h, Fraction(5 * a * s, h)

    def kept(**options):
        return formulas.layer_activations(**model, **options)

    assert kept() == sbh * (34 + scores)
    assert kept(tp=t) == sbh * (10 + Fraction(24, t) + scores / t)
    assert kept(tp=t, sequence_parallel=True) == sbh * (34 + scores) / t
    assert kept(tp=t, recompute="selective") == sbh * (10 + Fraction(24, t))
    assert kept(tp=t, sequence_parallel=True, recompute="selective") == sbh * Fraction(34, t)
    assert kept(tp=t, recompute="full") == sbh * 2
    assert kept(tp=t, sequence_parallel=True, recompute="full") == sbh * 2 // t


@pytest.mark.parametrize(
    ("model", "layers", "pp", "interleave", "baseline", "present_work"),
    [
        (GPT_22B, 48, 1, 1, 63_619_203_072, 10_267_656_192),
        (GPT_175B, 96, 8, 3, 71_772_930_048, 13_262_389_248),
        (GPT_530B, 105, 35, 3, 122_431_733_760, 24_777_850_880),
        (GPT_1T, 128, 64, 1, 140_928_614_400, 28_521_267_200),
    ],
)
def test_a_first_stage_keeps_what_figure_1_shows(
    model, layers, pp, interleave, baseline, present_work
):
    held = formulas.layers_in_flight(layers, pp=pp, interleave=interleave)
    lean = {"sequence_parallel": True, "recompute": "selective"}
    assert held * formulas.layer_activations(**model, tp=8) == baseline
    assert held * formulas.layer_activations(**model, tp=8, **lean) == present_work


def test_other_activations_and_precisions():
    gpt2 = {"batch": 8, "seq": 1024, "hidden": 768, "heads": 12}
    llama = {"batch": 1, "seq": 4096, "hidden": 4096, "heads": 32, "ffn": 14336}
    assert 12 * formulas.layer_activations(**gpt2, value_bytes=4) == 15_854_469_120
    assert 12 * formulas.layer_activations(**gpt2, activation="relu") == 8_002_732_032
    assert 32 * formulas.layer_activations(**llama, activation="swiglu") == 110_595_407_872


def test_what_is_kept_outside_the_layers():
    s, b, h, v, t, p = 2048, 4, 6144, 51200, 8, 16
    sizes = {"batch": b, "seq": s, "hidden": h, "vocab": v, "tp": t, "sequence_parallel": True}
    assert formulas.other_activations(**sizes, past_embedding=p, past_head=0) == s * b * h * p // t
    assert formulas.other_activations(**sizes, past_embedding=0) == 4 * s * b * (h + v) // t


def simulated(pp, chunks, microbatches, stage):
    """What each chunk holds after every pass of Megatron-LM's schedule."""
    forward = [c for _ in range(microbatches // pp) for c in range(chunks) for _ in range(pp)]
    backward = [chunks - 1 - chunk for chunk in forward]
    warm_up = pp - stage - 1 if chunks == 1 else 2 * (pp - stage - 1) + (chunks - 1) * pp
    held = [0] * chunks
    for index, chunk in enumerate(forward):
        held[chunk] += 1
        yield tuple(held)
        if index >= warm_up:
            held[backward[index - warm_up]] -= 1


@pytest.mark.parametrize("sizes", [(1,), (5, 5), (1, 7), (9, 2), (3, 8, 1), (2, 2, 9, 4)])
@pytest.mark.parametrize(("pp", "microbatches"), [(2, 2), (2, 12), (4, 8), (5, 30)])
def test_the_fullest_moment_is_the_schedules(sizes, pp, microbatches):
    def weight(held):
        return sum(count * size for count, size in zip(held, sizes))

    for stage in range(pp):
        moments = list(simulated(pp, len(sizes), microbatches, stage))
        found = fullest_moment(sizes, pp, microbatches, "1f1b", stage)
        assert found in moments
        assert weight(found) == max(map(weight, moments))
        layout = {"pp": pp, "interleave": len(sizes), "microbatches": microbatches, "stage": stage}
        assert formulas.layers_in_flight(pp * len(sizes), **layout) == max(map(sum, moments))


def test_gpipe_holds_every_micro_batch():
    assert formulas.layers_in_flight(32, pp=4, microbatches=10, schedule="gpipe") == 8 * 10


def test_spare_layers_go_to_the_middle():
    assert [len(stage_layers(14, 4, 1, stage)[0]) for stage in range(4)] == [3, 4, 4, 3]
    assert stage_layers(8, 2, 2, 1) == [range(2, 4), range(6, 8)]


@pytest.mark.parametrize(
    "wrong", [{"batch": 0}, {"seq": 1.5}, {"tp": True}, {"activation": "x"}, {"recompute": "auto"}]
)
def test_a_bad_argument_is_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        formulas.layer_activations(**GPT_22B | wrong)
