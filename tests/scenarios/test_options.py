"""One declaration gives the keyword, the flag and the check."""

import inspect

import pytest

import liverange as lr
from liverange.cli.main import main


@pytest.mark.parametrize("function", [lr.train, lr.serve])
def test_every_option_is_a_typed_keyword_and_a_flag(function, capsys):
    main([function.__name__, "--help"])
    shown = capsys.readouterr().out
    model, *keywords = inspect.signature(function).parameters.values()
    assert model.name == "model"
    assert {"batch", "tp", "precision"} <= {keyword.name for keyword in keywords}
    for keyword in (k for k in keywords if k.name != "inputs"):  # Tensors cannot be typed.
        assert keyword.kind is keyword.KEYWORD_ONLY
        assert keyword.annotation is not keyword.empty
        assert f"--{keyword.name.replace('_', '-').removesuffix('s')}" in shown


def test_usual_spellings_give_the_same_plan():
    typed = lr.train(
        "tiny", batch="2", seq="1k", precision="BFloat16", attention="flash_attention_2"
    )
    plain = lr.train("tiny", batch=2, seq=1024, precision="bf16", attention="flash")
    assert typed.to_dict() == plain.to_dict()
    assert lr.serve("tiny", utilization="90%", budget="1GB").settings["utilization"] == 0.9
    assert lr.serve("tiny", dims={"seq": "1,024"}).dims["seq"] == 1024
