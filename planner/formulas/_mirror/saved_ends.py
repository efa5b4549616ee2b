"""What the embedding, the head and the loss keep for the backward pass."""

from liverange.formulas._mirror.ledger import FP32_STREAM, WEIGHT_COPIES, Ledger
from liverange.formulas._mirror.saved_feed_forward import gelu_steps
from liverange.formulas._mirror.terms import Terms
from liverange.formulas.arguments import part
from liverange.formulas.tensors import PADDING

_MASKED_HEAD = "the masked head's dense layer and norm"


def embedding(book: Ledger, first_layer: Terms) -> bool:
    """When transformers turns checkpointing on, it asks for frozen embeddings' gradient too."""
    model, setup = book.model, book.setup
    is_asked = not book.trains_all and setup.recompute == "full" and not setup.fused
    flows, has_gradient_step = (
        book.trains_all or is_asked,
        model.embedding_dropout or model.block == "post",
    )
    if is_asked and (has_gradient_step or model.positions):  # Or they are the layer's own input.
        last_consumer = book.terms if has_gradient_step else first_layer
        last_consumer.add("the embeddings, kept for their gradient", book.between * book.stream)
    book.dropout(model.embedding_dropout, book.between, flows)
    indices = 8 * book.own_seq * (bool(model.positions) + bool(model.token_types))
    book.keep("indices of positions and token types", indices, book.trains_all)
    if model.block == "post":
        book.inner_norm("the input of the embedding's norm", book.own_tokens, model.hidden, flows)
    return flows


def head(book: Ledger, flows: bool) -> None:
    model, setup = book.model, book.setup
    if model.block == "post":
        book.omit("no norm after the last layer", book.slot)
    else:
        book.stream_norm(flows)
    if model.masked_head:
        _masked_transform(book, flows)
    vocab = setup.own_vocab(model.vocab)
    book.keep(WEIGHT_COPIES, vocab * model.hidden * setup.cast_bytes("table"), flows)
    # A causal model's labels are its input shifted by one place, which transformers copies.
    book.keep("the shifted labels", 8 * book.tokens, flows and model.causal and not setup.fused)
    is_wide = model.causal or setup.fused or setup.tp > 1
    size = 4 if is_wide else book.stream
    book.keep("the loss itself", size)
    logits = book.tokens * part(model.vocab, setup.tp)
    if setup.loss_chunks > 1:
        book.omit("a chunked loss keeps no logits", 4 * logits)
        book.keep(FP32_STREAM, book.between * book.stream, flows, instead_of=book.slot)
        book.keep(WEIGHT_COPIES, vocab * setup.cast_bytes("small"), flows and model.masked_head)
        return
    book.block_input([book.trains_all])
    book.keep("a masked loss is not taken in fp32", size * logits, flows, instead_of=4 * logits)
    if book.autocast and not is_wide:
        book.keep(
            "autocast widens a masked loss after its softmax",
            book.narrow * book.tokens * vocab,
            flows,
        )
    book.keep(PADDING, size * (book.tokens * vocab - logits), flows)
    capped = book.tokens * vocab * book.narrow
    book.keep("the tanh that caps the logits", capped, flows and model.caps_logits)


def _masked_transform(book: Ledger, flows: bool) -> None:
    hidden = book.model.hidden
    book.keep(_MASKED_HEAD, book.slot, book.trains_all)
    book.keep(WEIGHT_COPIES, hidden * hidden * book.setup.cast_bytes("small"), flows)
    if book.model.activation != "relu" or book.autocast:  # Or else it is the norm's input.
        book.keep(_MASKED_HEAD, book.slot, flows)
    gelu_steps(book, book.between, flows)
    book.inner_norm(_MASKED_HEAD, book.own_tokens, hidden, flows)
