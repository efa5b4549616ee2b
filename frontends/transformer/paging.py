"""What vLLM's pool adds to the layers' own caches, where those are of several kinds.

All pages have one size, and a page serves a *group* of layers of one kind. Groups have as many
layers as the rarest kind, so the others are padded: Gemma 3 27B's 52 sliding and 10 full layers
make 7 groups of 10. A recurrent state takes a page, so an attention layer's page gets enough
tokens to hold one. The rules are those of vLLM's `kv_cache_utils.py` and `kv_cache_interface.py`.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.blocks.base import Kept
from liverange.frontends.transformer.blocks.cache import pages_taken
from liverange.frontends.transformer.net import Net
from liverange.ir import dtypes
from liverange.ir.program import CACHE_PADDING
from liverange.ir.symbolic.dims import Dim, product, symbol
from liverange.ir.tensors import Role, Tensor, TensorType


def layers_by_kind(model: Architecture) -> dict[Kept, list[int]]:
    found = defaultdict(list)
    for index, layer in enumerate(model.layers):
        if layer.mixer.keeps:
            found[layer.mixer.keeps].append(index)
    return dict(found)


def padded_counts(kinds: Mapping[Kept, Sequence[int]], stage: range) -> dict[Kept, int]:
    """For how many layers of each kind a stage has pages."""
    groups, layers = _groups(kinds, stage)
    return {kind: count * layers for kind, count in groups.items()}


def _groups(kinds: Mapping[Kept, Sequence[int]], stage: range) -> tuple[dict[Kept, int], int]:
    """The whole model's groups of each kind, and the most layers that a stage has of one."""
    counts = [len(layers) for layers in kinds.values()]
    size = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
    groups = {kind: math.ceil(len(layers) / size) for kind, layers in kinds.items()}
    members = (kinds[kind][i::count] for kind, count in groups.items() for i in range(count))
    return groups, max(sum(layer in stage for layer in group) for group in members)


def pad_cache(net: Net, model: Architecture, stage: range) -> int:
    """Declare the bytes by which the stage's pages exceed what its layers have declared.

    Where layers are of several kinds, it returns the bytes of a block: a page for a whole group.
    """
    cache, kinds = net.recipe.cache, layers_by_kind(model)
    caches = [tensor for tensor in net.resident if tensor.role is Role.KV_CACHE]
    if cache is None or not caches or (len(kinds) == 1 and not next(iter(kinds)).is_recurrent):
        return 0
    units = _units(net, model, caches)
    state = max((size for kind, size in units.items() if kind.is_recurrent), default=0)
    token = max((size for kind, size in units.items() if not kind.is_recurrent), default=state)
    block = cache.block * max(math.ceil(state / (cache.block * token)), 1)
    if all(kind.is_recurrent for kind in units):  # A page is then one state.
        block = 1
    page, total = block * token, list[Dim]()
    for kind, layers in padded_counts(kinds, stage).items():
        if cache.pooled:
            total.append(layers * token * symbol("pool", low=0))
        elif kind.is_recurrent:
            total.append(layers * page * cache.states_kept * net.batch)
        else:
            own = units.get(kind, token)
            tokens = page // own if page % own == 0 else block
            total.append(layers * page * pages_taken(net, kind, tokens))
    declared = sum((t.type.nbytes or 0) * net.blocks.copies(t.scope) for t in caches)
    if (rest := sum(total) - declared) != 0:
        with net.inside(CACHE_PADDING):
            net.declare(CACHE_PADDING, TensorType(dtypes.UINT8, (rest,)), Role.KV_CACHE)
    return page * _groups(kinds, stage)[1]


def _units(net: Net, model: Architecture, caches: Sequence[Tensor]) -> dict[Kept, int]:
    """A layer's bytes for one token, or for one sequence if it is recurrent."""
    by_layer: dict[str, Dim] = defaultdict(int)
    for tensor in caches:
        by_layer[net.blocks.of(tensor.scope)] += tensor.dtype.nbytes(product(tensor.shape[1:]))
    pairs = ((model.layers[int(n.rpartition(".")[2])].mixer.keeps, s) for n, s in by_layer.items())
    return {kind: size for kind, size in pairs if kind and isinstance(size, int)}
