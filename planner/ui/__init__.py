"""The calculator: a form from the options, and a local server that plans each change."""
