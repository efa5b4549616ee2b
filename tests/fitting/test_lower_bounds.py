"""The search prunes by lower bounds, so one above a peak would hide a layout that fits."""

import random

import pytest

import liverange as lr
from liverange.commands.train.search.lower_bounds import (
    Sharing,
    at_any_size,
    lower_bound,
    with_any_loss,
)
from liverange.commands.train.search.profile import Profile
from liverange.commands.train.train import TrainOptions

from support.random_transformers import FAMILIES, WHOLE_CONTEXT, random_config, random_training
from support.slow import mostly_slow


def random_job(rng, family):
    config = random_config(rng, family, most_layers=9)
    options = random_training(rng, config)
    kinds = ["optimizer", "activations", *["parameters"] * (options["zero"] == 3)]
    options["offload"] = rng.sample(kinds, rng.choice([0, 0, 1, len(kinds)]))
    if options["attention"] == "flash" and family not in WHOLE_CONTEXT:
        options["cp"] = rng.choice([1, 2])
    frameworks = ["pytorch", "trainer", "deepspeed"]
    frameworks = ["megatron"] if options["kernels"] == "megatron" else frameworks
    if options["zero"] == 3 and options.get("weights") == "int8":
        options["weights"] = "nf4"  # FSDP2 cannot shard the other.
    return config, options | {"framework": rng.choice(["textbook", *frameworks])}


@pytest.mark.parametrize("family", mostly_slow(FAMILIES))
def test_no_lower_bound_is_above_its_peak(family):
    rng, shares = random.Random(f"{family} floors"), []
    for _ in range(4):
        config, options = random_job(rng, family)
        run = TrainOptions.read(config, **options).run()
        profile, sharing = Profile(run.model, run.setup, run.target), Sharing(run.setup)
        sized, peak = (
            profile.at(options["batch"], options["seq"]),
            lr.train(config, **options).peak_bytes,
        )
        assert lower_bound(sized, sharing) <= peak, (config, options)
        assert at_any_size(sized, sharing) <= peak, (config, options)
        losses = ({"loss": "plain", "loss_chunks": count} for count in (1, 4))
        least = min(peak, *(lr.train(config, **options | loss).peak_bytes for loss in losses))
        schedule = run.setup.microbatches, run.setup.interleave
        assert with_any_loss(sized, sharing, *schedule) <= least, (config, options)
        shares.append(lower_bound(sized, sharing) / peak)
    assert max(shares) > 0.2


def test_a_large_models_lower_bound_is_near_its_peak():
    options = {"framework": "megatron", "tp": 4, "pp": 4, "dp": 4, "zero": 1, "microbatches": 16}
    options |= {"sequence_parallel": True, "batch": 1, "seq": 4096}
    run = TrainOptions.read("llama-3-70b", **options).run()
    sized = Profile(run.model, run.setup, run.target).at(1, 4096)
    assert (
        0.97
        < lower_bound(sized, Sharing(run.setup)) / lr.train("llama-3-70b", **options).peak_bytes
        <= 1
    )
