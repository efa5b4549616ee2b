"""Read-only records of what was planned, with all that a report needs.

A result has an attribute for each of its JSON keys, and others for reports. Its `basis` is what the
figures come from, and is no part of the public interface. Costly figures stand there as functions.
"""
