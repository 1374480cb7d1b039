"""Keeps users' text as text in Markdown."""

from keras_gpuwatch.console import printable

# Entities rather than backslashes: TensorBoard's Markdown does not know `\<`, among others.
_ENTITIES = {ord(char): f"&#{ord(char)};" for char in "\\`*_[]<>&|#!~$"}


def escape_markdown(text: str) -> str:
    """Return `text` on one line, to be shown as it is inside a sentence or a table cell."""
    return printable(text).translate(_ENTITIES)
