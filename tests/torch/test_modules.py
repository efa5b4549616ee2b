"""A module's plan beside a real run of it."""

import copy

import pytest
import torch
from torch import nn

import liverange as lr
from liverange.support.progress import listening

from support import torch_models as models
from support.torch_models import Block, Lambda, Stack, tokens
from support.torch_runs import forward_peak, training_peak

CASES = [
    (models.stack, {"batch": 5, "seq": 40}),
    (models.convolutions, {"batch": 3, "size": 75}),
    (models.unet, {"batch": 3, "size": 44}),
    (models.checkpointed, {"batch": 6, "seq": 50}),
    (models.recurrent, {"batch": 9, "seq": 30}),
    (models.chunked, {"batch": 30, "seq": 37}),
    (models.llama, {"batch": 1, "seq": 90}),
]


@pytest.mark.parametrize(("make", "dims"), CASES, ids=[make.__name__ for make, _ in CASES])
def test_a_forward_pass_is_right_to_the_byte(make, dims):
    plan = lr.plan(make, dims, backend="cpu")
    plan.graph.verify()
    assert plan.peak_bytes == forward_peak(*make(**dims))


@pytest.mark.parametrize(("make", "dims"), CASES, ids=[make.__name__ for make, _ in CASES])
def test_a_training_step(make, dims):
    """A watched run takes a few sums out of place that an unwatched one does not."""
    plan = lr.train(make, dims=dims, backend="cpu")
    plan.graph.verify()
    model, inputs = make(**dims)
    assert plan.parameters == sum(parameter.numel() for parameter in model.parameters())
    assert plan.peak_bytes == pytest.approx(training_peak(model, inputs), rel=0.005)


def test_gradients_are_summed_in_place_as_in_a_run_that_no_mode_watches():
    model, x = (
        Lambda(
            lambda x, f: (lambda y: y.sum() * y.mean() + (y * 2).sum())(f(x)), nn.Linear(4, 512)
        ),
        torch.zeros(512, 4),
    )
    with torch.profiler.profile(profile_memory=True) as profile:
        model(x).backward()
    events = (e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]")
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    real = max(sum(sizes[:end]) for end in range(len(sizes)))
    plan = lr.train(model, inputs=(x,), backend="cpu", optimizer="sgd")
    assert plan.peak_bytes - plan.parameter_bytes - x.nbytes == pytest.approx(real, rel=0.01)


def test_a_variable_keeps_its_tensor():
    def forward(x):
        first = x + 1
        second = first.exp()
        return second.sin().cos()

    plan = lr.plan(Lambda(forward), inputs=(torch.zeros(2, 128),))
    assert plan.peak_bytes == 5 * 1024
    assert lr.plan(plan.graph, target="plain").peak_bytes == 2 * 1024


def test_views_and_writes_in_place_take_no_storage_and_modules_name_the_tensors():
    model = Lambda(lambda x, f: f(x).t()[::2].relu_(), nn.Linear(8, 64, bias=False))
    plan = lr.plan(model, inputs=torch.zeros(4, 8))
    made = [tensor for tensor in plan.tensors if tensor.role not in ("input", "weight")]
    assert [tensor.name for tensor in made] == ["layers.0.mm_0", "t_0", "slice_0", "relu__0"]
    assert {tensor.buffer for tensor in made} == {"layers.0.mm_0"}
    assert plan.activation_peak_bytes == 4 * (4 * 8 + 4 * 64)


def test_operators_that_change_a_tensor_itself():
    def forward(x):
        result = torch.empty(0)
        torch.mul(x, 2, out=result)
        with torch.inference_mode():
            y = result.unsqueeze_(0).transpose_(1, 2)
            return torch.nn.functional.dropout(y.reshape(-1), 0.5, False).cumsum(0)

    model, inputs = Lambda(forward), (torch.zeros(6, 50),)
    assert lr.plan(model, inputs=inputs, backend="cpu").peak_bytes == 4 * 1200


