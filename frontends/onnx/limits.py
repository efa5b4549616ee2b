"""How large an ONNX model may be. Each limit stands well above real models; see docs/onnx.md."""

# Nodes of all graphs together, once local functions are expanded.
MAX_NODES = 2_000_000

# Subgraphs within subgraphs. Protobuf itself parses no more than 31 such levels.
MAX_SUBGRAPH_DEPTH = 24

# Local functions that call local functions.
MAX_CALL_DEPTH = 64

# A tensor of up to this many elements keeps its values, since it may decide a shape.
MAX_VALUE_ELEMENTS = 1024

# What is left of a binary file without its weights, and a whole file in a text form.
MAX_STRUCTURE_BYTES = 2**30
MAX_TEXT_BYTES = 256 * 2**20

# A dimension's name is read as an expression only up to this length.
MAX_EXPRESSION_CHARACTERS = 1000
