"""Notebooks under `try` and `verify`. Their cells become one script, for the same engine."""
