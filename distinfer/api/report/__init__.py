"""The HTML report of a run: one file, with no script and nothing to load."""
