"""`fit` for training, against planning every layout one by one."""

import itertools
import json
import random
import shlex

import pytest

import liverange as lr
from liverange.cli.main import main
from liverange.support.progress import listening

from support.textbook import TENSORS_ONLY, fit, train

SMALL = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "vocab_size": 512,
}
EIGHT_B = {"seq": 4096, "device": "h100-80gb"}


def every_layout(devices, sequences, axes):
    """Written out apart from the search's own space."""
    counts = range(1, devices + 1)
    for tp, cp, pp, dp, batch in itertools.product((1, 2), (1, 2), counts, counts, (1, 2, 4)):
        if tp * cp * pp * dp <= devices and sequences % (dp * batch) == 0:
            mesh = {"tp": tp, "cp": cp, "pp": pp, "dp": dp, "sequence_parallel": tp > 1}
            mesh |= {"batch": batch, "microbatches": sequences // (dp * batch)}
            yield from (mesh | dict(zip(axes, more)) for more in itertools.product(*axes.values()))


def peaks(config, question, layouts):
    for layout in layouts:
        try:
            yield train(config, **question, **layout).peak_bytes
        except lr.UsageError:
            continue


AXES = {
    "recompute": ("none", "full"),
    "zero": (0, 1, 2, 3),
    "offload": ("none", "activations", "optimizer", "optimizer,activations"),
    "loss_chunks": (1, 16),
    "interleave": (1, 2),
}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_the_least_peak_of_brute_force_is_found_and_nothing_below_it(seed):
    rng = random.Random(seed)
    config = SMALL | {"vocab_size": rng.choice([64, 2048]), "num_hidden_layers": rng.randint(2, 5)}
    if seed % 3 == 2:
        config |= {"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 1}
        config |= {"num_key_value_heads": 2}
    searched = list(AXES)[seed % len(AXES)]
    question = {name: rng.choice(values[:2]) for name, values in AXES.items() if name != searched}
    question |= {"interleave": 1} if searched != "interleave" else {}
    question |= {"seq": rng.choice([8, 256]), "kernels": rng.choice(["megatron", "transformers"])}
    question |= {"optimizer_impl": "fused", "ep": 1, **TENSORS_ONLY}
    devices, sequences = rng.choice([(2, 4), (3, 2), (4, 2)])
    layouts = every_layout(devices, sequences, {searched: AXES[searched]})
    least = min(peaks(config, question, layouts))

    job = {"devices": devices, "global_batch": sequences, **question}
    found = fit(config, budget=least, **job)
    assert [layout.peak_bytes for layout in found.layouts[:1]] == [least]
    short = fit(config, budget=least - 1, **job)
    assert short.fits is False
    assert short.nearest.layout.peak_bytes == least
    assert sum(short.nearest.at_peak.values()) == least


def test_the_first_layout_is_the_cheapest_of_those_that_fit():
    question = {"seq": 512, "framework": "megatron", "offload": "none", "loss_chunks": 1}
    question |= {"devices": 2, "global_batch": 2, "interleave": 1, "zero": 1, **TENSORS_ONLY}
    each = [
        fit(SMALL, budget="8GB", **question, **layout).layouts[0]
        for layout in every_layout(2, 2, {"recompute": ("none", "full")})
    ]
    for budget in sorted({layout.peak_bytes for layout in each})[::3]:
        fitting = [layout.costs.relative_cost for layout in each if layout.peak_bytes <= budget]
        best = fit(SMALL, budget=budget, **question).layouts[0]
        assert best.costs.relative_cost == pytest.approx(min(fitting), rel=0.05)


@pytest.mark.parametrize("framework", ["trainer", "deepspeed", "megatron"])
def test_each_listed_layout_is_the_plan_that_its_options_give(framework):
    question = {"framework": framework, "seq": 4096, "device": "a4000-16gb"}
    question["set"] = {"num_hidden_layers": 4}
    found = fit("llama-3.2-3b", devices=2, global_batch=4, **question)
    assert found.fits
    for layout in (*found.layouts, *found.numerics):
        plan = train("llama-3.2-3b", **question, **layout.options)
        assert plan.fits
        assert (plan.peak_bytes, plan.required_bytes) == (layout.peak_bytes, layout.required_bytes)
        assert plan.host_bytes == layout.host_bytes
        assert plan.dims["batch"] * plan.settings["microbatches"] * plan.settings["dp"] == 4
        assert framework == "megatron" or plan.settings["tp"] * plan.settings["pp"] == 1
    assert not any(layout.numerics for layout in found.layouts)
    assert found.launch[0].text


def costs_of(**layout):
    fixed = {"tp": 1, "cp": 1, "pp": 1, "dp": 1, "zero": 0, "batch": 1, "interleave": 1}
    fixed |= {"recompute": "none", "offload": "none", "loss_chunks": 1, "node_size": 2}
    found = fit(SMALL, devices=8, global_batch=8, seq=32, budget="8GB", **fixed | layout)
    return found.layouts[0].costs


def test_costs_are_the_textbooks_counts():
    weights = 2 * train(SMALL).parameters
    hidden = 2 * 32 * 64
    # A ring sends each byte 2 (n - 1) / n times, and ZeRO 3 half as much again, each micro-batch.
    assert costs_of(dp=2).inside_node_bytes == weights
    assert costs_of(dp=2, zero=3).inside_node_bytes == 4 * 1.5 * weights
    across = costs_of(dp=4)
    assert across.inside_node_bytes == across.between_nodes_bytes == 0.75 * weights
    # Four sums in each layer, and one each for the embedding and the head.
    assert costs_of(tp=2, sequence_parallel=False).inside_node_bytes == 8 * 18 * hidden
    # Keys and values are gathered in both passes, and their gradients scattered.
    assert costs_of(cp=2).inside_node_bytes == 8 * 4 * 2 * 3 * hidden / 2 + weights
    assert costs_of(offload="optimizer").to_host_bytes == 2 * weights
    assert costs_of(pp=2).inside_node_bytes == 8 * 2 * hidden
    assert costs_of(recompute="full").repeated_flops_fraction == pytest.approx(
        train(SMALL, batch=1, seq=32, recompute="full").recompute_flops_fraction
    )


def test_the_bubble_of_equal_stages_is_megatrons():
    even = {"set": {"vocab_size": 2, "num_hidden_layers": 8}, "pp": 4}
    assert costs_of(**even).bubble_fraction == pytest.approx(3 / 11, abs=0.01)
    assert costs_of(**even, interleave=2).bubble_fraction == pytest.approx(1.5 / 9.5, abs=0.01)


@pytest.mark.slow
def test_what_does_not_fit_gets_the_fewest_devices_and_other_numerics():
    question = {"framework": "pytorch", "offload": "none", "seq": 256, "global_batch": 8}
    question |= {"set": {"num_hidden_layers": 8, "vocab_size": 1024}, "budget": "2GiB"}
    question |= TENSORS_ONLY
    found = fit("llama-3.2-1b", devices=1, **question)
    assert found.fits is False and not found.layouts
    assert fit("llama-3.2-1b", devices=found.fewest.devices, **question).fits
    assert fit("llama-3.2-1b", devices=found.fewest.devices - 1, **question).fits is False
    assert {"lora": 16} in [layout.numerics for layout in found.numerics]
    assert f"are {found.fewest.devices} devices" in " ".join(str(found).split())


@pytest.mark.slow
def test_the_hosts_memory_is_a_limit_too():
    count = train(SMALL).parameters
    question = {"devices": 1, "global_batch": 1, "seq": 8, "budget": 8 * count, "tp": 1, "cp": 1}
    question |= TENSORS_ONLY
    assert fit(SMALL, **question).layouts[0].host_bytes > 12 * count
    assert fit(SMALL, host_budget=12 * count, **question).fits is False


def test_a_search_without_time_does_not_say_that_nothing_fits():
    found = fit("llama-3-8b", devices=8, global_batch=8, time_limit=0, **EIGHT_B)
    assert (found.fits, found.is_complete) == (None, False)
    assert "--time-limit" in found.warnings[-1]


def test_ctrl_c_ends_it_with_the_layouts_so_far():
    def interrupt(message):
        if message.startswith("Planning layout 2"):
            raise KeyboardInterrupt

    with listening(interrupt):
        found = fit(SMALL, devices=2, global_batch=2, seq=32, budget="8GB")
    assert (len(found.layouts), found.fits, found.is_complete) == (1, True, False)


def test_a_lower_bound_does_not_vouch():
    config = {"model_type": "unheard_of", "text_config": SMALL, "vision_config": {"depth": 2}}
    found = fit(config, devices=1, global_batch=1, seq=32, budget="8GB")
    assert found.layouts and found.fits is None
    assert "lower bounds" in found.warnings[0]


def test_a_layout_is_no_surer_than_its_plan():
    question = {"framework": "megatron", "seq": 32, "device": "t4-16gb"}
    found = fit(SMALL, devices=1, global_batch=1, **question)
    plan = train(SMALL, **question, **found.layouts[0].options)
    assert found.fits is plan.fits is None
    assert plan.verdict.causes[0] in found.warnings


def test_a_deepspeed_file_is_where_the_search_starts(tmp_path):
    settings = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2}
    settings |= {"bf16": {"enabled": True}, "zero_optimization": {"stage": 1}}
    (path := tmp_path / "ds.json").write_text(json.dumps(settings))
    question = {"deepspeed_config": path, "seq": 4096, "device": "t4-16gb"}
    assert lr.train("llama-3.2-1b", **question).fits is False
    best = lr.fit("llama-3.2-1b", **question).layouts[0]
    assert best.options["batch"] * best.options["microbatches"] == 8
    assert lr.train("llama-3.2-1b", **question, **best.options).fits


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"global_batch": None}, "--global-batch"),
        ({"budget": None}, "something to fit in"),
        ({"seq": None}, "--seq N"),
        ({"max": "batch"}, "does not take --max"),
        ({"tp": 3, "devices": 4}, "These would work: 1, 2"),
        ({"batch": 3}, "no layout has --global-batch 4"),
        ({"pp": 4}, "no layout has --global-batch 4"),
        ({"devices": None}, "fit needs --devices N.$"),
        ({"chunk": 8}, "--chunk is for serving. Add --serve"),
        ({"imbalance": 1.5}, "this model has none"),
        ({"zero": 1, "interleave": 3, "schedule": "gpipe"}, "more than the config's 4 layers"),
        ({"budget": None, "device": "gb10-128gb", "offload": "optimizer"}, "one memory"),
        ({"ep": 2}, "no experts"),
    ],
)
def test_a_question_without_an_answer_is_refused(options, message):
    question = {"devices": 2, "global_batch": 4, "seq": 32, "budget": "8GB"}
    with pytest.raises(lr.UsageError, match=message):
        fit(SMALL, **question | options)


