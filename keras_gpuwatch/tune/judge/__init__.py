"""Decides, from what was observed of two versions, whether they train the same."""
