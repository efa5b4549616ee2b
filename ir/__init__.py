"""The graph and its types. Imports nothing else of liverange."""