def test_the_users_module_is_left_as_it_was():
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm, self.seen = nn.Linear(4, 4), nn.BatchNorm1d(4), []

        def forward(self, x):
            self.table = torch.arange(len(x))
            self.seen.append(x)
            x += 1
            return self.norm(self.linear(x)).sum()

    model, x = Stateful().eval(), torch.ones(3, 4)
    before, weight, seed = (
        copy.deepcopy(model.state_dict()),
        model.linear.weight,
        torch.get_rng_state(),
    )
    lr.train(model, inputs=(x,), precision="bf16", freeze="linear")
    assert model.linear.weight is weight and weight.requires_grad and weight.grad is None
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert not model.training and not hasattr(model, "table") and model.seen == []
    assert x.sum() == 12 and torch.equal(seed, torch.get_rng_state())
    assert type(model(x)) is torch.Tensor


def test_no_weight_is_allocated_and_initialisers_may_read_values():
    def huge(batch=2):
        rates = torch.linspace(0, 0.1, 3).tolist()
        model = nn.Linear(2**20, 2**20, device="cuda")
        nn.init.trunc_normal_(model.weight, std=rates[1])
        return model.half().cuda(), (torch.zeros(batch, 2**20, dtype=torch.half).to("cuda:0"),)

    assert lr.plan(huge).weight_bytes == 2 * (2**40 + 2**20)


def test_the_batch_of_an_example_is_its_first_axis():
    model, inputs = models.stack(2, 16)
    plan = lr.plan(model, {"batch": 7}, inputs=inputs, backend="cpu")
    assert plan.peak_bytes == forward_peak(*models.stack(7, 16))
    assert lr.plan((model, inputs)).dims == {"batch": 2}


class Uneven(Block):
    def forward(self, x):
        return super().forward(x.tanh() if self.index == 4 else x)


@pytest.mark.parametrize(
    ("block", "kept", "skipped"), [(Block, (), "23456"), (Uneven, (), "2"), (Block, (3,), "2")]
)
def test_only_blocks_that_do_the_same_are_skipped(block, kept, skipped):
    """Of a run of equal blocks, the first two and the last are traced. Block 8 is in none, since
    its gradient comes as a view."""
    model, inputs = Stack((block(32, i) for i in range(9)), kept=kept), (tokens(4, 32),)
    plan = lr.train(model, inputs=inputs, backend="cpu")
    whole = lr.plan(plan.basis.graph.unfolded(), order="file")
    assert {name[-1] for name in plan.basis.graph.blocks.names} == {*"012345678"} - {*skipped}
    assert plan.basis.usage.resident_timeline == plan.basis.usage.unfolded.resident_timeline
    assert plan.peak_bytes == whole.peak_bytes
    assert plan.peak_bytes == pytest.approx(training_peak(model, inputs), rel=0.002)


def packed(x, lstm):
    sequences = nn.utils.rnn.pack_padded_sequence(x, [9, 12, 3, 12], True, enforce_sorted=False)
    return nn.utils.rnn.pad_packed_sequence(lstm(sequences)[0], True)[0].repeat(1, 1, 20).sum()


def aligned(x, linear):
    targets = torch.ones(12, 2, dtype=torch.long)
    return nn.functional.ctc_loss(linear(x).log_softmax(2), targets, [4] * 12, [2] * 12)


def compiled(x, linear):
    return torch.compile(lambda y: y.sin().cos(), backend="eager")(linear(x)).sum()


@pytest.mark.parametrize(
    ("forward", "layer"),
    [(packed, nn.LSTM(8, 16)), (aligned, nn.Linear(8, 4)), (compiled, nn.Linear(8, 64))],
)
def test_calls_that_would_need_storage(forward, layer):
    model, inputs = Lambda(forward, layer), (torch.zeros(4, 12, 8),)
    forward_plan, step = (f(model, inputs=inputs, backend="cpu") for f in (lr.plan, lr.train))
    with torch.compiler.set_stance("force_eager"):
        assert forward_plan.peak_bytes == pytest.approx(forward_peak(model, inputs), abs=256)
        assert step.peak_bytes == pytest.approx(training_peak(model, inputs), rel=0.01, abs=256)


def test_a_long_trace_reports_where_it_is():
    messages = []
    with listening(messages.append):
        lr.plan(models.chunked, {"seq": 8 * 400})
    assert any("seq=3200: 1,024 operators" in message for message in messages)


def test_example_inputs_in_the_place_of_the_dimensions():
    with pytest.raises(lr.UsageError, match="inputs="):
        lr.plan(nn.Linear(4, 4), torch.zeros(2, 4))
