"""Small language models within onnxruntime's BeamSearch, GreedySearch and Sampling."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

HEADS, HEAD_SIZE = 4, 16
WIDTH = HEADS * HEAD_SIZE


def _graph(inputs, outputs, nodes, **shapes):
    graph = onnx.parser.parse_graph(
        f"g ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {nodes} }}"
    )
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = rng.standard_normal(shape, np.float32) / 8
        graph.initializer.append(numpy_helper.from_array(values, name))
    return graph


def decoder_only(layers, words, shares_cache=False):
    cache = f"float[2, b, {HEADS}, {{}}, {HEAD_SIZE}]"
    inputs = ["int32[b, s] input_ids", "int32[b, s] position_ids", "int32[b, t] attention_mask"]
    inputs += [f"{cache.format('p')} past_{i}" for i in range(layers)]
    outputs = [f"float[b, s, {words}] logits"]
    outputs += [f"{cache.format('t')} present_{i}" for i in range(layers)]
    attrs, rest = f"num_heads = {HEADS}, unidirectional = 1", ""
    if shares_cache:
        inputs.append("int32[1] past_sequence_length")
        attrs, rest = f"{attrs}, past_present_share_buffer = 1", ', "", past_sequence_length'
    nodes = "h0 = Gather(table, input_ids)"
    for i in range(layers):
        nodes += f""" h{i + 1}, present_{i} = com.microsoft.Attention<{attrs}>(
            h{i}, qkv, bias, attention_mask, past_{i}{rest})"""
    nodes += f" logits = MatMul(h{layers}, head)"
    shapes = {"table": (words, WIDTH), "qkv": (WIDTH, 3 * WIDTH), "head": (WIDTH, words)}
    return {"decoder": _graph(inputs, outputs, nodes, bias=(3 * WIDTH,), **shapes), "model_type": 0}


def with_encoder(layers, words, hears=False):
    """As T5's are laid out, or as Whisper's."""

    def caches(stem, kind, length):
        names = (f"{stem}_{part}_{kind}_{i}" for i in range(layers) for part in ("key", "value"))
        return [f"float[b, {HEADS}, {length}, {HEAD_SIZE}] {name}" for name in names]

    attend = f"com.microsoft.MultiHeadAttention<num_heads = {HEADS}>"
    logits, shapes = (
        f"float[b, s, {words}] logits",
        {"table": (words, WIDTH), "head": (WIDTH, words)},
    )
    sources = ["int32[b, e] encoder_input_ids", "int32[b, e] encoder_attention_mask"]
    first = "encoder_hidden_states = Gather(table, encoder_input_ids)"
    if hears:
        sources = [f"float[b, {WIDTH}, e] encoder_input_ids"]
        first = "encoder_hidden_states = Transpose<perm = [0, 2, 1]>(encoder_input_ids)"
    first += " h0 = Gather(table, decoder_input_ids)"
    later = "h0 = Gather(table, input_ids)"
    for i in range(layers):
        own, across = (f"present_key_{k}_{i}, present_value_{k}_{i}" for k in ("self", "cross"))
        first += f""" a{i}, {own} = {attend}(h{i}, h{i}, h{i})
            h{i + 1}, {across} = {attend}(a{i}, encoder_hidden_states, encoder_hidden_states)"""
        past, source = (names.replace("present", "past") for names in (own, across))
        later += f""" a{i}, {own} = {attend}(h{i}, h{i}, h{i}, , , , {past})
            h{i + 1} = {attend}(a{i}, {source})"""
    last = f" logits = MatMul(h{layers}, head)"
    made = [logits, f"float[b, e, {WIDTH}] encoder_hidden_states"]
    made += caches("present", "self", "s") + caches("present", "cross", "e")
    encoder = _graph([*sources, "int32[b, s] decoder_input_ids"], made, first + last, **shapes)
    fed = ["int32[b, 1] input_ids", *sources[1:]]
    fed += caches("past", "self", "p") + caches("past", "cross", "e")
    decoder = _graph(fed, [logits, *caches("present", "self", "t")], later + last, **shapes)
    return {
        "encoder": encoder,
        "decoder": decoder,
        "model_type": 1 + hears,
        "decoder_start_token_id": 1,
    }


def generator(op, subgraphs, max_length, beams=1, outputs=1):
    """With `max_length` None, that is an input. No sequence ends early."""
    source = f"float[batch, {WIDTH}, seq]" if subgraphs["model_type"] == 2 else "int32[batch, seq]"
    given = ", int32[1] max_length" if max_length is None else ""
    opsets = '<ir_version: 10, opset_import: ["" : 17, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{opsets} g ({source} x{given}) => () {{}}")
    settings = {"max_length": max_length, "min_length": (max_length or 2) - 1}
    if "Beam" in op:
        settings |= {"num_beams": beams, "num_return_sequences": 1}
    for name, value in settings.items():
        if value is not None:
            model.graph.initializer.append(
                numpy_helper.from_array(np.array([value], np.int32), name)
            )
    if "Beam" in op:
        settings["length_penalty"] = 1
        model.graph.initializer.append(
            numpy_helper.from_array(np.ones(1, np.float32), "length_penalty")
        )
    results = [f"y{i}" for i in range(outputs)]
    attrs = {"eos_token_id": 0, "pad_token_id": 0, **subgraphs}
    node = helper.make_node(
        op, ["x", *settings], results, "search", domain="com.microsoft", **attrs
    )
    model.graph.node.append(node)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in results)
    return model
