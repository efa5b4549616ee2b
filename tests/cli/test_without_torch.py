"""What is said of a PyTorch model where the extra is not installed."""

import sys

import pytest

import liverange as lr


@pytest.mark.parametrize("model", ["model.py:make", "model.pt2", {"model_type": "t5"}])
def test_the_message_has_the_line_that_installs_it(monkeypatch, model):
    monkeypatch.setitem(sys.modules, "torch", None)
    for function in (lr.plan, lr.train, lr.serve):
        with pytest.raises(lr.UsageError, match="pip install torch"):
            function(model)


def test_a_pickle_is_never_opened():
    with pytest.raises(lr.UsageError, match="pickle"):
        lr.plan("weights.pt")
