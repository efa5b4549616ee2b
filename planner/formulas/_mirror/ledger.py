"""What a module keeps for the backward pass, set against what the paper's GPT keeps there.

A function that takes `flows` is told whether a gradient flows to the module's input, and returns
whether one flows from its output. Under LoRA none flows below the first adapter.
"""

from collections.abc import Sequence

from liverange.formulas._mirror.design import Design
from liverange.formulas._mirror.setups import Training
from liverange.formulas._mirror.terms import Terms
from liverange.formulas.arguments import part
from liverange.formulas.tensors import Matrix

FROZEN = "what frozen weights need not keep"
FP32_STREAM = "the residual stream in fp32 under autocast"
NO_DROPOUT = "no dropout, so no masks"
WEIGHT_COPIES = "weights cast for their products"
INPUT_COPIES = "a cast input for each product under autocast"


class Ledger:
    def __init__(self, model: Design, setup: Training, terms: Terms | None = None) -> None:
        self.model, self.setup = model, setup
        self.terms = terms or Terms()
        self.narrow, self.stream = setup.computed.bits // 8, setup.stored.bits // 8
        """Bytes of a value in a product, and in the residual stream."""
        self.autocast = self.narrow != self.stream
        self.trains_all = not setup.lora
        self.recasts = bool(setup.lora) and self.autocast and not setup.fused
        """peft widens an adapter's input and autocast narrows it again, which makes a copy."""
        self.tokens = setup.batch * setup.seq
        self.own_seq = part(setup.seq, setup.tp if setup.sequence_parallel else 1)
        self.own_tokens = setup.batch * self.own_seq
        self.between = self.own_tokens * model.hidden
        """Values of a tensor between blocks."""
        self.slot = self.between * self.narrow
        """What the paper counts for one."""
        self.rotates = self.masks = False
        """Whether the backward pass needs the rotary tables, and the attention mask."""

    def keep(self, what: str, size: int, needed: bool = True, instead_of: int = 0) -> None:
        """`size` bytes where the paper has `instead_of`, unless no gradient needs them."""
        self.terms.add(what if needed else FROZEN, size * needed - instead_of)

    def omit(self, what: str, size: int) -> None:
        """Bytes that the paper has and this model does not."""
        self.terms.add(what, -size)

    def dropout(self, is_used: bool, count: int, flows: bool) -> None:
        self.keep(NO_DROPOUT, count * is_used, flows or not is_used, instead_of=count)

    def is_trained(self, matrix: Matrix) -> bool:
        """Whether its input is kept: for its own gradient, or for its adapter's."""
        return self.trains_all or matrix.is_among(self.setup.lora_targets)

    def linear(self, matrix: Matrix, flows: bool) -> bool:
        """All that a linear layer keeps besides its input."""
        setup = self.setup
        self.keep(WEIGHT_COPIES, matrix.own * setup.cast_bytes("matrix"), flows)
        if setup.lora and self.is_trained(matrix):
            self.keep("the adapters' low-rank activations", self.tokens * setup.lora * self.narrow)
            widths = matrix.own_outputs + matrix.own_inputs * flows
            self.keep(WEIGHT_COPIES, setup.lora * widths * setup.cast_bytes("small"))
        return flows or self.is_trained(matrix)

    def block_input(self, consumers: Sequence[bool]) -> None:
        """`consumers` says which products keep the input. They share it unless it is cast."""
        copies = sum(consumers) * self.tokens * self.model.hidden * self.narrow
        self.keep(INPUT_COPIES, copies if self.autocast else self.slot, any(consumers), self.slot)

    def norm_input(self, size: int) -> int:
        """Bytes a value of the input that a norm keeps, if it is given `size` bytes a value."""
        return self.stream if self.model.norm_bias or self.setup.fused else max(size, 4)

    def stream_norm(self, flows: bool) -> bool:
        """A norm of the residual stream, whose input the paper counts."""
        size = self.between * self.norm_input(self.stream)
        what = FP32_STREAM if self.autocast else "RMSNorm keeps its input in fp32"
        self.keep(what, size, flows, instead_of=self.slot)
        return self.norm_extras(self.own_tokens, self.model.hidden, self.stream, flows)

    def inner_norm(self, what: str, rows: int, width: int, flows: bool) -> bool:
        """A norm of a product's result, which the paper does not have."""
        self.keep(what, rows * width * self.norm_input(self.narrow), flows)
        return self.norm_extras(rows, width, self.narrow, flows)

    def norm_extras(self, rows: int, width: int, size: int, flows: bool) -> bool:
        """All that a norm keeps besides its input, which has `size` bytes a value."""
        model = self.model
        self.keep("norm statistics", 4 * rows * (1 + model.norm_bias), flows)
        if not (model.norm_bias or self.setup.fused):
            normed = rows * width * (size if model.rms == "narrow" else 4)
            self.keep("RMSNorm's normalised values, before its weight", normed, self.trains_all)
            self.keep("one plus RMSNorm's weight", 4 * width, flows and model.rms == "offset")
        return flows
