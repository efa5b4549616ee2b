"""The options of serving under their engine: checked, and as the builder takes them."""

from dataclasses import dataclass
from typing import cast

from liverange.frameworks.engine import Engine, Server, find_engine
from liverange.frameworks.serving_options import ServingOptions
from liverange.frontends.transformer.architecture import Architecture
from liverange.frontends.transformer.recipe import Cache, Recipe
from liverange.ir import dtypes
from liverange.jobs.devices import Budget
from liverange.support.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class ServingSetup(ServingOptions):
    @property
    def engine(self) -> Engine:
        return find_engine(self.kernels)

    def checked(self, model: Architecture, budget: Budget | None = None) -> "ServingSetup":
        """The same setup with its defaults filled in. Raises a `UsageError` if it cannot be run."""
        setup = cast(ServingSetup, self.engine.checked(Server(model, self, budget)))
        if not model.causal and (setup.chunk or setup.utilization):
            raise UsageError(
                f"{model.name} is an encoder: it has no cache and reads a sequence at once. "
                "Leave out --chunk, --utilization and --kernels vllm."
            )
        return setup

    def stage_layers(self, model: Architecture) -> list[range]:
        return self.engine.stage_layers(model, self)

    def recipe(self, model: Architecture, pooled: bool = False) -> Recipe:
        dtype = dtypes.dtype(str(self.precision))
        common = Recipe(
            kernels=self.kernels,
            flash=self.attention != "eager",
            capability=self.capability,
            stored=dtype,
            compute=dtype,
            weights=model.frozen_format(self.weights),
            cache=Cache(dtypes.dtype(str(self.kv_dtype)), self.block_size or 1, pooled),
            all_logits=self.logits == "all",
            tp=self.tp,
            ep=self.ep,
        )
        return self.engine.recipe(self, common)
