"""The report as one self-contained page. Its templates, styles and scripts are in `../assets`."""
