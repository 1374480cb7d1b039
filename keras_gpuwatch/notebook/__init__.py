"""Notebooks: the extension with its magics, and the panel under a fit's cell."""
