"""The layouts that a model and a framework allow. An option that is fixed has its one value."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

from liverange.commands.layout_search import Choice
from liverange.commands.train.models import Transformer
from liverange.commands.transformers import divisors, tensor_parallel_sizes
from liverange.frameworks.base import LIGER_LOSS, Offers
from liverange.frameworks.libraries import has_liger, torch_splits_context
from liverange.frameworks.training_setup import TrainingSetup

MESH = ("tp", "cp", "pp", "dp")

_DERIVED = ("dp", "microbatches")
"""What a file can work out from the other options."""
_INTERLEAVES = (1, 2, 3, 4)
_LORA_RANK = 16


@dataclass(frozen=True, eq=False)
class Space:
    model: Transformer
    setup: TrainingSetup
    """The question's own, unchecked. A layout is a choice of changes to it."""
    fixed: Collection[str]
    seq: int
    global_batch: int
    batch: int | None = None
    has_host: bool = True
    """False where host and device share one memory."""
    names_ones: bool = False
    """Whether options name a 1 too, where a file would otherwise work out another value."""
    names_framework: bool = False

    @cached_property
    def offers(self) -> Offers:
        return self.setup.code.offers

    def setup_of(self, choice: Choice) -> TrainingSetup:
        changes = {name: value for name, value in choice.items() if name != "batch"}
        return self.model.checked(replace(self.setup, **changes))

    def other_numerics(self) -> Iterator[Choice]:
        setup, changes = self.setup, list[Choice]()
        if setup.precision in ("mixed", "autocast", "fp32") and not setup.lora:
            changes.append({"precision": "bf16"})
        if setup.optimizer == "adamw" and not setup.lora:
            changes.append({"optimizer": "adamw8bit"})
        if not setup.lora:
            changes.append({"lora": _LORA_RANK})
        if not (setup.weights or self.model.architecture.stored_as):
            changes.append({"lora": setup.lora or _LORA_RANK, "weights": "nf4"})
        frozen = self.model.recipe(setup).weights
        if setup.unquantised == "fp32" and frozen and frozen.is_bitsandbytes(True):
            changes.append({"unquantised": "bf16"})
        for change in changes if self.offers.other_numerics else ():
            if all(n not in self.fixed or getattr(setup, n) == v for n, v in change.items()):
                yield change

    def _values(self, name: str, searched: Iterable[Any]) -> list[Any]:
        own = getattr(self.setup, name)
        return [own] if name in self.fixed else list(searched)

    def recipes(self, devices: int) -> Iterator[Choice]:
        """The choices that change a micro-batch's passes through the layers."""
        cheap = ["selective"] * (self.setup.attention == "eager")
        recomputes = self._values("recompute", ["none", *cheap, "full"])
        own: dict[str, Any] = {
            "loss": self.setup.loss,
            "loss_chunks": self.setup.loss_chunks,
            **self._free(),
        }
        own |= {"framework": self.setup.framework} if self.names_framework else {}
        for split, recompute in product(self._splits(devices), recomputes):
            yield {**split, "recompute": recompute, **own}

    def _splits(self, devices: int) -> Iterator[Choice]:
        model, splits = self.model.architecture, self.offers.splits_model
        tps = self._values("tp", tensor_parallel_sizes(model) if splits else [1])
        eps = self._values("ep", divisors(model.expert_count or 1) if splits else [1])
        # Frameworks give each rank two pieces of a sequence, to even out causal attention.
        can_halve = self.offers.context_zeros and self.seq % 2 == 0
        if self.setup.code.has_fsdp and not torch_splits_context(model, self.setup.attention):
            can_halve = False
        halves = range(1, devices + 1) if can_halve else [1]
        cps = self._values("cp", (cp for cp in halves if cp == 1 or self.seq % (2 * cp) == 0))
        for tp, cp, ep in product(tps, cps, eps):
            if tp * cp <= devices and ep <= devices:
                split = {"tp": tp, "cp": cp, "ep": ep, "imbalance": min(self.setup.imbalance, ep)}
                (split["sequence_parallel"],) = self._values("sequence_parallel", [tp > 1])
                wholes = [None, 1] if tp > 1 and ep > 1 and split["sequence_parallel"] else [None]
                yield from (split | {"expert_tp": n} for n in self._values("expert_tp", wholes))

    def losses(self, tp: int) -> list[Choice]:
        """The question's own comes first. They differ only in the head."""
        own = {"loss": self.setup.loss, "loss_chunks": self.setup.loss_chunks}
        if {"loss", "loss_chunks"} & {*self.fixed}:
            return [own]
        can_fuse = tp == 1 and has_liger(self.model.architecture)
        return [own, *(x for x in self.offers.losses if x != own and (x != LIGER_LOSS or can_fuse))]

    def _free(self) -> Choice:
        """A fused step needs no temporaries, and gives the same result."""
        return {"optimizer_impl": self._values("optimizer_impl", ["fused"])[0]}

    def grids(self, recipe: Choice, least: int, most: int) -> Iterator[Choice]:
        """Stages and replicas, for a number of devices within these bounds."""
        depths = range(1, self.model.depth + 1) if self.offers.splits_model else [1]
        width, ep = recipe["tp"] * recipe["cp"], recipe["ep"]
        for dp in (dp for dp in self._replicas if dp * width % ep == 0):
            for pp in self._values("pp", depths[: most // (width * dp)]):
                if least <= width * dp * pp <= most:
                    yield {"pp": pp, "dp": dp}

    @cached_property
    def _divisors(self) -> list[int]:
        return divisors(self.global_batch)

    @cached_property
    def _replicas(self) -> list[int]:
        found = self._values("dp", self._divisors)
        return [dp for dp in found if self.global_batch % dp == 0 and self.batches(dp)]

    @cached_property
    def offloads(self) -> list[tuple[str, ...]]:
        if not self.has_host:
            return [tuple(away) for away in self._values("offload", [()])]
        state = [(), *self.offers.offloads]
        searched = [*state, *((*away, "activations") for away in state)]
        return [tuple(away) for away in self._values("offload", searched)]

    def zeros(self, choice: Choice) -> list[int]:
        state = tuple(name for name in choice["offload"] if name != "activations")
        usual = (3,) if "parameters" in state else self.offers.zeros
        found = self.offers.offloads.get(state, usual)
        if "zero" in self.fixed:  # It stands, and what is searched has to go with it.
            is_unmet = bool(state) and "offload" not in self.fixed and self.setup.zero not in found
            found = () if is_unmet else (self.setup.zero,)
        elif choice["dp"] * choice["cp"] == 1 and not state:
            found = (0,)
        if choice["cp"] > 1 and self.offers.context_zeros and not {"cp", "zero"} <= {*self.fixed}:
            return [zero for zero in found if zero in self.offers.context_zeros]
        return list(found)

    def batches(self, dp: int) -> list[int]:
        """The micro-batches with which these replicas make up the global batch, smallest first."""
        own = self.global_batch // dp
        sizes = [size for size in self._divisors if own % size == 0 and self.batch in (None, size)]
        return [
            size for size in sizes if self._values("microbatches", [own // size]) == [own // size]
        ]

    def accumulating(self, setup: TrainingSetup, microbatches: int) -> Choice:
        """With the settings that keep FSDP's gradients sharded between micro-batches."""
        free = self.offers.free if setup.has_fsdp and microbatches > 1 else {}
        return {
            "microbatches": microbatches,
            **{n: v for n, v in free.items() if n not in self.fixed},
        }

    def interleaves(self, pp: int, microbatches: int) -> list[int]:
        is_possible = pp > 1 and microbatches % pp == 0 and self.setup.schedule == "1f1b"
        most = self.model.depth // pp if is_possible else 1
        return self._values("interleave", _INTERLEAVES[:most])

    def most_chunks(self, pp: int) -> int:
        return max(self.interleaves(pp, pp))

    def is_by_hand(self, choice: Choice) -> bool:
        chunks = choice["loss_chunks"] > self.setup.loss_chunks
        moves = "activations" in choice.get("offload", ()) and "offload" not in self.fixed
        if self.setup.kernels == "transformers":  # Its checkpoints can offload their inputs.
            moves = moves and choice["recompute"] != "full"
        used = {"loss_chunks": chunks, "activations": moves}
        return any(used[name] for name in self.offers.by_hand)

    def options(self, choice: Choice) -> dict[str, Any]:
        """What to add to the question's own options. It names the whole mesh, fixed or not."""
        first = (*MESH, "ep", "batch", "microbatches", "interleave", "zero")
        options: dict[str, Any] = {"framework": choice["framework"]} if self.names_framework else {}
        for name in dict.fromkeys((*first, *choice)):
            value, own = choice[name], getattr(self.setup, name, None)
            if name == "offload":
                value, own = (",".join(names) or "none" for names in (value, own or ()))
            is_size = name in (*MESH, "microbatches") and value > 1
            is_named = value != own or is_size or (self.names_ones and name in _DERIVED)
            if is_named and value is not False:
                options[name] = choice["tp"] if value is None else value
        return options
