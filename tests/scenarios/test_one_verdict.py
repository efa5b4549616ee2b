"""Text, JSON, the exit status, --max and suggestions all follow `required_bytes <= budget`."""

import json
import random

import pytest

from liverange.cli.main import main

from support.slow import mostly_slow


def question(rng):
    """A command without its batch, and how it takes one."""
    kind = rng.choice(("train", "train", "serve", "analyze"))
    if kind == "analyze":
        target = rng.choice(([], ["--target", "static"], ["--target", "pytorch"]))
        call = ["analyze", "examples/encoder.onnx", "--dim", f"seq={rng.choice((64, 200))}"]
        return [*call, *target], lambda batch: ["--dim", f"batch={batch}"]
    call = [kind, "llama-3.2-1b", "--set", "num_hidden_layers=2", "--set", "vocab_size=8000"]
    call += ["--seq", str(rng.choice((512, 2000)))]
    call += rng.choice(([], ["--allocator", "expandable"], ["--overhead", "1GiB"]))
    if kind == "train":
        call += rng.choice(([], ["--lora", "8"], ["--dp", "2", "--zero", "2"], ["--pp", "2"]))
    return call, lambda batch: ["--batch", str(batch)]


@pytest.mark.parametrize("seed", mostly_slow(range(8), every=8))
def test_every_answer_follows_the_one_verdict(capsys, seed):
    rng = random.Random(seed)
    call, at = question(rng)
    batch = rng.randint(2, 5)

    def ask(budget, *more):
        status = main([*call, *more, "--budget", str(budget), "--json"])
        answer = json.loads(capsys.readouterr().out)
        assert answer["fits"] is (answer["required_bytes"] <= budget)
        assert status == (0 if answer["fits"] else 1)
        return answer

    required = ask(2**40, *at(batch))["required_bytes"]
    for budget in (required, required + rng.randint(1, required // 10), required - 1):
        answer = ask(budget, *at(batch))
        assert answer["required_bytes"] == required
        main([*call, *at(batch), "--budget", str(budget)])
        text = " ".join(capsys.readouterr().out.split())
        assert ("Fits in" in text, "Does not fit in" in text) == (
            answer["fits"],
            not answer["fits"],
        )
    for suggestion in answer.get("suggestions", ()):
        followed = ask(required - 1, *at(batch), *suggestion["options"].split())
        assert followed["fits"] is suggestion["fits"]
    largest = ask(required, "--max", "batch")["max"]["value"]
    assert ask(required, *at(largest))["fits"]
    assert not ask(required, *at(largest + 1))["fits"]
