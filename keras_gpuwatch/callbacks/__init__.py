"""Thin Keras callbacks. Each only switches on a part of the run."""
