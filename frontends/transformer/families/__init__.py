"""From a family's config keys to an `Architecture`. A new file in this folder is found by itself.

Defaults are those of the family's class in transformers. The sizes that make a model what it is
(layers, width, heads, vocabulary) have none, except where published configs rely on one.
"""
