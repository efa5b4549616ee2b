"""Other tools' settings: their files read as options, and options written as their commands."""
