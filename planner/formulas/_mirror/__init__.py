"""The terms by which real kernels differ from the published forms. Only `check` uses them.

They restate the builder's first blocks, and are not to grow. A new kind of block is held to a trace
of the real model.
"""
