"""How large an ONNX model may be. Each limit stands well above real models; see docs/onnx.md."""

# Subgraphs within subgraphs. Protobuf itself parses no more than 31 such levels.
MAX_SUBGRAPH_DEPTH = 24

# Local functions that call local functions.
MAX_CALL_DEPTH = 64

# A loop's body is inferred a few times, and a loop within it each time again. This many nodes
# may be inferred again, where a body counts as some more nodes for each level of its depth.
MAX_REPEATED_NODES = 200_000
NODES_PER_BODY = 10

# What is left of a binary file without its weights, and a whole file in a text form.
MAX_STRUCTURE_BYTES = 2**30
MAX_TEXT_BYTES = 256 * 2**20

MAX_RANK = 64
