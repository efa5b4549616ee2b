"""Real runs on CPU tensors, with the live storages summed after each operator."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveBytes(TorchDispatchMode):
    def __init__(self, *given):
        super().__init__()
        self.sizes, self.peak = {}, 0
        self.track(given)

    def track(self, values):
        for tensor in (leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)):
            storage = tensor.untyped_storage()
            if id(storage) not in self.sizes:
                weakref.finalize(storage, self.sizes.pop, id(storage))
            self.sizes[id(storage)] = storage.nbytes()
        self.peak = max(self.peak, sum(self.sizes.values()))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.track(result)
        return result


def call(model, inputs):
    return model(**inputs) if isinstance(inputs, dict) else model(*inputs)


def forward_peak(model, inputs):
    model.eval()
    with LiveBytes([*model.parameters(), *model.buffers()], inputs) as live, torch.no_grad():
        call(model, inputs)
    return live.peak


def training_peak(model, inputs, microbatches=1, autocast=False):
    """The second step of foreach AdamW."""
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, foreach=True)
    with LiveBytes([*model.parameters(), *model.buffers()], inputs) as live:
        for _ in range(2):
            live.peak = 0
            for _ in range(microbatches):
                with torch.autocast("cpu", enabled=autocast):
                    loss = call(model, inputs)
                loss = getattr(loss, "loss", loss)
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return live.peak
