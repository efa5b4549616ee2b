"""vLLM: its defaults, its accounting, its start-up checks and the line that starts it."""
