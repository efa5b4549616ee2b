"""Text for another tool, which runs what was planned."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Snippet:
    title: str
    text: str
    """To be pasted as it is. It is empty where no tool can run the plan."""
    notes: tuple[str, ...] = ()
    """The options that it does not express, and what is left to fill in."""
