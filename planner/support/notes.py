"""Notes: what a user should know about an answer, such as an assumption or a bound."""

from typing import Self


class Note(str):
    """A sentence for people, with a code and an option for programs.

    It is a string, so `plan.warnings` and the JSON list plain text. Code that treats a kind of
    note in its own way tests `code`, and never the words.
    """

    code: str
    """What kind of note it is, such as `no-formula`. The words may change, and this does not."""
    option: str | None
    """The keyword that it is about, or that would settle it."""

    def __new__(cls, code: str, text: str, option: str | None = None) -> Self:
        note = super().__new__(cls, text)
        note.code, note.option = code, option
        return note

    def __getnewargs__(self) -> tuple[str, str, str | None]:  # type: ignore[override]
        return self.code, str(self), self.option

    def about(self, subject: str) -> "Note":
        """The same note, said of one part of a larger answer."""
        return Note(self.code, f"{subject}: {self}", self.option)
