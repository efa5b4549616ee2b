"""Read-only records of what was planned, with all that a report needs.

A result's public attributes have the names of its JSON keys. Its `basis` is for reports, and is no
part of the public interface. What is costly and seldom asked for stands there as a function.
"""