def test_train_ends_with_a_combination_where_no_single_change_fits(capsys):
    command = shlex.split(
        "train llama-3-8b --batch 1 --seq 4096 --device h100-80gb --framework textbook"
    )
    assert main([*command, "--json"]) == 1
    plan = json.loads(capsys.readouterr().out)
    assert plan["suggestions"] and not any(change["fits"] for change in plan["suggestions"])
    options = plan["best_fit"]["layout"]["options"]
    assert len(options) > 1
    assert train("llama-3-8b", batch=1, **EIGHT_B, **options).fits
    main(command)
    assert capsys.readouterr().out.split("\n\n")[-1].startswith("The best combination that fits")


def test_train_says_when_no_combination_fits():
    plan = train("llama-3-70b", batch=1, seq=4096, budget="1GiB")
    assert (plan.best_fit.layout, plan.best_fit.is_complete) == (None, True)
    assert "No combination fits on one device" in str(plan)
    assert train("tiny", batch=1, seq=8, budget="1GiB").best_fit is None


def test_the_command_writes_its_table_and_its_page(tmp_path, capsys):
    table, page = tmp_path / "layouts.csv", tmp_path / "layouts.html"
    question = shlex.split(
        "fit tiny --devices 2 --global-batch 4 --seq 64 --budget 8GB --framework textbook --json"
    )
    assert main([*question, "--csv", str(table), "--html", str(page)]) == 0
    layouts = json.loads(capsys.readouterr().out)["layouts"]
    assert "recompute" not in layouts[0]["options"]
    assert len(table.read_text().splitlines()) == len(layouts) + 1
    assert f'value="{layouts[0]["required_bytes"]}"' in page.read_text()
    assert 'class="point"' in page.read_text()
