"""The HTML report: one file that needs no network. `render.py` puts it together."""
