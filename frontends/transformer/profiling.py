"""What vLLM's profiling run holds besides a step of text. docs/serving.md has the evidence."""

from liverange.frontends.transformer.architecture import Architecture, Tower
from liverange.frontends.transformer.net import Net
from liverange.frontends.transformer.recipe import Profiling

FIRST_START = "first_start"
"""The scope of what only a start with an empty compilation cache allocates."""


def profile_before_layers(net: Net, model: Architecture, run: Profiling) -> None:
    dtype = net.recipe.compute
    for tower in model.towers:
        if tower.item:
            with net.inside(f"{tower.kind}_tower"):
                _run_tower(net, tower, run)
    if run.keeps_embeddings:
        net.outliving.append(net.workspace(dtype, (net.tokens, model.hidden), name="embeddings"))
    if run.compiles:
        # Inductor times its kernels on copies of their arguments, the embedding table among them.
        with net.inside(FIRST_START):
            rows = net.part(model.vocab) + 2 * net.tokens // net.recipe.tp
            net.workspace(dtype, (rows, model.hidden), name="compilation")


def _run_tower(net: Net, tower: Tower, run: Profiling) -> None:
    """On as many of its largest inputs as a step holds, and at least one. The results are kept."""
    assert tower.item
    count = 1 if tower.item.is_alone else max(run.tokens // tower.item.tokens, 1)
    tokens = count * tower.item.tokens
    inner = (3 if tower.item.is_gated else 2) * net.part(tower.inner)
    # The tower is never compiled. While the rest is, its RMSNorm is plain PyTorch, in fp32.
    copies = 7 if tower.item.is_gated and run.compiles else 4
    shape = (tokens * tower.item.positions, inner + copies * tower.width)
    net.workspace(net.recipe.compute, shape, name=f"{tower.kind}_profiling")
    net.outliving.append(net.workspace(net.recipe.compute, (tokens, net.model.hidden)))
